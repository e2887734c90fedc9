"""Follows a directory that a camera writes into, and divides its finished files into batches."""

import os
import re
import time
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from hitmill.readers import Upload
from hitmill.schemas.errors import InputError
from hitmill.schemas.formats import Format, get_format, get_format_by_path

RAW_BATCH_BYTES = 2**23
METADATA_EXTENSIONS = (".json", ".txt")
"""Cameras write their settings to such files, so they are read only if the pattern asks for them."""


class FileBatch(NamedTuple):
    """The bytes from ``start`` to ``stop`` of a raw file, or a whole file of a table."""

    name: str
    start: int
    stop: int


def get_natural_key(name: str) -> tuple[list[Any], str]:
    """Return a key that sorts ``run_9`` before ``run_10``."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


class DirectoryFollower:
    """Finds the bytes that have not been taken yet.

    Args:
        directory: The camera's directory.
        pattern: Selects the file names. With None, those with the extension of a format of hits.
        format_name: The setting ``format``, or None.
        settle_s: The last file is taken once its size has been constant for this long.

    Attributes:
        idle_s: The time since any file last changed its size, or None while one waits to be taken.
    """

    def __init__(
        self, directory: Path, pattern: str | None, format_name: str | None, settle_s: float
    ) -> None:
        self._directory, self._pattern, self._settle_s = directory, pattern, settle_s
        self._format = get_format(format_name) if format_name else None
        self._sizes: dict[str, int] = {}
        self._changed_at = time.monotonic()
        self.idle_s: float | None = None

    def get_format(self, name: str) -> Format | None:
        """Return the stated format, or that of the extension of ``name``."""
        return self._format or get_format_by_path(name)

    def find_batches(self, taken: dict[str, int]) -> list[FileBatch]:
        """Return the batches of the next finished file, if there is one.

        Args:
            taken: The bytes taken from each file, in order. It is updated, and forgets deleted files.

        Raises:
            InputError: The directory cannot be read, or has data that belongs before what has been taken.
        """
        sizes, now = self._list_sizes(), time.monotonic()
        if any(self._sizes.get(name) != size for name, size in sizes.items()):
            self._changed_at = now
        self._sizes, last_name = sizes, next(reversed(taken), None)
        for name in taken.keys() - sizes.keys() - {last_name}:
            del taken[name]
        names = sorted((name for name in sizes if sizes[name] != taken.get(name)), key=get_natural_key)
        self.idle_s = None if names else now - self._changed_at
        if not names or (len(names) == 1 and now - self._changed_at < self._settle_s):
            return []
        name, start = names[0], taken.get(names[0], 0)
        is_raw = self._is_raw(name)
        if name in taken and (name != last_name or (start and not is_raw) or sizes[name] < start):
            raise InputError(f"{name} has changed since it was read. Raise --settle, and start a new output.")
        if last_name is not None and get_natural_key(name) < get_natural_key(last_name):
            raise InputError(f"{name} appeared after {last_name} was read, but its name sorts before it.")
        # The listing may have read this size before the camera finished the file and created the next one.
        taken[name] = size = self._list_sizes().get(name, sizes[name]) if len(names) > 1 else sizes[name]
        stride = RAW_BATCH_BYTES if is_raw else max(size, 1)
        return [FileBatch(name, offset, min(offset + stride, size)) for offset in range(start, size, stride)]

    def load_batch(self, batch: FileBatch) -> Path | Upload:
        """Return the path of a table, or the bytes of a raw file. Raise ``InputError`` if they are gone."""
        path = self._directory / batch.name
        if not self._is_raw(batch.name):
            return path
        try:
            with path.open("rb") as file:
                file.seek(batch.start)
                data = file.read(batch.stop - batch.start)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        if len(data) < batch.stop - batch.start:
            raise InputError(f"{path}: the file was truncated while it was being read")
        return Upload(data, name=batch.name)

    def _is_raw(self, name: str) -> bool:
        file_format = self.get_format(name)
        return file_format is not None and file_format.name in ("tpx3", "raw")

    def _is_selected(self, name: str) -> bool:
        if self._pattern is not None:
            return fnmatchcase(name, self._pattern)
        return get_format_by_path(name) is not None and not name.lower().endswith(METADATA_EXTENSIONS)

    def _list_sizes(self) -> dict[str, int]:
        sizes = {}
        try:
            with os.scandir(self._directory) as entries:
                for entry in entries:
                    if not entry.name.startswith(".") and self._is_selected(entry.name) and entry.is_file():
                        with suppress(FileNotFoundError):
                            sizes[entry.name] = entry.stat().st_size
        except OSError as error:
            raise InputError(f"{self._directory}: {error.strerror}") from None
        if self._pattern is None and len(examples := {get_format_by_path(name): name for name in sizes}) > 1:
            listing = " and ".join(sorted(examples.values()))
            raise InputError(
                f"{self._directory} has several formats, as in {listing}. Select one with --pattern."
            )
        return sizes
