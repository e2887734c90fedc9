"""Each run is a new process with a private cache directory, as after a restart or on another host."""

import os
import subprocess
import sys

import pytest

from hitmill import jit_cache

SCRIPT = """
import logging, sys
from hitmill.jit_cache import compile_cached

def add_constant(value):
    return value + {constant}

logging.basicConfig(stream=sys.stdout, format="%(message).8s")
logging.getLogger("hitmill.compile").setLevel(logging.INFO)
print(compile_cached(add_constant, "(i8,)", "add_constant")(1))
"""


@pytest.fixture
def run_script(tmp_path):
    def run(constant=1, **variables):
        (script := tmp_path / "script.py").write_text(SCRIPT.format(constant=constant))
        os.utime(script, (0, 0))  # Only the content may tell two versions apart.
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), **variables}
        return subprocess.check_output([sys.executable, script], env=environment, text=True).split()

    return run


def test_entry_is_reused_only_for_same_source_and_cpu(run_script):
    assert run_script() == ["compiled", "2"]
    assert run_script(constant=2) == ["compiled", "3"]
    assert run_script(NUMBA_CPU_NAME="generic") == ["compiled", "2"]
    assert run_script() == ["2"]


def test_damaged_entry_is_a_miss_and_is_replaced(run_script, tmp_path):
    run_script()
    [entry] = (tmp_path / "cache/hitmill").iterdir()
    entry.write_bytes(b"")
    assert run_script() == ["compiled", "2"]
    assert run_script() == ["2"]


def test_unwritable_directory_is_a_miss(run_script, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert run_script() == ["compiled", "2"]


def test_truncated_modified_or_renamed_entry_is_a_miss(monkeypatch, tmp_path):
    monkeypatch.setattr(jit_cache, "get_cache_directory", lambda: tmp_path)
    jit_cache.save_entry("name", b"payload")
    assert jit_cache.load_entry("name") == b"payload"
    assert [path.name for path in tmp_path.iterdir()] == ["name"]
    content = (tmp_path / "name").read_bytes()
    for name, damaged in ("name", content[:-1]), ("name", content[:-1] + b"?"), ("other", content):
        (tmp_path / name).write_bytes(damaged)
        assert jit_cache.load_entry(name) is None


KERNEL_SCRIPT = """
import sys
from pathlib import Path
import numpy as np
from hitmill.kernels.language import kernel
from hitmill.kernels.targets.cpu import CpuTarget

@kernel
def store_constant(i, out):
    out[i] = 10 + 1

source = Path(__file__)
source.write_text(source.read_text().replace("= 10 + " + "1", "= 10 + 2"))  # An upgrade after the import.
CpuTarget().launch(store_constant, 1, out := np.zeros(1, int))
print(out[0])
"""


def test_code_is_stored_under_digest_of_source_that_was_imported(tmp_path):
    (script := tmp_path / "script.py").write_text(KERNEL_SCRIPT)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert [int(subprocess.check_output([sys.executable, script], env=environment)) for _ in range(2)] == [
        11,
        12,
    ]
