"""Imports every module of the package and of the benchmarks with the running interpreter."""

import sys
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[1]

names = [
    ".".join((directory / name).relative_to(base).with_suffix("").parts).removesuffix(".__init__")
    for base, package in ((ROOT / "src", "hitmill"), (ROOT, "benchmarks"))
    for directory, _, files in (base / package).walk(follow_symlinks=True)
    for name in files
    if name.endswith(".py") and name != "__main__.py"
]
for name in sorted(names):
    import_module(name)
print(f"imported {len(names)} modules under Python {sys.version.split()[0]}")
