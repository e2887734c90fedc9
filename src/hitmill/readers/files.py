"""Files and uploads: their format, their size limits, and the interface of a format's reader."""

import codecs
import os
import stat
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, NoReturn, TypeGuard

import pyarrow as pa

from hitmill.readers.hits import DecoderParametersError, OnEdges
from hitmill.readers.source import Fields, Source
from hitmill.schemas.columns import ColumnMappingError, escape_text
from hitmill.schemas.errors import HitmillError, InputError
from hitmill.schemas.formats import (
    Format,
    detect_format,
    get_format,
    get_format_by_path,
    get_format_by_signature,
)
from hitmill.schemas.reading import ReadSettings

HEAD_BYTES = 4096
GIB = 2**30
UNPACKED_FLOOR, UNPACKED_RATIO, UNPACKED_CEILING = GIB, 100, 32 * GIB
"""An upload may unpack to the floor plus the ratio times its size, up to the ceiling."""

Purpose = Literal["cluster", "read", "count"]
"""``cluster`` keeps an optional time only under a time window, and ``read`` always keeps it. ``count`` needs
only the position of each hit."""


@dataclass(frozen=True)
class Upload:
    """Untrusted bytes. They are read like a file, within size limits, and cannot refer to another file."""

    data: pa.Buffer | bytes | Path
    format: str | None = None
    name: str = "upload"


@dataclass(frozen=True)
class ReadRequest:
    """What the caller asks of a format's reader."""

    has_required_columns: Callable[[Fields], bool] = bool
    """Tells the requested table from other tables, and a header from title lines."""
    settings: ReadSettings = field(default_factory=ReadSettings)
    batch_rows: int | None = None
    """None if the caller reads the whole input at once."""
    purpose: Purpose = "read"
    target: Any = None
    """The ``Target`` that clusters the hits, or None. A reader may decode on it and return its arrays."""
    on_edges: OnEdges | None = None
    """See ``open_batches``."""
    warnings: list[str] = field(default_factory=list)
    """A reader appends facts about the data to this list, which is ``Hits.warnings``."""

    def select_table(self, tables: Mapping[str, Callable[[], Fields]]) -> str:
        """Select a table of a file that can hold several.

        Args:
            tables: For each table's name, a function that returns its fields.

        Returns:
            The setting ``table``, else the table called Hits, else the only one with the required columns.

        Raises:
            InputError: No table or several tables qualify.
        """
        listing = ", ".join(map(repr, list(tables)[:30])) or "none"
        if self.settings.table is not None:
            if (name := self.settings.table.strip("/")) not in tables:
                raise InputError(f"there is no table {name!r:.60}; the file has {listing}")
            return name
        if not tables:
            raise InputError("the file has no table with named columns")
        candidates = (
            [name for name in tables if name.lower() == "hits"]
            or [name for name in tables if name.lower().endswith("/hits")]
            or [name for name, get_fields in tables.items() if self.has_required_columns(get_fields())]
            or list(tables)
        )
        if len(candidates) > 1:
            raise InputError(f"the file has the tables {listing}; select one with the setting `table`")
        return candidates[0]


class File:
    """A path or an upload.

    Args:
        source: The path or upload.
        format: The name of the format, which overrides the signature and the extension.

    Raises:
        InputError: The file cannot be opened.
    """

    def __init__(self, source: "str | os.PathLike[str] | Upload", format: str | None = None) -> None:
        self.is_upload = isinstance(source, Upload)
        self.name = escape_text(source.name if isinstance(source, Upload) else str(source))
        self._stated_format = format or (source.format if isinstance(source, Upload) else None)
        data = source.data if isinstance(source, Upload) else expand_user(source)
        if isinstance(data, Path):
            with self.add_error_context(), data.open("rb", buffering=0) as stream:
                status = os.fstat(stream.fileno())
                if stat.S_ISREG(status.st_mode):
                    self.size, self.head = status.st_size, stream.read(HEAD_BYTES)
                else:  # A pipe can be read only once, and only from the start.
                    data = stream.read()
        if not isinstance(data, Path):
            data = pa.py_buffer(data) if isinstance(data, bytes) else data
            self.size, self.head = len(data), bytes(data[:HEAD_BYTES])
        self.data: Path | pa.Buffer = data
        self.unpacked_size = 0
        """The size that the reader last reported to ``check_unpacked_size``."""
        self.is_gzipped = self.head.startswith(b"\x1f\x8b")
        self._is_utf16 = self.head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))

    def open(self) -> pa.NativeFile:
        """Open the bytes as they are stored."""
        return pa.OSFile(str(self.data)) if isinstance(self.data, Path) else pa.BufferReader(self.data)

    def decode_text(self, stream: pa.NativeFile) -> pa.NativeFile:
        """Return the decompressed UTF-8 of ``stream``, which ``open`` returned."""
        stream = pa.CompressedInputStream(stream, "gzip") if self.is_gzipped else stream
        return pa.transcoding_input_stream(stream, "utf-16", "utf-8") if self._is_utf16 else stream

    @cached_property
    def format(self) -> Format:
        """The stated format, else that of the signature, else that of the extension, else JSON or text."""
        with self.add_error_context():
            head = self.head
            if self.is_gzipped or self._is_utf16:
                with self.open() as stream:
                    head = self.decode_text(stream).read(HEAD_BYTES)
            if self._stated_format:
                file_format = get_format(self._stated_format)
            else:
                file_format = (
                    get_format_by_signature(head) or get_format_by_path(self.name) or detect_format(head)
                )
            if not head and not file_format.allows_empty_file:
                raise InputError("the file is empty (0 bytes); it may be truncated")
            if self.is_gzipped and not file_format.is_text:
                raise InputError(
                    f"a gzipped {file_format.name} file cannot be read; decompress it with gunzip"
                )
            if self.is_gzipped and self.is_upload:
                with self.open() as stream:
                    text, size = self.decode_text(stream), 0
                    while chunk := text.read_buffer(2**20):
                        size += len(chunk)
                        self.check_unpacked_size(size)
        return file_format

    def check_unpacked_size(self, size: int) -> None:
        """Raise InputError if this file is an upload and ``size`` bytes exceed its limit."""
        self.unpacked_size = size
        limit = min(UNPACKED_FLOOR + UNPACKED_RATIO * self.size, UNPACKED_CEILING)
        if self.is_upload and size > limit:
            raise InputError(
                f"the data unpacks to more than {limit / GIB:.1f} GiB, the limit for an upload of "
                f"{self.size} bytes; send it in parts or uncompressed"
            )

    @contextmanager
    def add_error_context(self) -> Iterator[None]:
        """Prefix errors with the file's name, once, and convert a format library's errors to InputError."""
        try:
            yield
        except InputError as error:
            if not hasattr(error, "file_name"):
                add_error_prefix(error, self.name).file_name = self.name  # type: ignore[attr-defined]
            raise
        except (HitmillError, MemoryError, ImportError, DecoderParametersError):
            raise
        except Exception as error:
            if isinstance(error, FileNotFoundError | IsADirectoryError | PermissionError):
                problem = os.strerror(error.errno or 0)
            else:
                reason = escape_text(" ".join(str(error).split())[:200]) or type(error).__name__
                expected = self.format.name if "format" in vars(self) else "a file of hits"
                problem = f"cannot be read as {expected} ({reason})"
                problem += "; it may be truncated, damaged or of another format"
            with self.add_error_context():
                raise InputError(problem) from error


def add_error_prefix(error: InputError, prefix: str) -> InputError:
    """Prefix the message of ``error`` in place, which keeps its type and its details, and return it."""
    if isinstance(error, ColumnMappingError):
        error.details.problem = f"{prefix}: {error.details.problem}"
    else:
        error.args = (f"{prefix}: {error}",)
    return error


type Reader = Callable[[list[File], ReadRequest], Iterator[Source]]
"""A generator that yields one ``Source`` for each file of a run. It resumes after that file has been read."""


def read_each_file(read_file: Callable[[File, ReadRequest], Iterator[Source]]) -> Reader:
    """Make a ``Reader`` from a generator that yields the ``Source`` of one file."""

    def read_files(files: list[File], request: ReadRequest) -> Iterator[Source]:
        for file in files:
            yield from read_file(file, request)

    read_files.__doc__ = read_file.__doc__
    return read_files


def open_sources(files: list[File], request: ReadRequest) -> Generator[Source]:
    """Yield the ``Source`` of each file. Consecutive files of one format go to one call of its reader."""
    for file_format, group in groupby(files, lambda file: file.format):
        run = list(group)
        with closing(_load_reader(file_format.reader)(run, request)) as sources:
            for file in run:
                with file.add_error_context():
                    source = next(sources)
                yield source
            with run[-1].add_error_context():
                next(sources, None)


_load_reader = cache(resolve_name)


def raise_concatenation_error(offset: int) -> NoReturn:
    """Raise the InputError for a second file that starts at byte ``offset``, as after ``cat a b``."""
    raise InputError(
        f"a second file starts at byte {offset}, and this format cannot be concatenated; "
        "give the original files as a list"
    )


def expand_user(path: str | os.PathLike[str]) -> Path:
    """Expand ``~`` in ``path``. ``Path.expanduser`` raises for a name such as ``~$run.csv``."""
    expanded = os.path.expanduser(path)  # noqa: PTH111
    return path if isinstance(path, Path) and expanded == str(path) else Path(expanded)


FILE_TYPES = (str, os.PathLike, Upload)


def is_file_list(source: Any) -> TypeGuard[Sequence[Any]]:
    """Return whether ``source`` is a list of several paths or uploads."""
    return isinstance(source, list | tuple) and len(source) > 1 and isinstance(source[0], FILE_TYPES)


def open_files(source: Any, format: str | None = None) -> list[File] | None:
    """Open the files that ``source`` names.

    Args:
        source: A path, an upload, a list of them, or a table in memory.
        format: The name of the files' format, if the caller states it.

    Returns:
        The files, or None if ``source`` is a table in memory.

    Raises:
        InputError: A file cannot be opened, or a list mixes paths with other values.
    """
    if type(source) is File:
        return [source]
    if isinstance(source, FILE_TYPES):
        return [File(source, format)]
    if isinstance(source, (list, tuple)) and source and isinstance(source[0], FILE_TYPES):
        if not all(isinstance(entry, FILE_TYPES) for entry in source):
            raise InputError("a list of paths contains a value that is not a path")
        return [File(entry, format) for entry in source]
    return None
