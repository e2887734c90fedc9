"""The open table that every reader returns, before its columns have roles."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from hitmill.arrays import Array, ArrowColumn, ColumnLocation, is_list, is_text, to_array, to_arrow
from hitmill.schemas.errors import InputError

MAX_COLUMNS = 10_000
RECORD_CHUNK_BYTES = 2**21
"""Records are split into columns while they are still in the CPU cache."""

Kind = Literal["integer", "float", "fraction", "text", "time", "array", "other"]
"""A ``float`` column may hold only whole numbers, and a ``fraction`` column does not. ``time`` is a timestamp
or duration type, and ``array`` has several values in each row."""


class Field(NamedTuple):
    """The description of an input column."""

    name: str
    kind: Kind
    type_name: str = ""
    """The type that messages show. It defaults to ``kind``."""
    is_jagged: bool = False
    """Each row holds a list, which is the hits of one event."""
    unit: str = ""
    """The unit that the type, the metadata or a units row states."""
    length_group: int = 0
    """The column's length if the table's columns differ in length, else 0."""
    struct_type: pa.DataType = None
    """The type of the records in a column of records, or of lists of records."""
    layout: str = ""
    """The layout that encoded this charge column, as the metadata states. See ``Hits.layout``."""


Fields = tuple[Field, ...]


class Block(NamedTuple):
    """Consecutive rows of an input."""

    columns: Mapping[str, Any]
    """Arrow, NumPy or CuPy arrays under the input's own names."""
    progress: float = 1.0
    """The fraction of the input that has been read."""
    starts_measurement: bool = False
    """These rows start a measurement that was appended to the file."""
    has_comment_between_rows: bool = False


@dataclass
class Source:
    """An open table."""

    fields: Fields
    read_blocks: Callable[[Sequence[str], int | None], Iterator[Block]]
    """Yields at least one block of the named columns, of about the given row count, or any if None."""
    triggers: Any = None
    """Copied to ``Hits.triggers`` after each block."""
    trigger_events: Any = None
    estimate_row_count: Callable[[], int] | None = None
    """Reads metadata only. Without it, the estimate follows from the file's size."""
    is_text: bool = False
    read_extremes: Callable[[str], list[Any]] | None = None
    """Returns a column's minimum and maximum as far as the metadata states them."""

    def __post_init__(self) -> None:
        check_column_count(len(self.fields))


def create_column_source(fields: Fields, columns: Mapping[str, Any], is_stored: bool = False) -> Source:
    """Create a source from separate columns.

    Args:
        fields: The description of each column.
        columns: Objects with a length and slices, by name.
        is_stored: Slicing reads from a file, so the columns are sliced even when read whole.
    """
    lengths = set(map(len, columns.values()))

    def read_blocks(names: Sequence[str], batch_rows: int | None) -> Iterator[Block]:
        if len(lengths) > 1 and len({len(columns[name]) for name in names}) > 1:
            listing = ", ".join(f"{name!r} has {len(columns[name])}" for name in names)
            raise InputError(f"the columns differ in length ({listing}); give one value per row in each")
        if batch_rows is None and not is_stored:
            yield Block(columns)
            return
        for start, stop, progress in get_row_ranges(len(columns[names[0]]) if names else 0, batch_rows):
            yield Block({name: columns[name][start:stop] for name in names}, progress)

    if len(lengths) > 1:
        fields = tuple(f._replace(length_group=len(columns[f.name])) for f in fields)
    return Source(fields, read_blocks, None, None, lambda: max(lengths, default=0))


def create_record_source(
    dtype: np.dtype[Any], row_count: int, read_records: Callable[[int, int], Array], chunk_rows: int = 1
) -> Source:
    """Create a source from a table that is stored row by row.

    Args:
        dtype: The record type.
        row_count: The table's length.
        read_records: Returns the records from ``start`` to ``stop``. It is called in row order.
        chunk_rows: Each ``start`` is a multiple of this.
    """
    stride = max(RECORD_CHUNK_BYTES // (dtype.itemsize * chunk_rows), 1) * chunk_rows

    def read_blocks(names: Sequence[str], batch_rows: int | None) -> Iterator[Block]:
        batch_rows = batch_rows and max(batch_rows // chunk_rows, 1) * chunk_rows
        for first, last, progress in get_row_ranges(row_count, batch_rows):
            columns = {name: np.empty(last - first, dtype[name]) for name in names}
            for start, stop, _ in get_row_ranges(last - first, stride):
                records = read_records(first + start, first + stop)
                for name, values in columns.items():
                    values[start:stop] = records[name]
            yield Block(columns, progress)

    return Source(make_record_fields(dtype), read_blocks, estimate_row_count=lambda: row_count)


def expand_structs(source: Source) -> Source:
    """Return ``source`` with each column of records, or of lists of records, replaced by its members."""
    leaves = {".".join(path): (path, leaf) for field in source.fields for path, leaf in _find_leaves(field)}
    leaves = {name: leaves[path] for name, path in shorten_paths(leaves).items()}

    def read_blocks(names: Sequence[str], batch_rows: int | None) -> Iterator[Block]:
        paths = {name: leaves[name][0] for name in names}
        for block in source.read_blocks(list({path[0]: None for path in paths.values()}), batch_rows):
            columns = {name: _select_member(block.columns[p[0]], p[0], p[1:]) for name, p in paths.items()}
            yield block._replace(columns=columns)

    fields = tuple(leaf._replace(name=name) for name, (_, leaf) in leaves.items())
    return replace(source, fields=fields, read_blocks=read_blocks)


def _find_leaves(field: Field) -> Iterator[tuple[tuple[str, ...], Field]]:
    if field.struct_type is None:
        yield (field.name,), field
        return
    for member in field.struct_type:
        member_type = pa.list_(member.type) if field.is_jagged else member.type
        for path, leaf in _find_leaves(make_arrow_field(member.name, member_type)):
            yield (field.name, *path), leaf._replace(length_group=field.length_group)


def _select_member(values: Any, name: str, path: tuple[str, ...]) -> Any:
    if not path:
        return values
    import pyarrow.compute as pc

    values = remove_extension_type(values)
    if not is_list(values.type):
        return _select_member(pc.struct_field(values, path[0]), name, path[1:]) if len(values) else values
    lengths = to_array(pc.list_value_length(values), "integer", ColumnLocation(name))
    members = _select_member(pc.list_flatten(values), name, path)
    members = members.combine_chunks() if isinstance(members, pa.ChunkedArray) else members
    return pa.LargeListArray.from_arrays(to_arrow(np.append(0, lengths.cumsum(dtype=np.int64))), members)


def remove_extension_type(values: ArrowColumn) -> ArrowColumn:
    """Return ``values`` in its storage type."""
    return values.cast(values.type.storage_type) if isinstance(values.type, pa.BaseExtensionType) else values


def shorten_paths(paths: Iterable[str]) -> dict[str, str]:
    """Map column names to paths. The name of ``hits.x`` is ``x``, unless another path also ends in it."""
    endings = {path: re.split(r"[./]", path)[-1] for path in paths}
    counts = Counter(endings.values())
    return {ending if counts[ending] == 1 else path: path for path, ending in endings.items()}


def make_arrow_field(name: str, arrow_type: pa.DataType) -> Field:
    """Describe an Arrow column."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return make_arrow_field(name, arrow_type.storage_type)
    if is_list(arrow_type):
        element = make_arrow_field(name, arrow_type.value_type)
        if element.is_jagged:
            element = Field(name, "array", element.type_name)
        return element._replace(is_jagged=True, type_name=f"list of {element.type_name}")
    if pa.types.is_dictionary(arrow_type) or pa.types.is_fixed_size_list(arrow_type):
        return make_arrow_field(name, arrow_type.value_type)
    type_name = str(arrow_type)
    if pa.types.is_struct(arrow_type):
        return Field(name, "other", type_name, struct_type=arrow_type)
    if pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type):
        return Field(name, "integer", type_name)
    if pa.types.is_floating(arrow_type) or pa.types.is_decimal(arrow_type) or pa.types.is_null(arrow_type):
        return Field(name, "float", type_name)
    if pa.types.is_temporal(arrow_type):
        return Field(name, "time", type_name, unit=getattr(arrow_type, "unit", ""))
    return Field(name, "text" if is_text(arrow_type) else "other", type_name)


# Without this cache, a call on 100 hits spends a fifth of its time describing the columns.
_recent_schemas: deque[tuple[pa.Schema, Fields]] = deque(maxlen=8)


def make_arrow_fields(schema: pa.Schema) -> Fields:
    """Describe the columns of an Arrow table. The field metadata may state ``unit`` and ``layout``."""
    for recent, fields in tuple(_recent_schemas):
        if recent.equals(schema, True):  # Much faster than hashing the schema.
            return fields
    described = []
    for column in schema:
        field, metadata = make_arrow_field(column.name, column.type), column.metadata or {}
        unit, layout = (metadata.get(key, b"").decode(errors="replace") for key in (b"unit", b"layout"))
        described.append(field._replace(unit=field.unit or unit, layout=layout))
    _recent_schemas.appendleft((schema, tuple(described)))
    return tuple(described)


_NUMPY_KINDS: dict[str, Kind] = {
    **dict.fromkeys("iub", "integer"),
    **dict.fromkeys("SUT", "text"),
    **dict.fromkeys("mM", "time"),
    "f": "float",
}


@lru_cache(1024)
def make_numpy_field(name: str, dtype: np.dtype[Any], row_shape: tuple[int, ...] = ()) -> Field:
    """Describe a NumPy column whose shape after the first axis is ``row_shape``."""
    row_shape, dtype = row_shape + dtype.shape, dtype.base
    if row_shape not in ((), (1,)):
        return Field(name, "array", f"{dtype.name} with the shape (n, {', '.join(map(str, row_shape))})")
    unit = np.datetime_data(dtype.str)[0] if dtype.kind in "mM" else ""
    return Field(name, _NUMPY_KINDS.get(dtype.kind, "other"), dtype.name, unit=unit)


def make_record_fields(dtype: np.dtype[Any]) -> Fields:
    """Describe the members of a NumPy record type."""
    return tuple(make_numpy_field(name, dtype[name]) for name in dtype.names or ())


def check_column_count(column_count: int) -> None:
    """Raise InputError if ``column_count`` exceeds ``MAX_COLUMNS``."""
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"the table has {column_count} columns, and the limit is {MAX_COLUMNS}; is it transposed?"
        )


def make_default_names(column_count: int) -> list[str]:
    """Return the names of unnamed columns: f0, f1 and so on, as in NumPy."""
    check_column_count(column_count)
    return [f"f{index}" for index in range(column_count)]


def has_default_names(fields: Fields) -> bool:
    """Return whether the input names none of its columns."""
    return [field.name for field in fields] == make_default_names(len(fields))


def get_row_ranges(row_count: int, batch_rows: int | None) -> Iterator[tuple[int, int, float]]:
    """Yield the start, stop and progress of each block of a table. An empty table has one block."""
    stride = batch_rows or max(row_count, 1)
    for start in range(0, max(row_count, 1), stride):
        stop = min(start + stride, row_count)
        yield start, stop, stop / row_count if row_count else 1.0
