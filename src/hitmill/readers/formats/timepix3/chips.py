"""What the raw Timepix3 formats share: the position of each chip on the sensor, and the limit of the time."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from hitmill.readers.source import Field, Fields
from hitmill.schemas.errors import InputError
from hitmill.schemas.reading import RawSettings, ReadSettings

CHIP_SIDE = 256
TICK_NS = 1.5625
MAX_TICK = 2**53 // 25
"""A tick is 25/16 ns, so up to this tick (6.5 days) a float64 holds every time in ns exactly."""


def get_raw_settings(settings: ReadSettings) -> RawSettings:
    """Return ``settings``, or the defaults for a detector that has no settings for raw files."""
    return settings if isinstance(settings, RawSettings) else RawSettings()


def get_raw_fields(layout: str) -> Fields:
    """Return the columns of decoded hits. Only the layout ``chips`` has modules."""
    names = ("module", "x", "y", "ToT") if layout == "chips" else ("x", "y", "ToT")
    return (*(Field(name, "integer") for name in names), Field("ToA", "float"))


@lru_cache(16)
def compute_placements(layout: str, chip_gap: int, flip_y: bool) -> NDArray[np.int32]:
    """Return a row for each chip number: the x of column 0 and its step, then the y of row 0 and its step."""
    table = np.tile(np.array([0, 1, 0, 1], np.int32), (256, 1))
    last = CHIP_SIDE - 1
    if layout == "quad":
        second_start = CHIP_SIDE + chip_gap
        last += second_start
        table[:3] = [(second_start, 1, 0, 1), (last, -1, last, -1), (CHIP_SIDE - 1, -1, last, -1)]
    if flip_y:
        table[:, 2], table[:, 3] = last - table[:, 2], -table[:, 3]
    table.flags.writeable = False
    return table


def check_chips(layout: str, chips: Iterable[int]) -> None:
    """Raise InputError if ``layout`` would put two of ``chips`` at the same position."""
    chips = sorted(chips)
    if (layout == "single" and len(chips) > 1) or (layout == "quad" and chips and chips[-1] > 3):
        raise InputError(
            f"the run has the chips {', '.join(map(str, chips))}, which do not fit layout={layout!r}. "
            "Set layout='chips' to make each chip a module."
        )


def check_time_limit(latest_tick: int) -> None:
    """Raise InputError if ``latest_tick`` exceeds ``MAX_TICK``."""
    if latest_tick > MAX_TICK:
        raise InputError(
            f"a hit has a time of {latest_tick * TICK_NS / 86400e9:.1f} days. Above 6.5 days a time in ns "
            "would be rounded; reset the camera's timer at the start of a run."
        )
