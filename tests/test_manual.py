"""The manual's examples run, its links resolve, and its reference pages agree with the code."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from hitmill.readers.column_mapping import normalize_name
from hitmill.schemas.formats import FORMATS
from hitmill.schemas.settings import DETECTORS
from support.service import service  # noqa: F401
from support.tools import require_program

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(page, directory, url=""):
    """Run each ``sh`` and ``python`` block in order, in one directory, and return their output."""
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    output = ""
    for index, (language, code) in enumerate(blocks):
        script = directory / f"example_{index}.{language[:2]}"
        script.write_text(code.replace("http://127.0.0.1:8000", url))
        command = ["bash", "-eo", "pipefail"] if language == "sh" else [sys.executable]
        result = subprocess.run(
            [*command, script], cwd=directory, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert result.returncode == 0, f"{code}\n{result.stderr}"
        output += result.stdout
    return output


def test_readme_example_prints_the_stated_output(tmp_path):
    output = run_examples("README.md", tmp_path)
    assert "'size': 2, 'charge': 40, 'x': 3.25" in output
    assert "[0 0 1]" in output


def test_quick_start_runs(tmp_path, service):  # noqa: F811
    require_program("curl")
    assert '"state":"succeeded"' in run_examples("docs/quick-start.md", tmp_path, service.url)
    assert (tmp_path / "served.csv").read_text().count("\n") > 1000


def test_command_page_runs(tmp_path, service):  # noqa: F811
    assert re.search(
        r"succeeded .* run42 +campaign-7\n", run_examples("docs/command.md", tmp_path, service.url)
    )
    assert len(list(tmp_path.glob(f"{'?' * 24}.parquet"))) == 1


def test_neutron_imaging_page_runs(tmp_path):
    assert run_examples("docs/imaging.md", tmp_path).startswith("(50, 512, 512) [     0. 100000.]")
    assert (tmp_path / "resonance.html").exists()


def test_telescope_page_runs(tmp_path):
    assert run_examples("docs/telescope.md", tmp_path).splitlines() == [
        "[{'module': 1, 'x': 400, 'y': 20, 'hits': 500, 'typical': 1.0}]",
        "6000 500",
    ]


def test_geometry_page_runs(tmp_path):
    output = run_examples("docs/geometry.md", tmp_path)
    assert re.search(r",10.5,700,-7.85\d*,-0.97[45]\d*,", output)
    assert "[{'global_x': 32.0, 'global_y': 0.5, 'global_z': 0.0281}]" in output


def test_pixel_page_runs(tmp_path):
    run_examples("docs/pixels.md", tmp_path)
    assert (tmp_path / "neutrons.parquet").stat().st_size > 100_000


@pytest.mark.parametrize(
    ("page", "expected"), [("tpc.md", "'q_tot': 100.0}]\n"), ("resolve.md", "[4, 7, 4]\n[0, 1]\n")]
)
def test_python_examples_print_the_stated_output(page, expected, capsys):
    blocks = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE
    )
    exec("".join(blocks), {})
    assert capsys.readouterr().out.endswith(expected)


def test_settings_page_is_current():
    generator = runpy.run_path(str(ROOT / "scripts/generate_settings_page.py"))
    page = generator["PAGE"].read_text(encoding="utf-8")
    assert page == generator["generate_page"](), "Run `python scripts/generate_settings_page.py`."
    names = {name for model in DETECTORS.values() for name in model.model_fields} - {"detector"}
    assert names <= set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE))


def find_code_spans(page):
    return set(re.findall(r"`([^`\n]+)`", (ROOT / page).read_text()))


def test_formats_page_lists_every_format_and_extension():
    names = {name for entry in FORMATS.values() for name in (entry.name, *entry.extensions)}
    assert names <= find_code_spans("docs/formats.md")


def test_columns_page_lists_every_column_name():
    specs = [spec for model in DETECTORS.values() for spec in model.spec.columns.values()]
    aliases = {alias for spec in specs for alias in spec.aliases}
    assert aliases <= set(map(normalize_name, find_code_spans("docs/columns.md")))


def test_index_links_to_every_page():
    linked_pages = re.findall(r"\]\(([\w-]+\.md)\)", (ROOT / "docs/README.md").read_text())
    assert {*linked_pages, "README.md"} == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_example_kernel_runs(tmp_path):
    assert run_examples("docs/kernels.md", tmp_path) == ""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_resolve_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor
