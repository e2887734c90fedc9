"""How the service is deployed. Each field is the environment variable ``HITMILL_`` plus its name."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote, urlsplit

from pydantic import BeforeValidator, ByteSize, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from hitmill.schemas.errors import InputError

PREFIX = "HITMILL_"
GIB = 2**30


def _split_list(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _get_default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "hitmill"


StringList = Annotated[list[str], NoDecode, BeforeValidator(_split_list)]
"""A list whose environment variable separates the items with commas."""


class Deployment(BaseSettings):
    """The settings of the API, the workers and ``hitmill serve``."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, use_attribute_docstrings=True)

    redis_url: str | None = Field(None, pattern=r"^(redis|rediss|unix)://", repr=False)
    """``redis://:password@host:6379/0``, ``rediss://host:6380/0?ssl_ca_certs=FILE`` or ``unix:///path``.
    Without it, ``hitmill serve`` starts a private Redis."""
    redis_password_file: Path | None = None
    """A file that holds Redis's password, which then need not be in the URL."""
    blob_url: str | None = Field(None, repr=False)
    """A directory or ``s3://bucket/prefix`` for large inputs and results. Without it, ``hitmill serve``
    uses the data directory, and ``hitmill api`` and ``hitmill worker`` store everything in Redis."""
    source_roots: StringList = []
    """The directories and S3 prefixes under which ``source=`` may name a file. By default there are none.
    Set it for the API and the workers."""
    data_dir: Path = Field(default_factory=_get_default_data_dir)
    """The directory for the generated token, and for the jobs of ``hitmill serve``.
    By default ``~/.local/share/hitmill``."""
    lease_s: float = Field(30, ge=0.5)
    """A job is retried when its worker has sent no heartbeat for this many seconds."""
    log_format: Literal["auto", "json", "text"] = "auto"
    """``auto`` writes text to a terminal, and otherwise one JSON object per line."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The lowest level that is logged."""

    host: str = "127.0.0.1"
    """The address on which the API listens."""
    port: int = Field(8000, ge=0, le=65535)
    """The port on which the API listens. 0 selects any free port."""
    api_token: SecretStr | None = None
    """The bearer token, which clients also read from this variable. If it is unset and the API listens on
    an address other than loopback, a token is generated and printed."""
    api_processes: int | None = Field(None, ge=1)
    """The number of processes that share the API's port. By default one for every two cores, at most 4."""
    allowed_hosts: StringList = []
    """The host names, besides localhost, that an API on loopback accepts. Needed behind a proxy."""
    keep_s: float = Field(7 * 86400, gt=0)
    """The seconds for which a finished job is stored, with its input and result. The default is 7 days."""
    max_upload_bytes: ByteSize = ByteSize(64 * GIB)
    """The largest request body."""
    max_queued_jobs: int = Field(100_000, ge=1)
    """While this many jobs are queued, a new job gets a 429."""
    min_free_bytes: ByteSize = ByteSize(GIB)
    """Uploads and results leave this much free on the blob directory's disk."""
    redis_max_bytes: ByteSize = ByteSize(4 * GIB)
    """The memory limit of the private Redis of ``hitmill serve``."""

    device: str = Field("auto", pattern=r"^(auto|cpu|gpu(:\d+)?)$")
    """A worker's device. ``gpu`` claims any free GPU and never falls back to the CPU, ``gpu:N`` claims that
    GPU, ``cpu`` claims none, and ``auto`` claims one if the machine has any."""
    threads: int | None = Field(None, ge=1)
    """The number of CPU threads of one worker. By default one for each core."""
    gpu_lock_dir: Path | None = None
    """The directory in which workers lock their GPUs. All workers of a machine must use the same one.
    By default ``gpus`` in the data directory."""
    max_stream_waiting_bytes: ByteSize = ByteSize(256 * 2**20)
    """While more than this much of a stream waits for a worker, only its first missing batch is accepted."""
    small_job_timeout_s: float = Field(2, gt=0)
    """A task that runs for more seconds than this on the small queue moves to the large queue. The time for
    compiling kernels does not count."""
    max_batch_hits: int | None = Field(None, ge=1)
    """The most hits that a worker holds at once. By default one for every 128 bytes of its memory limit."""
    part_bytes: ByteSize = Field(ByteSize(32 * 2**20), ge=1)
    """With several workers, a job is split into parts of at least this much input."""

    @classmethod
    def load(cls, **options: Any) -> Self:
        """Return the environment's settings, overridden by the ``options`` that are not None.

        Raises:
            InputError: A value is invalid. The message names its variable.
        """
        try:
            deployment = cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            problems = [f"{PREFIX}{str(item['loc'][0]).upper()}: {item['msg']}" for item in error.errors()]
            raise InputError("; ".join(problems)) from None
        if deployment.redis_url and deployment.redis_password_file:
            deployment.redis_url = _add_password(deployment.redis_url, deployment.redis_password_file)
        return deployment


def _add_password(url: str, file: Path) -> str:
    try:
        password = quote(file.read_bytes().strip(), safe="")
    except OSError as error:
        raise InputError(f"{PREFIX}REDIS_PASSWORD_FILE: cannot read {file}: {error.strerror}") from None
    parts = urlsplit(url)
    address = parts.netloc.rpartition("@")[2]
    return parts._replace(netloc=f"{parts.username or ''}:{password}@{address}").geturl()
