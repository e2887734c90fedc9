"""Finds the connected components of the links, then applies each component's joins in one work item."""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Kernel, atomic_min, cast_like, cpu_kernel, device_function, kernel
from hitmill.kernels.primitives.counting_sort import Groups, get_sorted_index, group_items
from hitmill.kernels.primitives.prefetch import prefetch
from hitmill.kernels.primitives.sort import gather
from hitmill.kernels.primitives.union_find import find_root, label_components, make_singleton_sets, union_sets
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import INDEX, Target
from hitmill.kernels.tracks.ids import build_id_index, find_segment_rows
from hitmill.kernels.tracks.joins import (
    FEATURE_COUNT,
    N_CLUSTERS,
    Q_PT,
    Z_MAX,
    Z_MIN,
    Forest,
    initialize_track,
    initialize_track_slice,
    join_component,
)
from hitmill.kernels.tracks.link_order import Links, is_in_order, sort_link_groups
from hitmill.kernels.tracks.slices import (
    PREFETCH_DISTANCE,
    launch_slices,
    needs_prefetch,
    run_tasks,
    split_rows,
)

MAX_CLUSTERS = 2**24
"""Below this limit, ``n_clusters`` is exact as a float32."""
JOIN_SLICES_PER_THREAD = 8
MAX_STREAM_COUNT = 8
MAX_FLOAT32 = float(np.finfo(np.float32).max)


class InvalidGraphError(Exception):
    """An id is repeated or unknown, or a feature is out of range. The caller identifies the row."""


class SegmentFeatures(NamedTuple):
    """The segment columns that decide legs and positions, on the target."""

    n_clusters: Array
    q_pt: Array
    z_min: Array
    z_max: Array


class ResolvedTracks(NamedTuple):
    """The result of ``resolve_tracks``."""

    columns: dict[str, Array]
    """``track``, and with features also ``leg`` and ``position``, on the target."""
    track_count: int


def resolve_tracks(
    target: Target,
    ids: Array,
    features: SegmentFeatures | None,
    links: Links,
    field_ratio: float,
    timer: StageTimer,
) -> ResolvedTracks:
    """Assign each segment to a track, and with ``features`` also to a leg and a position.

    A GPU is synchronised three times: for the track count, the choice of sort and the validity flag.

    Args:
        target: The target that holds the arrays.
        ids: The id of each segment.
        features: The segments' features, or None for tracks alone.
        links: The links, in any order.
        field_ratio: The magnetic field divided by the nominal field.
        timer: Receives the stages ``components`` and ``joins``.

    Raises:
        InvalidGraphError: An id is repeated or unknown, or a feature is out of range.
    """
    segment_count = len(ids)
    dtypes = {"track": ids.dtype} | ({"leg": INDEX, "position": INDEX} if features else {})
    columns = target.empty_columns(segment_count, dtypes)
    if not segment_count:
        if len(links.source):
            raise InvalidGraphError
        return ResolvedTracks(columns, 0)
    invalid = target.zeros(1, np.bool_)
    parent, components = make_singleton_sets(target, segment_count), target.empty(segment_count, INDEX)
    index = build_id_index(target, ids, invalid)
    sources, targets = (find_segment_rows(target, index, ids, link_ids, invalid) for link_ids in links[1:])
    if needs_prefetch(target, segment_count):
        target.launch(union_link_ahead, len(sources), len(sources) - 1, sources, targets, parent)
    else:
        target.launch(union_link, len(sources), sources, targets, parent)
    track_count = label_components(target, parent, components)
    timer.record_stage("components")
    write_track_ids = partial(_write_track_ids, target, ids, components, track_count, columns["track"])
    if features:
        # On a CPU, the links of a group keep their order even so.
        link_groups, segment_groups, _, is_sorted = run_tasks(
            target,
            segment_count,
            lambda: group_items(target, gather(target, components, sources), track_count, stable=False),
            partial(group_items, target, components, track_count, stable=False),
            write_track_ids,
            partial(is_in_order, target, links),
        )
        forest, nodes = _initialize_forest(target, features, segment_groups, invalid)
        link_groups, permutation = (
            (link_groups, None) if is_sorted else sort_link_groups(target, links, link_groups)
        )
        link_rows = gather(target, sources, permutation), gather(target, targets, permutation)
        link_nodes = target.empty(2 * len(sources), INDEX)
        _launch_scatter(
            target, scatter_link, scatter_link_ahead, link_groups, link_groups, *link_rows, nodes, link_nodes
        )
        starts = segment_groups.starts, link_groups.starts
        numbering = _join_components(target, forest, segment_count, *starts, link_nodes, field_ratio)

        def gather_slice(rows: slice) -> None:
            output = columns["leg"][rows], columns["position"][rows]
            target.launch(gather_numbering, rows.stop - rows.start, nodes[rows], numbering, *output)

        target.map(gather_slice, split_rows(target, segment_count))
    else:
        write_track_ids()
    if target.read_scalars(invalid)[0]:
        raise InvalidGraphError
    timer.record_stage("joins")
    return ResolvedTracks(columns, track_count)


@kernel
def union_link(i: int, sources: Array, targets: Array, parent: Array) -> None:
    """Union-find: merge the sets of the two segments of link ``i``."""
    union_sets(parent, sources[i], targets[i])


@cpu_kernel
def union_link_ahead(i: int, last: int, sources: Array, targets: Array, parent: Array) -> None:
    """``union_link`` with prefetches, and with no branch on the roots."""
    far, near = min(i + 2 * PREFETCH_DISTANCE, last), min(i + PREFETCH_DISTANCE, last)
    prefetch(parent, targets[far])
    prefetch(parent, sources[far])
    prefetch(parent, parent[targets[near]])
    prefetch(parent, parent[sources[near]])
    root, other_root = find_root(parent, sources[i]), find_root(parent, targets[i])
    parent[max(root, other_root)] = min(root, other_root)


@kernel
def reduce_track_id(i: int, ids: Array, components: Array, bias: np.uint64, min_ids: Array) -> None:
    """Reduce the biased ids of each component to their minimum."""
    atomic_min(min_ids, components[i], np.uint64(ids[i]) ^ bias)


@kernel
def write_track_id(i: int, components: Array, bias: np.uint64, min_ids: Array, track: Array) -> None:
    """Gather the minimum id of segment ``i``'s component, and remove the bias."""
    track[i] = cast_like(track, min_ids[components[i]] ^ bias)


def _write_track_ids(target: Target, ids: Array, components: Array, track_count: int, track: Array) -> None:
    """A track's id is its minimum segment id. Flipping the sign bit orders signed ids as unsigned ones."""
    bias = np.uint64(2**63 * (ids.dtype.kind == "i"))
    min_ids = target.full(track_count, np.uint64(2**64 - 1), np.uint64)
    target.launch(reduce_track_id, len(ids), ids, components, bias, min_ids)
    target.launch(write_track_id, len(ids), components, bias, min_ids, track)


def _launch_scatter(
    target: Target, kernel: Kernel, slice_kernel: Kernel, groups: Groups, *arguments: Any
) -> None:
    """``launch_slices`` over the items of ``groups``. The hardware prefetches for few groups."""
    if len(groups.starts) <= MAX_STREAM_COUNT:
        target.launch(kernel, len(groups.ranks), *arguments)
    else:
        launch_slices(target, kernel, slice_kernel, len(groups.ranks), *arguments)


@device_function
def _prefetch_destination(groups: Groups, i: int, last: int, output: Array, item_length: int) -> None:
    prefetch(output, item_length * get_sorted_index(groups, min(i + PREFETCH_DISTANCE, last)))


@kernel
def scatter_segment(
    i: int, columns: SegmentFeatures, groups: Groups, nodes: Array, features: Array, invalid: Array
) -> None:
    """Counting sort, scatter pass: validate the features of segment ``i`` and copy them to its node."""
    node = get_sorted_index(groups, i)
    nodes[i] = node
    n_clusters = np.float32(columns.n_clusters[i])
    q_pt = np.float32(columns.q_pt[i])
    z_min = np.float32(columns.z_min[i])
    z_max = np.float32(columns.z_max[i])
    is_finite = (abs(q_pt) <= MAX_FLOAT32) & (abs(z_min) <= MAX_FLOAT32) & (abs(z_max) <= MAX_FLOAT32)
    if not (is_finite & (n_clusters >= 0) & (n_clusters < MAX_CLUSTERS)):
        invalid[0] = True
    features[FEATURE_COUNT * node + N_CLUSTERS] = n_clusters
    features[FEATURE_COUNT * node + Q_PT] = q_pt
    features[FEATURE_COUNT * node + Z_MIN] = z_min
    features[FEATURE_COUNT * node + Z_MAX] = z_max


_scatter_segment = scatter_segment.body


@cpu_kernel
def scatter_segment_ahead(
    k: int,
    first: int,
    last: int,
    columns: SegmentFeatures,
    groups: Groups,
    nodes: Array,
    features: Array,
    invalid: Array,
) -> None:
    """``scatter_segment`` with prefetches, for ``launch_slices``."""
    _prefetch_destination(groups, first + k, last, features, FEATURE_COUNT)
    _scatter_segment(first + k, columns, groups, nodes, features, invalid)


def _initialize_forest(
    target: Target, columns: SegmentFeatures, groups: Groups, invalid: Array
) -> tuple[Forest, Array]:
    """Return a forest in which each segment is a track, and the node of each segment."""
    segment_count = len(columns.q_pt)
    buffer = target.empty(11 * segment_count, INDEX)  # One large allocation avoids most page faults on a CPU.
    features, *lists, nodes = (
        buffer[start * segment_count : end * segment_count]
        for start, end in pairwise([0, 4, 5, 6, 7, 8, 10, 11])
    )
    forest = Forest(features.view(np.float32), *lists)
    arguments = columns, groups, nodes, forest.features, invalid
    _launch_scatter(target, scatter_segment, scatter_segment_ahead, groups, *arguments)
    launch_slices(target, initialize_track, initialize_track_slice, segment_count, forest)
    return forest, nodes


@kernel
def scatter_link(
    i: int, groups: Groups, sources: Array, targets: Array, nodes: Array, link_nodes: Array
) -> None:
    """Counting sort, scatter pass: write the two nodes of link ``i`` at its sorted index."""
    index = get_sorted_index(groups, i)
    link_nodes[2 * index] = nodes[sources[i]]
    link_nodes[2 * index + 1] = nodes[targets[i]]


_scatter_link = scatter_link.body


@cpu_kernel
def scatter_link_ahead(
    k: int,
    first: int,
    last: int,
    groups: Groups,
    sources: Array,
    targets: Array,
    nodes: Array,
    link_nodes: Array,
) -> None:
    """``scatter_link`` with prefetches, for ``launch_slices``."""
    i = first + k
    _prefetch_destination(groups, i, last, link_nodes, 2)
    prefetch(nodes, targets[min(i + PREFETCH_DISTANCE, last)])
    _scatter_link(i, groups, sources, targets, nodes, link_nodes)


def _join_components(
    target: Target,
    forest: Forest,
    node_count: int,
    node_starts: Array,
    link_starts: Array,
    link_nodes: Array,
    field_ratio: float,
) -> Array:
    """Return the leg and the position of each node, interleaved."""
    component_count, numbering = len(node_starts) - 1, target.empty(2 * node_count, INDEX)

    def join_slice(rows: slice) -> None:
        starts = node_starts[rows.start :], link_starts[rows.start :]
        arguments = *starts, link_nodes, np.float32(field_ratio), forest, numbering
        target.launch(join_component, rows.stop - rows.start, *arguments)

    # Components are numbered by their first segments, so the large ones come first.
    target.map(join_slice, split_rows(target, component_count, JOIN_SLICES_PER_THREAD))
    return numbering


@kernel
def gather_numbering(i: int, nodes: Array, numbering: Array, leg: Array, position: Array) -> None:
    """Gather the leg and the position of segment ``i`` from its node."""
    node = np.int64(nodes[i])
    leg[i] = numbering[2 * node]
    position[i] = numbering[2 * node + 1]
