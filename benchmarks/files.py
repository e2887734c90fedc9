"""File to file in every format, beside that format's own library: python -m benchmarks.files

The baseline is the library's read, the in-memory call and the library's write. Each input is timed with
Arrow as the output, and each output format with Arrow as the input.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import awkward as ak
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
import tifffile
import uproot

import hitmill
from benchmarks.timing import measure_interleaved_s, print_table
from benchmarks.untuned import to_arrays
from hitmill.simulate import pixels, timepix3

SIZES = (100, 10**4, 10**6)
SLOW_FORMATS = ("csv.gz", "json", "jsonl", "t3pa", "pmf", "clog", "tiff")
MAX_SLOW_HITS = 10**5
"""By default the slow formats stop at this many hits."""


def to_records(table):
    return np.rec.fromarrays(list(to_arrays(table).values()), names=table.column_names)


def write_arrow(table, path):
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)


def write_csv(table, path):
    with pa.output_stream(path) as stream:
        pyarrow.csv.write_csv(table, stream)


def write_hdf5(table, path):
    with h5py.File(path, "w") as file:
        file["Hits"] = to_records(table)


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["Hits"][:]


def write_root(table, path):
    columns = to_arrays(table)
    with uproot.recreate(path) as file:
        tree = file.mktree("Hits", {name: values.dtype for name, values in columns.items()})
        for start in range(0, len(table), 2**17):
            tree.extend({name: values[start : start + 2**17] for name, values in columns.items()})


def write_rntuple(table, path):
    with uproot.recreate(path) as file:
        file.mkrntuple("Hits", ak.Array(to_arrays(table)))


def read_root(path):
    with uproot.open(path, array_cache=None) as file:
        return file["Hits"].arrays(library="np")


def write_t3pa(table, path):
    hits, options = to_arrays(table), pyarrow.csv.WriteOptions(include_header=False, delimiter="\t")
    ticks = (hits["time"] / 1.5625).astype(np.int64)
    columns = [
        np.arange(len(ticks)),
        256 * hits["y"] + hits["x"],
        -(-ticks // 16),
        hits["charge"],
        -ticks % 16,
    ]
    with path.open("wb") as stream:
        stream.write(b"Index\tMatrix Index\tToA\tToT\tFToA\tOverflow\n")
        pyarrow.csv.write_csv(pa.table([*columns, 0 * ticks], list("abcdef")), stream, options)


def split_into_frames(table):
    """Return the rows x, y and charge of each 1,000 hits."""
    rows = np.column_stack([table[name].to_numpy() for name in ("x", "y", "adc")])
    return np.split(rows, range(1000, len(rows), 1000))


def write_pmf(table, path):
    frames = ("".join(f"{x}\t{y}\t{q}\n" for x, y, q in frame.tolist()) for frame in split_into_frames(table))
    path.write_text("#\n".join(frames))


def write_clog(table, path):
    frames = ("\n".join(map(str, frame.tolist())) for frame in split_into_frames(table))
    path.write_text("".join(f"Frame {i} ({i}.0, 1.0 s)\n{frame}\n\n" for i, frame in enumerate(frames)))


def write_tiff(table, path):
    frames = split_into_frames(table)
    images = np.zeros((len(frames), 416, 160), np.uint16)
    for image, frame in zip(images, frames, strict=True):
        image[frame[:, 1], frame[:, 0]] = frame[:, 2]
    tifffile.imwrite(path, images, photometric="minisblack")


WRITERS = {
    "pmf": write_pmf,
    "clog": write_clog,
    "tiff": write_tiff,
    "arrow": write_arrow,
    "parquet": pq.write_table,
    "csv": write_csv,
    "csv.gz": write_csv,
    "json": lambda table, path: path.write_text(json.dumps(table.to_pydict())),
    "jsonl": lambda table, path: table.to_pandas().to_json(path, orient="records", lines=True),
    "h5": write_hdf5,
    "root": write_root,
    "rntuple.root": write_rntuple,
    "npy": lambda table, path: np.save(path, to_records(table)),
    "npz": lambda table, path: np.savez(path, **to_arrays(table)),
}
READERS = {
    "arrow": lambda path: pa.ipc.open_file(pa.OSFile(str(path))).read_all(),
    "parquet": pq.read_table,
    "csv": pyarrow.csv.read_csv,
    "csv.gz": pyarrow.csv.read_csv,
    "json": lambda path: json.loads(path.read_bytes()),
    "jsonl": pyarrow.json.read_json,
    "h5": read_hdf5,
    "root": read_root,
    "rntuple.root": read_root,
    "npy": np.load,
    "npz": lambda path: dict(np.load(path)),
    "tpx3": hitmill.read,  # no library but hitmill's reads these
    "t3pa": hitmill.read,
    "pmf": hitmill.read,
    "clog": hitmill.read,
    "tiff": hitmill.read,
}
OUTPUTS = ("parquet", "csv", "csv.gz", "json", "jsonl", "h5", "root")


def make_collision_hits(hit_count):
    """``hit_count`` hits of cms_pu50. A few events repeat under new numbers, which is quicker."""
    sample = to_arrays(pixels.generate("cms_pu50", 1, 1 if hit_count < 40_000 else 4))
    hits = {name: np.resize(values, hit_count) for name, values in sample.items()}
    hits["event"] += (4 * (np.arange(hit_count) // len(sample["x"]))).astype(np.uint32)
    return pa.table(hits)


def write_input(extension, table, path):
    if extension in WRITERS:
        WRITERS[extension](table, path)
        return
    raw = path.with_suffix(".tpx3")
    raw.write_bytes(b"".join(timepix3.generate_words(1, len(table))))
    if extension == "t3pa":
        write_t3pa(hitmill.read(raw), path)


def measure_formats(directory, table, source, target, threads):
    path, output = directory / f"hits.{source}", directory / f"clusters.{target}"
    write_input(source, table, path)
    settings = {"threads": threads, "device": "cpu"} | ({} if source in WRITERS else {"detector": "timepix3"})

    def run_baseline():
        WRITERS[target](hitmill.cluster(READERS[source](path), **settings).clusters, output)

    rounds = 8 if len(table) <= 10**4 else 2
    hitmill_s, baseline_s = measure_interleaved_s(
        [lambda: hitmill.cluster_file(path, output, overwrite=True, **settings), run_baseline], rounds
    )
    return (
        source,
        target,
        len(table),
        1e3 * hitmill_s,
        1e9 * hitmill_s / len(table),
        1e3 * baseline_s,
        hitmill_s / baseline_s,
    )


def measure_all(options) -> Iterator[tuple]:
    pairs = [(extension, "arrow") for extension in READERS] + [("arrow", extension) for extension in OUTPUTS]
    for size in options.sizes:
        full_table = make_collision_hits(size)
        for source, target in pairs:
            is_slow = not options.all and (source in SLOW_FORMATS or target in SLOW_FORMATS)
            table = full_table.slice(0, MAX_SLOW_HITS) if is_slow else full_table
            if not options.formats or {source, target} & set(options.formats):
                with tempfile.TemporaryDirectory() as directory:
                    yield measure_formats(Path(directory), table, source, target, options.threads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--formats", nargs="+", choices=READERS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--all", action="store_true", help="time the slow formats at the full size")
    options = parser.parse_args()
    pa.set_cpu_count(options.threads)
    print_table(["input", "output", "hits", "ms", "ns a hit", "baseline, ms", "ratio"], measure_all(options))


if __name__ == "__main__":
    main()
