"""A small run that launches every kernel of images and positions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hitmill.kernels.imaging.histogram import COUNT, ImageGrid, count_clusters
from hitmill.kernels.imaging.positions import CONSTANT_COUNT, GeometryTable, compute_positions
from hitmill.kernels.targets.base import Target

CLUSTER_COUNT = 2000


def run_self_test(target: Target) -> list[NDArray[Any]]:
    """Bin and place seeded clusters. Every target must return the same arrays."""
    rng = np.random.default_rng(0)
    clusters = {name: rng.uniform(-1, 9, CLUSTER_COUNT) for name in ("x", "y", "sigma_x", "sigma_y", "tof")}
    clusters["tof"][::7] = np.nan
    x, y, tof = (target.upload(clusters[name]) for name in ("x", "y", "tof"))
    edges = target.upload(np.array([0, 1, 2.5, 8]))
    grid = ImageGrid(2.0, 16, 12, edges, len(edges))
    counts = target.zeros(3 * 12 * 16, COUNT)
    count_clusters(target, x, y, tof, grid, counts)

    masks, keys = np.array([2**64 - 1, 2**63], np.uint64), np.array([1, 5, 2**63 + 2, 0, 2**63], np.uint64)
    arrays = masks, np.array([0, 3, 5]), keys, rng.uniform(0.1, 2, len(keys) * CONSTANT_COUNT)
    modules = rng.choice(keys, CLUSTER_COUNT) + rng.integers(2, size=CLUSTER_COUNT, dtype=np.uint64)
    geometry = GeometryTable(*map(target.upload, arrays))
    positions = compute_positions(target, geometry, clusters | {"module": modules}, has_placement=True)
    return [target.download(array) for array in (counts, *positions.values())]
