from collections import Counter

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from hitmill.kernels.language import kernel
from hitmill.kernels.primitives.capacity import apply_capacity
from hitmill.kernels.primitives.sort import sort_indices
from hitmill.kernels.primitives.union_find import label_components, make_singleton_sets, union_sets


@kernel
def union_test_pairs(i, a, b, parent):
    union_sets(parent, a[i], b[i])


def label_pairs(target, count, a, b):
    parent, labels = make_singleton_sets(target, count), target.empty(count, np.int32)
    target.launch(union_test_pairs, len(a), target.upload(a), target.upload(b), parent)
    return label_components(target, parent, labels), target.download(labels)


@pytest.mark.parametrize("links", [0, 2000, 6000, 30000])
def test_union_find_numbers_components_by_their_lowest_item(target, links):
    a, b = np.random.default_rng(links).integers(0, 10000, (2, links))
    expected = connected_components(coo_array((np.ones(links), (a, b)), (10000, 10000)), directed=False)
    count, labels = label_pairs(target, 10000, a, b)
    assert count == expected[0]
    np.testing.assert_array_equal(labels, expected[1])


def test_chain_linked_backwards_is_one_component(target):
    a = np.arange(300_000)[::-1].copy()
    count, labels = label_pairs(target, 300_001, a, a + 1)
    assert count == 1
    assert not labels.any()


@pytest.mark.parametrize("count", [0, 1, 2, 5000])
def test_sort_indices_is_stable_for_any_mix_of_widths(target, count):
    rng = np.random.default_rng(count)
    choices = [
        np.array([0, 1, 2**63, 2**64 - 1], np.uint64),
        np.array([-(2**63), -1, 0, 2**63 - 1]),
        np.array([3, 9], np.uint16),
        np.array([7], np.uint16),
        np.array([-1e300, -0.1, -0.0, 0.0, 5e-324, 0.3]),
        np.array([-1.5625, 0, 1.5625, 2**40]),
    ]
    for _ in range(10):
        columns = [rng.choice(choices[k], count) for k in rng.integers(len(choices), size=3)]
        permutation = sort_indices(target, count, [0, *map(target.upload, columns)])
        np.testing.assert_array_equal(target.download(permutation), np.lexsort(columns[::-1]))


@pytest.mark.parametrize("capacity", [0, 1, 7, 2**62])
def test_apply_capacity_keeps_first_entries_of_each_group(target, capacity):
    event, sector = np.random.default_rng(1).integers(0, 6, (2, 250))
    seen, expected = Counter(), []
    for group in zip(event.tolist(), sector.tolist(), strict=True):
        seen[group] += 1
        expected.append(seen[group] <= capacity)
    is_kept, overflows = apply_capacity(target, 250, target.upload(event), target.upload(sector), capacity)
    assert target.download(is_kept).tolist() == expected
    assert list(zip(*overflows, strict=True)) == [(*p, n) for p, n in sorted(seen.items()) if n > capacity]


@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "i8", "u8", "f4", "f8"])
def test_min_max_equals_numpy(target, dtype):
    rng = np.random.default_rng(0)
    arrays = [np.frombuffer(rng.bytes(8 * count), dtype)[:count] for count in (1, 2, 65, 20_000)]
    arrays += [array[array == array] for array in arrays[2:]]
    arrays += [np.abs(arrays[-1]), -np.abs(arrays[-1])]
    with np.errstate(invalid="ignore"):
        expected = [(array.min().item(), array.max().item()) for array in arrays]
        np.testing.assert_equal(target.compute_min_max([target.upload(array) for array in arrays]), expected)
