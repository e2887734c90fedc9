"""Reads hits, and the small tables that go with them, from memory, files and uploads."""

from hitmill.readers.auxiliary_tables import read_columns, read_table
from hitmill.readers.dataset import (
    ColumnsWidenedError,
    estimate_row_count,
    open_batches,
    open_hits,
    read,
    retry_with_wider_types,
)
from hitmill.readers.files import Upload
from hitmill.readers.hits import DecoderParametersError, Hits
from hitmill.readers.pixel_tables import Mask, read_calibration, read_mask

__all__ = [
    "ColumnsWidenedError",
    "DecoderParametersError",
    "Hits",
    "Mask",
    "Upload",
    "estimate_row_count",
    "open_batches",
    "open_hits",
    "read",
    "read_calibration",
    "read_columns",
    "read_mask",
    "read_table",
    "retry_with_wider_types",
]
