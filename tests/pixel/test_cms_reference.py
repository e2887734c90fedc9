"""The labels of CMS's own code on synthetic inputs: before its charge cut, and after it."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

REFERENCE = Path(__file__).with_name("reference")
NAMES = ["boundaries", "cms_pu50", "dense", "duplicates", "invalid_module", "shapes", "telescope"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("column", "cuts"), [("cluster", {"min_charge": 0, "min_charge_layer1": 0}), ("cluster_after_cut", {})]
)
def test_labels_equal_cms(cluster, name, column, cuts):
    digis = pq.read_table(REFERENCE / f"{name}.digis.parquet")
    expected = pq.read_table(REFERENCE / f"{name}.labels.parquet")[column].to_numpy()
    result = cluster(digis, detector="cms-phase1", **cuts)
    np.testing.assert_array_equal(result.labels, expected)

    kept = expected >= 0
    np.testing.assert_array_equal(result.clusters["size"], np.bincount(expected[kept]))
    np.testing.assert_array_equal(
        result.clusters["charge"], np.bincount(expected[kept], digis["adc"].to_numpy()[kept])
    )
    assert result.counters.hits_clustered == kept.sum()
    assert result.counters.hits_invalid == (digis["module"].to_numpy() == 65534).sum()


def test_shuffled_rows_give_same_clusters_bit_for_bit(cluster):
    digis = pq.read_table(REFERENCE / "cms_pu50.digis.parquet")
    shuffled = digis.take(np.random.default_rng(0).permutation(len(digis)))
    tables = [cluster(hits, detector="cms-phase1", shape=True).clusters for hits in (digis, shuffled)]
    keys = [(name, "ascending") for name in ("event", "module", "seed_x", "seed_y")]
    assert tables[0].sort_by(keys).equals(tables[1].sort_by(keys))
