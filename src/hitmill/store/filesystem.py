"""Directories and S3 prefixes: the blob store, and the roots under which ``source=`` may name a file."""

import mmap
import os
import shutil
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import pyarrow as pa
from pyarrow import fs

from hitmill.schemas.errors import InputError
from hitmill.store.local_file import LocalFileWriter, sync_file, write_back_chunks

READ_CHUNK_BYTES = 8 * 2**20
_MMAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
_GROUP_SHARED = stat.S_ISGID | stat.S_IWGRP


@dataclass(frozen=True)
class StoragePath:
    """A file or directory on a ``pyarrow.fs`` file system. Its methods raise ``OSError``."""

    filesystem: Any
    path: str

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.filesystem, f"{self.path}/{name}")

    @property
    def is_local(self) -> bool:
        return bool(self.filesystem.type_name == "local")

    def get_size(self) -> int | None:
        """Return the size in bytes, or None if this is not a file."""
        info = self.filesystem.get_file_info(self.path)
        return info.size if info.is_file else None

    def get_disk_space(self) -> tuple[float, float]:
        """Return the free and the total bytes of the file system. Both are infinite on S3."""
        if not self.is_local:
            return float("inf"), float("inf")
        usage = shutil.disk_usage(self.path)
        return usage.free, usage.total

    def list_file_names(self) -> list[str]:
        """Return the names in this directory, or none if it does not exist."""
        selector = fs.FileSelector(self.path, allow_not_found=True)
        return [info.base_name for info in self.filesystem.get_file_info(selector)]

    def read_buffer(self, start: int = 0, stop: int | None = None) -> pa.Buffer:
        """Return the bytes from ``start`` to ``stop``, by default all. A local file is memory-mapped."""
        with (
            pa.memory_map(self.path) if self.is_local else self.filesystem.open_input_file(self.path) as file
        ):
            file.seek(start)
            return file.read_buffer(None if stop is None else stop - start)

    def read_chunks(self) -> Iterator[memoryview]:
        """Yield the file in chunks. Those of a local file are memory-mapped, which saves a copy."""
        with pa.OSFile(self.path) if self.is_local else self.filesystem.open_input_file(self.path) as file:
            size = file.size()
            for offset in range(0, size, READ_CHUNK_BYTES):
                length = min(READ_CHUNK_BYTES, size - offset)
                if self.is_local:
                    yield memoryview(
                        mmap.mmap(file.fileno(), length, _MMAP_FLAGS, mmap.PROT_READ, offset=offset)
                    )
                else:
                    yield memoryview(file.read_buffer(length)).cast("B")

    def create_directory(self, mode: int) -> None:
        """Create this directory, unless it exists, with the permissions ``mode``. S3 has no directories."""
        if self.is_local:
            Path(self.path).mkdir(mode, parents=True, exist_ok=True)

    def create_file(self, mode: int) -> LocalFileWriter | pa.NativeFile:
        """Open this file for writing. A new local file gets no permissions outside ``mode``."""
        if self.is_local:
            return LocalFileWriter(Path(self.path), mode)
        return self.filesystem.open_output_stream(self.path, compression=None)

    def get_private_mode(self) -> int:
        """Return the permissions for the contents of this directory: access for the owner only.

        The group has access too if the directory is setgid and group-writable, as an operator makes it for
        processes that run under different user ids.
        """
        is_shared = self.is_local and Path(self.path).stat().st_mode & _GROUP_SHARED == _GROUP_SHARED
        return 0o770 if is_shared else 0o700

    def write_back(self, byte_count: int) -> None:
        """Send the first ``byte_count`` bytes to the disk in chunks, so that ``sync`` delays nobody else."""
        if self.is_local:
            write_back_chunks(Path(self.path), 0, byte_count)

    def sync(self) -> None:
        """Flush a closed file, its directory and that directory's parent to disk. S3 needs no flush."""
        if self.is_local:
            sync_file(Path(self.path))

    def predates_boot(self) -> bool:
        """Return whether this is a local file from before the last boot, which a power loss may have cut."""
        return self.is_local and Path(self.path).stat().st_mtime < time.time() - time.monotonic() + 1

    def delete_file(self) -> None:
        """Delete this file if it exists."""
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(self.path)

    def delete_directory(self) -> None:
        """Delete this directory and its contents if it exists."""
        with suppress(FileNotFoundError):
            self.filesystem.delete_dir(self.path)


def restrict_permissions(path: Path, mode: int) -> None:
    """Remove the permissions outside ``mode`` from ``path`` and its contents, unless it has none of them.

    Symbolic links, and entries that belong to another user, are skipped.
    """
    with suppress(FileNotFoundError, PermissionError):
        status = path.lstat()
        excess_permissions = status.st_mode & 0o777 & ~mode
        if excess_permissions and not stat.S_ISLNK(status.st_mode):
            for entry in path.iterdir() if stat.S_ISDIR(status.st_mode) else ():
                restrict_permissions(entry, mode)
            path.chmod(stat.S_IMODE(status.st_mode) & ~excess_permissions)


@cache
def open_root(url: str) -> StoragePath:
    """Return the directory that the operator named by a path, a ``file://`` URL or an ``s3://`` URL.

    Raises:
        InputError: The URL is invalid.
    """
    if "://" not in url or url.startswith("file://"):
        return StoragePath(fs.LocalFileSystem(), _resolve_local_path(url))
    try:
        filesystem, path = fs.FileSystem.from_uri(url)
    except (ValueError, OSError) as error:
        raise InputError(f"Cannot open the storage at {_remove_credentials(url)}: {error}") from None
    return StoragePath(filesystem, path.rstrip("/"))


def find_source(url: str, roots: Sequence[str]) -> StoragePath:
    """Return the file that a client named in ``source=``.

    Only the path comes from ``url``. The endpoint and the credentials are those of its root.

    Raises:
        InputError: ``url`` is not under one of ``roots``.
    """
    scheme, has_scheme, remainder = url.partition("://")
    for root_url in roots if url.isprintable() else ():
        if (urlsplit(root_url).scheme or "file") != (scheme if has_scheme else "file"):
            continue
        root = open_root(root_url)
        path = _resolve_local_path(url) if root.is_local else unquote(remainder)
        if path.startswith(root.path.rstrip("/") + "/") and ".." not in path.split("/"):
            return StoragePath(root.filesystem, path)
    raise InputError(f"source={url!r:.200} is not under a root in HITMILL_SOURCE_ROOTS.")


def _resolve_local_path(url: str) -> str:
    path = unquote(url.removeprefix("file://")) if url.startswith("file://") else url
    return os.path.realpath(path.replace("\0", ""))


def _remove_credentials(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.hostname}{parts.path}"
