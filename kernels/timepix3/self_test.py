"""A small run that launches every kernel of the Timepix3 decoder."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hitmill.kernels.targets.base import Target
from hitmill.kernels.timepix3 import words
from hitmill.kernels.timepix3.decoder import Findings, WordDecoder
from hitmill.kernels.timepix3.stages import HIT_DTYPES, PLACEMENT_SIZE, HitColumns, decode_hits
from hitmill.kernels.timepix3.time_of_flight import compute_time_of_flight

CHUNK_COUNT, CHUNK_WORDS = 12, 100


def run_self_test(target: Target) -> list[NDArray[Any]]:
    """Decode seeded words of four chips across a roll-over. Every target must return the same arrays."""
    rng = np.random.default_rng(0)
    shape = CHUNK_COUNT, CHUNK_WORDS
    times = words.PIXEL_PERIOD - 2**24 + np.cumsum(rng.integers(-(2**14), 2**16, shape)).reshape(shape)
    random_fields = rng.integers(2**16, size=shape) << 44 | rng.integers(2**14, size=shape) << 16
    chunks = (words.PIXEL - 16) << 60 | random_fields | (times & 0x3FFF) << 30 | (times >> 14) & 0xFFFF
    chunks[:, 0] = 8 * (CHUNK_WORDS - 1) << 48 | np.arange(CHUNK_COUNT) % 4 << 32 | words.HEADER_MAGIC
    chunks[:, 9] = words.TDC1_RISING << 56 | times[:, 9] << 12 | 1 << 5

    decoder = WordDecoder(target, Findings())
    decoder.start_file(chunks.size, has_headers=True)
    batch = decoder.resolve_batch(target.upload(chunks.ravel()))
    hits = HitColumns(*[target.empty(batch.hit_count, dtype) for dtype in HIT_DTYPES])
    placements = rng.integers(-1, 256, PLACEMENT_SIZE * words.CHIP_COUNT, np.int32)
    decode_hits(target, batch.words, batch.segments, placements, hits)

    edges = batch.edges.times_ns
    events = target.upload(np.arange(batch.hit_count) % 3)
    flight_times = [
        compute_time_of_flight(target, edges, hits.time_ns),
        compute_time_of_flight(target, edges, hits.time_ns, np.arange(len(edges)) // 6, events),
    ]
    # NaN would differ from itself in a comparison.
    return [*map(target.download, hits), *(np.nan_to_num(target.download(tof)) for tof in flight_times)]
