"""NumPy's .npy and .npz files. Nothing is unpickled."""

import math
import zipfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib import format as npy

from hitmill.arrays import Array
from hitmill.readers.column_mapping import FRAMES_HINT
from hitmill.readers.files import File, ReadRequest, raise_concatenation_error, read_each_file
from hitmill.readers.source import (
    MAX_COLUMNS,
    Fields,
    Source,
    create_column_source,
    create_record_source,
    make_default_names,
    make_numpy_field,
    make_record_fields,
)
from hitmill.schemas.errors import InputError


class StoredArray:
    """The array in a .npy ``stream`` of ``size`` bytes. Values and slices must be read in order."""

    def __init__(self, stream: Any, size: int) -> None:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self.is_fortran_order, self.dtype = read_header(stream)
        self._stream = stream
        stated_bytes, stored_bytes = math.prod(self.shape) * self.dtype.itemsize, size - stream.tell()
        if stated_bytes != stored_bytes and not self.dtype.hasobject:
            raise InputError(
                f"the array has {stored_bytes} bytes where its header states {stated_bytes}; "
                "it is truncated, or more than one array was saved to it"
            )

    @property
    def is_table(self) -> bool:
        if self.dtype.names:
            return len(self.shape) == 1
        return len(self.shape) == 2 and 0 < self.shape[1] <= MAX_COLUMNS

    def __len__(self) -> int:
        return int(self.shape[0]) if self.shape else 1

    def __getitem__(self, rows: slice) -> Array:
        return self.read_values(rows.stop - rows.start)

    def read_values(self, count: int) -> Array:
        if self.dtype.hasobject:
            raise InputError(
                "it holds pickled Python objects, which are never loaded; save arrays of numbers"
            )
        return np.frombuffer(self._stream.read(count * self.dtype.itemsize), self.dtype, count)


type Table = StoredArray | dict[str, StoredArray]


@read_each_file
def read_npy(file: File, request: ReadRequest) -> Iterator[Source]:
    """Yield the records, or the unnamed columns of a 2-D array, in a .npy file."""
    with file.open() as stream:
        array = StoredArray(stream, file.size)
        if not array.is_table:
            array.read_values(0)
            raise InputError(
                f"an array of {array.dtype} with the shape {array.shape} is not a table; save records. "
                f"{FRAMES_HINT}"
            )
        yield _create_source(array)


@read_each_file
def read_npz(file: File, request: ReadRequest) -> Iterator[Source]:
    """Yield a table of a .npz file: one of its arrays, or all its arrays as columns."""
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        members = archive.infolist()
        if first_offset := min((member.header_offset for member in members), default=0):
            raise_concatenation_error(first_offset)
        file.check_unpacked_size(sum(member.file_size for member in members))
        arrays = {
            member.filename.removesuffix(".npy"): StoredArray(archive.open(member), member.file_size)
            for member in members
            if member.filename.endswith(".npy")
        }
        columns = {name: array for name, array in arrays.items() if not array.dtype.names}
        tables: dict[str, Table] = {
            name: array for name, array in arrays.items() if array.is_table and array.shape[1:] != (1,)
        }
        if columns.keys() - tables.keys():
            tables[""] = columns
        name = request.select_table({name: partial(_make_fields, table) for name, table in tables.items()})
        yield _create_source(tables[name])


def _make_fields(table: Table) -> Fields:
    if isinstance(table, dict):
        return tuple(make_numpy_field(name, array.dtype, array.shape[1:]) for name, array in table.items())
    if table.dtype.names:
        return make_record_fields(table.dtype)
    return tuple(make_numpy_field(name, table.dtype) for name in make_default_names(table.shape[1]))


def _create_source(table: Table) -> Source:
    fields = _make_fields(table)
    if isinstance(table, dict):
        return create_column_source(fields, table, is_stored=True)
    if table.dtype.names:
        return create_record_source(table.dtype, len(table), lambda start, stop: table[start:stop])
    if table.is_fortran_order:
        return create_column_source(fields, {field.name: table.read_values(len(table)) for field in fields})
    record = np.dtype([(field.name, table.dtype) for field in fields])
    return create_record_source(
        record, len(table), lambda start, stop: table.read_values((stop - start) * len(fields)).view(record)
    )
