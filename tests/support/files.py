"""Writes tables of hits as other programs do."""

import gzip
import json

import awkward as ak
import h5py
import hdf5plugin
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import uproot


def to_records(columns):
    return np.rec.fromarrays(list(columns.values()), names=list(columns))


def to_rows(columns):
    return pa.table(columns).to_pylist()


def _save_arrow_stream(columns, path):
    table = pa.table(columns)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=70)


def _save_arrow_file(columns, path):
    table = pa.table(columns)
    with pa.ipc.new_file(path, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        writer.write_table(table, max_chunksize=70)


def _save_csv_gz(columns, path):
    with gzip.open(path, "wb") as stream:
        pyarrow.csv.write_csv(pa.table(columns), stream)


def _save_hdf5_records(columns, path):
    with h5py.File(path, "w") as file:
        file.create_dataset(
            "Hits", data=to_records(columns), chunks=(32,), maxshape=(None,), **hdf5plugin.Blosc()
        )


def _save_hdf5_columns(columns, path):
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            file[f"run/{name}"] = values


def _save_root_tree(columns, path):
    with uproot.recreate(path) as file:
        tree = file.mktree("digis", {name: values.dtype for name, values in columns.items()})
        for start in range(0, len(columns["x"]), 80):
            tree.extend({name: values[start : start + 80] for name, values in columns.items()})


def _save_root_ntuple(columns, path):
    with uproot.recreate(path) as file:
        file.mkrntuple("digis", ak.Array(columns))


SAVERS = {
    "hits.parquet": lambda columns, path: pq.write_table(pa.table(columns), path, row_group_size=90),
    "hits.feather": _save_arrow_file,
    "hits.arrows": _save_arrow_stream,
    "hits.csv": lambda columns, path: pyarrow.csv.write_csv(pa.table(columns), path),
    "hits.csv.gz": _save_csv_gz,
    "columns.json": lambda columns, path: path.write_text(json.dumps(pa.table(columns).to_pydict())),
    "rows.json": lambda columns, path: path.write_text(json.dumps(to_rows(columns), indent=1)),
    "hits.jsonl": lambda columns, path: path.write_text(
        "".join(f"{json.dumps(r)}\n" for r in to_rows(columns))
    ),
    "records.h5": _save_hdf5_records,
    "columns.h5": _save_hdf5_columns,
    "tree.root": _save_root_tree,
    "ntuple.root": _save_root_ntuple,
    "hits.npy": lambda columns, path: np.save(path, to_records(columns)),
    "columns.npz": lambda columns, path: np.savez_compressed(path, **columns),
    "records.npz": lambda columns, path: np.savez(path, to_records(columns)),
}


def save_hits(columns, path):
    """Save NumPy ``columns`` with the entry of ``SAVERS`` that the file name ends in."""
    (saver,) = (saver for name, saver in SAVERS.items() if path.name.endswith(name))
    saver(columns, path)
    return path


def make_hits(count=300, seed=0):
    """Return hits whose ids a float cannot hold."""
    rng = np.random.default_rng(seed)
    return {
        "event": np.sort(rng.integers(2**60, 2**60 + 20, count)),
        "module": np.uint64(2**64 - 4) + rng.integers(0, 3, count).astype(np.uint64),
        "x": rng.integers(0, 20, count).astype(np.uint16),
        "y": rng.integers(-5, 5, count).astype(np.int32),
        "charge": rng.random(count),
    }


def to_lists(columns):
    return {name: values.tolist() for name, values in columns.items()}
