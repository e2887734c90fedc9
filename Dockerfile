# Two images of the hitmill command: the targets cpu (the default) and cuda.

FROM python:3.14-slim-trixie AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source \
    && cp /source/constraints.txt /wheel


FROM python:3.14-slim-trixie AS base
# A new volume takes its owner from the directory that it is mounted on.
RUN useradd --uid 10001 --user-group --create-home hitmill \
    && install -d -o hitmill -g hitmill /data /blobs /cache /gpu-locks /secrets
ENV HITMILL_HOST=0.0.0.0 \
    HITMILL_PORT=8000 \
    HITMILL_DATA_DIR=/data \
    HITMILL_GPU_LOCK_DIR=/gpu-locks \
    HITMILL_TUNING_DIR=/cache/tuning \
    NUMBA_CACHE_DIR=/cache/numba \
    CUPY_CACHE_DIR=/cache/cupy
WORKDIR /data
EXPOSE 8000
ENTRYPOINT ["hitmill"]
CMD ["--help"]


# The CUDA libraries come as wheels, and the driver from the host through the NVIDIA Container Toolkit.
FROM base AS cuda
ARG CUDA=13
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --only-binary :all: --constraint /wheel/constraints.txt "$(echo /wheel/*.whl)[cuda${CUDA}]"
ENV HITMILL_DEVICE=gpu \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001


FROM base AS cpu
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --only-binary :all: --constraint /wheel/constraints.txt /wheel/*.whl
ENV HITMILL_DEVICE=cpu
USER 10001:10001
