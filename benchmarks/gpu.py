"""Tests and measures a real GPU, and writes one JSON report. ``scripts/check-gpu`` runs this module.

Each step runs in its own process, since a CUDA fault is permanent for a process. The report is rewritten
after each step, so it also exists after a failure or an interrupt.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from time import monotonic
from typing import Any

from benchmarks.gpu_steps import STEPS
from benchmarks.timing import print_table

TOTAL_TIMEOUT_S = 460
ROW_PREFIX = "row: "
TEST_COMMAND = "pytest -q -n auto --maxprocesses 16 --dist worksteal --targets gpu --only-targets"
TEST_DIRECTORIES = [f"tests/{name}" for name in ("kernels", "pixel", "pipeline", "tpc", "tracks")]
STEP_NAMES = ["self-test", "tests", *list(STEPS)[1:]]


def run_step(name: str, row_count: int, timeout_s: float) -> dict[str, Any]:
    """Run the step ``name`` in a subprocess, and return its entry of the report."""
    command = ["benchmarks.gpu", "--in-process", "--hits", str(row_count), name]
    if name == "tests":
        command = [
            *TEST_COMMAND.split(),
            *TEST_DIRECTORIES,
            *map(str, Path("tests/readers").glob("*timepix3*.py")),
        ]
    start = monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            output = process.communicate(timeout=max(timeout_s, 0))[0]
        except subprocess.TimeoutExpired:
            process.kill()
            output = f"{process.communicate()[0]}\nTimed out after {timeout_s:.0f} s."
    lines = output.splitlines()
    return {
        "passed": process.returncode == 0,
        "seconds": monotonic() - start,
        "rows": [json.loads(line.removeprefix(ROW_PREFIX)) for line in lines if line.startswith(ROW_PREFIX)],
        "log": [line for line in lines if not line.startswith(ROW_PREFIX)][-200:],
    }


def print_step(name: str, step: dict[str, Any]) -> None:
    """Print an entry of the report as Markdown. Details that are mappings stay in the JSON."""
    print(f"## {name}: {'passed' if step['passed'] else 'FAILED'} in {step['seconds']:.0f} s\n")
    if rows := step["rows"]:
        header = [key for key, value in rows[0].items() if not isinstance(value, dict)]
        print(STEPS[name].__doc__, end="\n\n")
        print_table(header, ([row[key] for key in header] for row in rows))
    if not rows or not step["passed"]:
        print(*step["log"][-1 if step["passed"] else -30 :], sep="\n", end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "steps", nargs="*", metavar="STEP", help=f"any of {', '.join(STEP_NAMES)}; default: all"
    )
    parser.add_argument("--hits", type=int, default=30_000_000, help="the row count of each workload")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--show", type=Path, metavar="REPORT", help="print the tables of a stored report")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - set(STEP_NAMES):
        parser.error(f"unknown step {unknown.pop()!r}")
    if arguments.in_process:
        for row in STEPS[arguments.steps[0]](arguments.hits):
            print(ROW_PREFIX + json.dumps(row), flush=True)
        return
    if arguments.show:
        for name, step in json.loads(arguments.show.read_text())["steps"].items():
            print_step(name, step)
        return
    deadline, steps = monotonic() + TOTAL_TIMEOUT_S, {}
    for name in arguments.steps or STEP_NAMES:
        steps[name] = run_step(name, arguments.hits, deadline - monotonic())
        arguments.output.write_text(json.dumps({"hits": arguments.hits, "steps": steps}, indent=1))
        print_step(name, steps[name])
    if failed := [name for name, step in steps.items() if not step["passed"]]:
        sys.exit(f"Failed: {', '.join(failed)}. See {arguments.output}.")


if __name__ == "__main__":
    main()
