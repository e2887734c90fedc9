"""What every layer may know about a detector. Code reads these fields and never tests a detector name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from hitmill.schemas.columns import ColumnSpec


@dataclass(frozen=True, kw_only=True)
class DetectorSpec:
    """The description of a detector. Its settings model holds it as the class variable ``spec``.

    Code is named as ``"module:attribute"`` and loaded with ``pkgutil.resolve_name``, so a process imports
    only the detectors that it uses, and the service imports none.
    """

    implementation: str
    """The class that implements ``hitmill.detectors.base.Detector``."""
    columns: Mapping[str, ColumnSpec]
    """The roles that input columns can have, in the order of ``hitmill.read``."""
    plots: str | None = None
    """The detector's own plots. With None, a report shows only the counters and the stage times."""
    example: str | None = None
    """The function that simulates the dashboard's example input."""
    outputs: tuple[Literal["labels", "peaks"], ...] = ("labels",)
    """What a result can hold besides the cluster table."""
    sensor_shape: Mapping[str, int] | None = None
    """The number of valid values of each coordinate, from 0, where the detector fixes it."""
    map_sizes: tuple[int, ...] = ()
    """Usual side lengths of a square sensor, ascending. A plot shows the smallest one that holds the data."""
    invalid_module: int | None = None
    """The module id that marks a hit to skip."""
    time_unit: str | None = None
    time_step: float | None = None
    """The resolution of the detector's clock, in ``time_unit``."""
    charge_unit: str | None = None
    """The unit of an uncalibrated integer charge."""
