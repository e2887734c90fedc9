"""Builds a result's plots as the JSON that ``web/plots.js`` draws."""

from dataclasses import replace
from pkgutil import resolve_name

import numpy as np

from hitmill.plots import FORMAT_VERSION
from hitmill.plots.base import DetectorPlots, ViewBuilder
from hitmill.plots.columns import count_rows
from hitmill.plots.figures import Json
from hitmill.plots.paging import PAGE_HITS, PAGE_VIEWS, PageSelector, StartFinder, ViewOrder
from hitmill.plots.plot_data import PlotData
from hitmill.plots.position import Position, format_position
from hitmill.schemas.errors import InputError

SCAN_FRACTION = 0.7
"""The approximate fraction of the build time that the scan over the hits takes."""
TYPICAL_FIGURE_COUNT = 7
EMPTY_PAGE: Json = {"views": [], "previous": None, "next": None}


def make_plots(data: PlotData, position: Position | None = None) -> Json:
    """Build all figures and one page of views.

    Args:
        data: The result to plot. A detector without plots gives no figures and no views.
        position: The first view. An omitted field takes the first value that has hits, and a time without
            hits advances to the next slice that has some.

    Returns:
        ``format_version``, the result's ``settings``, the ``figures`` and the ``page``.

    Raises:
        InputError: ``position`` is invalid or has no hits, or the hits cannot be read.
    """
    figures: list[Json] = []
    plots = {"format_version": FORMAT_VERSION, "settings": data.settings, "figures": figures}
    if (detector_plots := _load_detector_plots(data, position)) is None:
        return plots | {"page": EMPTY_PAGE}
    view_builder = detector_plots.create_view_builder(data)
    order = _create_order(data, view_builder, position or {})
    if position:
        if (start := _find_start(data, order)) is None:
            raise InputError(f"No hits at {format_position(position)}. Choose a position that has hits.")
        order = replace(order, start=start)
    figure_builder, selector = data.scan_hits(
        lambda: (detector_plots.create_figure_builder(data), PageSelector(order)), SCAN_FRACTION
    )
    for figure in figure_builder.build_figures():
        figures.append(vars(figure))
        data.progress(SCAN_FRACTION + (1 - SCAN_FRACTION) * min(len(figures) / TYPICAL_FIGURE_COUNT, 0.99))
    return plots | {"page": _build_page(view_builder, selector, position or {})}


def make_figure(data: PlotData, name: str) -> Json:
    """Build only the figure ``name``, with ``data.bins``. This does not read the hits.

    Raises:
        InputError: The result has no such figure with settable bins, or the bins are too many.
    """
    detector_plots = _load_detector_plots(data, None)
    if detector_plots and name in detector_plots.binned_figures:
        for figure in detector_plots.binned_figures[name](data):
            return vars(figure)
    raise InputError(f"This result has no figure {name!r:.40} with settable bins.")


def make_page(data: PlotData, position: Position, backwards: bool) -> Json:
    """Build one page of views.

    Args:
        data: The result to plot.
        position: Where the page starts. If it has no hits, the page starts at the next view and has a
            ``notice`` that says so. An omitted field takes the first value that has hits.
        backwards: End the page at ``position`` instead.

    Returns:
        The ``views`` in key order, and the positions of the ``previous`` and ``next`` pages, or None.

    Raises:
        InputError: ``position`` is invalid, or the hits cannot be read.
    """
    if (detector_plots := _load_detector_plots(data, position)) is None:
        return EMPTY_PAGE
    view_builder = detector_plots.create_view_builder(data)
    order = replace(_create_order(data, view_builder, position), backwards=backwards)
    (selector,) = data.scan_hits(lambda: (PageSelector(order),), 1)
    if set(position) != set(selector.fields[: len(position)]):
        # A field before a given one is omitted, so the given ones are no bound on the key.
        if (start := _find_start(data, order)) is None:
            return EMPTY_PAGE
        (selector,) = data.scan_hits(lambda: (PageSelector(replace(order, start=start)),), 1)
    return _build_page(view_builder, selector, position)


def _load_detector_plots(data: PlotData, position: Position | None) -> DetectorPlots | None:
    if position and not (data.spec.plots and data.hits):
        raise InputError(f"Cannot show {format_position(position)}: this result has no event display.")
    return resolve_name(data.spec.plots) if data.spec.plots else None


def _create_order(data: PlotData, view_builder: ViewBuilder, position: Position) -> ViewOrder:
    if any(name in position and position[name] not in texts for name, texts in data.categories.items()):
        data.scan_hits(lambda: (), 0)  # The text may occur only in hits without a cluster.
    order = ViewOrder(view_builder.id_columns, view_builder.slice_width, data.categories)
    return replace(order, start=order.parse_position(position))


def _find_start(data: PlotData, order: ViewOrder) -> dict[str, int] | None:
    (finder,) = data.scan_hits(lambda: (StartFinder(order),), 0)
    return finder.start


def _build_page(view_builder: ViewBuilder, selector: PageSelector, position: Position) -> Json:
    order, view_hits = selector.order, selector.group_by_view()
    if not view_hits:
        return EMPTY_PAGE
    # The last view of a full selector may be incomplete. It moves to the next page unless it is the only one.
    keys = sorted(list(view_hits)[: max(len(view_hits) - selector.is_full, 1)][:PAGE_VIEWS])
    has_more, has_skipped = selector.is_full or len(view_hits) > len(keys), selector.has_rows_before_start
    has_previous, has_next = (has_more, has_skipped) if order.backwards else (has_skipped, has_more)
    fields = selector.fields
    start_key = keys[-1 if order.backwards else 0]
    start = dict(zip(fields, start_key, strict=False))
    id_columns = tuple(name for name in fields if name != "time")
    view_builder.prepare_page(replace(order, id_columns=id_columns, start=start))
    views = []
    for key in keys:
        hits = {name: values[:PAGE_HITS] for name, values in view_hits[key].items()}
        figure = view_builder.build_view(key, hits)
        if selector.is_full and len(view_hits) == 1:
            figure.notes.append(f"Only the first {PAGE_HITS:,} hits in input order are shown.")
        if order.slice_width:
            figure.notes.append(f"A slice lasts {order.slice_width:,f} {view_builder.time_unit}.")
        views.append(vars(figure) | {"place": order.format_key(fields, key)})
    hit_counts = np.array([count_rows(view_hits[key]) for key in keys])
    page = {
        "views": views,
        # A run often starts with a few noise hits, so the default is the first well-filled view.
        "first": 0 if position else int((2 * hit_counts >= hit_counts.max()).argmax()),
        "time_unit": view_builder.time_unit,
        "previous": order.format_key(fields, keys[0], -1) if has_previous and fields else None,
        "next": order.format_key(fields, keys[-1], 1) if has_next and fields else None,
    }
    if not order.parse_position(position).items() <= start.items():
        shown = format_position(order.format_key(fields, start_key))
        page["notice"] = f"No hits at {format_position(position)}. Showing {shown}."
    return page
