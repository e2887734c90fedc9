"""Turns the declared optional columns into the records of the single pass."""

from collections.abc import Mapping
from math import ceil, floor
from typing import Any

import numpy as np

from hitmill.kernels.language import ZEROS, Array, Column
from hitmill.kernels.pixel.adjacency import Ranges
from hitmill.kernels.pixel.cluster_columns import ClusterColumn, compute_sigma
from hitmill.kernels.pixel.reduction_intrinsics import FIELD_BITS, WORD_BITS
from hitmill.kernels.pixel.reduction_records import (
    Field,
    OrderedColumn,
    OrderedWord,
    PackedColumn,
    PackedWord,
    Reductions,
    SecondMoment,
    SigmaColumn,
    Sources,
)
from hitmill.kernels.pixel.reductions import MOMENT_X, MOMENT_Y, Extreme, Spread

FIRST_MOMENTS = {"x": MOMENT_X, "y": MOMENT_Y}


def _list_chain(extreme: Extreme | None) -> list[Extreme]:
    """Return ``extreme``, then the one that it is among, and so on."""
    return [extreme, *_list_chain(extreme.among)] if extreme else []


def _wrap(number: int) -> np.uint64:
    return np.uint64(number % 2**WORD_BITS)


def _create_sources(entries: Mapping[str, int]) -> Sources:
    return Sources(*(_wrap(entries[name]) if name in entries else ZEROS for name in Sources._fields))


class ReductionPlan:
    """Those optional columns of a table that one pass over hits with integer positions can reduce.

    These are the longest chain of extremes, each among the hits that attain the next; all extremes over whole
    clusters; and, for integer charges, the sigmas about an extreme of that chain.

    Args:
        declarations: The optional columns by name.
        rows: The hit columns by name.
        ranges: Bounds on ``x``, ``y`` and ``charge``.

    Attributes:
        other_names: The columns that the plan leaves out.
    """

    def __init__(
        self, declarations: Mapping[str, ClusterColumn], rows: Mapping[str, Column], ranges: Ranges
    ) -> None:
        self._dtypes = {name: rows[name].dtype for name in Sources._fields}
        self._bounds = {
            name: (floor(ranges[name][0]), ceil(ranges[name][1]))
            for name in ("x", "y", "charge")
            if self._dtypes[name].kind != "f"
        }
        self._partials: list[Any] = []
        self._outputs: dict[Extreme | Spread, tuple[Any, ...]] = {}
        """For each planned reduction, the type of its column's record and all but the first of its fields."""
        reductions = [
            column.reduction
            for column in declarations.values()
            if column.formula is (compute_sigma if isinstance(column.reduction, Spread) else None)
        ]
        spreads = [spread for spread in reductions if isinstance(spread, Spread) and "charge" in self._bounds]
        extremes = [extreme for extreme in reductions if isinstance(extreme, Extreme)]
        ends = [spread.origin for spread in spreads] + [extreme for extreme in extremes if extreme.among]
        chains = [chain for chain in map(_list_chain, ends) if all(map(self._is_supported, chain))]
        self._add_chain(max(chains, key=len, default=[]))
        self._chain_length = len(self._partials)
        self._add_extremes(
            [e for e in extremes if self._is_supported(e) and not (e.among or e in self._outputs)]
        )
        for spread in spreads:
            self._add_spread(spread)
        self._reductions = {
            name: column.reduction
            for name, column in declarations.items()
            if column.reduction in self._outputs and column.reduction in reductions
        }
        self.other_names = [name for name in declarations if name not in self._reductions]

    def bind(self, rows: Mapping[str, Column], columns: Mapping[str, Array]) -> tuple[Sources, Reductions]:
        """Return the kernel's arguments for reducing the hits ``rows`` into the table ``columns``."""
        records, sources = [], Sources(*map(rows.get, Sources._fields))
        for name, reduction in self._reductions.items():
            (record_type, *fields), values = self._outputs[reduction], columns[name]
            is_bits = isinstance(reduction, Extreme) and reduction.compares_bits
            records.append(record_type(values.view(np.int64) if is_bits else values, *fields))
        chain, others = self._partials[: self._chain_length], self._partials[self._chain_length :]
        tof_bits = sources.tof.astype(np.float64, copy=False).view(np.int64)
        return sources._replace(tof=tof_bits), Reductions(tuple(chain), tuple(others), tuple(records))

    def _is_supported(self, extreme: Extreme) -> bool:
        return extreme.source in Sources._fields and extreme.compares_bits == (extreme.source == "tof")

    def _count_bits(self, extreme: Extreme) -> int | None:
        """Return the width of a field for ``extreme``, or None unless its values are bounded integers."""
        low, high = self._bounds.get(extreme.source, (None, None))
        return None if low is None or high is None else (high - low).bit_length() or 1

    def _add_chain(self, chain: list[Extreme]) -> None:
        """Add the words of ``chain``, from the least significant."""
        widths: dict[Extreme, int] = {}
        for extreme in chain:
            width = self._count_bits(extreme)
            if not width or sum(widths.values()) + width > WORD_BITS:
                self._add_packed_word(widths)
                widths = {}
            if width:
                widths[extreme] = width
            else:
                self._add_ordered_word(extreme)
        self._add_packed_word(widths)

    def _add_extremes(self, extremes: list[Extreme]) -> None:
        narrow = [extreme for extreme in extremes if (self._count_bits(extreme) or WORD_BITS) <= FIELD_BITS]
        self._add_packed_word(dict.fromkeys(narrow[: WORD_BITS // FIELD_BITS], FIELD_BITS))
        for extreme in extremes:
            if extreme not in self._outputs:
                self._add_ordered_word(extreme)

    def _add_packed_word(self, widths: Mapping[Extreme, int]) -> None:
        """Add a word with a field of the given width for each extreme, from the lowest bits on."""
        factors: dict[str, int] = {}
        offset = shift = 0
        for extreme, width in widths.items():
            low, high = self._bounds[extreme.source]
            origin, step = (low, 1) if extreme.is_maximum else (high, -1)
            layout = (
                len(self._partials),
                origin + (step < 0),
                -(step < 0),
                shift,
                2**width - 1,
            )  # -n is ~n + 1.
            self._outputs[extreme] = PackedColumn, Field(*map(_wrap, layout))
            factors[extreme.source] = factors.get(extreme.source, 0) + (step << shift)
            offset, shift = offset - (origin * step << shift), shift + width
        if widths:
            self._partials.append(PackedWord(_create_sources(factors), _wrap(offset)))

    def _add_ordered_word(self, extreme: Extreme) -> None:
        flip = 0 if extreme.is_maximum else -1
        model = np.int64(0) if extreme.compares_bits else self._dtypes[extreme.source].type(0)
        self._outputs[extreme] = OrderedColumn, len(self._partials), _wrap(flip), model
        self._partials.append(OrderedWord(_create_sources({extreme.source: flip})))

    def _add_spread(self, spread: Spread) -> None:
        source, (record_type, *fields) = spread.origin.source, self._outputs.get(spread.origin, (None,))
        if record_type is PackedColumn and source in FIRST_MOMENTS and self._chain_length:
            self._outputs[spread] = SigmaColumn, len(self._partials), FIRST_MOMENTS[source], *fields
            self._partials.append(SecondMoment(_create_sources({source: 1})))
