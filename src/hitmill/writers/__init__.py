"""Writes Arrow tables to files, atomically, or encodes them as chunks of bytes."""

from hitmill.writers.atomic_file import FilePath, atomic_write, delete_temporary_files
from hitmill.writers.base import TableWriter
from hitmill.writers.output_checks import (
    validate_cluster_outputs,
    validate_output,
    validate_table_outputs,
)
from hitmill.writers.output_kinds import mark_simulated
from hitmill.writers.tables import (
    encode_table,
    open_table_writers,
    write_table,
    write_tables,
)

__all__ = [
    "FilePath",
    "TableWriter",
    "atomic_write",
    "delete_temporary_files",
    "encode_table",
    "mark_simulated",
    "open_table_writers",
    "validate_cluster_outputs",
    "validate_output",
    "validate_table_outputs",
    "write_table",
    "write_tables",
]
