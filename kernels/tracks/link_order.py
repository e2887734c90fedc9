"""Groups the links by component, and sorts each component's links by round, source and target."""

from functools import partial
from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import (
    Array,
    Column,
    Number,
    at,
    atomic_add,
    cpu_kernel,
    device_function,
    kernel,
)
from hitmill.kernels.primitives.counting_sort import Groups, get_permutation, group_items
from hitmill.kernels.primitives.prefetch import prefetch
from hitmill.kernels.primitives.sort import gather, sort_indices
from hitmill.kernels.targets.base import Target
from hitmill.kernels.tracks.slices import CHECK_BLOCK_ROWS, PREFETCH_DISTANCE, launch_slices, run_tasks

SMALL_COMPONENT_LINKS = 32
MAX_COMPARISONS_PER_LINK = 16
"""If the larger components need more comparisons than this, one sort of all links is faster."""


class Links(NamedTuple):
    """The input columns, on the target. An absent ``round`` is the scalar 0."""

    round: Column
    source: Array
    target: Array


@device_function
def _precedes(links: Links, a: Number, b: Number, wins_tie: Number) -> Number:
    """Compare two links lexicographically, without a branch."""
    precedes = (links.target[a] < links.target[b]) | ((links.target[a] == links.target[b]) & wins_tie)
    precedes = (links.source[a] < links.source[b]) | ((links.source[a] == links.source[b]) & precedes)
    return (at(links.round, a) < at(links.round, b)) | ((at(links.round, a) == at(links.round, b)) & precedes)


@cpu_kernel
def detect_unsorted_link(_: int, count: int, links: Links, is_unsorted: Array) -> None:
    """Set ``is_unsorted[0]`` if a link precedes the one before it."""
    for start in range(1, count, CHECK_BLOCK_ROWS):
        inversion_count = 0
        for i in range(start, min(start + CHECK_BLOCK_ROWS, count)):
            inversion_count += _precedes(links, i, i - 1, False)
        if inversion_count:
            is_unsorted[0] = True
            return


@kernel
def count_link_comparisons(component: int, starts: Array, comparison_count: Array) -> None:
    """Add the comparisons that ``rank_link`` would make for a component, unless it is small."""
    link_count = np.int64(starts[component + 1] - starts[component])
    if link_count > SMALL_COMPONENT_LINKS:
        atomic_add(comparison_count, 0, link_count * link_count)


class KeyLayout(NamedTuple):
    """A link's key is the leading 64 bits of its round and its source, each counted from a minimum."""

    min_round: np.uint64
    round_shift: np.uint64
    min_source: np.uint64
    source_shift: np.uint64
    source_mask: np.uint64


@kernel
def pack_link_key(i: int, links: Links, layout: KeyLayout, keys: Array) -> None:
    """Write an abbreviated key for link ``i``. Links with different keys are in the order of their keys."""
    source = ((np.uint64(links.source[i]) - layout.min_source) >> layout.source_shift) & layout.source_mask
    keys[i] = ((np.uint64(at(links.round, i)) - layout.min_round) << layout.round_shift) | source


@kernel
def rank_link(i: int, keys: Array, links: Links, groups: Groups, permutation: Array) -> None:
    """Enumeration sort: a link's rank is the number of links in its component that precede it.

    ``keys`` and ``groups.components`` are in the order of ``permutation``.
    """
    start = np.int64(groups.starts[groups.components[i]])
    end = np.int64(groups.starts[groups.components[i] + 1])
    rank = np.int64(0)
    tie_count = np.int64(0)
    for other in range(start, end):
        rank += np.int64(keys[other] < keys[i])
        tie_count += np.int64(keys[other] == keys[i])
    if tie_count > 1:
        for other in range(start, end):
            if keys[other] == keys[i]:
                rank += np.int64(_precedes(links, permutation[other], permutation[i], other < i))
    groups.ranks[permutation[i]] = rank


_rank_link = rank_link.body


@cpu_kernel
def rank_link_ahead(
    k: int, first: int, last: int, keys: Array, links: Links, groups: Groups, permutation: Array
) -> None:
    """``rank_link`` with prefetches, for ``launch_slices``."""
    prefetch(groups.ranks, permutation[min(first + k + PREFETCH_DISTANCE, last)])
    _rank_link(first + k, keys, links, groups, permutation)


def _pack_keys(target: Target, links: Links, ranges: list[tuple[int, int]]) -> Array:
    """``ranges`` bounds those of the columns that are arrays."""
    (min_round, max_round), (min_source, max_source), _ = [(0, 0), *ranges][-3:]
    free_bits = 64 - (max_round - min_round).bit_length()
    dropped_bits = max((max_source - min_source).bit_length() - free_bits, 0)
    values = min_round, min(free_bits, 63), min_source, min(dropped_bits, 63), 2**free_bits - 1
    keys = target.empty(len(links.source), np.uint64)
    target.launch(pack_link_key, len(keys), links, KeyLayout(*(np.uint64(v % 2**64) for v in values)), keys)
    return keys


def is_in_order(target: Target, links: Links) -> bool:
    """Return whether a CPU's ``links`` are sorted. A GPU assumes that they are not, and need not wait."""
    if target.on_gpu:
        return False
    is_unsorted = target.zeros(1, np.bool_)
    target.launch(detect_unsorted_link, 1, len(links.source), links, is_unsorted)
    return not is_unsorted[0]


def sort_link_groups(target: Target, links: Links, groups: Groups) -> tuple[Groups, Array | None]:
    """Order the links for the joins. This synchronises the device.

    Args:
        target: The target that holds the arrays.
        links: The links, in any order.
        groups: The links by component. Their ranks may be overwritten.

    Returns:
        The groups, and the link that each of their items stands for (None for the input order).
    """
    components, component_count = groups.components, len(groups.starts) - 1
    link_count, arrays = len(components), [column for column in links if not np.isscalar(column)]
    if target.on_gpu:  # The actual ranges would cost a synchronisation.
        ranges = [(np.iinfo(array.dtype).min, np.iinfo(array.dtype).max) for array in arrays]
    else:
        ranges = target.compute_min_max(arrays)
    comparison_count = target.zeros(1, np.int64)
    target.launch(count_link_comparisons, component_count, groups.starts, comparison_count)
    if target.read_scalars(comparison_count)[0] > MAX_COMPARISONS_PER_LINK * link_count:
        permutation = sort_indices(target, link_count, list(links), ranges)
        sorted_components = gather(target, components, permutation)
        return group_items(target, sorted_components, component_count, stable=True), permutation

    preparations = partial(get_permutation, target, groups), partial(_pack_keys, target, links, ranges)
    permutation, keys = run_tasks(target, link_count, *preparations)
    gathers = (partial(gather, target, column, permutation) for column in (keys, components))
    keys, sorted_components = run_tasks(target, link_count, *gathers)
    grouped = groups._replace(components=sorted_components)
    launch_slices(target, rank_link, rank_link_ahead, link_count, keys, links, grouped, permutation)
    return groups, None
