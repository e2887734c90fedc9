"""Decodes the words of a run, one batch after another, on any target."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hitmill.kernels.language import Array
from hitmill.kernels.targets.base import Target
from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.kernels.timepix3 import clock, records
from hitmill.kernels.timepix3.stages import RECORD_SIZE, SEGMENT_SIZE, SegmentedWords, find_segments
from hitmill.kernels.timepix3.words import CHIP_COUNT

HOST = CpuTarget(threads=1)
MAX_BATCH_WORDS = 2**26
MAX_ATTEMPTS = 32
MAX_STALE_FINDINGS = 256


class InconsistentClockError(ValueError):
    """The clock words of a run contradict each other too often to be corrected."""

    def __init__(self) -> None:
        super().__init__("its clock words contradict each other too often")


class Finding(NamedTuple):
    """One finding of ``clock``, whose constants of the same names describe the fields."""

    kind: int
    start: int
    evidence: int
    value: int


class Findings:
    """What later words have shown about earlier ones. It outlives a pass over the run.

    Attributes:
        corrections: The findings in the form that the clock reads.
    """

    def __init__(self) -> None:
        self._stale_globals: list[Finding] = []
        self._stale_clocks: list[Finding] = []
        self._shifts: list[Finding] = []
        self._update_corrections()

    def add(self, findings: list[Finding]) -> int:
        """Add one batch's ``findings``, and return the first position whose time can change.

        Findings that were derived from stale words are dropped, to be derived again. So the final result does
        not depend on where the batches are cut.

        Raises:
            InconsistentClockError: There are more than ``MAX_STALE_FINDINGS`` stale ranges.
        """
        changed = [finding for finding in findings if finding.kind == clock.STALE_GLOBAL]
        if changed:  # This kind depends on no other.
            self._stale_globals += changed
            limit = min(finding.start for finding in changed)
            changed += [finding for finding in self._stale_clocks + self._shifts if finding.evidence >= limit]
            self._stale_clocks = [finding for finding in self._stale_clocks if finding.evidence < limit]
            self._shifts = [finding for finding in self._shifts if finding.evidence < limit]
        elif changed := [finding for finding in findings if finding.kind == clock.STALE_CLOCKS][:1]:
            self._stale_clocks += changed
        else:
            changed = findings
            self._shifts += findings
        if any(finding.kind == clock.STALE_CLOCKS for finding in changed):
            self._shifts = []
        if len(self._stale_globals) + len(self._stale_clocks) > MAX_STALE_FINDINGS:
            raise InconsistentClockError
        self._update_corrections()
        return min(finding.start for finding in changed)

    def _update_corrections(self) -> None:
        totals: dict[int, int] = {}
        for shift in self._shifts:
            totals[shift.start] = totals.get(shift.start, 0) + shift.value
        shifts = np.array(sorted(totals.items()), np.int64).ravel()
        stale = sorted(self._stale_globals + self._stale_clocks, key=lambda finding: -finding.evidence)
        self.corrections = clock.Corrections(
            len(totals), shifts, len(stale), np.array(stale, np.int64).ravel()
        )


class ResolvedBatch(NamedTuple):
    """A batch that is ready for ``stages.decode_hits``."""

    words: SegmentedWords
    segments: NDArray[np.int32]
    hit_count: int
    edges: records.Edges


class WordDecoder:
    """One pass over the files that share a clock. Batches may be cut between any two words.

    Attributes:
        state: The fields that ``clock`` and ``records`` define. With ``position`` and the findings, it is all
            that the decoder carries from one batch to the next.
        position: The number of words so far.
        outdated_position: The end of the first batch that showed an earlier batch to be wrong, or None. All
            results of the pass are then void; a new pass with the same ``findings`` corrects them.
    """

    def __init__(self, target: Target, findings: Findings) -> None:
        self._target, self._findings = target, findings
        self._file_stop = 0
        self._has_used_stale_words = False
        self.state = records.create_state()
        self.position = 0
        self.outdated_position: int | None = None

    def start_file(self, word_count: int, has_headers: bool) -> None:
        """Declare that the next ``word_count`` words are one file, of chunks or else of one chip's words."""
        self._file_stop = self.position + word_count
        self.state[records.STATUS] = records.OK
        self.state[records.NEXT_HEADER] = self.position if has_headers else records.NO_HEADERS

    def resolve_batch(self, words: Array) -> ResolvedBatch:
        """Find the hits and TDC edges of the next words, and update ``state``. Synchronises the device.

        Args:
            words: From 1 to ``MAX_BATCH_WORDS`` int64 values on the target.

        Raises:
            InconsistentClockError: The findings do not converge.
        """
        batch = find_segments(self._target, words)
        count = len(batch.records) // RECORD_SIZE
        bounds = records.BatchBounds(self.position, self.position + len(words), self._file_stop)
        segments = self._target.allocate_host(SEGMENT_SIZE * count, np.int32)
        edges = records.Edges(np.empty(count, np.uint8), np.empty(count, np.float64))
        table = np.empty((2 * count + CHIP_COUNT, clock.FINDING_SIZE), np.int64)
        for _ in range(MAX_ATTEMPTS):
            state = self.state.copy()
            state[clock.FINDING_COUNT] = state[records.EDGE_COUNT] = 0
            arguments = clock.Clock(state, self._findings.corrections, table.ravel())
            HOST.launch(records.resolve_records, 1, count, batch.records, bounds, arguments, segments, edges)
            if not state[clock.FINDING_COUNT]:
                break
            findings = list(map(Finding._make, table[: state[clock.FINDING_COUNT]].tolist()))
            if self._has_used_stale_words:  # Only this kind does not depend on the reference.
                findings = [finding for finding in findings if finding.kind == clock.STALE_GLOBAL]
            if not findings or self._findings.add(findings) < self.position:
                self.outdated_position = self.outdated_position or bounds.stop
                self._has_used_stale_words |= any(finding.kind != clock.SHIFT for finding in findings)
                break
        else:
            raise InconsistentClockError
        hit_count, edge_count = (
            int(state[clock.HIT_COUNT] - self.state[clock.HIT_COUNT]),
            state[records.EDGE_COUNT],
        )
        self.state, self.position = state, bounds.stop
        edges = records.Edges(edges.subtypes[:edge_count], edges.times_ns[:edge_count])
        return ResolvedBatch(batch, segments, hit_count, edges)
