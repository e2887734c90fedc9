"""The indices of a mask's true elements. Unlike ``cupy.flatnonzero``, this does not wait for the GPU."""

from collections.abc import Callable
from functools import cache

import numpy as np

from hitmill.kernels.language import Array
from hitmill.kernels.primitives.capacity import is_flagged
from hitmill.kernels.targets.base import Target
from hitmill.kernels.targets.gpu import store_indices


def find_nonzero(target: Target, mask: Array, true_count: int) -> Array:
    """Return the ascending indices of the ``true_count`` true elements of ``mask``."""
    if not target.on_gpu:
        return np.flatnonzero(mask)
    return store_indices(target, target.scan(is_flagged, len(mask), mask), true_count)


def start_nonzero(target: Target, mask: Array) -> Callable[[], Array]:
    """Start to find the ascending indices of the true elements of ``mask``.

    Returns:
        A function that returns the indices. Call it only after this thread's next synchronisation.
    """
    if not target.on_gpu:
        return np.flatnonzero(mask).view
    offsets = target.scan(is_flagged, len(mask), mask)
    true_count = target.start_download(offsets[-1:])
    return cache(lambda: store_indices(target, offsets, int(true_count[0])))
