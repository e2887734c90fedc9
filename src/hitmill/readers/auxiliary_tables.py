"""Tables other than hits, such as track segments, links and gain maps."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from hitmill.arrays import Array, ArrowColumn, ColumnLocation, concatenate, is_text, to_array, to_arrow
from hitmill.readers.column_mapping import assign_columns, format_fields
from hitmill.readers.dataset import read
from hitmill.readers.files import ReadRequest, add_error_prefix, open_files, open_sources
from hitmill.readers.memory import open_memory
from hitmill.readers.source import Fields, Source, has_default_names
from hitmill.schemas.columns import ColumnSpec, RequiredType
from hitmill.schemas.errors import InputError
from hitmill.schemas.reading import ReadSettings


def read_table(source: Any, table: str | None = None) -> pa.Table:
    """Read any input under its own column names. A raw file is read as by ``hitmill.read``.

    Args:
        source: A path, an upload, a list of them, or a table in memory.
        table: The name of the table in a file that holds several.

    Raises:
        InputError: The input cannot be read, or two columns have the same name.
    """
    if isinstance(source, pa.Table):
        return source
    with open_table(source, ReadRequest(settings=ReadSettings(table=table))) as opened:
        names = [field.name for field in opened.fields]
        if duplicates := [name for name, count in Counter(names).items() if name and count > 1]:
            raise InputError(f"several columns are named {duplicates[0]!r}; rename or remove all but one")
        columns = read_whole_columns(opened, names)
        return pa.Table.from_arrays([to_arrow(columns[name]) for name in names], names)


def read_columns(
    source: Any,
    required: Mapping[str, RequiredType],
    optional: Mapping[str, RequiredType],
    table_name: str,
) -> dict[str, Array]:
    """Read the named numeric columns of a table, and ignore its other columns.

    Args:
        source: A path, an upload, a list of them, or a table in memory.
        required: The type of each required column.
        optional: The type of each optional column. Unnamed columns are the required ones, then these.
        table_name: The prefix of error messages.

    Raises:
        InputError: A required column is missing, or a value does not have its column's type.
    """
    types = {**required, **optional}
    specs = {name: ColumnSpec(required_type, (name,)) for name, required_type in types.items()}

    def find_columns(fields: Fields) -> dict[str, str]:
        if has_default_names(fields) and len(fields) <= len(types):
            return {name: field.name for name, field in zip(types, fields, strict=False)}
        return {name: parts[0].name for name, parts in assign_columns(fields, specs, {}).items()}

    request = ReadRequest(lambda fields: required.keys() <= find_columns(fields).keys())
    with name_errors(table_name), open_table(source, request) as opened:
        if not opened.fields:
            return {name: np.empty(0, np.int64) for name in required}
        names = find_columns(opened.fields)
        if opened.is_text and has_default_names(opened.fields) and len(names) > len(required):
            raise InputError(
                f"the file has no header; add one that names its columns, such as {', '.join(types)}"
            )
        if missing := [name for name in required if name not in names]:
            raise InputError(
                f"no column is named {', '.join(missing)}; it has {format_fields(opened.fields)}"
            )
        columns = read_whole_columns(opened, list(names.values()))
        return {name: to_array(columns[own], types[name], ColumnLocation(own)) for name, own in names.items()}


def read_whole_columns(source: Source, names: list[str]) -> dict[str, Any]:
    """Read all rows of the columns ``names``, as Arrow, NumPy or CuPy arrays."""
    blocks = [block.columns for block in source.read_blocks(names, None)]
    if len(blocks) == 1:
        return {name: blocks[0][name] for name in names}
    return {name: _concatenate_chunks(name, [to_arrow(block[name]) for block in blocks]) for name in names}


def _concatenate_chunks(name: str, chunks: list[ArrowColumn]) -> ArrowColumn:
    chunks = [chunk for chunk in chunks if len(chunk)] or chunks[:1]
    if len({chunk.type for chunk in chunks}) > 1:  # The blocks of a text file can differ in type.
        if not any(is_text(chunk.type) for chunk in chunks):
            return to_arrow(concatenate(name, [to_array(c, "number", ColumnLocation(name)) for c in chunks]))
        chunks = [chunk.cast(pa.large_string()) for chunk in chunks]
    return pa.concat_tables([pa.Table.from_arrays([chunk], [name]) for chunk in chunks])[name]


@contextmanager
def open_table(source: Any, request: ReadRequest) -> Iterator[Source]:
    """Open any input as one table. Errors in the ``with`` block name the file."""
    files = open_files(source)
    if files is None:
        yield open_memory(source)
    elif files[0].format.is_raw:
        yield open_memory(read(source))
    elif len(files) > 1:
        tables = [read_table(entry, request.settings.table) for entry in source]
        yield open_memory(pa.concat_tables(tables, promote_options="permissive"))
    else:
        with closing(open_sources(files, request)) as sources, files[0].add_error_context():
            yield next(sources)


@contextmanager
def name_errors(table_name: str) -> Iterator[None]:
    """Prefix each InputError in the ``with`` block with ``table_name``."""
    try:
        yield
    except InputError as error:
        add_error_prefix(error, table_name)
        raise
