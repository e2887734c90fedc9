"""The interface of a detector's plots. ``DetectorSpec.plots`` names a ``DetectorPlots``."""

from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import NamedTuple, Protocol

from hitmill.plots.columns import Columns
from hitmill.plots.figures import Figure
from hitmill.plots.paging import ViewKey, ViewOrder
from hitmill.plots.plot_data import Accumulator, PlotData


class FigureBuilder(Accumulator, Protocol):
    """Accumulates all hits, and then builds the figures that summarise the result."""

    def build_figures(self) -> Iterator[Figure]:
        """Yield the figures in display order."""


class ViewBuilder(Protocol):
    """Builds the views of the event display."""

    id_columns: tuple[str, ...]
    """The hit columns that separate views, in sort order. A column that the hits lack is skipped."""
    slice_width: Decimal | None
    """The duration of a view in ``time_unit``, or None if views are not sliced by time."""
    time_unit: str

    def prepare_page(self, order: ViewOrder) -> None:
        """Load what ``build_view`` needs for the page that starts at ``order.start``."""

    def build_view(self, key: ViewKey, hits: Columns) -> Figure:
        """Return the figure of the view ``key``, which contains ``hits``."""


class DetectorPlots(NamedTuple):
    """The factories of a detector's two builders."""

    create_figure_builder: Callable[[PlotData], FigureBuilder]
    create_view_builder: Callable[[PlotData], ViewBuilder]
    binned_figures: Mapping[str, Callable[[PlotData], Iterator[Figure]]] = {}
    """By name, the figures that follow ``PlotData.bins``. They can be built again without the hits."""
