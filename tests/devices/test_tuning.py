import json
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import hitmill
from hitmill.cli import main
from hitmill.devices import tuning
from hitmill.devices.reports import describe_gpu
from hitmill.kernels.targets.geometry import KNOWN_GPUS, LaunchPlan
from support.host_target import SMALL_CARD, HostTarget

H100 = KNOWN_GPUS["sm_90"]
VERSION_1_PATH = Path(__file__).with_name("tuning-v1") / "H100-sm-90-132.json"
"""Written by commit 6f873b2, with a different geometry for each of its kernels."""
REMOVED_KERNELS = {"find_repeat", "claim_digits", "find_id_gap", "find_early_link", "look_up_row"}


@pytest.mark.skipif(sys.platform != "linux", reason="CuPy generates the GPU source on Linux only")
def test_tune_stores_plans_for_gpu_model(monkeypatch, tmp_path):
    monkeypatch.setenv("HITMILL_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr("hitmill.cli.tune.open_gpu", lambda device_index: HostTarget())
    monkeypatch.setattr(tuning, "CANDIDATES", [(64, 1, 2)])
    monkeypatch.setattr(tuning, "MAX_TIME_RATIO", float("inf"))  # The last candidate wins at any time.
    result = CliRunner().invoke(main, ["tune", "--rows", "2000"], catch_exceptions=False)
    assert str(tuning.get_tuning_path(SMALL_CARD)) in result.stdout
    assert tuning.load_plans(SMALL_CARD)["add_terms"] == LaunchPlan(SMALL_CARD, 64, 1, 2)
    assert tuning.load_plans(H100) == {}


def test_version_1_file_keeps_geometry_of_every_remaining_kernel(monkeypatch):
    monkeypatch.setenv("HITMILL_TUNING_DIR", str(VERSION_1_PATH.parent))
    stored, plans = json.loads(VERSION_1_PATH.read_text())["kernels"], tuning.load_plans(H100)
    assert list(plans.values()) == [LaunchPlan(H100, **geometry) for geometry in stored.values()]
    assert plans["add_terms"] == LaunchPlan(H100, **stored["add_hit"])
    assert plans.keys() - {plan.name for plan in describe_gpu(H100, {}).kernels} == REMOVED_KERNELS


def test_invalid_file_is_named_in_error(monkeypatch, tmp_path):
    monkeypatch.setenv("HITMILL_TUNING_DIR", str(tmp_path))
    (tmp_path / VERSION_1_PATH.name).write_text(VERSION_1_PATH.read_text().replace("128", "100"))
    with pytest.raises(
        hitmill.DeviceError, match=rf"{VERSION_1_PATH.name} cannot be used: .* `hitmill tune`"
    ):
        tuning.load_plans(H100)
