"""Measures the time of each stage."""

from collections import defaultdict
from threading import get_ident
from time import perf_counter


class StageTimer:
    """Adds up the seconds of each stage, over all the threads that work on it."""

    def __init__(self) -> None:
        self._totals_s: defaultdict[str, float] = defaultdict(float)
        self._start_times = {get_ident(): perf_counter()}

    def start(self) -> None:
        """Start the calling thread's next interval."""
        self._start_times[get_ident()] = perf_counter()

    def record_stage(self, stage: str) -> None:
        """Count the time since this thread's last ``start`` or ``record_stage`` towards ``stage``."""
        thread, now = get_ident(), perf_counter()
        self._totals_s[stage] += now - self._start_times[thread]  # It makes no call, so no thread intervenes.
        self._start_times[thread] = now

    @property
    def stages_s(self) -> dict[str, float]:
        """The seconds of each stage so far."""
        return dict(self._totals_s)
