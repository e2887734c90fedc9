"""Decodes a raw Timepix3 run whose bytes arrive in order, cut anywhere. Its state has a bounded size."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import numpy as np
import pyarrow as pa

from hitmill.kernels.timepix3 import clock, records
from hitmill.kernels.timepix3.decoder import HOST, MAX_ATTEMPTS, Findings, InconsistentClockError
from hitmill.kernels.timepix3.stages import HIT_DTYPES, HitColumns
from hitmill.kernels.timepix3.words import SLOT_BITS
from hitmill.readers.files import File, Upload
from hitmill.readers.formats.timepix3 import chips, tdc
from hitmill.readers.formats.timepix3.measurement import MeasurementPass, OutdatedClockError, RunContext
from hitmill.readers.formats.timepix3.word_file import WORD_BYTES
from hitmill.readers.hits import DecoderParametersError
from hitmill.readers.source import Block
from hitmill.schemas.errors import InputError
from hitmill.schemas.reading import RawSettings
from hitmill.schemas.streams import MAX_LOOK_AHEAD_BYTES

STREAM_NAME = "stream"
MAX_RECENT_EDGES = 2**13
"""This many edges are checked together for gaps. An eighth stays, to recognize a repeat on another chip."""
NO_EDGES = np.empty(0)
SLOT_NS = 16 * chips.TICK_NS * 2**SLOT_BITS


class RewindError(DecoderParametersError):
    """The look-ahead has ended or must be repeated. Pass all batches again, from the first."""


class _StreamPass(MeasurementPass):
    """A pass that reads each buffer as one file, and keeps its incomplete last chunk for the next."""

    def __init__(self, context: RunContext, findings: Findings) -> None:
        super().__init__(context, findings, stops_early=True)
        self._remainder, self._byte_count, self._decoded_bytes = b"", 0, 0

    def decode_bytes(self, data: pa.Buffer) -> Block:
        """Return the hits of the chunks that ``data`` completes."""
        with self._open_chunks(data) as file:
            (block,) = self.read_blocks(file, None)
        return block

    def scan_bytes(self, data: pa.Buffer) -> None:
        """Like ``decode_bytes``, but only follow the clock and collect the edges."""
        with self._open_chunks(data) as file:
            self.scan_file(file)

    def get_slot_time(self) -> float:
        """Return the start in ns of the latest time slot that has a hit."""
        return 16 * chips.TICK_NS * int(self._decoder.state[records.LATEST_HIT])

    def check_clock(self) -> None:
        """Raise InputError for what no later word can undo: a counter reset, or a time that is too large."""
        if self._decoder.state[clock.RESET_POSITION] != clock.UNSET:
            self.finish()
        chips.check_time_limit(16 * int(self._decoder.state[records.LATEST_HIT]))

    def finish(self) -> None:
        file = File(Upload(b"", name=STREAM_NAME))
        self._files, file.size = [file], self._byte_count
        if self._remainder:
            super()._report_truncation(file, self._byte_count - len(self._remainder))
        super().finish()
        self._files = []

    @contextmanager
    def _open_chunks(self, data: pa.Buffer) -> Iterator[File]:
        buffer = data
        if self._remainder:
            parts = [np.frombuffer(part, np.uint8) for part in (self._remainder, data)]
            buffer = pa.py_buffer(np.concatenate(parts, out=HOST.empty(sum(map(len, parts)), np.uint8)))
        self._decoded_bytes = buffer.size
        try:
            yield File(Upload(buffer, name=STREAM_NAME))
        finally:
            self._files, self._file_positions = [], []
        if self._decoder.state[records.STATUS] == records.TRUNCATED:
            self._decoder.position = int(self._decoder.state[records.CHUNK_POSITION])
        self._remainder = buffer[self._decoded_bytes :].to_pybytes()
        self._byte_count += data.size

    def _allocate_hits(self, count: int) -> HitColumns:
        """Arrow's pool would return the memory to the system between two batches."""
        return HitColumns(
            *HOST.empty_columns(count, dict(zip(HitColumns._fields, HIT_DTYPES, strict=True))).values()
        )

    def _report_truncation(self, file: File, start_byte: int) -> None:
        self._decoded_bytes = int(start_byte)

    def _raise_error(self, position: int, template: str) -> NoReturn:
        raise InputError(template.format(WORD_BYTES * position))


class RawStreamDecoder:
    """Reads the start of a run twice: first to infer its layout, TDC edge and clock, and then for its hits.

    Args:
        settings: How to decode.
        has_headers: Whether the words are in chunks, as in a ``.tpx3`` file.
        look_ahead_ns: The time that the hits of the first reading span.

    Attributes:
        is_settled: Whether the look-ahead has ended.
        warnings: Facts about the data. Complete after ``finish``.
    """

    def __init__(self, settings: RawSettings, has_headers: bool, look_ahead_ns: float) -> None:
        layout = "single" if settings.layout == "auto" else settings.layout
        self._context, self._findings = RunContext(settings, HOST, has_headers, layout), Findings()
        self._look_ahead_ns, self._pass_count = look_ahead_ns, 0
        self._first_time: float = np.inf
        self._edge_kind: str | None = None
        self._recent_edges = NO_EDGES
        self._gap_warning: str | None = None
        self.is_settled = False
        self.warnings: list[str] = []
        self._start_pass()

    def scan_bytes(self, data: pa.Buffer) -> None:
        """Take the next bytes of the look-ahead.

        Raises:
            RewindError: The look-ahead has ended, or a word has changed the times of earlier ones.
            InputError: The bytes are damaged.
        """
        try:
            if self._pass.get_slot_time() + 2 * SLOT_NS < self._first_time + self._look_ahead_ns < np.inf:
                self._pass.scan_bytes(data)
                latest_time = self._pass.get_slot_time()
            else:  # Near both ends of the look-ahead, the exact times of the hits are needed.
                times = self._pass.decode_bytes(data).columns["ToA"]
                first_time, latest_time = times[[0, -1]].tolist() if len(times) else (np.inf, -np.inf)
                self._first_time = min(self._first_time, first_time)
        except DecoderParametersError:
            self._start_pass()
            raise RewindError from None
        self._scanned_bytes += data.size
        has_enough_time = latest_time - self._first_time >= self._look_ahead_ns
        if has_enough_time or self._scanned_bytes >= MAX_LOOK_AHEAD_BYTES:
            self.end_look_ahead()

    def end_look_ahead(self) -> NoReturn:
        """Fix the parameters that the bytes so far imply, and raise ``RewindError``."""
        setting = self._context.settings.tdc
        if setting != "none":
            self._edge_kind = (
                tdc.select_edge_kind(setting, [self._pass.edges]) if setting == "auto" else setting
            )
        self.is_settled, self._pass_count = True, 0
        self._start_pass()
        self._context.has_decoded_hits = True  # A later change of the layout is then reported.
        raise RewindError

    def decode_bytes(self, data: pa.Buffer) -> tuple[dict[str, np.ndarray], tdc.Times | None]:
        """Decode the next bytes, after the look-ahead.

        Returns:
            The hits under the names of ``chips.get_raw_fields``, and the new TDC edges, ascending. The edges
            are None if the run has no ``tof``.

        Raises:
            InputError: The bytes are damaged, or contradict what the look-ahead implied.
        """
        try:
            columns = self._pass.decode_bytes(data).columns
        except OutdatedClockError:
            raise InputError(
                "a clock word shows that earlier hits have other times than the stream assumed. Raise "
                f"`look_ahead` (now {self._look_ahead_ns:g} ns) to include the first valid global time, "
                "or cluster the finished files."
            ) from None
        except DecoderParametersError:
            raise InputError(
                "a second chip appears after the look-ahead, which implied layout='single'. "
                "Set `layout` to quad or chips."
            ) from None
        self._pass.check_clock()
        chips.check_chips(self._context.layout, self._pass.get_chips())
        fields = chips.get_raw_fields(self._context.layout)
        return {field.name: columns[field.name] for field in fields}, self._pop_edges()

    def finish(self, drops_incomplete_chunk: bool) -> None:
        """Run the checks that need the whole run, and complete ``warnings``.

        Raises:
            InputError: The run ends inside a chunk, lacks the edges of ``tdc``, or may have a counter reset.
        """
        context = self._context
        if drops_incomplete_chunk:
            context.settings = context.settings.model_copy(update={"whole_chunks": True})
        self._pass.finish()
        tdc.select_edge_kind(context.settings.tdc, [self._pass.edges])
        self._check_edge_gaps()
        self.warnings = [*self._pass.warnings, *filter(None, [self._gap_warning])]

    def _start_pass(self) -> None:
        if self._pass_count >= MAX_ATTEMPTS:
            raise InputError(str(InconsistentClockError()))
        self._pass, self._pass_count = _StreamPass(self._context, self._findings), self._pass_count + 1
        self._scanned_bytes, self._first_time = 0, np.inf

    def _pop_edges(self) -> tdc.Times | None:
        collector, kind = self._pass.edges, self._edge_kind
        if self._context.settings.tdc == "auto":
            preferred_kinds = list(tdc.EDGE_SUBTYPES)[: list(tdc.EDGE_SUBTYPES).index(kind) if kind else None]
            if (new_kind := tdc.select_edge_kind("auto", [collector])) in preferred_kinds:
                raise InputError(
                    f"the first {new_kind} edge comes after the look-ahead, which implied "
                    f"tdc={kind or 'none'!r}. Set `tdc` to the kind of edge that `tof` is to count from."
                )
        times = collector.get_times(kind) if kind else None
        collector.discard_times()
        if times is None or not len(times):
            return times
        recent = self._recent_edges
        times = np.setdiff1d(times, recent[recent.searchsorted(times[0]) :], assume_unique=True)
        self._recent_edges = np.sort(np.concatenate([recent, times]), kind="stable")
        if len(self._recent_edges) > MAX_RECENT_EDGES:
            self._check_edge_gaps()
            self._recent_edges = self._recent_edges[-MAX_RECENT_EDGES // 8 :]
        return times

    def _check_edge_gaps(self) -> None:
        if self._edge_kind and not self._gap_warning:
            self._gap_warning = tdc.describe_missing_edges(self._edge_kind, self._recent_edges)
