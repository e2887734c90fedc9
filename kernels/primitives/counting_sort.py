"""A counting sort of items by their component."""

from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Number, atomic_add, cpu_kernel, device_function, kernel
from hitmill.kernels.primitives.sort import sort_indices
from hitmill.kernels.targets.base import INDEX, Target


class Groups(NamedTuple):
    components: Array
    ranks: Array
    """Each item's rank within its component."""
    starts: Array
    """Each component's first sorted index, and at the end the number of items."""


@device_function
def get_sorted_index(groups: Groups, i: int) -> Number:
    return np.int64(groups.starts[groups.components[i]] + groups.ranks[i])


@kernel
def count_member(i: int, components: Array, sizes: Array, ranks: Array) -> None:
    ranks[i] = atomic_add(sizes, components[i], 1)


@kernel
def get_group_size(i: int, sizes: Array) -> Number:
    return sizes[i]


@kernel
def rank_in_order(i: int, permutation: Array, groups: Groups) -> None:
    groups.ranks[permutation[i]] = i - groups.starts[groups.components[permutation[i]]]


@kernel
def write_permutation(i: int, groups: Groups, permutation: Array) -> None:
    permutation[get_sorted_index(groups, i)] = i


@cpu_kernel
def write_sorted_index(i: int, groups: Groups) -> None:
    groups.ranks[i] = get_sorted_index(groups, i)


def group_items(target: Target, components: Array, component_count: int, stable: bool) -> Groups:
    """Group items by their entry in ``components``. With ``stable`` they keep their order."""
    item_count = len(components)
    sizes, ranks = target.zeros(component_count, INDEX), target.empty(item_count, INDEX)
    target.launch(count_member, item_count, components, sizes, ranks)
    groups = Groups(components, ranks, target.scan(get_group_size, component_count, sizes))
    if stable and target.on_gpu:  # The CPU has counted them in order.
        target.launch(
            rank_in_order,
            item_count,
            sort_indices(target, item_count, [components], [(0, component_count - 1)]),
            groups,
        )
    return groups


def get_permutation(target: Target, groups: Groups) -> Array:
    """Return the item at each sorted index."""
    permutation = target.empty(len(groups.ranks), INDEX)
    target.launch(write_permutation, len(permutation), groups, permutation)
    return permutation


def get_sorted_indices(target: Target, groups: Groups) -> Array:
    """Return each item's sorted index, written over ``groups.ranks``. For the CPU."""
    target.launch(write_sorted_index, len(groups.ranks), groups)
    return groups.ranks
