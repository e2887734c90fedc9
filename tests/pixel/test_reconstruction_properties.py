"""Seeded random cuts, estimators, radii and stages against the slow reference, in one batch and in many."""

from functools import partial

import numpy as np
import pytest

import hitmill
from hitmill.kernels.pixel import gpu_link, link
from hitmill.pipeline import limits
from support.batches import cluster_in_parts, cluster_to_files, make_random_case
from support.pixel_reference import assert_as_reference

BATCH_ROWS = (2, 3, 7, 20, 50)


def choose_settings(rng, is_timed, probability):
    options = {
        "min_hit_charge": rng.choice([0, 1, 20.5]).item(),
        "min_seed_charge": rng.choice([1, 30.5, 40000]).item(),
        "max_size": int(rng.integers(1, 9)),
        "max_charge": rng.choice([0, 60.5, 90000]).item(),
        "weighting": "none",
        "weight_offset": (1, 7, 0.25)[rng.integers(3)],
    }
    if is_timed:
        options["time_estimator"] = "seed"
        options["time_walk"] = {"a": rng.choice([-9, 30]).item(), "b": rng.choice([0.5, 4]).item(), "c": -2}
    return {name: value for name, value in options.items() if rng.random() < probability}


def make_estimator_case(seed, types="narrow"):
    columns, settings = make_random_case(seed, types)
    return columns, settings | choose_settings(np.random.default_rng(seed), "time" in columns, 0.35)


def make_radius_case(seed):
    """Even seeds have float positions, in thirds of a pixel, so that many pairs lie at exactly the radius."""
    columns, settings = make_estimator_case(seed)
    rng = np.random.default_rng(seed)
    for name in ("connectivity", "reach_x", "mask"):
        settings.pop(name, None)
    if seed % 2:
        columns["x"], columns["y"] = columns["x"] * np.uint16(2), columns["y"] ** np.uint16(2)
        return columns, settings | {"radius": rng.choice([0, 1, 1.5, 2, 5, 13]).item()}
    columns["x"], columns["y"] = columns["x"] / 3 - 1, columns["y"] / 3
    return columns, settings | {"radius": rng.choice([0, 1 / 3, 0.5, 5 / 3]).item()}


def make_stage_case(seed):
    columns, settings = make_estimator_case(seed)
    rng = np.random.default_rng(seed)
    settings.pop("max_charge", None)
    columns["x"] = columns["x"] * np.uint16(2) + columns["y"] % np.uint16(2)
    stages, is_timed = [], "time" in columns
    if is_timed and seed % 3 == 0:  # One time series.
        events = columns.pop("event")
        columns = {name: column[events == events[0]] for name, column in columns.items()}
    for _ in range(rng.integers(1, 3)):
        is_timed = is_timed and ("event" not in columns or rng.random() < 0.8)
        stage = {"radius": rng.choice([1, 2.5, 6]).item(), **choose_settings(rng, is_timed, 0.12)}
        stage |= {"time_window": rng.choice([1, 6, 1000]).item()} if is_timed else {}
        stages.append(stage | ({"min_size": 2} if rng.random() < 0.2 else {}))
    stages[-1]["shape"] = seed % 4 == 0
    return columns, settings | {"stages": stages}


def make_wide_reach_case(seed):
    columns, settings = make_random_case(seed)
    rng = np.random.default_rng(seed)
    for axis in "xy":
        columns[axis] = rng.integers(0, 60, len(columns[axis]), np.uint16)
    return columns, settings | {"reach_x": int(rng.integers(5, 20)), "reach_y": int(rng.choice([0, 7, 1000]))}


CASES = {"estimators": make_estimator_case, "radius": make_radius_case, "stages": make_stage_case}


@pytest.mark.parametrize("kind", CASES)
def test_random_settings_match_reference(cluster, kind):
    for seed in range(40):
        columns, settings = CASES[kind](seed)
        assert_as_reference(cluster(columns, **settings), columns, **settings)


def test_estimators_of_float_charges_match_reference():
    for seed in range(30):
        columns, settings = make_estimator_case(seed, "float")
        assert_as_reference(hitmill.cluster(columns, device="cpu", **settings), columns, **settings)
        assert_as_reference(cluster_in_parts(4, columns, **settings)[0], columns, **settings)


@pytest.mark.parametrize("make_case", [make_radius_case, make_wide_reach_case])
def test_cell_tree_matches_reference(cluster, monkeypatch, make_case):
    monkeypatch.setattr(gpu_link, "link_on_gpu", lambda *arguments: None)
    monkeypatch.setattr(link, "_scan_earlier_hits", lambda *arguments: None)
    for seed in range(100, 140):
        columns, settings = make_case(seed)
        assert_as_reference(cluster(columns, **settings), columns, **settings)


@pytest.mark.parametrize("kind", CASES)
def test_streamed_file_matches_reference(tmp_path, monkeypatch, kind):
    for seed in range(200, 250):
        columns, settings = CASES[kind](seed)
        monkeypatch.setattr(limits, "WRITER_BATCH_ROWS", BATCH_ROWS[seed % 5])
        monkeypatch.setattr(limits, "SPILL_BYTES", 0 if seed % 4 else 2**20)
        result = cluster_to_files(tmp_path, columns, threads=1 + seed % 2, **settings)
        assert_as_reference(result, columns, **settings)


def test_stages_in_batches_match_reference_on_every_target(tmp_path, monkeypatch, target):
    for seed in range(250, 270):
        columns, settings = make_stage_case(seed)
        for name in ("CPU_BATCH_ROWS", "GPU_BATCH_ROWS", "WRITER_BATCH_ROWS"):
            monkeypatch.setattr(limits, name, BATCH_ROWS[2 + seed % 3])
        monkeypatch.setattr(limits, "SPILL_BYTES", 0 if seed % 4 == 0 else 2**20)
        cluster = hitmill.cluster if seed % 2 else partial(cluster_to_files, tmp_path)
        assert_as_reference(cluster(columns, device=target, **settings), columns, **settings)


@pytest.mark.parametrize("kind", CASES)
def test_parts_match_reference(monkeypatch, kind):
    split_count = 0
    for seed in range(300, 340):
        columns, settings = CASES[kind](seed)
        monkeypatch.setattr(limits, "PLANNING_BLOCK_ROWS", BATCH_ROWS[seed % 5])
        result, plan = cluster_in_parts(2 + seed % 7, columns, **settings)
        assert_as_reference(result, columns, **settings)
        split_count += len(plan.parts) > 1
    assert split_count > 15


@pytest.mark.parametrize("kind", ["radius", "stages"])
def test_batches_split_in_space_match_reference(monkeypatch, target, kind):
    monkeypatch.setattr(limits, "MAX_BATCH_ROWS", 12)
    for seed in range(400, 416):
        columns, settings = CASES[kind](seed)
        assert_as_reference(hitmill.cluster(columns, device=target, **settings), columns, **settings)
