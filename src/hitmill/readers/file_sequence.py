"""Checks that the files of a run follow one another, or numbers their events apart."""

from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from hitmill.arrays import ColumnLocation
from hitmill.readers.files import File
from hitmill.readers.hits import Hits
from hitmill.schemas.errors import InputError
from hitmill.schemas.settings import Settings

EVENTS_PER_FILE = 10**12
"""With ``separate_files``, each file's events start at a multiple of this, so both numbers stay legible."""


@dataclass
class _Measurement:
    """The range of events and times in one file, or in one measurement that was appended to a file."""

    name: str
    low: dict[str, float] = field(default_factory=dict)
    high: dict[str, float] = field(default_factory=dict)
    modules: tuple[int, ...] = ()
    """The modules of the first and the last hit."""
    is_continuation: bool = False
    """Its first event began in an earlier file."""

    def add_block(self, hits: Hits) -> None:
        for role in hits.columns.keys() & {"event", "time"}:
            low, high = hits.columns[role].min().item(), hits.columns[role].max().item()
            self.low[role] = min(low, self.low.get(role, low))
            self.high[role] = max(high, self.high.get(role, high))
        if (modules := hits.columns.get("module")) is not None:
            self.modules = (*(self.modules[:1] or [modules[0].item()]), modules[-1].item())

    def repeats_events(self, earlier: "_Measurement") -> bool:
        """Two files may share only the one event that crosses their boundary."""
        low, high = self.low["event"], self.high["event"]
        if low > earlier.high["event"] or high < earlier.low["event"]:
            return False
        if low != earlier.high["event"]:
            return True
        # If the earlier file holds only that event, times or modules must show that this continues it.
        self.is_continuation = (
            earlier.low["event"] < low
            or earlier.is_continuation
            or ("time" in self.low and not self.repeats_times(earlier))
            or (bool(self.modules) and earlier.modules[0] < earlier.modules[1] <= self.modules[0])
        )
        return not self.is_continuation

    def repeats_times(self, earlier: "_Measurement") -> bool:
        """Hits are only roughly in order, so a file may start in the second half of an earlier one."""
        return 2 * self.low["time"] <= earlier.low["time"] + earlier.high["time"]


class FileSequenceValidator:
    """Validates the blocks of a run of several files or measurements, in order."""

    def __init__(self, files: list[File], settings: Settings) -> None:
        self._files, self._settings = files, settings
        self._end_offsets = list(accumulate(file.size for file in files))
        self._measurements: dict[int, _Measurement] = {}
        self._appended_count = 0
        self._last_file_index = -1
        self._first: tuple[File, list[str], dict[str, str]] | None = None

    def add_block(self, hits: Hits, file_index: int, starts_measurement: bool) -> None:
        """Validate a block, and update its progress and, with ``separate_files``, its events in place.

        Raises:
            InputError: The files differ in their columns, or an earlier measurement repeats another.
        """
        file = self._files[file_index]
        self._appended_count += starts_measurement
        index = file_index + self._appended_count
        bytes_read = self._end_offsets[file_index] - file.size * (1 - hits.progress)
        hits.progress = bytes_read / max(self._end_offsets[-1], 1)
        if len(hits):
            self._first = first_file, roles, hits.names = self._first or (
                file,
                list(hits.columns),
                hits.names,
            )
            if hits.columns.keys() != set(roles):
                raise InputError(
                    f"it has {', '.join(hits.columns)}, but {first_file.name} has {', '.join(roles)}; "
                    "the files of a run need the same columns"
                )
        if self._settings.separate_files:
            _offset_events(hits, index)
        elif len(hits):
            if index not in self._measurements:
                self.check_last_measurement()
                suffix = f" from row {hits.first_row}" if file_index == self._last_file_index else ""
                self._measurements[index], self._last_file_index = (
                    _Measurement(file.name + suffix),
                    file_index,
                )
            self._measurements[index].add_block(hits)

    def check_last_measurement(self) -> None:
        """Raise InputError if the latest measurement repeats the events or times of an earlier one."""
        if len(self._measurements) < 2:
            return
        *earlier_measurements, last = self._measurements.values()
        problem = None
        if not last.low and "event" not in self._settings.columns:
            problem = (
                f"{earlier_measurements[0].name} and {last.name} have neither events nor times, so their "
                "hits would be merged. If each is an event, set `separate_files`; if all are one event, set "
                "`event` to no column in `columns`"
            )
        role = "event" if "event" in last.low else "time"
        repeats = last.repeats_events if role == "event" else last.repeats_times
        if last.low and (earlier := next(filter(repeats, earlier_measurements), None)):
            problem = (
                f"{last.name} starts again at {role} {last.low[role]}, but {earlier.name} runs from "
                f"{earlier.low[role]} to {earlier.high[role]}, so distinct hits would be merged. If they are "
                "separate runs, set `separate_files`; if they are parts of one, give each once and in order"
            )
        if problem:
            error = InputError(problem)
            error.file_name = last.name  # type: ignore[attr-defined]
            raise error


def _offset_events(hits: Hits, index: int) -> None:
    if "event" in hits.categories:  # Text events carry the file's index as a prefix.
        return
    events = hits.columns.pop("event", None)
    if events is None:
        events = np.full_like(next(iter(hits.columns.values())), index, np.int64)
    else:
        is_outside = (events < 0) | (events >= EVENTS_PER_FILE)
        if is_outside.any():
            row = int(is_outside.argmax())
            location = ColumnLocation(hits.names.get("event", "event"), hits.first_row)
            location.raise_error(
                row, f"{events[row]} is outside 0 to 10^12", "cluster these files one at a time"
            )
        events = events.astype(np.int64) + index * EVENTS_PER_FILE
    hits.columns = {"event": events, **hits.columns}
