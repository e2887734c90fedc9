"""A seeded raw Timepix3 run on one chip, as a .tpx3 file of any length.

Cluster sizes, ToT and the disorder of the read-out are modelled on a measured neutron run: 4.7 hits a
cluster, and about half of the hits earlier than the one before.
"""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

type Ints = NDArray[np.int64]

HITS_PER_S = 10_000_000
TICKS_PER_S = 640_000_000
TICKS_PER_HIT = TICKS_PER_S // HITS_PER_S
SLICE_HITS = 500_000
"""The hits that are generated at a time. A slice lasts 50 ms, and starts with a TDC edge."""
CHUNK_WORDS = 320

# The fraction of clusters with 1, 2, 3... hits. Larger sizes follow a power law.
SIZE_FRACTIONS = (0.072, 0.119, 0.115, 0.256, 0.110, 0.123, 0.097, 0.048, 0.026)
MAX_CLUSTER_SIZE = 80


def generate_words(seed: int, hit_count: int) -> Iterator[Ints]:
    """Yield the words of a .tpx3 file with exactly ``hit_count`` hits, ``SLICE_HITS`` hits at a time."""
    for index, hits in enumerate(generate_slices(seed, hit_count)):
        yield encode_slice(index, *hits)


def generate_slices(seed: int, hit_count: int) -> Iterator[tuple[Ints, Ints, Ints, Ints]]:
    """Yield each slice's hits in read-out order: the column, row, ToT, and ticks since the slice began."""
    rng = np.random.default_rng(seed)
    for first in range(0, max(hit_count, 1), SLICE_HITS):
        x, y, tot, ticks = _generate_hits(rng, min(SLICE_HITS, hit_count - first))
        order = _compute_readout_order(rng, tot, ticks + first * TICKS_PER_HIT)
        yield x[order], y[order], tot[order], ticks[order]


def encode_slice(index: int, column: Ints, row: Ints, tot: Ints, ticks: Ints) -> Ints:
    """Return the words of slice number ``index``, given its hits from ``generate_slices``."""
    start = index * SLICE_HITS * TICKS_PER_HIT
    pixels = encode_pixels(column, row, tot, ticks + start)
    return add_chunk_headers(
        np.concatenate([encode_global_time(start // 16), [encode_tdc_edge(start // 2)], pixels])
    )


def encode_pixels(column: Ints, row: Ints, tot: Ints, ticks: Ints) -> Ints:
    """Return the word of each pixel, with ``tot`` in counts of 25 ns and ``ticks`` of 1.5625 ns."""
    coarse = (ticks + 15) >> 4
    address = (column >> 1) << 9 | (row >> 2) << 3 | (column & 1) << 2 | row & 3
    timing = (coarse & 0x3FFF) << 30 | tot << 20 | (16 * coarse - ticks) << 16 | (coarse >> 14) & 0xFFFF
    words: Ints = (0xB - 16) << 60 | address << 44 | timing
    return words


def encode_tdc_edge(counts: int, subtype: int = 0x6F, fine: int = 1) -> int:
    """Return the word of an edge at ``counts`` of 3.125 ns. The default ``subtype`` is TDC1 rising."""
    return subtype << 56 | (counts % 2**35) << 9 | fine << 5


def encode_global_time(counts: int) -> list[int]:
    """Return the two words of a global time, in ``counts`` of 25 ns."""
    return [0x44 << 56 | (counts & 0xFFFFFFFF) << 16, 0x45 << 56 | (counts >> 32) << 16]


def add_chunk_headers(payload: Ints, chip: int = 0) -> Ints:
    """Return ``payload`` with a header for ``chip`` before every ``CHUNK_WORDS`` words."""
    starts = np.arange(0, len(payload), CHUNK_WORDS)
    sizes = 8 * np.minimum(CHUNK_WORDS, len(payload) - starts)
    return np.insert(payload, starts, sizes << 48 | chip << 32 | int.from_bytes(b"TPX3", "little"))


def _generate_hits(rng: Generator, count: int) -> tuple[Ints, Ints, Ints, Ints]:
    tail = np.arange(len(SIZE_FRACTIONS) + 1, MAX_CLUSTER_SIZE + 1) ** -4.5
    fractions = np.concatenate([SIZE_FRACTIONS, tail * (1 - sum(SIZE_FRACTIONS)) / tail.sum()])
    sizes = 1 + rng.choice(len(fractions), count // 4 + 1000, p=fractions)
    cluster = np.repeat(np.arange(len(sizes)), sizes)[:count]
    cluster_count = int(cluster.max(initial=-1)) + 1
    rank = np.arange(count) - (np.cumsum(sizes) - sizes)[cluster]
    dx, dy = _generate_shapes(rng)
    shape = rng.integers(len(dx), size=cluster_count)[cluster]
    reach = int(max(np.abs(dx).max(), np.abs(dy).max()))
    x, y = rng.integers(reach, 256 - reach, (2, cluster_count))[:, cluster]
    tot = (rng.lognormal(2.7, 0.75, count) + 1).clip(max=1023).astype(np.int64)
    arrival = np.sort(rng.integers(count * TICKS_PER_HIT + 1, size=cluster_count))[cluster]
    time_walk = rng.exponential(200 / (tot + 4)).clip(max=120).astype(np.int64)
    return x + dx[shape, rank], y + dy[shape, rank], tot, arrival + time_walk


def _generate_shapes(rng: Generator) -> tuple[Ints, Ints]:
    """Return pixel offsets by distance from each of 256 centres, so that any prefix is one cluster."""
    dx, dy = np.indices((15, 15)).reshape(2, -1) - 7
    centre_x, centre_y = rng.uniform(-0.5, 0.5, (2, 256, 1))
    stretch = rng.uniform(0.75, 1.33, (256, 1))
    nearest = np.argsort(np.hypot((dx - centre_x) * stretch, (dy - centre_y) / stretch), axis=1)[
        :, :MAX_CLUSTER_SIZE
    ]
    return dx[nearest], dy[nearest]


def _compute_readout_order(rng: Generator, tot: Ints, ticks: Ints) -> NDArray[np.intp]:
    """A hit is read out after its ToT and its column's queue. A few are delayed far longer."""
    delay = 16 * tot + rng.lognormal(7.6, 0.7, len(ticks))
    delay[rng.random(len(ticks)) < 1e-5] = 270_000
    return np.argsort(ticks + delay)
