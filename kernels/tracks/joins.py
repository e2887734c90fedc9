"""The rules by which a link joins two tracks, as in O2's merger.

A *node* is a segment's index after a sort by component. A leg is identified by its first node.
"""

from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Number, cpu_kernel, device_function, kernel
from hitmill.kernels.primitives.hash_table import NONE
from hitmill.kernels.primitives.union_find import find_root

N_CLUSTERS, Q_PT, Z_MIN, Z_MAX, FEATURE_COUNT = range(5)
"""The index of each feature among a node's ``FEATURE_COUNT`` floats."""
BEFORE, AFTER = 0, 1
LOOPER_Q_PT = 2


class Forest(NamedTuple):
    """The tracks after the links that have been applied."""

    features: Array
    track: Array
    """A union-find forest with one set for each track."""
    leg: Array
    """A union-find forest with one set for each leg. The root is the leg's first node."""
    next_node: Array
    """The next node of the same leg, or ``NONE``."""
    last_node: Array
    """For each leg, its last node."""
    adjacent_legs: Array
    """Entry ``2 * leg + side`` is the leg ``BEFORE`` or ``AFTER`` it."""


@kernel
def initialize_track(i: int, forest: Forest) -> None:
    """Make node ``i`` a track of one leg."""
    forest.track[i] = i
    forest.leg[i] = i
    forest.last_node[i] = i
    forest.next_node[i] = NONE
    forest.adjacent_legs[2 * i + BEFORE] = NONE
    forest.adjacent_legs[2 * i + AFTER] = NONE


_initialize_track = initialize_track.body


@cpu_kernel
def initialize_track_slice(k: int, first: int, last: int, forest: Forest) -> None:
    """``initialize_track`` for ``launch_slices``."""
    _initialize_track(first + k, forest)


@device_function
def _get_adjacent_leg(forest: Forest, leg: int, side: Number) -> Number:
    return np.int64(forest.adjacent_legs[2 * leg + side])


@device_function
def _link_legs(forest: Forest, leg: int, side: Number, other: int) -> None:
    """Link ``other``, which may be ``NONE``, on ``side`` of ``leg``."""
    forest.adjacent_legs[2 * leg + side] = other
    if other != NONE:
        forest.adjacent_legs[2 * other + 1 - side] = leg


@device_function
def _starts_new_leg(features: Array, a: int, b: int, field_ratio: np.float32) -> Number:
    """Return whether the particle is slow and nodes ``a`` and ``b`` curve in opposite directions."""
    longer = a if features[FEATURE_COUNT * a + N_CLUSTERS] > features[FEATURE_COUNT * b + N_CLUSTERS] else b
    is_slow = abs(features[FEATURE_COUNT * longer + Q_PT]) * field_ratio >= LOOPER_Q_PT
    return is_slow & (features[FEATURE_COUNT * a + Q_PT] * features[FEATURE_COUNT * b + Q_PT] <= 0)


@device_function
def _get_z_range(features: Array, node: int, leg: int) -> tuple[Number, Number]:
    low = min(features[FEATURE_COUNT * node + Z_MIN], features[FEATURE_COUNT * leg + Z_MIN])
    return low, max(features[FEATURE_COUNT * node + Z_MAX], features[FEATURE_COUNT * leg + Z_MAX])


@device_function
def _concatenate_legs(forest: Forest, first: int, second: int) -> None:
    forest.next_node[forest.last_node[first]] = second
    forest.last_node[first] = forest.last_node[second]
    forest.leg[second] = first


@device_function
def _merge_tracks(forest: Forest, first: int, second: int) -> None:
    """Align two tracks at legs ``first`` and ``second``, and concatenate the legs that coincide.

    The nodes of ``first``'s track come first. Each iteration removes a leg, so all joins together take no
    more iterations than there are nodes.
    """
    _concatenate_legs(forest, first, second)
    for side in range(2):
        leg = first
        next_first = _get_adjacent_leg(forest, first, side)
        next_second = _get_adjacent_leg(forest, second, side)
        while (next_first != NONE) & (next_second != NONE):
            _concatenate_legs(forest, next_first, next_second)
            leg = next_first
            next_first = _get_adjacent_leg(forest, next_first, side)
            next_second = _get_adjacent_leg(forest, next_second, side)
        _link_legs(forest, leg, side, max(next_first, next_second))


@device_function
def _apply_link(forest: Forest, a: Number, b: Number, field_ratio: np.float32) -> None:
    track_a = find_root(forest.track, a)
    track_b = find_root(forest.track, b)
    if track_a == track_b:
        return
    forest.track[max(track_a, track_b)] = min(track_a, track_b)
    first = find_root(forest.leg, a)
    second = find_root(forest.leg, b)
    if _starts_new_leg(forest.features, a, b, field_ratio):
        low_a, high_a = _get_z_range(forest.features, a, first)
        low_b, high_b = _get_z_range(forest.features, b, second)
        side = np.int64(high_b - low_a > high_a - low_b)
        leg_at_b = _get_adjacent_leg(forest, first, side)
        leg_at_a = _get_adjacent_leg(forest, second, 1 - side)
        if leg_at_b != NONE:
            first = leg_at_b
        elif leg_at_a != NONE:  # b's leg is beyond the end of a's track, so b's track comes first.
            second = first
            first = leg_at_a
        else:
            _link_legs(forest, first, side, second)
            return
    _merge_tracks(forest, first, second)


@device_function
def _number_nodes(forest: Forest, start: Number, end: Number, numbering: Array) -> None:
    leg = find_root(forest.leg, start)
    while _get_adjacent_leg(forest, leg, BEFORE) != NONE:
        leg = _get_adjacent_leg(forest, leg, BEFORE)
    node = leg
    leg_index = np.int64(0)
    position = np.int64(0)
    for _ in range(start, end):
        numbering[2 * node] = leg_index
        numbering[2 * node + 1] = position
        next_node = np.int64(forest.next_node[node])
        next_leg = _get_adjacent_leg(forest, leg, AFTER)
        is_leg_end = next_node == NONE
        leg = next_leg if is_leg_end else leg
        node = next_leg if is_leg_end else next_node
        position = np.int64(0) if is_leg_end else position + 1
        leg_index += np.int64(is_leg_end)


@kernel
def join_component(
    i: int,
    node_starts: Array,
    link_starts: Array,
    link_nodes: Array,
    field_ratio: np.float32,
    forest: Forest,
    numbering: Array,
) -> None:
    """O2's resolve step: apply component ``i``'s links in order, then number its legs and positions."""
    for link in range(np.int64(link_starts[i]), np.int64(link_starts[i + 1])):
        _apply_link(forest, np.int64(link_nodes[2 * link]), np.int64(link_nodes[2 * link + 1]), field_ratio)
    _number_nodes(forest, np.int64(node_starts[i]), np.int64(node_starts[i + 1]), numbering)
