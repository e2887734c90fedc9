"""HDF5: a table of records as PyTables writes it, a group with a data set per column, or a pandas frame."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import h5py
import hdf5plugin  # noqa: F401 (importing it registers Blosc and the other filters)
import numpy as np

from hitmill.arrays import Array
from hitmill.readers.files import File, ReadRequest, raise_concatenation_error, read_each_file
from hitmill.readers.memory import has_event_name
from hitmill.readers.source import (
    Field,
    Fields,
    Source,
    check_column_count,
    create_column_source,
    create_record_source,
    make_numpy_field,
)
from hitmill.schemas.errors import InputError

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_END_ADDRESS_OFFSETS = (40, 44, 28, 28)
"""For each superblock version, the offset of the end-of-file address if addresses have 8 bytes."""
PANDAS_INDEX = "pandas_index"
_PANDAS_REMEDY = "save it with to_parquet, or with reset_index() and to_hdf(format='fixed')"


@dataclass
class _Column:
    """A data set, one column of a 2-D data set, or one member of a data set of records."""

    dataset: h5py.Dataset
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    key: tuple[int | str, ...] = ()

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    def __getitem__(self, rows: slice) -> Array:
        if not len(self):
            return np.empty(0, np.int64)
        if self.key and self.dataset.ndim == 1 and not self.dataset.dtype.names:
            raise InputError(
                "a text column of pandas's `fixed` format is pickled, and is never loaded; save the frame "
                "with to_parquet, or with to_hdf(format='table', data_columns=True)"
            )
        if not self.shape:
            return np.array([self.dataset[()]])
        values = _read_rows(self.dataset, rows.start, rows.stop, *self.key)
        return values.view(self.dtype) if self.dtype.kind in "mM" else values


type Table = h5py.Dataset | dict[str, _Column]


@read_each_file
def read_hdf5(file: File, request: ReadRequest) -> Iterator[Source]:
    """Yield the selected table of an HDF5 file."""
    with file.open() as stream, h5py.File(file.data if isinstance(file.data, Path) else stream, "r") as root:
        if file.head.startswith(SIGNATURE):
            offset = _END_ADDRESS_OFFSETS[file.head[8]]
            end = int.from_bytes(file.head[offset : offset + 8], "little")
            if 0 < end < file.size and stream.read_at(len(SIGNATURE), end) == SIGNATURE:
                raise_concatenation_error(end)
        tables, broken_links = _find_tables(root, not file.is_upload, request.settings.table is None)
        _check_links(broken_links, lambda link: not tables or link.lower().endswith("hits"))
        path = request.select_table({path: partial(_make_fields, table) for path, table in tables.items()})
        _check_links(broken_links, lambda link: link.rpartition("/")[0] == path)
        table, fields = tables[path], _make_fields(tables[path])
        datasets = (
            {table[f.name].dataset for f in fields if f.kind != "array"}
            if isinstance(table, dict)
            else {table}
        )
        sizes = (max(data.size, math.prod(data.chunks or ())) * data.dtype.itemsize for data in datasets)
        file.check_unpacked_size(sum(sizes))
        for dataset in datasets:
            _check_virtual_sources(dataset)
        if isinstance(table, dict):
            yield create_column_source(*_drop_unique_index(table), is_stored=True)
        elif path.endswith("table") and table.parent.attrs.get("pandas_type") == b"frame_table":
            yield create_column_source(*_drop_unique_index(_get_pandas_table_columns(table)), is_stored=True)
        else:
            chunk_rows = table.chunks[0] if table.chunks else 1
            source = create_record_source(table.dtype, len(table), partial(_read_rows, table), chunk_rows)
            yield replace(source, fields=fields)


def _read_rows(dataset: h5py.Dataset, start: int, stop: int, *key: int | str) -> Array:
    """Read a range of rows, or with ``key`` one column or member of them."""
    values: Any
    try:
        values = dataset[start:stop, *key]
    except OSError:
        # PyTables stores booleans as bit fields, which h5py cannot convert, so they are read as stored.
        stored_type, space = dataset.id.get_type(), dataset.id.get_space()
        if dataset.dtype.hasobject or dataset.dtype.shape or stored_type.get_size() != dataset.dtype.itemsize:
            raise
        values = np.empty((stop - start, *dataset.shape[1:]), dataset.dtype)
        space.select_hyperslab((start,) + (0,) * (values.ndim - 1), values.shape)
        dataset.id.read(h5py.h5s.create_simple(values.shape), space, values, stored_type)
        values = values[key[0]] if key and isinstance(key[0], str) else values[:, *key]
    return np.asarray(values)


def _find_tables(
    root: h5py.File, is_trusted: bool, prefers_hits: bool
) -> tuple[dict[str, Table], dict[str, str]]:
    """Return each table, and the target of each broken link, by path. Only a trusted file opens others.

    With ``prefers_hits``, a table called Hits makes the others irrelevant. Opening each takes 0.2 ms.
    """
    links: dict[str, Any] = {}
    root.visititems_links(links.__setitem__)
    for path, link in links.items():
        if not is_trusted and not isinstance(link, h5py.HardLink | h5py.SoftLink):
            _reject_reference(path)
    if (
        is_trusted
        and prefers_hits
        and any(path.lower() == "hits" and _has_records(root.get(path)) for path in links)
    ):
        links = {path: link for path, link in links.items() if path.lower().endswith("hits")}
    tables: dict[str, Table] = {}
    broken_links, frames = {}, {}
    for path, link in links.items():
        node = root.get(path)
        if node is None:
            broken_links[path] = getattr(link, "filename", link.path)
        elif isinstance(node, h5py.Group) and np.array_equal(node.attrs.get("pandas_type"), b"frame"):
            frames[path] = node
        elif isinstance(node, h5py.Dataset) and node.shape is not None:
            if not is_trusted and (node.is_virtual or node.external):
                _reject_reference(path)
            if node.ndim == 1 and node.dtype.names:
                tables[path] = node
            else:
                group, _, name = path.rpartition("/")
                tables.setdefault(group, {})[name] = _Column(node, node.dtype, node.shape)
    return tables | {path: _get_pandas_frame_columns(group) for path, group in frames.items()}, broken_links


def _has_records(node: Any) -> bool:
    return (
        isinstance(node, h5py.Dataset)
        and node.ndim == 1
        and node.id.get_type().get_class() == h5py.h5t.COMPOUND
    )


def _reject_reference(path: str) -> NoReturn:
    raise InputError(
        f"{path!r:.80} refers to another file, which an upload may not; copy the data into this one"
    )


def _check_links(broken_links: dict[str, str], is_needed: Callable[[str], bool]) -> None:
    for path in filter(is_needed, broken_links):
        raise InputError(f"{path!r:.80} is a link to {broken_links[path]!r:.200}, which cannot be opened")


def _check_virtual_sources(dataset: h5py.Dataset) -> None:
    """HDF5 returns the fill value, with no error, for the rows of a source that it cannot open."""
    if not dataset.is_virtual:
        return
    sources, own_path = dataset.virtual_sources(), Path(dataset.file.filename)
    for file_name, dataset_name in {(source.file_name, source.dset_name) for source in sources}:
        candidates = [own_path.parent / file_name, own_path.parent / Path(file_name).name, Path(file_name)]
        path = own_path if file_name == "." else next(filter(Path.is_file, candidates), None)
        if path is not None:
            with h5py.File(path, "r") as source_file:
                if dataset_name in source_file:
                    continue
        raise InputError(
            f"the virtual data set {dataset.name!r:.80} takes its rows from {dataset_name!r:.80} in "
            f"{file_name!r:.200}, which does not exist"
        )


def _get_pandas_frame_columns(group: h5py.Group) -> dict[str, _Column]:
    """Return the columns of pandas's ``fixed`` format, which has one 2-D data set for each type."""
    if "axis1" not in group or "axis0" not in group:
        raise InputError(f"the pandas frame {group.name!r:.80} has a MultiIndex; {_PANDAS_REMEDY}")
    index = group["axis1"]
    # pandas stores an empty array as one element with the attribute "shape", and None as the pickle "N.".
    shape = (0,) if "shape" in index.attrs else index.shape
    index_name = _decode(index.attrs.get("name", b"N."))
    columns = {PANDAS_INDEX if index_name == "N." else index_name: _Column(index, index.dtype, shape)}
    for block in range(int(group.attrs["nblocks"])):
        names, values = group[f"block{block}_items"], group[f"block{block}_values"]
        check_column_count(len(columns) + len(names))
        dtype = _get_time_dtype(values.attrs.get("value_type")) or values.dtype
        for position, name in enumerate(map(_decode, names[:])):
            columns[name] = _Column(values, dtype, shape, (position,))
    return columns


def _get_pandas_table_columns(table: h5py.Dataset) -> dict[str, _Column]:
    """Return the columns of pandas's ``table`` format, if none of their names is pickled."""
    if any(name.startswith("values_block_") for name in table.dtype.names):
        raise InputError(
            "pandas's HDF5 `table` format stores the column names in pickles, which are never loaded; "
            f"{_PANDAS_REMEDY}, or pass data_columns=True"
        )
    columns = {}
    for name in table.dtype.names:
        dtype = _get_time_dtype(table.attrs.get(f"{name}_dtype")) or table.dtype[name]
        columns[PANDAS_INDEX if name == "index" else name] = _Column(table, dtype, table.shape, (name,))
    return columns


def _drop_unique_index(columns: dict[str, _Column]) -> tuple[Fields, dict[str, _Column]]:
    """Keep an unnamed pandas index only if it repeats and may hold the events, as for a frame in memory."""
    index = columns.get(PANDAS_INDEX)
    if index is not None and (
        has_event_name([*columns]) or len(np.unique(index[0 : len(index)])) == len(index)
    ):
        columns = {name: column for name, column in columns.items() if column is not index}
    return _make_fields(columns), columns


def _get_time_dtype(stated_type: Any) -> np.dtype[Any] | None:
    """Return the timestamp or duration type that pandas states for a column that it stores as int64."""
    match = re.match(r"(datetime64|timedelta64)(?:\[(\w+))?", _decode(stated_type))
    return np.dtype(f"{match[1]}[{match[2] or 'ns'}]") if match else None


def _decode(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _make_fields(table: Table) -> Fields:
    if isinstance(table, dict):
        return tuple(_make_field(name, column.dtype, column.shape[1:]) for name, column in table.items())
    dtype = table.dtype  # h5py builds it anew for each access.
    return tuple(_make_field(name, dtype[name], ()) for name in dtype.names)


def _make_field(name: str, dtype: np.dtype[Any], row_shape: tuple[int, ...]) -> Field:
    field = make_numpy_field(name, dtype, row_shape)
    is_string = field.kind == "other" and h5py.check_string_dtype(dtype)
    return Field(name, "text", "string") if is_string else field
