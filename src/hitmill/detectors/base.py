"""The interfaces between the pipeline and a detector."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np

from hitmill.detectors.batch import Boundary, HitBatch
from hitmill.detectors.columns import Columns, Indices
from hitmill.kernels.language import Array
from hitmill.kernels.pixel.relabel import LabelMapping
from hitmill.kernels.primitives.capacity import Overflows
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import Target
from hitmill.schemas.counters import LISTED_OVERFLOWS, Counters, Overflow

if TYPE_CHECKING:
    from hitmill.detectors.pixel.stage_input import StageInput


@dataclass(slots=True)
class BatchResult:
    """The result of one batch, as if no other hits existed. It holds only counters and flat arrays."""

    counters: Counters
    tables: dict[str, Columns]
    """``clusters`` and any other output table. A merger receives them on the host, unless a stage follows."""
    labels: Array | None = None
    """The cluster index of each hit within the batch. They stay on the target until they are final."""
    merge_state: dict[str, Columns] = field(default_factory=dict)
    """Host arrays that the detector passes to its merger."""

    def download_tables(self, target: Target, timer: StageTimer) -> None:
        """Move ``tables`` to the host, unless they are there already."""
        if target.on_gpu and not isinstance(next(iter(self.tables["clusters"].values())), np.ndarray):
            self.tables = {name: target.download_columns(table) for name, table in self.tables.items()}
            timer.record_stage("download")


class LabelSegment(NamedTuple):
    """The batch-local labels of some input rows, and their mapping to final labels."""

    rows: range | Indices
    labels: Array
    mapping: LabelMapping | None = None
    """None if the batch is the whole input, whose labels are already final."""


class OutputChunk(NamedTuple):
    """The next rows of each output table, and the labels of the next input ``rows``."""

    tables: dict[str, list[Columns]]
    rows: range = range(0)
    label_segments: Sequence[LabelSegment] = ()


HoldResult = Callable[[BatchResult], Callable[[], BatchResult]]
"""Stores a result that cannot be output yet, possibly on disk, and returns the function that loads it."""


class Merger:
    """Combines batch results, added in the order of their boundaries, into the result of the whole input.

    This class concatenates tables, which suits a detector without labels whose clusters are sorted by its
    partition keys and never cross a boundary. A merger never needs the length of the input, so the input may
    be open-ended.
    """

    def __init__(self) -> None:
        self.counters = Counters()
        self._chunks: list[OutputChunk] = []

    def add(self, result: BatchResult) -> None:
        """Take the result of the next batch."""
        self.counters.add(result.counters)
        self._chunks.append(OutputChunk({name: [table] for name, table in result.tables.items()}))

    def drain(self, frontier: Sequence[Boundary], complete_row_count: int) -> Iterator[OutputChunk]:
        """Yield the output that no later batch can change.

        Args:
            frontier: No later hit lies below these upper boundaries.
            complete_row_count: No later hit has a smaller input row.
        """
        while self._chunks:
            yield self._chunks.pop(0)

    def drain_partial(self, complete_row_count: int) -> Iterator[OutputChunk]:
        """After ``drain``: yield the final output that would otherwise wait to join a larger chunk."""
        return iter(())

    def finish(self) -> Iterator[OutputChunk]:
        """Yield the remaining output after the last batch, and complete ``counters``."""
        return self.drain([], self.counters.hits_in)


class Detector(Protocol):
    """A clustering algorithm with its settings. Subclass it to inherit the defaults.

    The constructor takes the input's first ``Hits``, for their settings, column names and categories, and
    loads any tables that the settings name. Several threads then call ``cluster_batch`` at once.
    """

    partition_keys: tuple[str, ...] = ()
    """The columns at whose values the input may be split, coarsest first. Without any it is one batch."""
    sort_keys: tuple[str, ...] = ()
    """The partition keys by which files are usually sorted. They are split at these while being read."""
    allows_time_overlap: bool = False
    """Whether the time ranges of adjacent batches may overlap."""
    divides_time_series: bool = False
    """Whether ``cluster_batch`` shares a roughly sorted time series among a CPU's threads."""
    orders_by_first_hit: bool = False
    """Whether clusters are in the order of their first input row, and not that of the partition keys."""
    stage_input: "StageInput | None" = None
    """Set if a further pass clusters the clusters. ``cluster_batch`` runs it only for a whole input."""

    @abstractmethod
    def cluster_batch(
        self, batch: HitBatch, target: Target, timer: StageTimer, with_labels: bool
    ) -> BatchResult:
        """Cluster one batch. With partition keys, call ``batch.verify_ranges``.

        Args:
            batch: The hits, on the host or already on the target.
            target: Where to run the kernels. It is active.
            timer: Receives the time of each stage.
            with_labels: Whether the caller needs ``BatchResult.labels``.

        Raises:
            InputError: A hit is invalid.
            MemoryError: The batch does not fit the target. The pipeline retries it in halves.
        """

    def create_merger(self, hold_result: HoldResult) -> Merger:
        """Return a merger for the input. It passes results that must wait to ``hold_result``."""
        return Merger()


def record_overflows(
    counters: Counters, kind: Literal["peak", "cluster"], overflows: Overflows, capacity: int, by_sector: bool
) -> None:
    """Add to ``counters`` the entries of ``kind`` that exceeded ``capacity`` per event, or per sector."""
    lost_count = int(overflows.needed.sum()) - capacity * len(overflows.needed)
    listed = zip(*(column[:LISTED_OVERFLOWS].tolist() for column in overflows), strict=True)
    fields: dict[str, Any] = {f"{kind}_overflow": lost_count}
    fields["overflows"] = [
        Overflow(
            kind=kind, event=event, sector=sector if by_sector else None, needed=needed, capacity=capacity
        )
        for event, sector, needed in listed
    ]
    counters.add(Counters(**fields))
