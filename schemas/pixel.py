"""The settings of the pixel detectors."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from hitmill.schemas.columns import EVENT_COLUMN, ColumnSpec
from hitmill.schemas.detectors import DetectorSpec
from hitmill.schemas.reading import RawSettings, ReadSettings, TableInput
from hitmill.schemas.reconstruction import Charge, ClusterSettings, Count, MinCharge, Stages, TimeWindow

CMS_LAYER1_MODULES = 96
CMS_INVALID_MODULE = 65534  # Marks a hit to skip.
MAX_REACH = 1000
MAX_RELATIVE_COST = 30.0
"""That of the index for large reaches, whose work per hit does not grow with the reach."""

Duplicates = Annotated[
    Literal["keep", "drop"],
    Field(
        description='"drop" removes all copies of a hit that is repeated at one position (and, with a time '
        "window, at one time). That can split a cluster."
    ),
]
Reach = Annotated[int, Field(ge=0, le=MAX_REACH)]
# A query string and a command line spell the number as text, which Literal does not convert.
Connectivity = Annotated[
    Literal[4, 8], BeforeValidator(lambda value: {"4": 4, "8": 8}.get(str(value), value))
]


_X = ("channel0", "ch0", "pixelx", "pixx", "xpixel", "xpix", "hitx")
_Y = ("channel1", "ch1", "pixely", "pixy", "ypixel", "ypix", "hity")
_COLUMN, _ROW = ("column", "col", "pixelcolumn", "pixelcol"), ("row", "pixelrow")
PIXEL_COLUMNS = {
    "event": EVENT_COLUMN,
    "module": ColumnSpec("integer", ("module", "moduleid", "geometryid", "detid"), is_id=True),
    "x": ColumnSpec("integer", ("x", *_COLUMN, *_X), is_required=True),
    "y": ColumnSpec("integer", ("y", *_ROW, *_Y), is_required=True),
    "charge": ColumnSpec("number", ("charge", "adc", "tot", "value", "q", "signal", "amplitude", "energy")),
    "time": ColumnSpec(
        "number", ("time", "timestamp", "toa", "t", "timens", "toans", "hittime"), is_time=True
    ),
    "tof": ColumnSpec("number", ("tof",), is_time=True, allows_missing=True),
}
# In CMS a module's rows run along x.
CMS_COLUMNS = PIXEL_COLUMNS | {
    "x": ColumnSpec("integer", ("x", *_ROW, *_X), is_required=True),
    "y": ColumnSpec("integer", ("y", *_COLUMN, *_Y), is_required=True),
}
# A time in ns is preferred to one that may be a raw counter.
TIMEPIX3_COLUMNS = PIXEL_COLUMNS | {
    "time": ColumnSpec(
        "number", ("timens", "toans", "time", "timestamp", "toa", "t", "hittime"), is_time=True
    )
}
PIXEL_SPEC = DetectorSpec(
    columns=PIXEL_COLUMNS,
    implementation="hitmill.detectors.pixel.detector:PixelDetector",
    plots="hitmill.plots.pixel:PLOTS",
    example="hitmill.simulate.examples:simulate_telescope",
)


class PixelChainSettings(ClusterSettings, ReadSettings):
    """The settings that all pixel detectors share."""

    spec: ClassVar[DetectorSpec] = PIXEL_SPEC

    connectivity: Connectivity = Field(
        8,
        description="With 8, pixels also touch at a corner. With 4, they touch only within one row or one "
        "column.",
    )
    reach_x: Reach = Field(
        1, description="Pixels touch if they are at most this far apart in x. 2 bridges a dead pixel."
    )
    reach_y: Reach = Field(
        1, description="Pixels touch if they are at most this far apart in y. 2 bridges a dead pixel."
    )
    mask: TableInput = Field(
        None,
        description="The pixels to ignore: a table (x, y and optionally module), an image or a Corryvreckan "
        "mask file.",
    )
    calibration: TableInput = Field(
        None,
        description="The constants that convert charge to energy: gain and offset, or Timepix's a, b, c and "
        "t. Give a table with one row per pixel, one row for all pixels, or one image per constant.",
        json_schema_extra={"image_keys": ["gain", "offset", "a", "b", "c", "t"]},
    )
    duplicates: Duplicates = "keep"
    max_clusters: Count | None = Field(
        None,
        ge=0,
        description="Keep at most this many clusters in each event. Later clusters count as overflow.",
    )
    geometry: TableInput = Field(
        None,
        description="The pitch and placement of each module: a table, TrackML's detectors.csv or ACTS's "
        "digitization JSON. Adds local and global positions to the cluster table.",
    )
    stages: Stages = Field(
        None,
        description="Further passes that cluster the clusters, as in radius=10,time_window=10000. Separate "
        "several stages with semicolons, or give a JSON list.",
    )

    @model_validator(mode="after")
    def _check_links(self) -> Self:
        if self.radius is not None and (self.reach_x, self.reach_y, self.connectivity) != (1, 1, 8):
            raise ValueError("`radius` replaces `reach_x`, `reach_y` and `connectivity`; set only one kind")
        window = self.time_window
        for stage in self.stages or ():
            if stage.time_window is not None and window is None:
                raise ValueError("a stage with `time_window` needs `time_window` in the pass before it")
            window = stage.time_window
        return self

    @property
    def relative_cost(self) -> float:
        """The neighbourhood's area, relative to the default 3 x 3, for the costliest pass."""
        if self.radius is not None or self.stages:
            return MAX_RELATIVE_COST
        return min(max(1.0, (2 * self.reach_x + 1) * (2 * self.reach_y + 1) / 9), MAX_RELATIVE_COST)

    @property
    def float_roles(self) -> tuple[str, ...]:
        """A mask and a calibration name pixels, so they need integer positions even with a radius."""
        return (
            ("x", "y") if self.radius is not None and self.mask is None and self.calibration is None else ()
        )

    def resolve_defaults(self, layout: str) -> Self:
        """In pyBAR's files the ToT code 0 is a real hit, which must have a weight in the centroid."""
        if layout == "pybar" and self.weight_offset is None and self.calibration is None:
            return self.model_copy(update={"weight_offset": 1})
        return self

    def get_needed_roles(self, is_clustering: bool) -> tuple[tuple[str, str], ...]:
        needed = () if self.time_window is None else (("time", "time_window"),)
        if not is_clustering:
            return needed
        setting = self.find_charge_setting() if self.calibration is None else "calibration"
        for stage in self.stages or ():
            setting = setting or stage.find_charge_setting()
        return (*needed, ("charge", setting)) if setting else needed


class PixelSettings(PixelChainSettings):
    """Any pixel or strip sensor."""

    detector: Literal["pixel"] = "pixel"


class CmsSettings(PixelChainSettings):
    """The CMS Phase-1 pixel detector."""

    spec: ClassVar[DetectorSpec] = replace(
        PIXEL_SPEC,
        columns=CMS_COLUMNS,
        sensor_shape={"module": 1856, "x": 160, "y": 416},
        invalid_module=CMS_INVALID_MODULE,
        charge_unit="electrons",
        example="hitmill.simulate.examples:simulate_cms",
    )

    detector: Literal["cms-phase1"] = "cms-phase1"
    duplicates: Duplicates = "drop"
    min_charge: MinCharge = 4000
    min_charge_layer1: Charge = Field(2000, description="Replaces min_charge in modules 0 to 95.")

    def get_needed_roles(self, is_clustering: bool) -> tuple[tuple[str, str], ...]:
        needed = super().get_needed_roles(is_clustering)
        return (
            (*needed, ("charge", "min_charge_layer1")) if is_clustering and self.min_charge_layer1 else needed
        )


class Timepix3Settings(RawSettings, PixelChainSettings):
    """A Timepix3 chip or quad. Time is in ns and charge is ToT in counts."""

    spec: ClassVar[DetectorSpec] = replace(
        PIXEL_SPEC,
        columns=TIMEPIX3_COLUMNS,
        time_unit="ns",
        time_step=1.5625,
        charge_unit="ToT counts of 25 ns",
        example="hitmill.simulate.examples:simulate_radiograph",
        map_sizes=(256, 512),
    )

    detector: Literal["timepix3"] = "timepix3"
    time_window: TimeWindow = 200


AnyPixelSettings = PixelSettings | CmsSettings | Timepix3Settings
