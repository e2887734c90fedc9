from collections import Counter
from statistics import median

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner

import hitmill
from hitmill import hot_pixels
from hitmill.cli import main
from hitmill.readers import read_table
from hitmill.writers import write_table


@pytest.fixture
def find_hot_pixels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hot_pixels, "BATCH_ROWS", 5000)

    def find_hot_pixels(hits, options=""):
        write_table(pa.table(hits), "hits.parquet")
        result = CliRunner().invoke(
            main, f"hot-pixels hits.parquet -o mask.csv {options}", catch_exceptions=False
        )
        assert result.exit_code == 0
        return read_table("mask.csv").to_pylist()

    return find_hot_pixels


def test_noisy_pixels_stand_out_from_a_beam_spot_and_make_a_mask(find_hot_pixels):
    x, y = np.random.default_rng(0).normal(30, 8, (2, 100_000)).astype(int)
    x, y = np.r_[x, [30] * 3000, [90] * 40, [91] * 40], np.r_[y, [30] * 3000, [2] * 80]
    hits = {"event": np.arange(len(x)), "x": x, "y": y}
    assert [(row["x"], row["y"]) for row in find_hot_pixels(hits)] == [(30, 30), (90, 2), (91, 2)]
    assert hitmill.cluster(hits, mask="mask.csv").counters.hits_masked == 80 + ((x == 30) & (y == 30)).sum()


@pytest.mark.parametrize("seed", range(3))
def test_selection_matches_the_reference(find_hot_pixels, seed):
    rng = np.random.default_rng(seed)
    pixels = np.c_[
        2**60 + rng.integers(2, size=250), rng.choice([*range(-3, 9), 10**15], 250), rng.integers(8, size=250)
    ]
    rows = np.repeat(pixels, rng.zipf(1.5, 250).clip(max=500), axis=0)
    counts, (_, x_low, y_low), (_, x_high, y_high) = (
        Counter(map(tuple, rows.tolist())),
        rows.min(0),
        rows.max(0),
    )
    expected = []
    for (module, x, y), hits in sorted(counts.items()):
        columns, lines = (
            range(max(x - 2, x_low), min(x + 2, x_high) + 1),
            range(max(y - 2, y_low), min(y + 2, y_high) + 1),
        )
        typical = max(median(counts[module, i, j] for i in columns for j in lines if (i, j) != (x, y)), 1)
        if hits > 3 * typical + 2 * (3 * typical) ** 0.5:
            expected.append({"module": module, "x": x, "y": y, "hits": hits, "typical": typical})
    assert expected
    assert (
        find_hot_pixels(dict(zip(["module", "x", "y"], rows.T, strict=True)), "--factor 3 --sigmas 2")
        == expected
    )


@pytest.mark.parametrize("hit_count", [0, 3])
def test_quiet_run_gives_an_empty_mask_that_works(find_hot_pixels, hit_count):
    hits = {name: np.arange(hit_count) for name in ("x", "y", "time", "trigger")}
    assert find_hot_pixels(hits, "--columns module=") == []
    assert find_hot_pixels(hits, "--columns module=") == []  # The earlier mask is replaced.
    assert hitmill.cluster({"x": [0], "y": [0]}, mask="mask.csv").counters.clusters == 1


def test_other_file_is_replaced_only_with_overwrite(find_hot_pixels, tmp_path):
    (tmp_path / "mask.csv").write_text("x,y\n1,1\n")
    write_table(pa.table({"x": [1], "y": [1]}), "hits.parquet")
    assert CliRunner().invoke(main, "hot-pixels hits.parquet -o mask.csv").exit_code == 2
    assert (tmp_path / "mask.csv").read_text() == "x,y\n1,1\n"
    assert find_hot_pixels({"x": [1], "y": [1]}, "--overwrite") == []
