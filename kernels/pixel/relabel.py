"""The kernels that merge batch results: label mapping on any target, and fragment union on the host."""

from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Column, Number, at, cpu_kernel, device_function, kernel
from hitmill.kernels.pixel.compact import Cuts, is_within_cuts
from hitmill.kernels.primitives.union_find import union_sets
from hitmill.kernels.targets.base import Target

BLOCK_LENGTH = 512


class LabelMapping(NamedTuple):
    """Maps batch-local labels to final ones. Labels from ``start`` to ``stop`` all increase by ``shift``."""

    start: int
    stop: int
    shift: int
    exceptions: Column
    """The final value of each other label, in order."""


@device_function
def _is_exception(mapping: LabelMapping, label: Number) -> Number:
    """As an unsigned integer, the label -1 is not below ``start``."""
    return (np.uint32(label) < np.uint32(mapping.start)) | (label >= np.int32(mapping.stop))


@device_function
def _shift_label(mapping: LabelMapping, label: Number) -> Number:
    return np.int64(label) + (mapping.shift if label >= 0 else np.int64(0))


@device_function
def _map_label(mapping: LabelMapping, label: Number) -> Number:
    if _is_exception(mapping, label):
        skipped_count = np.int64(0) if label < mapping.start else mapping.stop - mapping.start
        return np.int64(at(mapping.exceptions, label - skipped_count))
    return _shift_label(mapping, label)


@kernel
def map_label(i: int, labels: Array, mapping: LabelMapping, final_labels: Array) -> None:
    """Apply ``mapping`` to one label."""
    final_labels[i] = _map_label(mapping, labels[i])


@cpu_kernel
def map_label_block(
    block: int, count: int, labels: Array, mapping: LabelMapping, final_labels: Array
) -> None:
    """Apply ``mapping`` to a block. The first loop vectorises, and few blocks need the second."""
    start, stop = block * BLOCK_LENGTH, min((block + 1) * BLOCK_LENGTH, count)
    has_exception = False
    for i in range(start, stop):
        has_exception |= _is_exception(mapping, labels[i])
        final_labels[i] = _shift_label(mapping, labels[i])
    for i in range(start, stop if has_exception else start):
        final_labels[i] = _map_label(mapping, labels[i])


def write_final_labels(target: Target, labels: Array, mapping: LabelMapping, out: Array) -> None:
    """Apply ``mapping`` to ``labels`` on the target, and write the result to the host. A -1 stays -1.

    Args:
        target: The target that holds ``labels``. A GPU may overwrite them, and is synchronised.
        labels: Batch-local labels.
        mapping: Its ``exceptions`` are a host array.
        out: Output. A host array of the length of ``labels``.
    """
    if not target.on_gpu:
        target.launch(map_label_block, -(-len(labels) // BLOCK_LENGTH), len(labels), labels, mapping, out)
        return
    exceptions = target.upload(mapping.exceptions) if len(mapping.exceptions) else np.int64(0)
    final_labels = labels if labels.dtype == out.dtype else target.empty(len(labels), out.dtype)
    target.launch(map_label, len(labels), labels, mapping._replace(exceptions=exceptions), final_labels)
    target.download(final_labels, out)


@kernel
def compose_label(i: int, stage_labels: Array, labels: Array) -> None:
    """Replace a hit's cluster with the cluster of the next stage that contains it."""
    if labels[i] >= 0:
        labels[i] = stage_labels[labels[i]]


@cpu_kernel
def union_fragments(i: int, first: Array, second: Array, parent: Array) -> None:
    """Union-find: join the sets of ``first[i]`` and ``second[i]``."""
    union_sets(parent, first[i], second[i])


@cpu_kernel
def mark_within_cuts(
    i: int, size: Array, charge: Array, seed_charge: Column, module: Array, cuts: Cuts, keep_mask: Array
) -> None:
    """Apply the size and charge cuts to one row of a cluster table."""
    keep_mask[i] = is_within_cuts(cuts, size[i], charge[i], at(seed_charge, i), module[i])
