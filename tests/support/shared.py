"""Third-party hit files, which lie beside the checkout and may not be copied into it."""

import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"


def get_real_file(name):
    """Return the path of a real file.

    If it is absent, the test is skipped, or fails if ``CI=true`` and ``../shared`` exists.
    """
    path = SHARED / "real" / name
    if not path.exists():
        is_required = os.environ.get("CI") == "true" and SHARED.is_dir()
        (pytest.fail if is_required else pytest.skip)(f"needs the third-party file ../shared/real/{name}")
    return path
