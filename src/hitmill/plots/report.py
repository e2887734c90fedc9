"""A result's plots as one self-contained HTML page."""

import html
import json
import os
import re
from base64 import b64encode
from collections.abc import Iterator, Mapping
from hashlib import sha256
from string import Template
from typing import Any

from hitmill.plots import WEB_DIRECTORY, get_plotly_script
from hitmill.plots.builder import make_plots
from hitmill.plots.figures import Json
from hitmill.plots.plot_data import PlotData, read_table_hits
from hitmill.plots.position import validate_position
from hitmill.schemas.errors import InputError
from hitmill.schemas.images import parse_plot_bins
from hitmill.writers import atomic_write

SCRIPTS = (
    "dom.js",
    "format.js",
    "outcome.js",
    "png.js",
    "figure.js",
    "views.js",
    "bins.js",
    "plots.js",
    "report.js",
)
"""In dependency order. They are concatenated, so their top-level names must be distinct."""


class Report(Mapping[str, Any]):
    """The plots of a result. A notebook displays them all, and ``report[name]`` is one Plotly figure.

    Args:
        plots: The output of ``make_plots``.
        result: The ``hitmill.Result``, for its counters, stage times, unused columns and warnings.
        title: The page's heading.
        remark: A sentence to show above the plots.
    """

    def __init__(self, plots: Json, result: Any, title: str = "hitmill", remark: str = "") -> None:
        self._content = {
            "title": title,
            "counters": result.counters.model_dump(),
            "stages_s": result.stages_s,
            "unused_columns": result.unused_columns,
            "warnings": result.warnings,
            "remark": remark,
            "plots": plots,
        }
        page = plots["page"]
        first_view = [page["views"][page["first"]]] if page["views"] else []
        self._figures = {figure["name"]: figure for figure in [*plots["figures"], *first_view]}
        self._choices = {
            f"{name} {label}": choice or figure
            for name, figure in self._figures.items()
            for label, choice in figure.get("choices") or ()
        }

    def __getitem__(self, name: str) -> Any:
        from plotly.graph_objects import Figure

        figure = (self._choices | self._figures)[name]
        layout = figure["layout"] | {"title": {"text": figure["title"]}, "template": "simple_white"}
        return Figure(figure["data"], layout)

    def __iter__(self) -> Iterator[str]:
        return iter(self._figures)

    def __len__(self) -> int:
        return len(self._figures)

    def __repr__(self) -> str:
        return f"<plots: {', '.join(self)}>"

    def render_html(self) -> str:
        """Return the page, with Plotly and all data inline."""
        # A single file cannot import modules, so they become one.
        script = re.sub(r"^import [^;]*;", "", _read_web_files(*SCRIPTS), flags=re.MULTILINE)
        scripts = {"plotly": get_plotly_script().read_text("utf-8"), "script": script}
        digests = (b64encode(sha256(source.encode()).digest()).decode() for source in scripts.values())
        return Template(_read_web_files("report.html")).substitute(
            scripts,
            hashes=" ".join(f"'sha256-{digest}'" for digest in digests),
            style=_read_web_files("theme.css", "plots.css"),
            content=json.dumps(self._content, allow_nan=False).replace("<", "\\u003c"),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to ``path`` atomically. Raises the errors of ``hitmill.writers.atomic_write``."""
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(self.render_html(), "utf-8", newline="")

    def _repr_html_(self) -> str:
        # An iframe isolates the page's styles and its Plotly from the notebook's.
        style = "width: 100%; height: 900px; border: 0"
        return f'<iframe title="Plots" style="{style}" srcdoc="{html.escape(self.render_html())}"></iframe>'


def create_report(result: Any, position: Mapping[str, Any], raw_bins: Mapping[str, Any]) -> Report:
    """Return the report of the ``hitmill.Result`` ``result``, with the event display at ``position``.

    Raises:
        InputError: ``position`` is invalid or has no hits, or ``raw_bins`` are not valid ``PlotBins``.
    """
    bins = parse_plot_bins(raw_bins)
    hits, remark = None, ""
    try:
        hits = read_table_hits(result.load_hits())
    except InputError as error:
        remark = f"The plots that show hits are omitted: {str(error).rstrip('.')}."
    plots = make_plots(PlotData.from_result(result, hits, bins), validate_position(position))
    return Report(plots, result, remark=remark)


def _read_web_files(*names: str) -> str:
    return "\n".join((WEB_DIRECTORY / name).read_text("utf-8") for name in names)
