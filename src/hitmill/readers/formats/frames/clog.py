"""Pixet's cluster log: a line ``Frame N (start, length s)``, then its pixels as ``[x, y, value]``.

A Timepix3 log adds each pixel's time in ns since the start of its frame. The log's grouping of pixels into
lines is ignored, because hitmill clusters them again.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from hitmill.readers.files import File, ReadRequest
from hitmill.readers.formats.frames.images import FRAME_FIELDS
from hitmill.readers.formats.frames.tokens import (
    Indices,
    NumberParser,
    Tokens,
    match_strings,
    read_text_chunks,
)
from hitmill.readers.source import Block, Field, Fields, Source

PIXEL_FIELDS = (*FRAME_FIELDS[1:], Field("ToA", "float"))
MIN_PIXEL_WIDTH = 3


def read_clog(files: list[File], request: ReadRequest) -> Iterator[Source]:
    """Yield the hits of each cluster log. Frame N is event N.

    Raises:
        InputError: A line is malformed, or frame numbers do not ascend and ``separate_files`` is not set.
    """
    reader = _LogReader(request)
    for file in files:
        first_pixel = _find_first_pixel(file)
        # After ", " as the separator, a comma without a space is a decimal mark.
        separator = b", " if b", " in first_pixel else b","
        fields = PIXEL_FIELDS[: max(len(first_pixel.replace(separator, b" ").split()), MIN_PIXEL_WIDTH)]
        yield Source((FRAME_FIELDS[0], *fields), partial(reader.read_blocks, file, fields, separator))


def _find_first_pixel(file: File) -> bytes:
    with closing(read_text_chunks(file)) as chunks:
        matches = (re.search(rb"\[([^][]*)", text) for text, _ in chunks)
        return next((match[1] for match in matches if match), b"")


class _LogReader:
    """Follows the frame numbers through the files of a run."""

    def __init__(self, request: ReadRequest) -> None:
        self._settings = request.settings
        self._last_frame = -1

    def read_blocks(
        self, file: File, fields: Fields, separator: bytes, names: Sequence[str], batch_rows: int | None
    ) -> Iterator[Block]:
        """Yield the hits of each chunk of ``file``, cut where an appended measurement starts."""
        parser = NumberParser(" ", self._settings.decimal)
        first_line, has_frame = 0, False
        if self._settings.separate_files:
            self._last_frame = -1
        for text, progress in read_text_chunks(file):
            tokens = Tokens(text.replace(separator, b" " * len(separator)), b"[]", first_line)
            is_frame_line = tokens.mark_lines("F")
            frame_lines = np.flatnonzero(is_frame_line)
            frames = np.append(self._last_frame, _parse_frame_numbers(tokens, frame_lines, parser))
            pixels = _find_pixels(tokens, is_frame_line, len(fields))
            # For each frame line, the number of pixels before it.
            frame_starts = np.searchsorted(pixels, tokens.line_offsets[frame_lines])
            pixel_counts = np.diff(frame_starts, prepend=0, append=len(pixels))
            if pixel_counts[0] and not has_frame:
                tokens.raise_error_at(
                    tokens.starts[pixels[0]], "expected a line 'Frame N' before the first pixel"
                )
            restarts = np.flatnonzero(np.diff(frames) <= 0)
            if len(restarts) and not self._settings.separate_files:
                tokens.raise_error(
                    frame_lines[restarts[0]],
                    f"it follows frame {frames[restarts[0]]}, so two measurements would be merged. "
                    "Set `separate_files` to keep them apart.",
                )
            columns = {"event": np.repeat(frames, pixel_counts)}
            for index, field in enumerate(fields):
                if field.name in names:
                    columns[field.name] = parser.parse_tokens(tokens, pixels + index, field.name)
            for index, (start, stop) in enumerate(pairwise([0, *frame_starts[restarts], len(pixels)])):
                part = {name: values[start:stop] for name, values in columns.items()}
                yield Block(part, progress, starts_measurement=index > 0)
            self._last_frame, has_frame = frames[-1], has_frame or len(frame_lines) > 0
            first_line += len(is_frame_line)


def _parse_frame_numbers(tokens: Tokens, frame_lines: Indices, parser: NumberParser) -> Indices:
    offsets = tokens.line_offsets[frame_lines]
    is_valid = tokens.line_lengths[frame_lines] > 1
    if is_valid.all():
        is_valid = match_strings(tokens.get_strings(offsets), "^Frame$")
        is_valid &= match_strings(tokens.get_strings(offsets + 1), r"^\d{1,15}$")
    if not is_valid.all():
        tokens.raise_error(frame_lines[is_valid.argmin()], "expected 'Frame N (start, length s)'")
    return parser.parse_tokens(tokens, offsets + 1, "event")


def _find_pixels(tokens: Tokens, is_frame_line: NDArray[np.bool_], width: int) -> Indices:
    """Return the index of each pixel's first token. Each pair of brackets must enclose ``width`` tokens."""
    indices = np.flatnonzero(~np.repeat(is_frame_line, tokens.line_lengths))
    opens, closes = (np.flatnonzero(tokens.characters == bracket) for bracket in b"[]")
    firsts, lasts = indices[::width], indices[width - 1 :: width]
    # In a valid chunk, these offsets ascend when they are interleaved.
    bounds = [opens, tokens.starts[firsts], tokens.stops[lasts], closes]
    count = min(map(len, bounds))
    is_descending = np.diff(np.stack([offsets[:count] for offsets in bounds], axis=1).ravel()) < 0
    problem = f"expected pixels of {width} numbers each, as in [x, y, value]; the file may be truncated"
    if is_descending.any():
        count = (int(is_descending.argmax()) + 1) // len(bounds)
    if unmatched := [offsets[count] for offsets in bounds if len(offsets) > count]:
        tokens.raise_error_at(min(unmatched), problem)
    return firsts
