"""Finds the programs that tests run. ``scripts/test`` installs them and puts them on PATH."""

import os
import shutil
from pathlib import Path

import pytest

SANITIZED_DIRECTORIES = [Path(__file__).parents[1] / name for name in ("kernels", "pixel", "tpc", "tracks")]
"""Their tests on the ``host`` target run under AddressSanitizer."""


def require_program(name, *alternatives):
    """Return the path of ``name``, or of the first of ``alternatives`` that is on PATH."""
    path = next(filter(None, map(shutil.which, (name, *alternatives))), None)
    if path is None:
        skip_unavailable(f"{name} is not on PATH; scripts/test installs it")
    return path


def skip_unavailable(reason):
    """Skip the test on a user's machine. In CI a skip would hide a broken install step, so fail."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
