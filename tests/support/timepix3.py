"""Encoders for raw Timepix3 words, and a slow decoder that follows the format's description."""

import numpy as np
import pyarrow as pa

from hitmill.kernels.timepix3.time_of_flight import compute_time_of_flight
from hitmill.readers import Upload, open_batches, open_hits

TICK_NS = 1.5625
SECOND = 640_000_000
"""In ticks, like every time in these tests."""
ROLLOVER = 16 * 2**30
CONTROL_WORD = 0x71 << 56


def encode_pixel(ticks, column=0, row=0, tot=1):
    coarse = -(-ticks // 16)
    address = (column // 2) << 53 | (row // 4) << 47 | (column % 2) << 46 | (row % 4) << 44
    return (
        0xB << 60 | address | coarse % 2**14 << 30 | tot << 20 | -ticks % 16 << 16 | coarse // 2**14 % 2**16
    )


def encode_edge(ticks, subtype=0x6F, fine=1, number=0):
    return subtype << 56 | number % 2**12 << 44 | ticks // 2 % 2**35 << 9 | fine << 5


def encode_heartbeat(ticks):
    return 0x5C << 56 | ticks // 16 % 2**34 << 12


def encode_global_time(ticks):
    return [0x44 << 56 | ticks // 16 % 2**32 << 16, 0x45 << 56 | ticks // 16 // 2**32 << 16]


def encode_words(*words):
    return np.array(words, "<u8").tobytes()


def encode_chunk(*words, chip=0):
    return b"TPX3" + bytes([chip, 0]) + (8 * len(words)).to_bytes(2, "little") + encode_words(*words)


def decode_pixels(data):
    """Return the chip, column, row, ToT and ticks modulo ``ROLLOVER`` of each pixel of a .tpx3 file."""
    words, pixels = np.frombuffer(data, "<u8").tolist(), []
    while words:
        chip, length = words[0] >> 32 & 0xFF, (words[0] >> 48) // 8
        for word in words[1 : 1 + length]:
            bits = f"{word:064b}"

            def get_field(high, low, bits=bits):
                return int(bits[63 - high : 64 - low], 2)

            if get_field(63, 60) == 0xB:
                column, row = (
                    2 * get_field(59, 53) + get_field(46, 46),
                    4 * get_field(52, 47) + get_field(45, 44),
                )
                ticks = 16 * (16384 * get_field(15, 0) + get_field(43, 30)) - get_field(19, 16)
                pixels.append((chip, column, row, get_field(29, 20), ticks % ROLLOVER))
        words = words[1 + length :]
    return pixels


def download_table(hits, target):
    """Return ``hits.to_table()``. Columns on a GPU get their ``tof`` there."""
    if target is None or not target.on_gpu:
        return hits.to_table()
    columns = dict(hits.columns)
    if hits.triggers is not None:
        events = target.upload(columns["event"]) if "event" in columns else None
        columns["tof"] = compute_time_of_flight(
            target, hits.triggers, columns["time"], hits.trigger_events, events
        )
    return pa.table({name: target.download(target.upload(values)) for name, values in columns.items()})


def read_hits(*files, target=None, batch_rows=1000, **settings):
    """Return the columns as lists, with times in ticks, and ``warnings``. Batches must give the same."""
    uploads = [Upload(data) for data in files]
    hits = open_hits(uploads, settings, purpose="read", target=target)
    batches = list(open_batches(uploads, settings, batch_rows, purpose="read", target=target))
    table = download_table(hits, target)
    batched = pa.concat_tables(download_table(batch, target) for batch in batches)
    assert batched.schema == table.schema
    assert all(np.array_equal(batched[name], table[name], equal_nan=True) for name in table.column_names)
    assert batches[-1].warnings == hits.warnings
    columns = {
        name: (np.asarray(table[name]) / (TICK_NS if name in ("time", "tof") else 1)).tolist()
        for name in table.column_names
    }
    return columns | ({"warnings": "\n".join(hits.warnings)} if hits.warnings else {})
