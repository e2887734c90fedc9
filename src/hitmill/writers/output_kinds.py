"""Identifies hitmill's own output files."""

import pyarrow as pa

from hitmill.writers.base import Header

SETTINGS_KEY = b"hitmill"
SIMULATED_KEY = b"hitmill_simulated"

RESULT_PREFIXES = {
    ("event", "module", "size", "charge", "x", "y"): "clusters",
    ("event", "sector", "row", "peak_pad", "peak_time"): "clusters",
    ("event", "sector", "row", "pad", "time", "kept"): "peaks",
    ("segment", "track"): "tracks",
}
"""The first columns of each table that has the settings in its metadata."""
PLAIN_COLUMNS = {
    ("cluster",): "labels",
    ("x", "y", "hits", "typical"): "mask",
    ("module", "x", "y", "hits", "typical"): "mask",
}
"""All columns of each table that has no metadata."""


def identify_output(header: Header, *, has_metadata: bool) -> str | None:
    """Return the kind of output that a file holds.

    Args:
        header: The file's column names and metadata.
        has_metadata: The file's format stores metadata. If it does not, the column names alone decide.

    Returns:
        ``clusters``, ``labels``, ``peaks``, ``tracks``, ``mask``, the kind passed to ``mark_simulated``, or
        None for any other file.
    """
    names, has_settings = header.column_names, SETTINGS_KEY in header.metadata
    if SIMULATED_KEY in header.metadata:
        return header.metadata[SIMULATED_KEY].decode(errors="replace")
    if names in PLAIN_COLUMNS:
        return PLAIN_COLUMNS[names]
    if has_metadata and not has_settings:
        return None
    kinds = (kind for prefix, kind in RESULT_PREFIXES.items() if names[: len(prefix)] == prefix)
    return next(kinds, "clusters" if has_settings else None)


def mark_simulated(table: pa.Table, kind: str) -> pa.Table:
    """Return ``table`` with ``kind`` in its metadata. Measured data may have the same columns."""
    return table.replace_schema_metadata({SIMULATED_KEY: kind})
