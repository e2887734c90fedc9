"""Tables that are already in memory."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hitmill.arrays import ARROW_COLUMN
from hitmill.readers.column_mapping import normalize_name
from hitmill.readers.source import (
    Block,
    Field,
    Fields,
    Source,
    check_column_count,
    create_column_source,
    get_row_ranges,
    make_arrow_field,
    make_arrow_fields,
    make_default_names,
    make_numpy_field,
)
from hitmill.schemas.columns import EVENT_COLUMN
from hitmill.schemas.errors import InputError

ARROW_TABLE = (pa.Table, pa.RecordBatch)
PLAIN_TABLES = (pa.Table, dict)
"""The usual tables. Testing for these first spares the slow test for ``os.PathLike``."""
DLPACK_HOST_DEVICES = (1, 3, 11)
"""kDLCPU, kDLCUDAHost and kDLROCMHost in dlpack.h."""


class TableColumns(NamedTuple):
    """A table as Arrow, NumPy or CuPy columns."""

    fields: Fields
    columns: Sequence[Any]


def split_into_columns(table: Any) -> TableColumns:
    """Return the columns of any table in memory other than a list of mappings, without a copy if possible.

    Raises:
        InputError: ``table`` is not a supported kind of table.
    """
    if isinstance(table, ARROW_TABLE):
        return TableColumns(make_arrow_fields(table.schema), table.columns)
    if (named := _get_named_columns(table)) is None:
        return split_into_columns(pa.table(table))
    check_column_count(len(named))
    fields, columns = [], []
    for name, values in named:
        if type(values) is np.ndarray and values.ndim == 1 and not values.dtype.hasobject:  # The fast path.
            fields.append(make_numpy_field(str(name), values.dtype))
        else:
            fields.append(make_field(str(name), values := convert_column(str(name), values)))
        columns.append(values)
    return TableColumns(tuple(fields), columns)


def open_memory(table: Any) -> Source:
    """Open a table in memory without copying its columns.

    Raises:
        InputError: ``table`` is not a supported kind of table.
    """
    if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):

        def read_blocks(names: Sequence[str], batch_rows: int | None) -> Iterator[Block]:
            for start, stop, progress in get_row_ranges(len(table), batch_rows):
                yield Block(convert_rows(table[start:stop], names), progress)

        return Source(make_row_fields(table), read_blocks)
    fields, columns = table if type(table) is TableColumns else split_into_columns(table)
    return create_column_source(
        fields, {field.name: values for field, values in zip(fields, columns, strict=True)}
    )


def make_row_fields(rows: Sequence[Mapping[str, Any]]) -> Fields:
    """Describe the columns of a list of rows, by a sample of their values."""
    last_values = dict(chain.from_iterable(row.items() for row in rows))
    check_column_count(len(last_values))
    return tuple(
        make_field(name, convert_column(name, [value, *(row[name] for row in rows[:20] if name in row)]))
        for name, value in last_values.items()
    )


def convert_rows(rows: Sequence[Mapping[str, Any]], names: Sequence[str]) -> dict[str, Any]:
    """Extract the columns ``names`` from a list of rows."""
    return {name: convert_column(name, [row.get(name) for row in rows]) for name in names}


def make_field(name: str, values: Any) -> Field:
    """Describe an Arrow, NumPy or CuPy column."""
    if isinstance(values, ARROW_COLUMN):
        return make_arrow_field(name, values.type)
    return make_numpy_field(name, values.dtype, values.shape[1:])


def convert_column(name: str, values: Any) -> Any:
    """Convert a column to an Arrow, NumPy or CuPy array. DLPack and the Arrow C interface do not copy.

    Raises:
        InputError: ``values`` is a scalar, or has a type that cannot be exported.
    """
    if isinstance(values, ARROW_COLUMN):
        return values
    if is_instance(values, "awkward", "Array"):
        return sys.modules["awkward"].to_arrow(values, extensionarray=False)
    try:
        if not isinstance(values, np.ndarray) and not is_instance(values, "cupy", "ndarray"):
            values = _import_column(values)
    except (pa.ArrowException, BufferError, RuntimeError, TypeError) as error:
        reason = f"{str(error)!r:.120}"
        raise InputError(
            f"column {name!r} cannot be read ({reason}); cast it to 64 bits or drop it"
        ) from None
    if isinstance(values, ARROW_COLUMN):
        return values
    if values.ndim == 0:
        raise InputError(f"column {name!r} is the single value {values.item()!r:.40}; give one value per row")
    if values.shape[1:] == (1,):
        values = values[:, 0]
    return _convert_objects(values) if values.dtype.kind == "O" and values.ndim == 1 else values


def _import_column(values: Any) -> Any:
    if isinstance(values, list | tuple):
        return _convert_list(values)
    if is_instance(values, "polars", "Series"):
        if str(values.dtype) in ("Int128", "UInt128"):  # Arrow has no such type.
            polars = sys.modules["polars"]
            casts = (
                values.cast(dtype, strict=False) for dtype in (polars.Int64, polars.UInt64, polars.String)
            )
            values = next(cast for cast in casts if cast.null_count() == values.null_count())
        return values.to_arrow()
    if is_instance(values, "pandas", "Series") or is_instance(values, "pandas", "Index"):
        # NumPy would convert the integers of an extension type to floats.
        return np.asarray(values.array) if isinstance(values.dtype, np.dtype) else pa.array(values)
    if hasattr(values, "__dlpack__"):
        is_host = values.__dlpack_device__()[0] in DLPACK_HOST_DEVICES
        # PyTorch does not export a tensor that requires a gradient. Detaching it copies nothing.
        tensor = values.detach() if getattr(values, "requires_grad", False) else values
        return (np if is_host else _import_cupy()).from_dlpack(tensor)
    if hasattr(values, "__cuda_array_interface__"):
        return _import_cupy().asarray(values)
    if hasattr(values, "__arrow_c_array__") or hasattr(values, "__arrow_array__"):
        return pa.array(values)
    return pa.chunked_array(values) if hasattr(values, "__arrow_c_stream__") else np.asarray(values)


def _import_cupy() -> Any:
    try:
        return import_module("cupy")
    except ImportError:
        raise InputError("a column is on a GPU, and CuPy is not installed; move it to the host") from None


def _convert_list(values: Sequence[Any]) -> Any:
    if not values or type(values[0]) not in (int, float):
        return _convert_objects(values)
    try:
        array = np.asarray(values)
    except ValueError:
        return _convert_objects(values)
    # NumPy rounds integers that none of its integer types holds.
    return _convert_objects(values) if array.dtype.kind == "f" and np.abs(array).max() >= 2**53 else array


def _convert_objects(values: Any) -> pa.Array:
    """Convert Python objects to Arrow. Values without a common Arrow type become text."""
    if not len(values):
        return pa.nulls(0, pa.int64())
    for arrow_type in (None, pa.uint64(), pa.large_list(pa.uint64())):
        try:
            return pa.array(values, arrow_type)
        except (pa.ArrowException, OverflowError, TypeError):
            pass
    return pa.array([None if value is None else str(value) for value in values])


def _get_named_columns(table: Any) -> list[tuple[Any, Any]] | None:
    """Return a table's names and columns, or None if it offers only the Arrow C interface."""
    if isinstance(table, (dict, Mapping)):  # The first test is much faster.
        return list(table.items())
    if isinstance(table, np.ndarray) and table.dtype.names:
        return [(name, table[name]) for name in table.dtype.names]
    if hasattr(table, "__dlpack__") and getattr(table, "ndim", 0) == 2:
        return [(name, table[:, index]) for index, name in enumerate(make_default_names(table.shape[1]))]
    if isinstance(table, list | tuple | set) and all(isinstance(row, list | tuple) for row in table):
        if len(widths := set(map(len, table))) > 1:
            raise InputError(
                f"all rows must have the same length; found lengths {min(widths)} to {max(widths)}"
            )
        return list(zip(make_default_names(max(widths, default=0)), zip(*table, strict=True), strict=True))
    if is_instance(table, "pandas", "DataFrame"):
        return [*_get_index_columns(table), *table.items()]
    if is_instance(table, "awkward", "Array") and table.fields:
        return [(name, table[name]) for name in table.fields]
    if is_instance(table, "polars", "DataFrame"):
        return [(series.name, series) for series in table.get_columns()]
    is_arrow = hasattr(table, "__arrow_c_stream__") or hasattr(table, "__arrow_c_array__")
    if is_arrow and not hasattr(table, "dtype") and not isinstance(table, ARROW_COLUMN):
        return None
    raise InputError(
        f"cannot read a table from this {type(table).__name__}; give a path, a list of paths, an Arrow "
        "table, a pandas or polars frame, a record array, or a mapping of column names to values"
    )


def has_event_name(names: Sequence[Any]) -> bool:
    """Return whether any of ``names`` is an alias of ``event``."""
    return any(normalize_name(str(name)) in EVENT_COLUMN.aliases for name in names)


def _get_index_columns(frame: Any) -> list[tuple[Any, Any]]:
    """Return the levels of a pandas index that may hold events, as after set_index, concat or explode."""
    index = frame.index
    columns = [(name, index.get_level_values(name)) for name in index.names if name not in (None, *frame)]
    if None not in index.names or has_event_name([*index.names, *frame]):
        return columns
    if index.nlevels == 1 and index.is_unique:
        return columns
    for level, name in enumerate(index.names):
        if name is None:
            values = index.get_level_values(level)
            level_name = f"pandas_index_{level}" if index.nlevels > 1 else "pandas_index"
            columns.append((level_name, values if values.dtype.kind in "iu" else values.factorize()[0]))
    return columns


def is_instance(value: Any, module: str, class_name: str) -> bool:
    """Like ``isinstance``, without importing a library that the caller has not imported."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], class_name))
