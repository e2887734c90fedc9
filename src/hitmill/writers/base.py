"""The interface of a format's writer."""

from dataclasses import dataclass, field
from typing import Protocol

import pyarrow as pa


@dataclass(frozen=True)
class Header:
    """The column names and the metadata of an existing file."""

    column_names: tuple[str, ...]
    """Empty if the file holds neither columns nor rows."""
    metadata: dict[bytes, bytes] = field(default_factory=dict)


class TableWriter(Protocol):
    """Writes the tables of one schema to one destination.

    ``Format.writer`` names the class. It is constructed from the destination (a ``pa.NativeFile`` if the
    format is streamable, else a ``Path``), the schema, and the extension without its dot.

    A class may have the static method ``read_header(path) -> Header``, which raises for a file that the class
    cannot have written. Without it, an existing file of the format is replaced only with ``overwrite``.
    """

    def write(self, table: pa.Table) -> None:
        """Append the rows of ``table``."""

    def close(self) -> None:
        """Complete the file."""
