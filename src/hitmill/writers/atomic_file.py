"""Atomic replacement of a file: write a temporary file in the same directory, then rename it."""

# With pathlib these calls take as long as clustering a small file.
# ruff: noqa: PTH101, PTH105, PTH108, PTH112, PTH114, PTH116, PTH117, PTH118, PTH120

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hitmill.schemas.errors import HitmillError, InputError

FilePath = str | os.PathLike[str]

_temporary_paths: set[str] = set()


def stat_output(path: FilePath) -> os.stat_result | None:
    """Return the status of the regular file at ``path``, or None if a new file can be created there.

    Raises:
        InputError: The directory does not exist, or ``path`` is not a regular file.
    """
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        if not os.path.isdir(directory := os.path.dirname(path) or os.curdir):
            raise InputError(f"cannot write {path}: the directory {directory} does not exist") from None
        return None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"cannot write {path}: it is not a regular file")
    return status


@contextmanager
def atomic_write(path: FilePath, *, is_durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which replaces ``path`` if the block exits without an exception.

    A replaced file keeps its permissions, and a symbolic link keeps its target. With ``is_durable``, a power
    loss leaves the old or the new content, and only the new content once the block has exited.

    Raises:
        InputError: No regular file can be created at ``path``.
        HitmillError: The block or the rename raised ``OSError``.
    """
    status = stat_output(path)
    target = os.fspath(path)
    if os.path.islink(target) or not os.path.isabs(target):
        target = os.path.realpath(target)
    directory, name = os.path.split(target)
    temporary_path = os.path.join(directory, f".{name[:50]}.{secrets.token_hex(8)}.part")
    _temporary_paths.add(temporary_path)
    try:
        yield Path(temporary_path)
        if status is not None:
            os.chmod(temporary_path, status.st_mode)
        if is_durable:
            _sync_path(temporary_path)
        os.replace(temporary_path, target)
        if is_durable:
            _sync_path(directory)
    except BaseException as error:
        _delete_file(temporary_path)
        if isinstance(error, OSError):
            reason = os.strerror(error.errno) if error.errno else error
            raise HitmillError(f"cannot write {path}: {reason}") from error
        raise
    finally:
        _temporary_paths.discard(temporary_path)


def sync_file(path: Path) -> None:
    """Flush the file at ``path`` and its directory to disk.

    Raises:
        HitmillError: The flush failed, as on a full disk.
    """
    try:
        _sync_path(path)
        _sync_path(path.parent)
    except OSError as error:
        raise HitmillError(f"cannot write {path}: {error.strerror}") from error


def delete_temporary_files() -> None:
    """Delete the files of all open ``atomic_write`` blocks, for a process that will exit inside them."""
    for temporary_path in list(_temporary_paths):
        _delete_file(temporary_path)


def _sync_path(path: FilePath) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _delete_file(path: str) -> None:
    with suppress(OSError):  # It may not have been created yet.
        os.unlink(path)
