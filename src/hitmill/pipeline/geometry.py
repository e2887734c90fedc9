"""Adds the columns of the setting ``geometry`` to final clusters."""

from functools import partial

from hitmill.detectors.columns import Columns
from hitmill.kernels.imaging.positions import GeometryTable, UnknownModuleError, compute_positions
from hitmill.kernels.targets.base import Target
from hitmill.readers import Hits
from hitmill.readers.geometry import read_geometry
from hitmill.readers.table_cache import load_cached
from hitmill.schemas.errors import InputError


def load_geometry(source: Hits) -> None:
    """Set ``source.geometry`` if its settings have a geometry. Raises the errors of ``read_geometry``."""
    if source.geometry is None and (table := vars(source.settings).get("geometry")) is not None:
        context = read_geometry, type(source.settings), source.names.get("module")
        source.geometry = load_cached(
            partial(read_geometry, table, source), table, context, source.categories
        )


class PositionCalculator:
    """Holds the geometry of ``source``, which must have one, on ``target``, which must be active."""

    def __init__(self, source: Hits, target: Target) -> None:
        load_geometry(source)
        assert source.geometry is not None
        self._source, self._target, self._has_placement = source, target, source.geometry["has_placement"]
        self._table = GeometryTable(*(target.upload(source.geometry[name]) for name in GeometryTable._fields))
        target.synchronize()  # Other streams use the table.

    def add_positions(self, clusters: Columns, on_device: bool = False) -> Columns:
        """Return ``clusters`` with the positions, and without widths that were computed only for these.

        Raises:
            InputError: The geometry lacks a cluster's module.
        """
        try:
            positions = compute_positions(self._target, self._table, clusters, self._has_placement)
        except UnknownModuleError as error:
            code = int(clusters["module"][error.args[0]])
            module = names[code] if (names := self._source.categories.get("module")) else code
            raise InputError(
                f"geometry: it has no pitch for module {module!r:.60}, which has a cluster. Add that module."
            ) from None
        if "x_min" not in clusters:
            clusters = {name: clusters[name] for name in clusters if name not in ("sigma_x", "sigma_y")}
        return clusters | (positions if on_device else self._target.download_columns(positions))
