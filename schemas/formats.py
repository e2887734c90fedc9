"""The registry of file formats. A format is one reader module and one entry of ``FORMATS``."""

import re
from dataclasses import KW_ONLY, dataclass
from pathlib import PurePath

from hitmill.schemas.errors import InputError


@dataclass(frozen=True)
class Format:
    """The description of a file format.

    Code is named as ``"module:attribute"`` and loaded with ``pkgutil.resolve_name``, so a process imports a
    format's library only when it reads or writes that format.
    """

    name: str
    extensions: tuple[str, ...]
    media_types: tuple[str, ...]
    """hitmill sends the first."""
    _: KW_ONLY
    reader: str
    """A ``hitmill.readers.files.Reader``."""
    writer: str | None = None
    """Creates a ``hitmill.writers.TableWriter`` from a destination, a schema and an extension."""
    signature: bytes | None = None
    """A regular expression for the first bytes (the magic number). A match outranks the extension."""
    default_detector: str = "pixel"
    is_text: bool = False
    """The file may be gzipped."""
    is_streamable: bool = False
    """The writer takes a byte stream and needs no file."""
    is_raw: bool = False
    """The file is a camera's output and not a table. A run cannot mix it with other formats."""
    is_appendable: bool = False
    """One file may hold several measurements."""
    is_zero_copy: bool = False
    """Columns are used as stored, without decoding."""
    allows_empty_file: bool = False


_READERS, _WRITERS = "hitmill.readers.formats", "hitmill.writers"
_FORMATS = (
    Format(
        "arrow",
        (".arrow", ".arrows", ".feather", ".ipc"),
        ("application/vnd.apache.arrow.stream", "application/vnd.apache.arrow.file"),
        reader=f"{_READERS}.arrow:read_arrow",
        writer=f"{_WRITERS}.arrow:ArrowWriter",
        signature=rb"ARROW1|\xff{4}",
        is_streamable=True,
        is_zero_copy=True,
    ),
    Format(
        "parquet",
        (".parquet", ".pq", ".parq"),
        ("application/vnd.apache.parquet", "application/x-parquet", "application/parquet"),
        reader=f"{_READERS}.parquet:read_parquet",
        writer=f"{_WRITERS}.arrow:ParquetWriter",
        signature=rb"PAR1",
        is_streamable=True,
    ),
    Format(
        "csv",
        (".csv", ".tsv", ".txt"),
        ("text/csv", "text/tab-separated-values"),
        reader=f"{_READERS}.csv:read_csv",
        writer=f"{_WRITERS}.text:CsvWriter",
        is_text=True,
        is_streamable=True,
    ),
    Format(
        "json",
        (".json",),
        ("application/json",),
        reader=f"{_READERS}.json:read_json",
        writer=f"{_WRITERS}.text:JsonWriter",
        is_text=True,
        is_streamable=True,
    ),
    Format(
        "jsonl",
        (".jsonl", ".ndjson"),
        ("application/x-ndjson", "application/jsonl"),
        reader=f"{_READERS}.json:read_json_lines",
        writer=f"{_WRITERS}.text:JsonLinesWriter",
        is_text=True,
        is_streamable=True,
        allows_empty_file=True,
    ),
    Format(
        "hdf5",
        (".h5", ".hdf5", ".hdf"),
        ("application/x-hdf5", "application/x-hdf"),
        reader=f"{_READERS}.hdf5:read_hdf5",
        writer=f"{_WRITERS}.hdf5:Hdf5Writer",
        signature=rb"\x89HDF\r\n\x1a\n",
    ),
    Format(
        "root",
        (".root",),
        ("application/x-root",),
        reader=f"{_READERS}.root:read_root",
        writer=f"{_WRITERS}.root:RootWriter",
        signature=rb"root\x00",
    ),
    Format(
        "npy", (".npy",), ("application/x-npy",), reader=f"{_READERS}.numpy:read_npy", signature=rb"\x93NUMPY"
    ),
    Format(
        "npz",
        (".npz",),
        ("application/x-npz",),
        reader=f"{_READERS}.numpy:read_npz",
        signature=rb"PK\x03\x04",
    ),
    Format(
        "tpx3",
        (".tpx3",),
        ("application/x-tpx3",),
        reader=f"{_READERS}.timepix3.tpx3:read_tpx3",
        signature=rb"TPX3",
        default_detector="timepix3",
        is_raw=True,
        allows_empty_file=True,
    ),
    Format(
        "raw",
        (".raw",),
        ("application/x-tpx3-raw",),
        reader=f"{_READERS}.timepix3.tpx3:read_raw",
        default_detector="timepix3",
        is_raw=True,
        allows_empty_file=True,
    ),
    Format(
        "t3pa",
        (".t3pa",),
        ("text/x-t3pa",),
        reader=f"{_READERS}.timepix3.t3pa:read_t3pa",
        signature=rb"(?i)(?:[^\r\n]*+[\r\n]++){0,20}?"  # Title lines may precede the header.
        rb"(?=[^\r\n]*Matrix[ _.]Index)(?=[^\r\n]*FToA)(?=[^\r\n]*Overflow)",
        default_detector="timepix3",
        is_text=True,
        is_raw=True,
        is_appendable=True,
    ),
    Format(
        "frames",
        (".pmf", ".tif", ".tiff"),
        ("application/x-pixel-frames", "image/tiff"),
        reader=f"{_READERS}.frames.reader:read_frames",
        signature=rb"II[*+]\x00|MM\x00[*+]",
        is_text=True,
        is_raw=True,
    ),
    Format(
        "clog",
        (".clog",),
        ("text/x-clog",),
        reader=f"{_READERS}.frames.clog:read_clog",
        signature=rb"(?:\xef\xbb\xbf)?\s*Frame \d+ \(",
        is_appendable=True,
        is_text=True,
        is_raw=True,
    ),
)
FORMATS = {file_format.name: file_format for file_format in _FORMATS}

_BINARY_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19\xff]|\x89HDF")


def get_format(name: str) -> Format:
    """Look up a format by its name or extension, such as ``hdf5``, ``h5`` or ``csv.gz``.

    Raises:
        InputError: No format has this name or extension.
    """
    file_format = FORMATS.get(name.lower()) or get_format_by_path(f"file.{name}")
    if file_format is None:
        raise InputError(f"unknown format {name!r:.40}; choose from {', '.join(FORMATS)}")
    return file_format


def get_format_by_path(path: str | PurePath) -> Format | None:
    """Return the format of the extension of ``path``, ignoring ``.gz``, or None if it is unknown."""
    _, dot, extension = str(path).lower().removesuffix(".gz").rpartition(".")
    return next((entry for entry in FORMATS.values() if dot + extension in entry.extensions), None)


def get_format_by_media_type(header: str) -> Format | None:
    """Return the format of a Content-Type or of one Accept entry, or None if it is unknown."""
    media_type = header.partition(";")[0].strip().lower()
    return next((entry for entry in FORMATS.values() if media_type in entry.media_types), None)


def get_format_by_signature(head: bytes) -> Format | None:
    """Return the format whose signature matches the first bytes of a file, or None.

    A binary format requires a binary byte in ``head``, so a text table may have the title ``TPX3 run 12``.
    """
    for entry in FORMATS.values():
        if entry.signature and re.match(entry.signature, head):
            return entry if entry.is_text or _BINARY_BYTE.search(head) else None
    return None


def detect_format(head: bytes) -> Format:
    """Return the format of a file that starts with ``head``: by signature, else JSON or a text table."""
    is_json = head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"{", b"["))
    return get_format_by_signature(head) or FORMATS["json" if is_json else "csv"]
