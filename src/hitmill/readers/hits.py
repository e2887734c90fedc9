"""Validated hits under the standard column names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hitmill.arrays import Array, to_arrow
from hitmill.schemas.settings import Settings, share_cached_values

OnEdges = Callable[[NDArray[np.float64] | None, NDArray[np.int64] | None], None]
"""Receives a run's ``triggers`` and ``trigger_events``."""


class DecoderParametersError(Exception):
    """The decoder parameters that were inferred from the start of a raw run are wrong, as are its batches."""


@dataclass(slots=True)
class Hits:
    """All the hits of an input, or one batch of them."""

    settings: Settings
    columns: dict[str, Array]
    """Contiguous arrays with no nulls. Optional columns that the input lacks are left out."""
    names: dict[str, str]
    """For each standard column that was read, its name in the input."""
    triggers: NDArray[np.float64] | None = None
    """The times of all the run's TDC edges in ns, in order; None if it has none."""
    trigger_events: NDArray[np.int64] | None = None
    """Each edge's event, with ``separate_files``. The edges are then in order within each event."""
    first_row: int = 0
    """The number of hits in earlier batches."""
    progress: float = 1.0
    """The fraction of the input that has been read."""
    unused_columns: list[str] = field(default_factory=list)
    """The input's columns that were not used. All batches share one list."""
    warnings: list[str] = field(default_factory=list)
    """Facts about the data. All batches of an input share one list, which is complete after the last."""
    categories: dict[str, list[str]] = field(default_factory=dict)
    """For an id column that was text, the text of each integer code. All batches share and extend it."""
    layout: str | None = None
    """The known layout whose encoding the charge has, if that changes a default: ``pybar`` for ToT codes."""
    units: Mapping[str, str] = field(default_factory=dict)
    """The unit that the input states for ``time`` or ``tof``, unless it was converted."""
    geometry: dict[str, Any] | None = None
    """The loaded setting ``geometry``. The pipeline sets it on an input's first batch."""

    def __post_init__(self) -> None:
        if self.layout:
            resolved = self.settings.resolve_defaults(self.layout)
            self.settings = share_cached_values(self.settings, resolved, self.layout)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def get_input_row(self, row: int) -> int:
        """Return the input row that a message about the hit with index ``row`` should name."""
        return self.first_row + row

    def to_table(self) -> pa.Table:
        """Return the hits as a table, with text ids as strings, and ``tof`` if there are TDC edges.

        A time that is not in the detector's unit has its stated unit in the field metadata ``unit``.
        The field metadata ``layout`` of the charge holds ``self.layout``.
        """
        columns = {role: to_arrow(values) for role, values in self.columns.items()}
        if self.triggers is not None and "time" in columns:
            columns["tof"] = to_arrow(
                self.compute_time_of_flight(self.columns["time"], self.columns.get("event"))
            )
        for role in self.categories.keys() & columns.keys():
            columns[role] = pa.array(self.categories[role], pa.string()).take(columns[role])
        metadata = {role: {"unit": unit} for role, unit in self.units.items()}
        if self.layout:
            metadata["charge"] = {"layout": self.layout}
        fields = [
            pa.field(role, values.type, metadata=metadata.get(role)) for role, values in columns.items()
        ]
        return pa.Table.from_arrays(list(columns.values()), schema=pa.schema(fields))

    def compute_time_of_flight(self, time: Array, event: Array | None = None) -> NDArray[np.float64]:
        """Return the ns from the latest TDC edge to each host value in ``time``, or NaN if none."""
        # Loaded by name, because the client imports the readers and must not import kernels.
        compute = resolve_name("hitmill.kernels.timepix3.time_of_flight:compute_time_of_flight")
        host = resolve_name("hitmill.kernels.timepix3.decoder:HOST")
        edges = np.empty(0) if self.triggers is None else self.triggers
        by_event = () if self.trigger_events is None or event is None else (self.trigger_events, event)
        time_of_flight: NDArray[np.float64] = compute(host, edges, time, *by_event)
        return time_of_flight
