"""A small built-in input that launches every GPU kernel of the resolve step."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import Target
from hitmill.kernels.tracks.link_order import Links
from hitmill.kernels.tracks.stages import SegmentFeatures, resolve_tracks

SEGMENT_COUNT = 1000


def run_self_test(target: Target) -> list[NDArray[Any]]:
    """Resolve two seeded graphs, and return every column. All targets must agree."""
    rng = np.random.default_rng(0)
    columns = [
        rng.integers(10, 14, SEGMENT_COUNT, np.uint16),
        *rng.normal(0, 5, (3, SEGMENT_COUNT)).astype(np.float32),
    ]
    features = SegmentFeatures(*map(target.upload, columns))
    ids = rng.permutation(SEGMENT_COUNT)
    results: list[NDArray[Any]] = []
    # Small components in the usual types; then one large component, with ids of mixed signedness.
    for link_count, id_type, link_type in (400, np.uint32, np.uint32), (2000, np.int64, np.uint64):
        rounds, link_ids = rng.integers(0, 4, link_count, np.uint8), rng.choice(ids, (2, link_count))
        links = Links(*map(target.upload, [rounds, *link_ids.astype(link_type)]))
        tracks = resolve_tracks(target, target.upload(ids.astype(id_type)), features, links, 1, StageTimer())
        results += map(target.download, tracks.columns.values())
    return results
