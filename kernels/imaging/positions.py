"""Converts centroids in pixels to local and global positions, with a binary search for each module."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, atomic_min, kernel
from hitmill.kernels.targets.base import INDEX, Target
from hitmill.kernels.timepix3.time_of_flight import find_next_edge

PITCH, ORIGIN, SHIFT, CENTRE, U_AXIS, V_AXIS, CONSTANT_COUNT = 0, 2, 4, 6, 9, 12, 15
"""The offsets within a module's constants. The first three have x and y, the others x, y and z."""


class GeometryTable(NamedTuple):
    """The constants of each module. A module matches a key of a level if ``module & mask == key``."""

    masks: Array
    """One uint64 for each level. The first level with a match applies."""
    level_starts: Array
    """The index of each level's first key, and then the number of keys."""
    keys: Array
    """uint64, ascending within each level."""
    constants: Array
    """``CONSTANT_COUNT`` float64 values for each key. A NaN ``pitch_x`` marks a module without pixels."""


class UnknownModuleError(LookupError):
    """The cluster at index ``args[0]`` is in a module that the geometry lacks."""


def compute_positions(
    target: Target, geometry: GeometryTable, clusters: Mapping[str, Array], has_placement: bool
) -> dict[str, Array]:
    """Compute the position columns of ``clusters``. This synchronises the device.

    Args:
        geometry: On ``target``.
        clusters: ``module``, ``x``, ``y``, ``sigma_x`` and ``sigma_y``, on the host or on ``target``.
        has_placement: Whether to compute the global position.

    Returns:
        ``local_x``, ``local_y``, ``var_local_x``, ``var_local_y`` and, with a placement, ``global_x``,
        ``global_y`` and ``global_z``, on ``target``.

    Raises:
        UnknownModuleError: It names the first cluster without constants.
    """
    count = len(clusters["x"])
    names = ["local_x", "local_y", "var_local_x", "var_local_y"]
    names += ["global_x", "global_y", "global_z"] * has_placement
    columns = {name: target.empty(count, np.float64) for name in names}
    modules = target.upload(clusters["module"]).astype(np.uint64, copy=False)
    rows, first_unknown = target.empty(count, INDEX), target.full(1, count, INDEX)
    target.launch(find_geometry_row, count, modules, geometry, len(geometry.masks), rows, first_unknown)
    if (index := target.read_scalars(first_unknown)[0]) < count:
        raise UnknownModuleError(index)
    for axis, name in enumerate("xy"):
        centroid, sigma = target.upload(clusters[name]), target.upload(clusters[f"sigma_{name}"])
        outputs = columns[f"local_{name}"], columns[f"var_local_{name}"]
        target.launch(write_local_position, count, rows, geometry.constants, axis, centroid, sigma, *outputs)
    for axis, name in enumerate("xyz" * has_placement):
        arrays = columns["local_x"], columns["local_y"], columns[f"global_{name}"]
        target.launch(write_global_position, count, rows, geometry.constants, axis, *arrays)
    return columns


@kernel
def find_geometry_row(
    i: int, modules: Array, geometry: GeometryTable, level_count: int, rows: Array, first_unknown: Array
) -> None:
    """Search the levels in order for the module of cluster ``i``."""
    row, level = np.int64(-1), np.int64(0)
    while row < 0 and level < level_count:
        key = modules[i] & geometry.masks[level]
        start = geometry.level_starts[level]
        stop = find_next_edge(geometry.keys, start, geometry.level_starts[level + 1], key)
        if stop > start and geometry.keys[stop - 1] == key:
            row = stop - 1
        level += 1
    rows[i] = row
    if row < 0 or not geometry.constants[CONSTANT_COUNT * row + PITCH] > 0:
        atomic_min(first_unknown, 0, i)


@kernel
def write_local_position(
    i: int,
    rows: Array,
    constants: Array,
    axis: int,
    centroid: Array,
    sigma: Array,
    position: Array,
    variance: Array,
) -> None:
    """The variance is that of the hits' positions plus that of a uniform distribution over one pixel."""
    start = CONSTANT_COUNT * np.int64(rows[i]) + axis
    pitch = constants[start + PITCH]
    width = sigma[i] * pitch
    position[i] = constants[start + ORIGIN] + (centroid[i] + 0.5) * pitch + constants[start + SHIFT]
    variance[i] = width * width + pitch * pitch / 12


@kernel
def write_global_position(
    i: int, rows: Array, constants: Array, axis: int, local_x: Array, local_y: Array, position: Array
) -> None:
    """One component of ``centre + rotation * (local_x, local_y, 0)``."""
    start = CONSTANT_COUNT * np.int64(rows[i]) + axis
    offset = constants[start + U_AXIS] * local_x[i] + constants[start + V_AXIS] * local_y[i]
    position[i] = constants[start + CENTRE] + offset
