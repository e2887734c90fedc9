"""A small batch gives the bits that the general stages give."""

import numpy as np
import pytest

import hitmill
from hitmill.kernels.pixel import small_batch, stages

SETTINGS = [
    {},
    {"duplicates": "drop"},
    {"reach_x": 3, "connectivity": 4},
    {"time_window": 2, "duplicates": "drop"},
]


@pytest.mark.parametrize("charge_scale", [1, 0.37])
@pytest.mark.parametrize("row_count", [1, 65, small_batch.MAX_SMALL_ROWS])
def test_small_batch_equals_general_stages(row_count, charge_scale):
    for seed, settings in enumerate(SETTINGS * 2):
        rng = np.random.default_rng(seed)
        x, y, time, charge = rng.integers([[-6], [0], [0], [seed % 2]], [[6], [12], [9], [4]], (4, row_count))
        event, module = rng.integers(0, 2, (2, row_count)) * 2**16  # Their low 16 bits are equal.
        hits = {
            "event": event,
            "module": module,
            "x": x,
            "y": y,
            "time": time,
            "charge": charge * charge_scale,
        }
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(stages, "find_groups")
            result = hitmill.cluster(hits, **settings)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(small_batch, "MAX_SMALL_ROWS", 0)
            expected = hitmill.cluster(hits, **settings)
        assert (result.counters, result.clusters) == (expected.counters, expected.clusters)
        assert result.stages_s.keys() == expected.stages_s.keys()
        np.testing.assert_array_equal(result.labels, expected.labels)
