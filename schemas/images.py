"""The settings of an image, for every interface."""

import re
from collections.abc import Mapping
from itertools import pairwise
from math import isfinite
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter

from hitmill.schemas.settings import validate_model

MAX_CELLS = 10**9
"""At 4 bytes a cell, the largest round number that fits a TIFF file's 4 GiB."""
MAX_SERVICE_CELLS = 2**27
MAX_TOF_BINS = 100_000

IMAGE_MEDIA_TYPES = {"tiff": "image/tiff", "npy": "application/x-npy", "hdf5": "application/x-hdf5"}
IMAGE_FORMATS = {".tiff": "tiff", ".tif": "tiff", ".npy": "npy", ".h5": "hdf5", ".hdf5": "hdf5"}
"""The format of each extension."""

_TOF_BINS_FORMS = (
    'give the edges, (COUNT, (START, STOP)) or (COUNT, (START, STOP), "log"); '
    "as text, EDGE,EDGE,... or START:STOP:COUNT or START:STOP:COUNT:log"
)


def _compute_edges(count: Any, bounds: Any, scale: str = "linear") -> list[float]:
    import numpy as np

    start, stop = map(float, bounds)
    if not (float(count).is_integer() and 1 <= float(count) <= MAX_TOF_BINS):
        raise ValueError(f"the bin count must be an integer from 1 to {MAX_TOF_BINS:,}")
    if scale not in ("linear", "log"):
        raise ValueError("the scale must be linear or log")
    if not (isfinite(stop - start) and start < stop) or (scale == "log" and start <= 0):
        raise ValueError("the range must be finite and ascending, and positive for logarithmic bins")
    edges: list[float] = (np.geomspace if scale == "log" else np.linspace)(
        start, stop, int(float(count)) + 1
    ).tolist()
    return edges


def _parse_tof_bins(value: Any) -> Any:
    """Return the edges that any form of ``tof_bins`` stands for."""
    if value is None:
        return None
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = TypeAdapter(list[Any]).validate_json(value)
    if isinstance(value, str):
        fields = [field.strip() for field in value.split(":")]
        value = (fields[2], fields[:2], *fields[3:]) if len(fields) > 2 else value.split(",")
    try:
        if not 2 <= len(value) <= MAX_TOF_BINS + 1:
            raise ValueError(f"{_TOF_BINS_FORMS}, with 1 to {MAX_TOF_BINS:,} bins")
        if isinstance(value, list | tuple) and isinstance(value[1], list | tuple):
            edges = _compute_edges(*value)
        else:
            edges = list(map(float, value))
    except (TypeError, OverflowError):
        raise ValueError(_TOF_BINS_FORMS) from None
    if not all(map(isfinite, edges)) or any(low >= high for low, high in pairwise(edges)):
        raise ValueError("the edges must be finite and strictly ascending")
    return edges


def _parse_frame(value: Any) -> Any:
    return value.strip("[] ").replace("x", ",").split(",") if isinstance(value, str) else value


def _parse_range(value: Any) -> Any:
    return re.split("[:,]", value.strip("[] ")) if isinstance(value, str) else value


def _check_range(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("the start must be below the stop")
    return bounds


def _parse_module(value: Any) -> Any:
    """A NumPy integer becomes an ``int``. Text stays text, because the ids may be text."""
    return value.__index__() if hasattr(value, "__index__") else value


Side = Annotated[int, Field(ge=1, le=MAX_CELLS)]
SuperResolution = Annotated[float, Field(ge=1e-6, le=1e6)]
TofBins = Annotated[tuple[float, ...] | None, BeforeValidator(_parse_tof_bins)]
TofRange = Annotated[tuple[float, float], BeforeValidator(_parse_range), AfterValidator(_check_range)]


class ImageSettings(BaseModel):
    """The bins of an image."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    super_resolution: SuperResolution = Field(
        default=1, description="The number of image cells per pixel, in x and in y. 0.5 joins 2 x 2 pixels."
    )
    tof_bins: TofBins = Field(
        default=None,
        description="Make one image for each bin of tof: EDGE,EDGE,... or START:STOP:COUNT or "
        "START:STOP:COUNT:log. For timepix3 the unit is ns.",
    )
    module: Annotated[int | str | None, BeforeValidator(_parse_module)] = Field(
        default=None, description="The module to show. Required if the clusters lie in several modules."
    )
    frame: Annotated[tuple[Side, Side] | None, BeforeValidator(_parse_frame)] = Field(
        default=None,
        description="The width and height in pixels, counted from pixel 0, as in 1152x576. By default the "
        "sensor, or else the smallest frame that holds the clusters.",
    )


class PlotBins(BaseModel):
    """The bins of the centroid map and of the time-of-flight plot. By default they follow from the data."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    super_resolution: SuperResolution | None = Field(
        default=None, description="The number of bins per pixel in the centroid map."
    )
    tof_bins: TofBins = Field(
        default=None,
        description="The bins of the tof plot: EDGE,EDGE,... or START:STOP:COUNT or START:STOP:COUNT:log.",
    )
    tof_range: TofRange | None = Field(
        default=None,
        description="Show in the centroid map only the clusters whose tof is in START:STOP, excluding STOP.",
    )


def parse_plot_bins(raw_settings: Mapping[str, Any]) -> PlotBins:
    """Like ``parse_image_settings``, for the plots."""
    return validate_model(PlotBins, raw_settings, "a plot")


def parse_image_settings(raw_settings: Mapping[str, Any]) -> ImageSettings:
    """Return the validated ``raw_settings``. Values may be text, and None stands for the default.

    Raises:
        InputError: A setting is unknown or invalid.
    """
    given = {name: value for name, value in raw_settings.items() if value is not None}
    return validate_model(ImageSettings, given, "an image")
