"""The follow-up task that computes a finished job's plots when they are first requested."""

import gzip
import json
from typing import Any

from hitmill.plots.builder import make_figure, make_page, make_plots
from hitmill.plots.plot_data import PlotData, read_file_hits
from hitmill.schemas.columns import ColumnMappingError
from hitmill.schemas.images import parse_plot_bins
from hitmill.workers.task_context import Outputs, TaskContext


def compute_plots(context: TaskContext) -> Outputs:
    """Return all plots as gzipped JSON; or a page of views at ``place``, or a ``figure`` with ``bins``."""
    arguments, settings = context.task.arguments, context.load_arguments()
    hits, job = settings.pop("hits"), context.get_task(context.task.job)
    tables = {name: context.read_table(blob) for name, blob in job.outputs.items()}

    def build_plots() -> Any:
        plot_data = PlotData(
            clusters=tables["clusters"],
            labels=tables["labels"]["cluster"] if "labels" in tables else None,
            peaks=tables.get("peaks"),
            hits=read_file_hits(hits, settings),
            hits_in=arguments["hits_in"],
            progress=context.report_progress,
            bins=parse_plot_bins(arguments.get("bins", {})),
        )
        if "figure" in arguments:
            return make_figure(plot_data, arguments["figure"])
        if "place" in arguments:
            return make_page(plot_data, arguments["place"], arguments["backwards"])
        return make_plots(plot_data)

    try:
        plots = build_plots()
    except ColumnMappingError as error:  # An earlier release ran the job, and left these roles unassigned.
        details = error.details
        unassigned_roles = set(details.open_roles) - {column.role for column in details.columns}
        settings["columns"] = details.overrides | dict.fromkeys(unassigned_roles)
        plots = build_plots()
    return {"json": gzip.compress(json.dumps(plots, allow_nan=False, separators=(",", ":")).encode(), 6)}
