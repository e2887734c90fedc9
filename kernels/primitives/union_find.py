"""Merge-resolve: a lock-free union-find whose root is always the lowest item of its set.

``parent[i] <= i`` holds throughout, so chains end and the order of threads cannot change the roots.
"""

import numpy as np

from hitmill.kernels.language import (
    ZEROS,
    Array,
    Column,
    Number,
    at,
    atomic_cas,
    atomic_min,
    cpu_kernel,
    device_function,
    kernel,
)
from hitmill.kernels.targets.base import INDEX, MAX_ROWS, Target
from hitmill.kernels.targets.cpu import CpuTarget


@device_function
def find_root(parent: Array, i: Number) -> Number:
    """Return the root of ``i``, with path halving. Races are harmless: any ancestor is a valid parent."""
    # Two steps with no test reach the root nearly always, so the CPU predicts the loop.
    root = np.int64(parent[parent[i]])
    ancestor = np.int64(parent[root])
    while ancestor != root:
        ancestor = np.int64(parent[ancestor])
        parent[root] = ancestor
        root = ancestor
        ancestor = np.int64(parent[root])
    return root


@device_function
def union_sets(parent: Array, a: Number, b: Number) -> None:
    """Join the sets of ``a`` and ``b``."""
    low = find_root(parent, a)
    high = find_root(parent, b)
    while low != high:
        if low > high:
            other = low
            low = high
            high = other
        old = atomic_cas(parent, high, high, low)
        if old == high:
            return
        high = find_root(parent, old)  # Another thread gave it a parent first.


@device_function
def is_root(i: int, parent: Array, dropped: Column) -> Number:
    return (parent[i] == i) & (at(dropped, i) == 0)


count_roots = kernel(is_root)


@kernel
def label_by_root(i: int, parent: Array, dropped: Column, root_labels: Array, labels: Array) -> None:
    root = find_root(parent, i)
    parent[i] = root
    labels[i] = root_labels[root] if at(dropped, i) == 0 else np.int32(-1)


@cpu_kernel
def label_in_order(_: int, count: int, parent: Array, dropped: Column, labels: Array) -> int:
    """A parent precedes its children, so in one ordered pass each item copies its parent's label."""
    root_count = 0
    for i in range(count):
        if at(dropped, i):
            labels[i] = -1
        else:
            source, labels[i] = parent[i], root_count
            root_count += source == i
            labels[i] = labels[source]
    return root_count


@kernel
def find_first_row(i: int, parent: Array, permutation: Array, roots: Array, first_row: Array) -> None:
    root = find_root(parent, i)
    parent[i] = root
    roots[i] = root
    atomic_min(first_row, root, permutation[i])


@cpu_kernel
def find_first_row_in_order(i: int, parent: Array, permutation: Array, first_row: Array) -> None:
    """The parent of ``i`` already points to its root, and a root initialises its own ``first_row``."""
    first_row[i] = row = permutation[i]
    parent[i] = root = parent[parent[i]]
    first_row[root] = min(first_row[root], row)


@kernel
def link_to_first_row(i: int, roots: Array, permutation: Array, first_row: Array, parent: Array) -> None:
    parent[permutation[i]] = first_row[roots[i]]


def unpermute_forest(target: Target, links: Array, permutation: Array, parent: Array | None = None) -> Array:
    """Return the forest ``links`` with item ``i`` renamed ``permutation[i]``, in ``parent`` if given."""
    count = len(permutation)
    parent = target.empty(count, INDEX) if parent is None else parent
    if target.on_gpu:
        roots, first_row = target.empty(count, INDEX), target.full(count, MAX_ROWS, INDEX)
        target.launch(find_first_row, count, links, permutation, roots, first_row)
    else:
        roots, first_row = links, target.empty(count, INDEX)
        target.launch(find_first_row_in_order, count, links, permutation, first_row)
    target.launch(link_to_first_row, count, roots, permutation, first_row, parent)
    return parent


def make_singleton_sets(target: Target, count: int) -> Array:
    """Return the parents of ``count`` items that are not yet linked."""
    return target.xp.arange(count, dtype=INDEX)


def start_labelling(target: Target, parent: Array, labels: Array, dropped: Column = ZEROS) -> Array:
    """``label_components`` for a GPU. It returns the count as a one-element array there, with no wait."""
    root_labels = target.scan(count_roots, len(parent), parent, dropped)
    target.launch(label_by_root, len(parent), parent, dropped, root_labels, labels)
    return root_labels[-1:]


def label_components(target: Target, parent: Array, labels: Array, dropped: Column = ZEROS) -> int:
    """Assign consecutive labels to the sets of a union-find forest, in order of their lowest items.

    Args:
        parent: The parent of each item. Requires ``parent[i] <= i``.
        labels: Output. The label of each item. On a CPU it may be ``parent`` itself.
        dropped: Flags the items that are linked to nothing and get -1.

    Returns:
        The number of sets. Reading it synchronises the device.
    """
    if isinstance(target, CpuTarget):
        return int(target.call(label_in_order, len(parent), parent, dropped, labels))
    return int(target.read_scalars(start_labelling(target, parent, labels, dropped))[0])
