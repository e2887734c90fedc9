"""Fuzzes hitmill's own decoders with atheris. Bad bytes must give an ``InputError`` and nothing else.

    pip install atheris
    python fuzz/decoders.py tpx3|frames|clog -max_total_time=180 -timeout=20

The other options are libFuzzer's. A failing input is saved as ``crash-*``; pass that file to repeat it.
Each input is also read in tiny batches, which must give the same hits. For ``tpx3``, those reads run the
CPU's and the GPU's kernels as Python, with a bounds check on every array access.
"""

import io
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest.mock import patch

import atheris
import numpy as np
import tifffile

with atheris.instrument_imports(include=["hitmill.kernels.timepix3", "hitmill.readers.formats"]):
    from hitmill.kernels.timepix3 import decoder
    from hitmill.readers.formats.frames import clog, images, reader, tokens  # noqa: F401
    from hitmill.readers.formats.timepix3 import tpx3, word_file

from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.readers import Upload, open_hits
from hitmill.schemas.errors import InputError
from hitmill.simulate import timepix3 as simulate

OWN_DIRECTORIES = {"timepix3", "frames", "fuzz"}


class CheckedArray:
    """A kernel's array argument. Unlike NumPy, it rejects a negative index."""

    def __init__(self, array):
        self._array = array

    def __getitem__(self, index):
        value = self._array[self._check_index(index)]
        return value if self._array.dtype == np.int32 else value.item()  # Numba widens to int64.

    def __setitem__(self, index, value):
        self._array[self._check_index(index)] = value

    def _check_index(self, index):
        if not 0 <= index < len(self._array):
            raise IndexError(f"index {index} is outside an array of length {len(self._array)}")
        return index


def wrap_argument(argument):
    if isinstance(argument, tuple):
        return type(argument)(*map(wrap_argument, argument))
    return CheckedArray(argument) if isinstance(argument, np.ndarray) else argument


class InterpretedTarget(CpuTarget):
    """Runs kernels as Python. With ``on_gpu``, the decoder launches the GPU's kernels."""

    def __init__(self, on_gpu):
        super().__init__(threads=1)
        self.on_gpu = on_gpu

    def launch(self, kernel, count, *arguments):
        checked = list(map(wrap_argument, arguments))
        return [kernel.body(i, *checked) for i in range(count)]

    def scan(self, kernel, count, *arguments):
        return np.cumsum([0, *self.launch(kernel, count, *arguments)], dtype=np.int32)


def read_columns(data, settings, target=None):
    """Return the hits and TDC edges as lists, or None for a proper ``InputError``."""
    try:
        hits = open_hits(Upload(data), settings, purpose="read", target=target)
    except InputError as error:
        # The readers convert any exception to InputError. One that starts in a decoder is a bug.
        cause = error.__cause__
        if cause and not isinstance(cause, decoder.InconsistentClockError):
            origin = Path(traceback.extract_tb(cause.__traceback__)[-1].filename)
            if origin.parent.name in OWN_DIRECTORIES:
                raise cause from None
        return None
    return [values.tolist() for values in hits.columns.values()], hits.triggers


def encode_run(script):
    """Encode each 4 bytes of ``script`` as a chunk with one timed word, which reaches the clock rules."""
    chunks = [np.empty(0, np.int64)]
    for kind, chip, mantissa, exponent in zip(*[iter(script)] * 4, strict=False):
        counts = mantissa << 20 + exponent % 16
        words = [
            simulate.encode_pixels(*np.array([[1], [2], [3], [16 * counts]])),
            [simulate.encode_tdc_edge(8 * counts) | kind >> 2 << 44],
            simulate.encode_global_time(counts),
            [0x5C << 56 | counts % 2**34 << 12],
        ]
        chunks.append(simulate.add_chunk_headers(np.array(words[kind % 4]), chip % 4))
    return np.concatenate(chunks).tobytes()


def fuzz_tpx3(data):
    options, data = data[0] if data else 0, data[1:]
    data = encode_run(data) if options & 1 else data
    settings = {"format": "raw" if options & 3 == 2 else "tpx3", "whole_chunks": bool(options & 4)}
    settings |= {"allow_pauses": bool(options & 8), "detector": "timepix3"}
    host = InterpretedTarget(on_gpu=False)
    with patch.object(decoder, "HOST", host), patch.object(tpx3, "HOST", host):
        on_gpu = read_columns(data, settings, InterpretedTarget(on_gpu=True))
        with patch.object(word_file, "CACHE_WORDS", 1 + 5 * (options >> 4)):
            in_batches = read_columns(data, settings)
    compiled = read_columns(data, settings)
    np.testing.assert_equal(on_gpu, compiled)
    np.testing.assert_equal(in_batches, compiled)


def fuzz_frames(data, format):
    settings = {"format": format, "decimal": ".,"[len(data) % 2], "separate_files": len(data) % 3 == 0}
    with patch.object(tokens, "CHUNK_BYTES", 13), patch.object(images, "BLOCK_PIXELS", 1001):
        in_chunks = read_columns(data, settings)
    np.testing.assert_equal(in_chunks, read_columns(data, settings))


def create_seeds(name):
    if name == "tpx3":
        words = np.concatenate(list(simulate.generate_words(0, 40)))
        return [b"\0" + words.tobytes(), b"\2" + words[1:].tobytes(), b"\1" + bytes(range(64))]
    if name == "clog":
        return [
            b"Frame 1 (17.0, 1.0 s)\n[3, 7, 30] [4, 7, 1.5]\n\nFrame 2 (1, 0 s)\n",
            b"Frame 1 (\n[1,2,3,4]",
        ]
    frames, npy, tiff = np.arange(50, dtype=np.uint8).reshape(2, 5, 5) % 3, io.BytesIO(), io.BytesIO()
    np.save(npy, frames)
    tifffile.imwrite(tiff, frames)
    return [
        b"0 0 1.5 0\n" * 8,
        b"x,y,tot\n3,7,30\n#\n4,8,20\n",
        b"3\t7\t30\r\n#\r\n",
        npy.getvalue(),
        tiff.getvalue(),
    ]


def main():
    name, options = sys.argv[1], sys.argv[2:]
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as corpus:
        for index, seed in enumerate(create_seeds(name)):
            Path(corpus, str(index)).write_bytes(seed)
        if all(option.startswith("-") for option in options):
            options = ["-max_len=600", *options, corpus]
        atheris.Setup(
            [sys.argv[0], *options], fuzz_tpx3 if name == "tpx3" else lambda data: fuzz_frames(data, name)
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
