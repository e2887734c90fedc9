"""The palettes of the figures. Every colour is visible on a light and on a dark page."""

import colorsys
import math
from collections import defaultdict
from typing import Any

import numpy as np

from hitmill.arrays import Array

BLUE, ORANGE, GREEN, PINK, GREY, RED = "#2f7fd6", "#e8890c", "#12a074", "#c765a8", "#8a939e", "#f0303f"
TRANSPARENT = "rgba(0,0,0,0)"
SERIES_COLOURS = (BLUE, ORANGE, GREEN, PINK)
CLUSTER_COLOURS = (*SERIES_COLOURS, "#e5484d", "#9463d6", "#b59b00", "#0fa9c4", "#a9683a", "#6aae22")
VIRIDIS = ("#482878", "#3e4989", "#31688e", "#26828e", "#1f9e89", "#35b779", "#6ece58", "#b5de2b", "#fde725")
"""Viridis without its darkest colour."""

# Plotly interpolates linearly between stops, so a logarithmic scale needs many.
_STOPS = np.linspace(0, 1, 3 * len(VIRIDIS) - 2)
_CHANNELS = [
    np.interp(_STOPS, np.linspace(0, 1, len(VIRIDIS)), channel).round().astype(np.uint8)
    for channel in np.transpose([list(bytes.fromhex(colour[1:])) for colour in VIRIDIS])
]
_STOP_COLOURS = [f"#{bytes(rgb).hex()}" for rgb in zip(*_CHANNELS, strict=True)]

_COLUMN_STRIDE = 2**31 - 1
_NEIGHBOUR_OFFSETS = [dx * _COLUMN_STRIDE + dy for dx in (-1, 0, 1) for dy in (-1, 0, 1)]

ColourScale = list[list[Any]]
"""Plotly's form: pairs of a fraction of the maximum and a colour."""


def make_colour_scale(low: float, high: float, *, log: bool) -> ColourScale:
    """Return a scale for values from 0 to ``high``, spaced logarithmically from ``low`` if ``log``.

    Plotly has no logarithmic colour axis. Spacing the stops, rather than sending logarithms, keeps the true
    values in the tooltip and takes a quarter of the bytes.
    """
    stops = (low / high) ** (1 - _STOPS) if log else _STOPS
    scale: ColourScale = [
        [float(f"{stop:.4g}"), colour] for stop, colour in zip(stops, _STOP_COLOURS, strict=True)
    ]
    scale[0][0] = 0
    return scale


def look_up_colours(scale: ColourScale, fractions: Array) -> list[str]:
    """Return the colour in ``scale`` of each of ``fractions``. Plotly's own lookup is slow for bars."""
    indices = np.searchsorted([stop for stop, _ in scale], fractions).clip(max=len(scale) - 1)
    return [scale[index][1] for index in indices]


def assign_cluster_colours(x: Array, y: Array, labels: Array) -> Array:
    """Colour clusters so that two with hits on the same or adjacent pixels differ (greedy graph colouring).

    Args:
        x, y: The pixel of each hit.
        labels: The cluster of each hit, or -1.

    Returns:
        Each hit's index for ``get_cluster_colour``, or -1 for a hit in no cluster. An index is beyond
        ``CLUSTER_COLOURS`` only if the cluster's neighbours use all of those.
    """
    palette_size = len(CLUSTER_COLOURS)
    colour_indices = np.where(labels >= 0, labels % palette_size, -1)
    # A collision of keys, which needs a very large sensor, only adds a constraint.
    keys = x.astype(np.int64) * _COLUMN_STRIDE + y.astype(np.int64)
    cluster_keys = defaultdict(list)
    is_touching = _find_touching_hits(keys, labels) & (labels >= 0)
    for label, key in zip(labels[is_touching].tolist(), keys[is_touching].tolist(), strict=True):
        cluster_keys[label].append(key)
    pixel_masks: dict[int, int] = {}  # Bit i is set if a hit on the pixel has colour i.
    for label, own_keys in cluster_keys.items():
        used_mask = 0
        for key in own_keys:
            for offset in _NEIGHBOUR_OFFSETS:
                used_mask |= pixel_masks.get(key + offset, 0)
        index = label % palette_size
        if used_mask >> index & 1:
            index = (~used_mask & (used_mask + 1)).bit_length() - 1  # The lowest clear bit.
            colour_indices[labels == label] = index
        for key in own_keys:
            pixel_masks[key] = pixel_masks.get(key, 0) | 1 << index
    return colour_indices


def get_cluster_colour(index: int) -> str:
    """Return colour ``index`` of ``CLUSTER_COLOURS``, extended by golden-angle hues. -1 is grey."""
    if index < len(CLUSTER_COLOURS):
        return GREY if index < 0 else CLUSTER_COLOURS[index]
    hue = index * (math.sqrt(5) - 1) / 2 % 1
    return f"#{bytes(round(255 * channel) for channel in colorsys.hls_to_rgb(hue, 0.5, 0.7)).hex()}"


def make_translucent(colour: str) -> str:
    """Return the ``#rrggbb`` ``colour`` with the opacity of an area fill."""
    return "rgba({},{},{},0.18)".format(*bytes.fromhex(colour[1:]))


def _find_touching_hits(keys: Array, labels: Array) -> Array:
    """Return a mask of the hits that have a hit with another label on the same or an adjacent pixel."""
    permutation = np.argsort(keys)
    keys, labels = keys[permutation], labels[permutation]
    # In key order, three adjacent pixels of a column are one range, and each run has a single label.
    run_indices = np.append(0, np.cumsum(labels[1:] != labels[:-1]))
    centres = keys + np.array([[-_COLUMN_STRIDE], [0], [_COLUMN_STRIDE]])
    starts, stops = np.searchsorted(keys, centres - 1), np.searchsorted(keys, centres + 2)
    has_other_label = (labels.take(starts, mode="clip") != labels) | (
        run_indices.take(starts, mode="clip") != run_indices[stops - 1]
    )
    is_touching = np.empty(len(keys), bool)
    is_touching[permutation] = (has_other_label & (starts < stops)).any(axis=0)
    return is_touching
