"""What HDF5 and ROOT share: the table's name inside the file, and the conversion of columns to NumPy."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hitmill.schemas.errors import InputError
from hitmill.writers.base import Header
from hitmill.writers.output_kinds import identify_output

_TABLE_NAMES = {"clusters": "Clusters", "labels": "Labels", "tracks": "Tracks"}


def get_table_name(schema: pa.Schema) -> str:
    """Return the name of the data set or tree that holds a table with ``schema``."""
    kind = identify_output(Header(tuple(schema.names), schema.metadata or {}), has_metadata=False)
    return _TABLE_NAMES.get(kind or "", "Hits")


def is_text(data_type: pa.DataType) -> bool:
    """Return whether ``data_type`` is a string type, or a dictionary of one."""
    value_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
    return value_type in (pa.string(), pa.large_string(), pa.string_view())


def get_numpy_dtypes(schema: pa.Schema, text_dtype: Any) -> dict[str, Any]:
    """Return the NumPy dtype of each column, and ``text_dtype`` for text.

    Raises:
        InputError: A column holds neither numbers nor text.
    """
    empty_columns = {field.name: pa.nulls(0, field.type) for field in schema}
    return {
        name: text_dtype if is_text(column.type) else to_numpy(name, column).dtype
        for name, column in empty_columns.items()
    }


def to_numpy(name: str, column: pa.Array) -> NDArray[Any]:
    """Convert the column ``name``. A null float becomes NaN, and text an array of objects.

    Raises:
        InputError: The column has any other null, or holds neither numbers nor text.
    """
    if column.null_count and not pa.types.is_floating(column.type):
        raise InputError(f"Column {name!r} has nulls, which this format cannot store. Write Parquet.")
    if is_text(column.type):
        return np.asarray(column.cast(pa.large_string()))
    if pa.types.is_boolean(column.type) or column.null_count:
        return np.asarray(column)
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        raise InputError(f"Column {name!r} has the type {column.type}, which this format cannot store.")
    return np.from_dlpack(column)  # Arrow's own conversion imports pandas, which takes 0.5 s.
