"""The dashboard's example inputs. ``DetectorSpec.example`` names one of these functions.

Each takes no argument and returns the name and the content of a small file, the same on every call.
"""

import numpy as np
import pyarrow as pa

from hitmill.simulate import pixels, timepix3, tpc
from hitmill.writers import encode_table

PULSE_COUNT = 8
PULSE_TICKS = timepix3.TICKS_PER_S // 40
NEUTRON_COUNT = 250_000
SPOKE_COUNT = 10
HOT_PIXELS = np.array([[31, 212], [203, 47], [228, 181]])
HOT_HIT_COUNT = 4500


def simulate_telescope() -> tuple[str, bytes]:
    """Return 2,000 events of a beam telescope."""
    return _encode_parquet("telescope", pixels.generate("telescope", 0, 2000))


def simulate_cms() -> tuple[str, bytes]:
    """Return three events of the CMS pixel detector at pile-up 50."""
    return _encode_parquet("cms", pixels.generate("cms_pu50", 0, 3))


def simulate_tpc() -> tuple[str, bytes]:
    """Return one event of 2,000 tracks in six sectors of ALICE's TPC."""
    return _encode_parquet("tpc", tpc.simulate(0, tpc.Config(tracks=2000, sectors=range(6))))


def simulate_radiograph() -> tuple[str, bytes]:
    """Return a raw Timepix3 run: a Siemens star in a pulsed neutron beam, on a chip with three hot pixels."""
    rng = np.random.default_rng(0)
    centre = rng.normal(127.5, 80, (2, NEUTRON_COUNT))
    radius, angle = np.hypot(*(centre - 127.5)), np.arctan2(*(centre - 127.5))
    is_shaded = (radius < 96) & (np.sin(SPOKE_COUNT * angle) > 0)
    centre = centre[:, ~is_shaded | (rng.random(NEUTRON_COUNT) < 0.22)]
    neutron_count = centre.shape[1]
    pulse_phase = rng.gamma(3.5, 0.085, neutron_count) % 1
    arrival_ticks = (rng.integers(PULSE_COUNT, size=neutron_count) + pulse_phase) * PULSE_TICKS

    # A neutron's light spreads over 3 x 3 pixels. Those above the threshold fire, with time walk.
    offsets = np.indices((3, 3)).reshape(2, 1, -1) - 1
    neighbours = centre.round().astype(np.int64)[:, :, None] + offsets
    (x, y), distance = neighbours, np.linalg.norm(neighbours - centre[:, :, None], axis=0)
    width = rng.uniform(0.3, 0.55, (neutron_count, 1))
    amplitude = rng.lognormal(3.7, 0.5, (neutron_count, 1))
    tot = (amplitude * np.exp(-0.5 * (distance / width) ** 2) - 2).clip(max=1023).astype(np.int64)
    ticks = np.reshape(arrival_ticks, (-1, 1)) + rng.exponential(70 / (tot.clip(0) + 6))
    has_fired = (tot > 0) & (np.minimum(x, y) >= 0) & (np.maximum(x, y) < 256)

    noise = [
        *HOT_PIXELS[rng.integers(len(HOT_PIXELS), size=HOT_HIT_COUNT)].T,
        rng.integers(1, 4, HOT_HIT_COUNT),
        rng.integers(PULSE_COUNT * PULSE_TICKS, size=HOT_HIT_COUNT),
    ]
    signal = (column[has_fired].astype(np.int64) for column in (x, y, tot, ticks))
    hits = [np.concatenate(pair) for pair in zip(signal, noise, strict=True)]
    pulse_starts = np.arange(PULSE_COUNT) * PULSE_TICKS
    tdc_words = [timepix3.encode_tdc_edge(start // 2) for start in pulse_starts.tolist()]
    words = np.concatenate([tdc_words, timepix3.encode_pixels(*hits)])
    sorted_words = words[np.argsort(np.concatenate([pulse_starts, hits[3]]), kind="stable")]
    content = timepix3.add_chunk_headers(
        np.concatenate([timepix3.encode_global_time(0), sorted_words])
    ).tobytes()
    return "simulated-radiograph.tpx3", content


def _encode_parquet(stem: str, table: pa.Table) -> tuple[str, bytes]:
    return f"simulated-{stem}.parquet", b"".join(encode_table(table, "parquet"))
