"""One decoding pass over a measurement: the raw files that share a clock."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from hitmill.arrays import allocate_array
from hitmill.kernels.targets.base import Target
from hitmill.kernels.timepix3 import clock, records
from hitmill.kernels.timepix3.decoder import MAX_BATCH_WORDS, Findings, ResolvedBatch, WordDecoder
from hitmill.kernels.timepix3.stages import HIT_DTYPES, HitColumns, decode_hits
from hitmill.kernels.timepix3.words import SLOT_BITS
from hitmill.readers.files import File
from hitmill.readers.formats.timepix3 import chips, word_file
from hitmill.readers.formats.timepix3.tdc import EdgeCollector
from hitmill.readers.formats.timepix3.word_file import WORD_BYTES
from hitmill.readers.hits import DecoderParametersError
from hitmill.readers.source import Block
from hitmill.schemas.errors import InputError
from hitmill.schemas.reading import RawSettings

COLUMN_NAMES = ("module", "x", "y", "ToT", "ToA")
"""The name of each field of ``HitColumns``."""
STATUS_MESSAGES = {
    records.MISSING_HEADER: "expected a chunk header at byte {}; the file is damaged",
    records.FRAME_BASED: "the data at byte {} has frame-based pixels, which hitmill cannot decode; "
    "record in data-driven mode with ToA and ToT",
    records.UNKNOWN_WORD: "the word at byte {} is not a Timepix3 packet; the file is not a pymepix .raw file",
}
RESET_REMEDY = (
    "set `separate_files` if the reset lies between two files; otherwise first split the file at the reset, "
    "where a chunk starts with the bytes TPX3."
)


class OutdatedClockError(DecoderParametersError):
    """A later word has changed the times of earlier batches. A new pass has the corrected times."""


@dataclass
class RunContext:
    """What the measurements of one run share."""

    settings: RawSettings
    target: Target
    has_headers: bool
    layout: str
    """With the setting ``auto``: ``single`` until a header names a chip above 0, then ``quad``."""
    has_decoded_hits: bool = False


class MeasurementPass:
    """Reads the files of one measurement, in order.

    Args:
        findings: What earlier passes over the same files found. This pass adds to it.
        stops_early: Raise ``OutdatedClockError`` at once. Otherwise the pass goes on to twice the position
            of the first error, so that all repeated passes together take linear time.

    Attributes:
        edges: The TDC edges so far.
        warnings: Facts about the data. Complete after ``finish``.
    """

    def __init__(self, context: RunContext, findings: Findings, stops_early: bool) -> None:
        self._context, self._stops_early = context, stops_early
        self._decoder = WordDecoder(context.target, findings)
        self._files: list[File] = []
        self._file_positions: list[int] = []
        self.edges = EdgeCollector()
        self.warnings: list[str] = []

    def get_chips(self) -> list[int]:
        """Return the chip numbers of all headers so far."""
        return np.flatnonzero(
            self._decoder.state[records.FIRST_CHIP_FLAG : records.FIRST_GLOBAL_LOW]
        ).tolist()

    def scan_file(self, file: File) -> None:
        """Follow the clock and collect the edges of the next file, without decoding its hits."""
        for _ in self._resolve_batches(file, word_file.SCAN_WORDS):
            pass

    def read_blocks(self, file: File, row_count: int | None) -> Iterator[Block]:
        """Yield the hits of the next file, in at least one block.

        Args:
            row_count: The approximate maximum of a block; None for a single block.

        Raises:
            InputError: The file is damaged.
            DecoderParametersError: Earlier blocks of the run are wrong.
        """
        context, settings, target = self._context, self._context.settings, self._context.target
        hits, hit_count, unread_count = self._allocate_hits(0), 0, file.size // WORD_BYTES
        for batch in self._resolve_batches(file, row_count or MAX_BATCH_WORDS):
            if hit_count + batch.hit_count > len(hits.x):
                if hit_count:
                    yield _make_block(hits, hit_count, 1 - WORD_BYTES * unread_count / file.size)
                capacity = max(batch.hit_count, min(row_count or unread_count, unread_count))
                hits, hit_count = self._allocate_hits(capacity), 0
            if batch.hit_count:
                placements = chips.compute_placements(context.layout, settings.chip_gap, settings.flip_y)
                rows = HitColumns(*[column[hit_count:] for column in hits])
                decode_hits(target, batch.words, batch.segments, placements.ravel(), rows)
                hit_count, context.has_decoded_hits = hit_count + batch.hit_count, True
            unread_count -= len(batch.words.words)
        yield _make_block(hits, hit_count, 1.0)

    def finish(self) -> None:
        """Check the clock after the last file, and complete ``warnings``.

        Raises:
            OutdatedClockError: The pass must be repeated.
            InputError: The counter was reset after the first hit, or may have been, or a time is too large.
        """
        if self._decoder.outdated_position is not None:
            raise OutdatedClockError
        state, settings = self._decoder.state, self._context.settings
        if state[clock.RESET_POSITION] != clock.UNSET:
            self._raise_error(
                state[clock.RESET_POSITION],
                "the global time at byte {} is earlier than the data before it: the counter was reset, so "
                "hits from before and after the reset would be merged. To keep them apart, " + RESET_REMEDY,
            )
        if state[clock.UNCONFIRMED_COUNT] and not settings.allow_pauses:
            self._raise_error(
                state[clock.UNCONFIRMED_POSITION],
                "the time steps back by seconds at byte {}, and no later global time tells a pause from a "
                "counter reset. For a pause, set `allow_pauses`. For a reset, " + RESET_REMEDY,
            )
        name = self._files[0].name
        with self._files[-1].add_error_context():
            chips.check_time_limit(16 * (int(state[records.LATEST_HIT]) + 2**SLOT_BITS))
        if state[records.EARLIEST_HIT] < -clock.CHIP_TOLERANCE:
            self.warnings.append(f"{name}: the first hits precede a counter reset, and have negative times")
        if state[records.INVALID_EDGE_COUNT] and settings.tdc != "none":
            count = state[records.INVALID_EDGE_COUNT]
            self.warnings.append(f"{name}: TDC words skipped because their fine time is invalid: {count}")

    def _allocate_hits(self, count: int) -> HitColumns:
        target = self._context.target
        allocate = target.empty if target.on_gpu else allocate_array
        return HitColumns(*[allocate(count, dtype) for dtype in HIT_DTYPES])

    def _resolve_batches(self, file: File, gpu_batch_words: int) -> Iterator[ResolvedBatch]:
        context, decoder = self._context, self._decoder
        start_byte = 0 if context.has_headers else _get_preamble_size(file)
        self._files.append(file)
        self._file_positions.append(decoder.position - start_byte // WORD_BYTES)
        decoder.start_file((file.size - start_byte) // WORD_BYTES, context.has_headers)
        batch_words = word_file.CACHE_WORDS
        if context.target.on_gpu:  # Equal lengths, because a short last batch would cost as many waits.
            batch_count = file.size // WORD_BYTES // min(gpu_batch_words, MAX_BATCH_WORDS) + 1
            batch_words = file.size // WORD_BYTES // batch_count + 1
        for words in word_file.read_word_batches(file, start_byte, context.target, batch_words):
            batch = decoder.resolve_batch(words)
            status = decoder.state[records.STATUS]
            if status in STATUS_MESSAGES:
                self._raise_error(decoder.state[records.CHUNK_POSITION], STATUS_MESSAGES[status])
            outdated = decoder.outdated_position
            if outdated is not None and (self._stops_early or decoder.position >= 2 * outdated):
                raise OutdatedClockError
            self._update_layout()
            self.edges.add_edges(batch.edges)
            yield batch
            if status == records.TRUNCATED:
                chunk_index = decoder.state[records.CHUNK_POSITION] - self._file_positions[-1]
                self._report_truncation(file, WORD_BYTES * chunk_index)
                return
        if file.size % WORD_BYTES:
            self._report_truncation(file, file.size - file.size % WORD_BYTES)

    def _update_layout(self) -> None:
        context = self._context
        is_multi_chip = self._decoder.state[records.CHIP_LIMIT] > 1
        if is_multi_chip and context.layout == "single" and context.settings.layout == "auto":
            context.layout = "quad"
            if context.has_decoded_hits:
                raise DecoderParametersError

    def _report_truncation(self, file: File, start_byte: int) -> None:
        unit = "chunk" if self._context.has_headers else "word"
        problem = f"the file ends at byte {file.size}, inside the {unit} that starts at byte {start_byte}"
        if not self._context.settings.whole_chunks:
            raise InputError(f"{problem}. Set `whole_chunks` to read the data before that {unit}.")
        self.warnings.append(f"{file.name}: {problem}; that {unit} was dropped")

    def _raise_error(self, position: int, template: str) -> NoReturn:
        """Raise InputError for the file that holds ``position``, with its byte offset in ``template``."""
        index = bisect_right(self._file_positions, position) - 1
        with self._files[index].add_error_context():
            raise InputError(template.format(WORD_BYTES * (position - self._file_positions[index])))


def _get_preamble_size(file: File) -> int:
    """Return 8 if a file without headers starts with a Unix time in ns (2006 to 2043), else 0."""
    return WORD_BYTES if file.size >= WORD_BYTES and file.head[WORD_BYTES - 1] >> 4 == 1 else 0


def _make_block(hits: HitColumns, hit_count: int, progress: float) -> Block:
    return Block(
        {name: column[:hit_count] for name, column in zip(COLUMN_NAMES, hits, strict=True)}, progress
    )
