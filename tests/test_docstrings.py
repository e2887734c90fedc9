"""The examples in the package's docstrings print what they show."""

import doctest
from importlib import import_module
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"
MODULE_NAMES = sorted(
    ".".join((directory / name).relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")
    for directory, _, names in SOURCE.walk(follow_symlinks=True)
    for name in names
    if name.endswith(".py") and ">>> " in (directory / name).read_text()
)


def test_examples_are_found():
    assert "hitmill.pipeline.api" in MODULE_NAMES


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_docstring_examples_pass(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(import_module(module_name))
    assert results.attempted > 0
    assert results.failed == 0
