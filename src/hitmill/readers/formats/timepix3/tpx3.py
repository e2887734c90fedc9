"""Raw Timepix3 words: ``.tpx3`` from ASI's cameras and the SPIDR board, and pymepix's ``.raw``.

The decoder needs facts that only later words give: the chip layout, the clock's origin, and the TDC edges for
``tof``. A whole read decodes once, and again only if such a word contradicts an earlier batch. A batched read
first scans the run, unless the caller accepts the edges at the end (``ReadRequest.on_edges``).
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hitmill.kernels.timepix3.decoder import HOST, MAX_ATTEMPTS, Findings, InconsistentClockError
from hitmill.readers.files import File, ReadRequest
from hitmill.readers.formats.timepix3 import chips, tdc
from hitmill.readers.formats.timepix3.measurement import MeasurementPass, OutdatedClockError, RunContext
from hitmill.readers.formats.timepix3.word_file import WORD_BYTES
from hitmill.readers.hits import DecoderParametersError
from hitmill.readers.source import Block, Source


class _ScannedMeasurement(NamedTuple):
    findings: Findings
    final_pass: MeasurementPass
    file_blocks: list[list[Block]]
    """The hits of each file, if they were kept."""


def read_tpx3(files: list[File], request: ReadRequest) -> Iterator[Source]:
    """Yield the hits of each ``.tpx3`` file of a run. With a GPU target, the columns are on that device.

    Raises:
        InputError: A file is damaged or truncated, or the clock was reset after the first hit.
        DecoderParametersError: Only with ``request.on_edges``: the blocks so far are wrong.
    """
    return _read_run(files, request, has_headers=True)


def read_raw(files: list[File], request: ReadRequest) -> Iterator[Source]:
    """Like ``read_tpx3``, for files that hold the words of one chip without chunk headers."""
    return _read_run(files, request, has_headers=False)


def _read_run(files: list[File], request: ReadRequest, has_headers: bool) -> Iterator[Source]:
    settings = chips.get_raw_settings(request.settings)
    target = request.target if request.target is not None and request.target.on_gpu else HOST
    context = RunContext(
        settings, target, has_headers, "single" if settings.layout == "auto" else settings.layout
    )
    fields = chips.get_raw_fields(context.layout)
    measurements = [[file] for file in files] if request.settings.separate_files else [files]

    if request.on_edges:
        passes = [MeasurementPass(context, Findings(), stops_early=True) for _ in measurements]
        for current_pass, members in zip(passes, measurements, strict=True):
            for file in members:
                yield Source(fields, partial(_read_blocks, current_pass, file))
            current_pass.finish()
        request.on_edges(*_finish_run(context, passes, files[0], request))
        return

    row_count = request.batch_rows
    keeps_hits = not row_count or sum(file.size for file in files) <= WORD_BYTES * row_count
    try:
        scans = [_scan_measurement(context, members, keeps_hits) for members in measurements]
    except DecoderParametersError:  # The layout has changed, which happens at most once.
        scans = [_scan_measurement(context, members, keeps_hits) for members in measurements]
    edges = _finish_run(context, [scan.final_pass for scan in scans], files[0], request)
    for scan, members in zip(scans, measurements, strict=True):
        if keeps_hits:
            while scan.file_blocks:
                yield Source(fields, partial(_iterate_blocks, scan.file_blocks.pop(0)), *edges)
        else:
            current_pass = MeasurementPass(context, scan.findings, stops_early=True)
            for file in members:
                yield Source(fields, partial(_read_blocks, current_pass, file), *edges)


def _read_blocks(
    current_pass: MeasurementPass, file: File, names: Sequence[str], row_count: int | None
) -> Iterator[Block]:
    return current_pass.read_blocks(file, row_count)


def _iterate_blocks(blocks: list[Block], names: Sequence[str], row_count: int | None) -> Iterator[Block]:
    return iter(blocks)


def _scan_measurement(context: RunContext, files: list[File], keeps_hits: bool) -> _ScannedMeasurement:
    """Repeat a pass over ``files`` until no word contradicts an earlier batch."""
    findings = Findings()
    for _ in range(MAX_ATTEMPTS):
        current_pass, file_blocks = MeasurementPass(context, findings, stops_early=False), []
        with suppress(OutdatedClockError):
            for file in files:
                with file.add_error_context():
                    if keeps_hits:
                        file_blocks.append(list(current_pass.read_blocks(file, None)))
                    else:
                        current_pass.scan_file(file)
            current_pass.finish()
            return _ScannedMeasurement(findings, current_pass, file_blocks)
    raise InconsistentClockError


def _finish_run(
    context: RunContext, passes: list[MeasurementPass], first_file: File, request: ReadRequest
) -> tuple[tdc.Times | None, NDArray[np.int64] | None]:
    """Check the chips, report the warnings, and return the run's TDC edges and their events."""
    with first_file.add_error_context():
        chips.check_chips(context.layout, {chip for each_pass in passes for chip in each_pass.get_chips()})
        kind = tdc.select_edge_kind(context.settings.tdc, [each_pass.edges for each_pass in passes])
    request.warnings.extend(warning for each_pass in passes for warning in each_pass.warnings)
    if kind is None:
        return None, None
    times = [each_pass.edges.get_times(kind) for each_pass in passes]
    request.warnings.extend(filter(None, map(partial(tdc.describe_missing_edges, kind), times)))
    if not request.settings.separate_files:
        return times[0], None
    return np.concatenate(times), np.repeat(np.arange(len(times)), list(map(len, times)))
