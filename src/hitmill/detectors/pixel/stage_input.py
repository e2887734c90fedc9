"""Turns the clusters of one pass into the hits of the next, which the setting ``stages`` describes."""

from math import inf

from hitmill.detectors.columns import Columns
from hitmill.kernels.pixel.corrections import TimeWalkCurve
from hitmill.readers import Hits
from hitmill.schemas.errors import InputError
from hitmill.schemas.pixel import PixelChainSettings, PixelSettings


class StageInput:
    """Selects the next pass's hit columns from cluster tables.

    Args:
        source: Any hits of this pass.
        settings: Their settings, which have at least one stage.

    Attributes:
        settings: The settings of the next pass, with the stages after it.
        max_time_shift: A cluster's time is at most this much before the raw time of its earliest hit.

    Raises:
        InputError: The next pass would ignore the only column that separates the run's clusters.
    """

    def __init__(self, source: Hits, settings: PixelChainSettings) -> None:
        stage, *later_stages = settings.stages or ()
        self.settings = PixelSettings(
            **vars(stage),
            stages=tuple(later_stages),
            geometry=settings.geometry,
            file_role=settings.file_role,
        )
        if stage.time_window is None and "time" in source.columns and "event" not in source.columns:
            raise InputError(
                "setting stages: the hits have a time and no `event` column, so a stage without "
                "`time_window` would merge the whole run. Set `time_window` in each stage."
            )
        optional = ["event", "module", *(() if stage.time_window is None else ("time", "tof"))]
        self._names = ["x", "y", "charge", *(name for name in optional if name in source.columns)]
        self.max_time_shift = 0.0
        if walk := settings.time_walk:
            min_charge = 0 if settings.min_hit_charge is None else -inf
            is_integer = source.columns["charge"].dtype.kind != "f"
            self.max_time_shift = TimeWalkCurve(**vars(walk)).get_max_delay(min_charge, is_integer)

    def create_hits(self, clusters: Columns, first_row: int = 0) -> Hits:
        """Return the rows ``clusters`` of this pass's table, on the host or a GPU, as hits of the next."""
        return Hits(self.settings, {name: clusters[name] for name in self._names}, {}, first_row=first_row)
