"""ROOT: one flat TTree, which every version of ROOT reads, and a TObjString for each metadata entry."""

from pathlib import Path
from typing import Any

import awkward as ak
import pyarrow as pa
import uproot

from hitmill.writers.base import Header
from hitmill.writers.columns import get_numpy_dtypes, get_table_name, to_numpy

ROWS_PER_BASKET = 2**18


class RootWriter:
    """Writes baskets of at most ``ROWS_PER_BASKET`` rows, compressed with Zstandard."""

    def __init__(self, path: Path, schema: pa.Schema, extension: str) -> None:
        branch_types = get_numpy_dtypes(schema, "string")
        self._stream = path.open("w+b")  # uproot would parse a file name as a URL.
        self._file = uproot.recreate(self._stream, compression=uproot.ZSTD(1))
        self._tree = self._file.mktree(get_table_name(schema), branch_types)
        for key, value in (schema.metadata or {}).items():
            self._file[key.decode()] = value.decode()

    @staticmethod
    def read_header(path: Path) -> Header:
        with path.open("rb") as stream, uproot.open(stream) as directory:
            classes = directory.classnames(cycle=False)
            keys = [key for key, class_name in classes.items() if class_name == "TObjString"]
            (tree_name,) = classes.keys() - keys
            metadata = {key.encode(): str(directory[key]).encode() for key in keys}
            return Header(tuple(directory[tree_name].keys()), metadata)

    def write(self, table: pa.Table) -> None:
        for start in range(0, len(table), ROWS_PER_BASKET):
            (basket,) = table.slice(start, ROWS_PER_BASKET).combine_chunks().to_batches()
            self._tree.extend({name: _to_branch(name, basket[name]) for name in basket.schema.names})

    def close(self) -> None:
        with self._stream:
            self._file.close()


def _to_branch(name: str, column: pa.Array) -> Any:
    values = to_numpy(name, column)
    return ak.from_iter(values) if values.dtype.hasobject else values
