"""Selects the hits of one page of views, in one pass and in bounded memory.

A *view* is one event and module, or one pad row, divided into time slices if it is long. Its *key* is a tuple
such as (event, module, slice index). Views are ordered by key, independently of the input's row order.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from hitmill.arrays import Array
from hitmill.plots.categories import Categories
from hitmill.plots.columns import MAX_FLOAT, Columns, count_rows
from hitmill.plots.position import Position, parse_number
from hitmill.schemas.errors import InputError

PAGE_HITS = 8000
PAGE_VIEWS = 24

ViewKey = tuple[Any, ...]


@dataclass(frozen=True)
class ViewOrder:
    """The sort key of the views, and where and in which direction a page starts."""

    id_columns: tuple[str, ...]
    slice_width: Decimal | None
    categories: Categories
    backwards: bool = False
    start: Mapping[str, Any] = field(default_factory=dict)
    """Components of the first key, by field name. ``time`` is a slice index."""

    def get_fields(self, rows: Columns) -> list[str]:
        """Return the names of the key's components for the columns ``rows``."""
        return [name for name in self.id_columns if name in rows] + ["time"] * (self.slice_width is not None)

    def compute_keys(self, rows: Columns) -> list[Array]:
        """Return the key of each of ``rows``, as one array for each component."""
        keys = [
            self._compute_slice_indices(rows[name]) if name == "time" else rows[name]
            for name in self.get_fields(rows)
        ]
        return keys or [np.zeros(count_rows(rows), np.uint8)]

    def get_start_key(self, fields: Sequence[str]) -> ViewKey:
        """Return ``start`` as a key with the components ``fields``. An omitted one is infinite.

        Raises:
            InputError: ``start`` has a field that is not in ``fields``.
        """
        if unknown := [name for name in self.start if name not in fields]:
            advice = f"Use {', '.join(fields)}." if fields else "There is only one view."
            raise InputError(f"The views of this result have no `{unknown[0]}`. {advice}")
        return tuple(self.start.get(name, math.inf if self.backwards else -math.inf) for name in fields)

    def parse_position(self, position: Position) -> dict[str, int]:
        """Return ``position`` as key components, for ``start``.

        Raises:
            InputError: A value is not valid for its field.
        """
        components = {}
        for name, text in position.items():
            if (texts := self.categories.get(name)) is not None:
                if text not in texts:
                    raise InputError(
                        f"No hits at {name}={text!r:.40}. The first values are {texts[:10]!r:.400}."
                    )
                components[name] = texts.index(text)
                continue
            component = parse_number(name, text) // Fraction((name == "time" and self.slice_width) or 1)
            components[name] = max(-int(MAX_FLOAT), min(component, int(MAX_FLOAT)))
        return components

    def format_key(self, fields: Sequence[str], key: ViewKey, offset: int = 0) -> dict[str, str]:
        """Return the position of ``key``, with ``offset`` added to the last of its ``fields``."""
        position = {}
        for name, component in reversed(list(zip(fields, key, strict=False))):
            value, texts = int(component) + offset, self.categories.get(name)
            if texts is None:
                position[name] = self._format_slice_start(value) if name == "time" else str(value)
            elif 0 <= value < len(texts):
                position[name] = texts[value]
            else:
                continue  # There is no such text, so the offset carries into the previous field.
            offset = 0
        return dict(reversed(position.items()))

    def _compute_slice_indices(self, time: Array) -> Array:
        width = self.slice_width or 1
        if time.dtype.kind != "f":
            dtype = np.uint64 if time.dtype == np.uint64 else np.int64
            return time // np.array(min(int(width), 2**63 - 1), dtype)
        with np.errstate(over="ignore"):
            indices = np.floor(np.divide(time, float(width), dtype=np.float64))
        # The time of a masked hit is not validated, so it can be NaN.
        return np.nan_to_num(indices).clip(-MAX_FLOAT, MAX_FLOAT)

    def _format_slice_start(self, slice_index: int) -> str:
        time = Context(prec=28).multiply(self.slice_width or 1, slice_index)
        return f"{time:f}" if -20 < time.adjusted() < 28 else str(time)


class StartFinder:
    """Finds the first view that has the ids in ``order.start`` and, if a time is given, is not before it."""

    def __init__(self, order: ViewOrder) -> None:
        self._order = order
        self._key: ViewKey | None = None
        self.start: dict[str, Any] | None = None
        """All components of that view's key, or None if no view matches."""

    def add_hits(self, hits: Columns) -> None:
        """Consume a chunk of hits. Raises the errors of ``ViewOrder.get_start_key``."""
        order = self._order
        fields, keys = order.get_fields(hits), order.compute_keys(hits)
        matches = np.ones(count_rows(hits), bool)
        for name, key, value in zip(fields, keys, order.get_start_key(fields), strict=False):
            if name in order.start:
                matches &= (
                    _is_at_or_past([key], (value,), order.backwards) if name == "time" else key == value
                )
        _, first = _select_first_rows([key[matches] for key in keys], 1, order.backwards)
        if first:
            self._key = (max if order.backwards else min)(first, self._key or first)
            self.start = dict(zip(fields, self._key, strict=False))


class PageSelector:
    """Retains the ``PAGE_HITS + 1`` rows with the first keys from ``order.start`` on."""

    def __init__(self, order: ViewOrder) -> None:
        self.order = order
        self.rows: Columns = {}
        self.fields: list[str] = []
        self.has_rows_before_start = False
        self._last_key: ViewKey | None = None

    def add_hits(self, hits: Columns) -> None:
        """Consume a chunk of hits. Raises the errors of ``ViewOrder.get_start_key``."""
        order = self.order
        self.fields, keys = order.get_fields(hits), order.compute_keys(hits)
        keep_mask = np.ones(len(keys[0]), bool)
        if order.start:
            keep_mask = _is_at_or_past(keys, order.get_start_key(self.fields), order.backwards)
            self.has_rows_before_start |= not keep_mask.all()
        if self._last_key:
            keep_mask &= ~_is_at_or_past(keys, self._last_key, order.backwards)
        if not keep_mask.any():
            return
        rows = {
            name: np.concatenate([self.rows.get(name, values[:0]), values[keep_mask]])
            for name, values in hits.items()
        }
        indices, self._last_key = _select_first_rows(order.compute_keys(rows), PAGE_HITS + 1, order.backwards)
        self.rows = {name: values[indices] for name, values in rows.items()}

    @property
    def is_full(self) -> bool:
        """Whether more than ``PAGE_HITS`` rows qualified. The last view may then be incomplete."""
        return count_rows(self.rows) > PAGE_HITS

    def group_by_view(self) -> dict[ViewKey, Columns]:
        """Return the rows of up to ``PAGE_VIEWS + 1`` views by key, the nearest to the start first."""
        if not self.rows:
            return {}
        keys = self.order.compute_keys(self.rows)
        permutation = np.lexsort(keys[::-1])
        key_changes = np.logical_or.reduce([key[permutation][1:] != key[permutation][:-1] for key in keys])
        groups = np.split(permutation, np.flatnonzero(key_changes) + 1)[:: -1 if self.order.backwards else 1]
        return {
            tuple(key[group[0]].item() for key in keys): {
                name: values[group] for name, values in self.rows.items()
            }
            for group in groups[: PAGE_VIEWS + 1]
        }


def _is_at_or_past(keys: Sequence[Array], bound: ViewKey, backwards: bool) -> Array:
    """Compare each row's key with ``bound`` lexicographically."""
    is_past = np.less if backwards else np.greater
    result = np.ones(len(keys[0]), bool)
    for key, limit in reversed(list(zip(keys, bound, strict=True))):
        result = is_past(key, limit) | ((key == limit) & result)
    return result


def _select_first_rows(
    keys: Sequence[Array], row_count: int, backwards: bool
) -> tuple[Array, ViewKey | None]:
    """Return the sorted indices of the ``row_count`` rows with the first keys, and the last of those keys.

    The key is None if there are fewer rows. Each component takes one quickselect over the rows still tied.
    """
    tied = np.arange(len(keys[0]))
    if len(tied) < row_count:
        return tied, None
    selected, last_key = [], []
    for key in keys:
        values = key[tied]
        rank = len(tied) - row_count if backwards else row_count - 1
        last_key.append(np.partition(values, rank)[rank].item())
        selected.append(tied[values > last_key[-1] if backwards else values < last_key[-1]])
        tied, row_count = tied[values == last_key[-1]], row_count - len(selected[-1])
    return np.sort(np.concatenate([*selected, tied[:row_count]])), tuple(last_key)
