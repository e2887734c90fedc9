"""Reads the batches of a stream in order: tables, or the next bytes of a raw run."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hitmill.kernels.timepix3.decoder import HOST
from hitmill.readers.dataset import read_next_table
from hitmill.readers.files import File, Upload, open_files
from hitmill.readers.formats.timepix3.chips import get_raw_settings
from hitmill.readers.formats.timepix3.stream import RawStreamDecoder
from hitmill.readers.hits import Hits
from hitmill.readers.normalization import Normalizer
from hitmill.schemas.errors import InputError
from hitmill.schemas.formats import FORMATS, get_format
from hitmill.schemas.settings import parse_settings

RAW_BLOCK_BYTES = 2**21
"""A larger batch of raw bytes is decoded in blocks of this size."""
MAX_WARNING_COUNT = 100
CHUNK_MAGIC = b"TPX3"
WORD_FORMATS = ("tpx3", "raw")
"""The formats whose bytes may be cut anywhere."""
MEMORY_FORMAT = "memory"


class StreamBlock(NamedTuple):
    """The next hits of a stream, and the TDC edges that came with them."""

    hits: Hits
    edges: NDArray[np.float64] | None = None
    """None if the stream has no ``tof`` from edges."""


class StreamReader:
    """Converts batches to blocks with equal columns and consecutive row numbers.

    A raw run is read twice at first. While ``needs_batches`` is true, the caller must keep all batches. When
    a method raises ``RewindError``, it must pass them again, from the first.

    Args:
        raw_settings: ``detector`` and that detector's settings, not yet validated.
        look_ahead_ns: See ``StreamOptions.look_ahead``.

    Attributes:
        format_name: The format of the first batch, or ``MEMORY_FORMAT``. None before that batch.
    """

    def __init__(self, raw_settings: Mapping[str, Any], look_ahead_ns: float) -> None:
        self.raw_settings, self._look_ahead_ns = raw_settings, look_ahead_ns
        self._normalizer = Normalizer({})
        self._decoder: RawStreamDecoder | None = None
        self.format_name: str | None = None
        self._table_count = 0
        self._first_columns: tuple[dict[str, str], dict[str, str], dict[str, np.dtype[Any]]] | None = None
        self._unused_columns: list[str] = []
        self._warnings: list[str] = []

    @property
    def is_raw(self) -> bool:
        """Whether the batches so far were the bytes of a raw run."""
        return self._decoder is not None

    @property
    def needs_batches(self) -> bool:
        """Whether the look-ahead of a raw run is in progress."""
        return self._decoder is not None and not self._decoder.is_settled

    def read_batch(self, batch: Any, name: str) -> Iterator[StreamBlock]:
        """Yield the blocks of the next batch. They share no memory with it.

        Args:
            batch: Any input of ``hitmill.cluster``, an upload, or bytes.
            name: The name of a batch of bytes in messages.

        Raises:
            InputError: The batch or a setting is invalid, or the batch does not continue the earlier ones.
            RewindError: See the class.
        """
        if isinstance(batch, bytes | bytearray | memoryview | pa.Buffer):
            batch = Upload(pa.py_buffer(batch), name=name)
        format_name = self.raw_settings.get("format")
        files = open_files(batch, format_name if isinstance(format_name, str) else None)
        if files is None:
            self.set_format(MEMORY_FORMAT)
            with File(Upload(b"", name=name)).add_error_context():
                yield StreamBlock(self._read_table(batch, must_copy=True))
        for file in files or ():
            if file.size:
                yield from self._read_file(file)

    def finish(self, drops_incomplete_chunk: bool = False) -> StreamBlock | None:
        """Run the checks that need the whole run, and complete the ``warnings`` of all blocks.

        Returns:
            A block without hits if there has been no block yet.

        Raises:
            InputError, RewindError: As for ``read_batch``.
        """
        if not self.format_name and isinstance(format_name := self.raw_settings.get("format"), str):
            self.set_format(get_format(format_name).name)
        block = None
        if self._decoder:
            if self.needs_batches:
                self._decoder.end_look_ahead()
            block = None if self._table_count else self._decode_bytes(self._decoder, pa.py_buffer(b""))
            self._decoder.finish(drops_incomplete_chunk)
            self._warnings += self._decoder.warnings
        elif not self._table_count:
            block = StreamBlock(self._read_table(File(Upload(b"[]", "json"))))
        return block

    def set_format(self, format_name: str) -> None:
        """Declare the format of the next batch. The first call decides between raw bytes and tables.

        Raises:
            InputError: A stream cannot have this format, or not after the earlier one. A setting is invalid.
        """
        is_words = format_name in WORD_FORMATS
        if self.format_name and is_words != self.is_raw:
            raise InputError("A stream is either tables or the bytes of one raw run, but this one has both.")
        if format_name in FORMATS and FORMATS[format_name].is_raw and not is_words:
            raise InputError(
                f"A stream cannot continue a {format_name} file in another batch. Send the tables of "
                "`hitmill.read`, or cluster the finished files."
            )
        if self.format_name:
            return
        self.format_name = format_name
        settings = parse_settings(self._get_settings())
        for name in ("separate_files", "file_role", "peaks"):
            if getattr(settings, name, None):
                raise InputError(f"A stream has no setting {name!r}. Cluster the finished files instead.")
        if is_words:
            has_headers = format_name == "tpx3"
            self._decoder = RawStreamDecoder(get_raw_settings(settings), has_headers, self._look_ahead_ns)

    def create_source(
        self, columns: dict[str, Any], names: dict[str, str], layout: str | None, units: dict[str, str]
    ) -> Hits:
        """Return hits with these fields. They share the settings, text ids and warnings of all blocks."""
        return Hits(
            parse_settings(self._get_settings()),
            columns,
            names,
            unused_columns=self._unused_columns,
            warnings=self._warnings,
            categories=self._normalizer.categories,
            layout=layout,
            units=units,
        )

    def _get_settings(self) -> dict[str, Any]:
        default = FORMATS[self.format_name].default_detector if self.format_name in FORMATS else "pixel"
        return {**self.raw_settings, "detector": self.raw_settings.get("detector") or default}

    def _read_file(self, file: File) -> Iterator[StreamBlock]:
        if not self._decoder:
            is_cut_header = not self.format_name and file.size < 8 and CHUNK_MAGIC.startswith(file.head[:4])
            self.set_format("tpx3" if is_cut_header else file.format.name)
        if (decoder := self._decoder) is None:
            with file.add_error_context():
                yield StreamBlock(self._read_table(file, must_copy=True))
            return
        with file.add_error_context(), file.open() as stream:
            for start in range(0, file.size, RAW_BLOCK_BYTES):
                data = stream.read_buffer(min(RAW_BLOCK_BYTES, file.size - start))
                if decoder.is_settled:
                    yield self._decode_bytes(decoder, data)
                else:
                    decoder.scan_bytes(data)

    def _decode_bytes(self, decoder: RawStreamDecoder, data: pa.Buffer) -> StreamBlock:
        columns, edges = decoder.decode_bytes(data)
        return StreamBlock(self._read_table(columns), edges)

    def _read_table(self, source: Any, must_copy: bool = False) -> Hits:
        hits = read_next_table(source, self._get_settings(), self._normalizer, self._table_count)
        self._table_count += 1
        if len(hits):
            hits.columns = self._convert_columns(hits, must_copy)
        self._unused_columns[:] = dict.fromkeys(self._unused_columns + hits.unused_columns)
        self._warnings[:] = list(dict.fromkeys(self._warnings + hits.warnings))[:MAX_WARNING_COUNT]
        return replace(hits, unused_columns=self._unused_columns, warnings=self._warnings)

    def _convert_columns(self, hits: Hits, must_copy: bool) -> dict[str, NDArray[Any]]:
        """Return the columns on the host, in the types of the first hits."""
        columns = {role: HOST.upload(values) for role, values in hits.columns.items()}
        described = (hits.names, dict(hits.units), {role: values.dtype for role, values in columns.items()})
        self._first_columns = names, units, dtypes = self._first_columns or described
        if (hits.names, hits.units, columns.keys()) != (names, units, dtypes.keys()):
            raise InputError(
                f"it has the columns {', '.join(hits.names.values())}, but the first batch has "
                f"{', '.join(names.values())}; all batches need the same columns and units"
            )
        for role, dtype in dtypes.items():
            values = columns[role]
            if must_copy or values.dtype != dtype:
                columns[role] = converted = HOST.empty(len(values), dtype)
                with np.errstate(all="ignore"):
                    converted[:] = values
                    if values.dtype != dtype and not _are_equal(converted, values):
                        raise InputError(
                            f"column {names.get(role, role)!r} has {values.dtype} values that do not fit the "
                            f"{dtype} of the first batch; give it one type in all batches"
                        )
        return columns


def _are_equal(converted: NDArray[Any], values: NDArray[Any]) -> bool:
    """The comparison rounds a large integer to a float, and the round trip wraps a negative one."""
    is_same_value = np.array_equal(converted, values, equal_nan=True)
    return is_same_value and np.array_equal(converted.astype(values.dtype), values, equal_nan=True)
