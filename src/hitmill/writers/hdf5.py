"""HDF5: one data set of records, which h5py, PyTables and pandas read without a plug-in.

Text columns are variable-length UTF-8 strings, which only h5py of the three reads.
"""

from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa

from hitmill.writers.base import Header
from hitmill.writers.columns import get_numpy_dtypes, get_table_name, to_numpy

CHUNK_BYTES = 2**19


class Hdf5Writer:
    """Fills each chunk in memory and writes it directly, which takes half the time of HDF5's chunk cache."""

    def __init__(self, path: Path, schema: pa.Schema, extension: str) -> None:
        self._schema = schema
        self._dtype = np.dtype(list(get_numpy_dtypes(schema, h5py.string_dtype()).items()))
        self._file = h5py.File(path, "w")
        self._dataset: h5py.Dataset | None = None
        self._chunk = np.empty(0, self._dtype)
        self._row_count = 0

    @staticmethod
    def read_header(path: Path) -> Header:
        with h5py.File(path, "r") as file:
            (dataset,) = file.values()
            metadata = {key.encode(): value.encode() for key, value in dataset.attrs.items()}
            return Header(dataset.dtype.names or (), metadata)

    def write(self, table: pa.Table) -> None:
        if self._dataset is None:
            self._dataset = self._create_dataset(len(table))
        self._dataset.id.set_extent((self._row_count + len(table),))
        for batch in table.to_batches():
            columns, offset = {name: to_numpy(name, batch[name]) for name in batch.schema.names}, 0
            while offset < len(batch):
                start = self._row_count % len(self._chunk)
                records = self._chunk[start : start + len(batch) - offset]
                for name, values in columns.items():
                    records[name] = values[offset : offset + len(records)]
                offset += len(records)
                self._row_count += len(records)
                if start + len(records) == len(self._chunk):
                    self._write_chunk(self._dataset, len(self._chunk))

    def close(self) -> None:
        try:
            with self._file:
                if self._dataset is None:
                    self._create_dataset(0)
                elif row_count := self._row_count % len(self._chunk):
                    self._write_chunk(self._dataset, row_count)
        except RuntimeError as error:  # h5py raises this when the flush on closing fails.
            raise OSError(error) from error

    def _write_chunk(self, dataset: h5py.Dataset, row_count: int) -> None:
        """Write the chunk, whose first ``row_count`` records are the last rows of the data set."""
        start = self._row_count - row_count
        if self._dtype.hasobject:  # Strings are stored outside the chunk, so HDF5 must convert the records.
            dataset[start : self._row_count] = self._chunk[:row_count]
        else:
            self._chunk[row_count:] = 0
            dataset.id.write_direct_chunk((start,), self._chunk)

    def _create_dataset(self, first_row_count: int) -> h5py.Dataset:
        chunk_rows = min(max(first_row_count, 1024), max(CHUNK_BYTES // self._dtype.itemsize, 1))
        self._chunk, name = np.empty(chunk_rows, self._dtype), get_table_name(self._schema)
        dataset = self._file.create_dataset(name, (0,), self._dtype, maxshape=(None,), chunks=(chunk_rows,))
        for key, value in (self._schema.metadata or {}).items():
            dataset.attrs[key.decode()] = value.decode()
        return dataset
