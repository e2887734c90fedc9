"""Conversion of a column to a plain array of integers or floats, with errors that name the row."""

from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from hitmill.schemas.columns import RequiredType as RequiredType
from hitmill.schemas.errors import InputError

Array = NDArray[Any]
"""A contiguous one-dimensional NumPy array, or a CuPy array if the input is on a GPU. NumPy's
functions dispatch to CuPy for the latter."""

type ArrowColumn = pa.ChunkedArray | pa.Array
ARROW_COLUMN = (pa.ChunkedArray, pa.Array)
ARROW_TYPES = {
    dtype: pa.from_numpy_dtype(dtype)
    for dtype in map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"))
}
_DTYPES = {arrow_type.id: dtype for dtype, arrow_type in ARROW_TYPES.items()}
_INTEGERS = {dtype for dtype in _DTYPES.values() if dtype.kind != "f"}
_ACCEPTED_DTYPES = {"integer": _INTEGERS, "number": {*_INTEGERS, np.dtype("f4"), np.dtype("f8")}}
_ACCEPTED_ARRAYS = {
    required_type: {type(pa.nulls(0, ARROW_TYPES[dtype])) for dtype in dtypes}
    for required_type, dtypes in _ACCEPTED_DTYPES.items()
}


class ColumnLocation(NamedTuple):
    """The column name and row offset that an error message reports."""

    column: str
    first_row: int = 0

    def raise_error(self, row: Any, problem: str, remedy: str) -> NoReturn:
        """Raise an InputError for ``row``, which is relative to ``first_row``."""
        raise InputError(f"column {self.column!r}, row {self.first_row + int(row)}: {problem}; {remedy}")

    def raise_missing_value(self, row: Any) -> NoReturn:
        """Raise the InputError for a null, empty or NaN value in ``row``."""
        self.raise_error(row, "the value is missing (null, empty or NaN)", "fill it in or remove the row")


def to_array(values: Any, required_type: RequiredType, location: ColumnLocation) -> Array:
    """Convert a column to a contiguous numeric array. It keeps its type and memory where possible.

    Args:
        values: An Arrow, NumPy or CuPy column. The shape (n, 1) is a column, and text is parsed.
        required_type: With ``integer``, floats must be whole and become int64.
        location: The column name and row offset for errors.

    Raises:
        InputError: A value is null or does not have ``required_type``.
    """
    if type(values) is pa.ChunkedArray and values.num_chunks == 1:
        values = values.chunk(0)
    if type(values) in _ACCEPTED_ARRAYS[required_type] and not values.null_count:
        values = np.from_dlpack(values)
        return values if values.flags.aligned else values.copy()  # type: ignore[no-any-return]
    if isinstance(values, ARROW_COLUMN):
        values = _convert_arrow_column(values, location)
    if type(values) is np.ndarray and values.dtype in _ACCEPTED_DTYPES[required_type] and values.ndim == 1:
        flags = values.flags
        if flags.c_contiguous and flags.aligned:
            return values
    array: Array = _convert_to_numeric(values, location)
    dtype = array.dtype
    if dtype.kind == "f" and required_type == "integer":
        return _convert_to_integers(array, location)
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):
        return array.astype(np.float64)
    if not (dtype.isnative and array.flags.c_contiguous and getattr(array.flags, "aligned", True)):
        return array.astype(dtype.newbyteorder("="), order="C")
    return array


def to_arrow(values: Any) -> ArrowColumn:
    """Convert an Arrow, NumPy or CuPy column to Arrow. Numbers bypass ``pa.array``, which imports pandas."""
    if isinstance(values, ARROW_COLUMN):
        return values
    if hasattr(values, "__cuda_array_interface__"):
        values = values.get()
    if values.shape[1:] == (1,):
        values = values[:, 0]
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "iuf":
        values = to_array(values, "number", ColumnLocation(""))
        buffers = [None, pa.py_buffer(values)]
        return pa.Array.from_buffers(ARROW_TYPES[values.dtype], len(values), buffers, 0)
    array = pa.array(values if values.ndim == 1 else values.tolist())
    if array.type == pa.binary():  # HDF5 and NumPy store text as bytes.
        with suppress(pa.ArrowInvalid):
            return array.cast(pa.string())
    return array


def to_floats(values: Any, location: ColumnLocation) -> Array:
    """Convert a column to float64 like ``to_array``, but with NaN for each null or blank value."""
    if isinstance(values, ARROW_COLUMN) and len(values):
        import pyarrow.compute as pc

        if is_text(values.type):
            values = decode_text(values)
        if values.null_count:
            filled = np.full(len(values), np.nan)
            rows = to_array(pc.indices_nonzero(values.is_valid()), "integer", location)
            filled[rows] = to_array(values.drop_null(), "number", location)
            return filled
    return to_array(values, "number", location).astype(np.float64, copy=False)


def is_list(arrow_type: pa.DataType) -> bool:
    """Return whether each value of ``arrow_type`` is a list. A fixed size of 1 is the shape (n, 1)."""
    if isinstance(arrow_type, pa.FixedSizeListType):
        return bool(arrow_type.list_size != 1)
    return isinstance(arrow_type, pa.ListType | pa.LargeListType)


_TEXT_TYPES = {pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()}
_MISSING_VALUE = r"(?i)^(|na|n/a|nan|null|none|<na>|#n/a|#[a-z/0]+[!?])$"


def is_text(arrow_type: pa.DataType) -> bool:
    """Return whether ``arrow_type`` holds strings or bytes, dictionary-encoded or not."""
    return (arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type) in _TEXT_TYPES


def decode_text(values: ArrowColumn) -> ArrowColumn:
    """Convert a column to trimmed strings, with null for each spelling of a missing value."""
    import pyarrow.compute as pc

    text = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
    return pc.if_else(pc.match_substring_regex(text, _MISSING_VALUE), pa.nulls(len(text), text.type), text)


def is_text_column(values: Any) -> bool:
    """Return whether an Arrow, NumPy or CuPy column holds strings or bytes."""
    if isinstance(getattr(values, "dtype", None), np.dtype) and values.dtype.kind not in "OSUT":
        return False
    return is_text(to_arrow(values).type)


def has_words(values: Any) -> bool:
    """Return whether a column is text with a value that is neither a number nor missing."""
    return is_text_column(values) and has_decoded_words(decode_text(encode_distinct(values)[1]))


def has_decoded_words(text: ArrowColumn) -> bool:
    """Like ``has_words``, for the result of ``decode_text``."""
    return _cast_text(text, pa.float64(), pa.int64(), pa.uint64()) is None


def encode_distinct(values: Any) -> tuple[Array, pa.Array]:
    """Return the index of each row's value, and the distinct values in order of first appearance.

    A null counts as a value.
    """
    column = to_arrow(values)
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.cast(column.type.storage_type)
    is_encoded = pa.types.is_dictionary(column.type)
    encoded = column if is_encoded else column.dictionary_encode(null_encoding="encode")
    encoded = encoded.combine_chunks() if isinstance(encoded, pa.ChunkedArray) else encoded
    if not is_encoded:
        return to_array(encoded.indices, "integer", ColumnLocation("")), encoded.dictionary
    indices, distinct_indices = encode_distinct(encoded.indices)
    return indices, encoded.dictionary.take(distinct_indices)


def allocate_array(length: int, dtype: DTypeLike) -> Array:
    """Allocate an array from Arrow's pool, which reuses freed memory and so avoids page faults."""
    return np.frombuffer(pa.allocate_buffer(length * np.dtype(dtype).itemsize), dtype)


def concatenate(name: str, chunks: list[Array]) -> Array:
    """Concatenate the chunks of the column ``name``. The type of an empty chunk is ignored.

    Raises:
        InputError: No type holds all values exactly.
    """
    chunks = [chunk for chunk in chunks if len(chunk)] or chunks[:1]
    if len(chunks) == 1:
        return chunks[0]
    dtype = get_common_dtype(name, chunks)
    joined: Array = np.concatenate(chunks, dtype=dtype, casting="unsafe")
    return joined


def get_common_dtype(name: str, chunks: list[Array], at_least: np.dtype[Any] | None = None) -> np.dtype[Any]:
    """Return a type that holds all ``chunks`` of the column ``name``, and the type ``at_least``, exactly.

    Raises:
        InputError: There is no such type.
    """
    dtypes = {chunk.dtype for chunk in chunks} | ({at_least} if at_least else set())
    widest = np.result_type(*dtypes)
    integers = [chunk for chunk in chunks if chunk.dtype.kind != "f" and len(chunk)]
    if widest.kind != "f" or len(dtypes) == 1:
        return widest
    if all(dtype.kind != "f" for dtype in dtypes):
        if any(chunk.min() < 0 for chunk in integers):
            raise InputError(f"{name} has both negative and unsigned 64-bit values; use one type")
        return np.dtype(np.uint64)
    if any(max(-int(chunk.min()), int(chunk.max())) > 2**53 for chunk in integers):
        raise InputError(f"{name} has both floats and integers above 2^53, which floats round; use one type")
    return widest


def parse_numbers(text: ArrowColumn, location: ColumnLocation) -> ArrowColumn:
    """Parse strings as 64-bit integers if all are integers, else as floats.

    Raises:
        InputError: A string is not a number.
    """
    import pyarrow.compute as pc

    text = pc.utf8_trim_whitespace(text)
    if (integers := _parse_integers(text)) is not None:
        return integers
    try:
        floats = text.cast(pa.float64())
    except pa.ArrowInvalid:
        row = _find_invalid_row(text)
        if not (value := text[row].as_py()):
            location.raise_missing_value(row)
        location.raise_error(row, f"{value!r:.60} is not a number", "correct it, or check `columns`")
    if (pc.max(pc.abs(floats)).as_py() or 0) >= 2**53:
        integers = _parse_integers(pc.replace_substring_regex(text, r"^\+?(-?\d+)(?:\.0*)?$", r"\1"))
    return floats if integers is None else integers


def _parse_integers(text: ArrowColumn) -> ArrowColumn | None:
    return _cast_text(text, pa.int64(), pa.uint64())


def _cast_text(text: ArrowColumn, *number_types: pa.DataType) -> ArrowColumn | None:
    """Return ``text`` in the first of ``number_types`` that holds all its values, or None."""
    for number_type in number_types:
        with suppress(pa.ArrowInvalid):
            text[:20].cast(number_type)  # A cast is slow for each invalid value, so a sample is tried first.
            return text.cast(number_type)
    return None


def _find_invalid_row(text: ArrowColumn) -> int:
    """Bisect, because Arrow's error does not name the row."""
    start, stop = 0, len(text)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            text[start:middle].cast(pa.float64())
            start = middle
        except pa.ArrowInvalid:
            stop = middle
    return start


def _convert_arrow_column(values: ArrowColumn, location: ColumnLocation) -> Array:
    if values.null_count:
        location.raise_missing_value(values.is_null().to_numpy(zero_copy_only=False).argmax())
    if not len(values):
        return np.empty(0, _DTYPES.get(values.type.id, np.int64))
    if type(values) is pa.ChunkedArray:
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if values.type.id in _DTYPES:
        return np.from_dlpack(values)  # Arrow's own to_numpy imports pandas.
    return _convert_arrow_column(_simplify_type(values, location), location)


def _simplify_type(values: pa.Array, location: ColumnLocation) -> ArrowColumn:
    """Apply one conversion from a non-numeric Arrow type towards a numeric one."""
    arrow_type = values.type
    if isinstance(arrow_type, pa.BaseExtensionType):
        return values.storage
    if pa.types.is_dictionary(arrow_type):
        return values.cast(arrow_type.value_type)
    if pa.types.is_fixed_size_list(arrow_type) and arrow_type.list_size == 1:
        return values.flatten()
    if pa.types.is_boolean(arrow_type):
        return values.cast(pa.uint8())
    if pa.types.is_timestamp(arrow_type) or pa.types.is_duration(arrow_type):
        return values.cast(pa.int64())
    try:
        text = values.cast(pa.large_string())
    except pa.ArrowException:
        location.raise_error(
            0, f"the type {str(arrow_type)!r:.60} is not a number", "give one number per row"
        )
    return parse_numbers(text, location)


def _convert_to_numeric(values: Any, location: ColumnLocation) -> Any:
    """Convert a masked, CuPy, (n, 1) or non-numeric array to a one-dimensional numeric one."""
    if values.shape[1:] == (1,):
        values = values[:, 0]
    if values.ndim != 1:
        location.raise_error(0, f"the column has the shape {values.shape}", "give one number per row")
    if isinstance(values, np.ndarray):
        if np.ma.is_masked(values):
            location.raise_missing_value(np.ma.getmaskarray(values).argmax())
        values = np.asarray(values)
    kind = values.dtype.kind
    if kind in "iuf":
        return values
    if kind == "b":
        return values.astype(np.uint8)
    if kind not in "mMUS":
        values = [value.decode(errors="replace") if type(value) is bytes else str(value) for value in values]
    return _convert_arrow_column(pa.array(values), location)


def _convert_to_integers(floats: Array, location: ColumnLocation) -> Array:
    exact_limit = 2.0 ** min(np.finfo(floats.dtype).nmant + 1, 63)
    is_exact = (np.abs(floats) < exact_limit) & (np.rint(floats) == floats)
    if not is_exact.all():
        row = int(is_exact.argmin())
        value = float(floats[row])
        if np.isnan(value):
            location.raise_missing_value(row)
        if value.is_integer():
            problem = f"{value!r} is too large for a float to hold exactly, so distinct ids may have merged"
            location.raise_error(row, problem, "save the column as 64-bit integers")
        location.raise_error(
            row,
            f"{value!r} is not a whole number",
            "select a column of indices in `columns` (float x and y need `radius`)",
        )
    return floats.astype(np.int64)
