"""Splits text into lines and tokens with array operations, and parses the selected tokens with Arrow."""

import codecs
from collections.abc import Generator
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hitmill.arrays import Array, ColumnLocation, to_array, to_arrow
from hitmill.readers.files import File
from hitmill.readers.formats.csv_numbers import detect_decimal_mark, normalize_decimals
from hitmill.readers.formats.text_stream import TextStream
from hitmill.schemas.errors import InputError

CHUNK_BYTES = 2**19
"""The token arrays of a chunk are about 8 times its size, and should stay in the cache."""
MAX_LINE_BYTES = 2**24

type Indices = NDArray[np.int64]


def read_text_chunks(file: File) -> Generator[tuple[bytes, float]]:
    """Yield chunks of whole lines that all end with a line feed, and the fraction of ``file`` that was read.

    Raises:
        InputError: The file is binary, or a line exceeds ``MAX_LINE_BYTES``.
    """
    with TextStream(file) as stream:
        remainder = stream.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
        while True:
            data = stream.read(max(CHUNK_BYTES, len(remainder)))
            text = remainder + (data or b"\n")
            if b"\0" in text:
                raise InputError("expected text, but found binary data; save the frames in an ASCII format")
            # A carriage return at the very end may be half of a line ending.
            end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
            text, remainder = text[:end], text[end:]
            if len(remainder) > MAX_LINE_BYTES:
                raise InputError(f"a line is longer than the limit of {MAX_LINE_BYTES} bytes")
            if b"\r" in text:
                text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if text:
                yield text, stream.progress
            if not data:
                return


def match_strings(strings: pa.Array, pattern: str) -> NDArray[np.bool_]:
    """Return for each of ``strings`` whether the regular expression ``pattern`` occurs in it."""
    matches = pc.match_substring_regex(strings, pattern).cast(pa.uint8())
    return to_array(matches, "integer", ColumnLocation("")).astype(np.bool_)


class Tokens:
    """The tokens of a chunk: runs of bytes that are neither white space nor one of ``separators``.

    Args:
        text: Whole lines.
        first_line: The number of lines before ``text``, for messages.

    Attributes:
        characters: ``text`` as an array.
        has_commas: Whether a token has a comma.
        starts: The offset of each token.
        stops: The offset after each token.
        line_offsets: The index of each line's first token, and the token count.
        line_lengths: The number of tokens in each line.
    """

    def __init__(self, text: bytes, separators: bytes, first_line: int) -> None:
        self._text, self._first_line = text, first_line
        self.has_commas = b"," in text and b"," not in separators
        self.characters = np.frombuffer(text, np.uint8)
        is_token = np.zeros(len(text) + 1, np.bool_)
        np.greater(self.characters, ord(" "), out=is_token[1:])
        for separator in separators:
            if separator in text:
                is_token[1:] &= self.characters != separator
        self._bounds = np.flatnonzero(is_token[1:] != is_token[:-1])
        self.starts, self.stops = self._bounds[::2], self._bounds[1::2]
        self._line_ends = np.flatnonzero(self.characters == ord("\n"))
        self.line_offsets = np.append(0, np.searchsorted(self._bounds, self._line_ends, "right") // 2)
        self.line_lengths = np.diff(self.line_offsets)

    def mark_lines(self, character: str) -> NDArray[np.bool_]:
        """Return for each line whether its first token starts with ``character``."""
        is_marked = self.line_lengths > 0
        is_marked[is_marked] = self.characters[self.starts[self.line_offsets[:-1][is_marked]]] == ord(
            character
        )
        return is_marked

    def get_strings(self, indices: Indices) -> pa.Array:
        """Return the tokens at ``indices`` as a binary array."""
        # The gaps between tokens are the odd elements of this array.
        buffers = [None, pa.py_buffer(self._bounds), pa.py_buffer(self._text)]
        if not len(indices):
            return pa.nulls(0, pa.large_binary())
        return pa.Array.from_buffers(pa.large_binary(), len(self._bounds) - 1, buffers).take(
            to_arrow(2 * indices)
        )

    def raise_error(self, line: int, problem: str) -> NoReturn:
        """Raise InputError for line ``line`` of this chunk."""
        start = self._line_ends[line - 1] + 1 if line else 0
        content = self._text[start : self._line_ends[line]].decode(errors="replace")
        raise InputError(f"line {self._first_line + line + 1} ({content[:60]!r}): {problem}")

    def raise_error_at(self, offset: int, problem: str) -> NoReturn:
        """Raise InputError for the line that holds the byte at ``offset`` of this chunk."""
        self.raise_error(int(np.searchsorted(self._line_ends, offset)), problem)


class NumberParser:
    """Parses the tokens of one file, with the decimal marks that a text table may have.

    Args:
        delimiter: The delimiter of the file's values.
        decimal: The setting ``decimal``.
    """

    def __init__(self, delimiter: str, decimal: str | None) -> None:
        self._delimiter, self._decimal = delimiter, decimal

    def parse_tokens(self, tokens: Tokens, indices: Indices, name: str) -> Array:
        """Return the tokens at ``indices`` of the column ``name``: int64 if all are whole, else float64.

        Raises:
            InputError: A token is not a number, or its decimal mark is ambiguous.
        """
        strings = tokens.get_strings(indices)
        try:
            values = self._parse_floats(strings, name, tokens.has_commas)
        except pa.ArrowInvalid:
            index = indices[self._find_invalid(strings, name)]
            token = bytes(tokens.characters[tokens.starts[index] : tokens.stops[index]])
            tokens.raise_error_at(
                tokens.starts[index], f"{token[:30].decode(errors='replace')!r} is not a number"
            )
        is_whole = (np.abs(values) < 2**53).all() and (np.rint(values) == values).all()
        return values.astype(np.int64) if is_whole else values

    def _parse_floats(self, strings: pa.Array, name: str, has_commas: bool) -> Array:
        if self._delimiter == ";" or self._decimal == "," or has_commas:
            strings = pa.chunked_array([strings.cast(pa.large_string())])
            self._decimal = self._decimal or detect_decimal_mark({name: strings}, self._delimiter, 0)
            strings = normalize_decimals(strings, self._decimal or ".")
        return to_array(strings.cast(pa.float64()), "number", ColumnLocation(name))

    def _find_invalid(self, strings: pa.Array, name: str) -> int:
        """Bisect for the first string that is not a number. Arrow's error does not give its index."""
        low, high = 0, len(strings)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                self._parse_floats(strings[low:middle], name, has_commas=True)
                low = middle
            except pa.ArrowInvalid:
                high = middle
        return low
