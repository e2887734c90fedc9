"""Keeps what was loaded from a table setting, such as a mask, for as long as its content is unchanged.

Each call compares every byte of the source with a private copy. Neither an array's identity nor a file's size
and modification time would show every change.
"""

import os
import pickle
import stat
from collections.abc import Callable, Hashable
from copy import copy, deepcopy
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hitmill.readers.files import Upload
from hitmill.readers.memory import is_instance
from hitmill.readers.normalization import Categories

MAX_ENTRIES = 8
MAX_SOURCE_BYTES = 2**26
"""The limit on the copies of all entries together. A larger source is loaded in each call."""
MAX_PATH_DEPTH = 2
"""A string is a path at most in a list in a mapping. Below that it is a value of parsed JSON."""
MAX_DEPTH = 12
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
HDF5_OFFSETS = (0, *(512 << shift for shift in range(17)))

_EXACT_TYPES = {int, bool, type(None)}
_ARROW_TYPES = (pa.Table, pa.RecordBatch, pa.Array, pa.ChunkedArray)


class _UncacheableError(Exception):
    """The content of a source cannot be compared with a copy."""


class _Entry(NamedTuple):
    key: tuple[Any, ...]
    copies: list[bytes]
    value: Any
    module_names: list[str] | None


_entries: tuple[_Entry, ...] = ()
"""The most recently used come first. Replacing the tuple needs no lock, which a fork could inherit."""


def load_cached[Value](
    load: Callable[[], Value], source: Any, context: Hashable, categories: Categories | None = None
) -> Value:
    """Return ``load()``, or what it returned for the same content of ``source`` and an equal ``context``.

    Args:
        load: Reads ``source``. Later calls share its result, so the caller must not change that.
        source: The value of a table setting.
        context: Names the setting, and holds all else that ``load`` depends on.
        categories: ``Hits.categories``, if ``load`` reads and extends its module names.

    Raises:
        InputError: As ``load`` does. An error is never cached.
    """
    global _entries
    if (snapshot := _take_snapshot(source)) is None:
        return load()
    description, buffers = snapshot
    module_names = categories.get("module") if categories else None
    key = context, copy(module_names), description
    for entry in _entries:
        if entry.key == key and all(
            map(bytes.startswith, entry.copies, buffers)
        ):  # The sizes are in the key.
            if entry is not _entries[0]:
                _entries = (entry, *(other for other in _entries if other is not entry))
            if module_names is not None:
                module_names[:] = entry.module_names or ()
            value: Value = entry.value
            return value
    copies = [memoryview(buffer).tobytes() for buffer in buffers]
    value = deepcopy(load())  # It may hold views of the caller's arrays.
    snapshot = _take_snapshot(source)
    if snapshot and snapshot[0] == description and all(map(bytes.startswith, copies, snapshot[1])):
        entries = [_Entry(key, copies, value, copy(module_names)), *_entries[: MAX_ENTRIES - 1]]
        while sum(len(data) for entry in entries for data in entry.copies) > MAX_SOURCE_BYTES:
            entries.pop()
        _entries = tuple(entries)
    return value


def _take_snapshot(source: Any) -> tuple[Any, list[Any]] | None:
    """Return a description and the buffers that together determine ``source``, or None."""
    buffers: list[Any] = []
    try:
        description = _describe(source, buffers, 0)
    except (_UncacheableError, OSError):
        return None
    sizes = [memoryview(buffer).nbytes for buffer in buffers]
    return ((description, sizes), buffers) if sum(sizes) <= MAX_SOURCE_BYTES else None


def _describe(source: Any, buffers: list[Any], depth: int) -> Any:
    kind = type(source)
    if kind in (np.ndarray, np.recarray) and not source.dtype.hasobject and source.nbytes <= MAX_SOURCE_BYTES:
        buffers.append(source.tobytes() if source.dtype.kind not in "biuf" else np.ascontiguousarray(source))
        return kind, source.dtype, source.shape
    if depth > MAX_DEPTH:
        raise _UncacheableError
    if kind is dict:
        return kind, [
            (_describe(name, buffers, MAX_DEPTH), _describe(value, buffers, depth + 1))
            for name, value in source.items()
        ]
    if kind is str and (depth > MAX_PATH_DEPTH or not os.path.exists(os.path.expanduser(source))):  # noqa: PTH110, PTH111
        return source
    if kind in _EXACT_TYPES or kind is float or isinstance(source, np.number):
        return kind, repr(source)
    if kind in (list, tuple):
        item_types = set(map(type, source))
        if item_types <= {list, tuple}:
            item_types = set(map(type, chain.from_iterable(source)))
        if not item_types <= {*_EXACT_TYPES, float}:
            return kind, [_describe(item, buffers, depth + 1) for item in source]
    elif kind is Upload:
        _add_file(source.data, buffers)
        return kind, source.format, source.name
    elif isinstance(source, str | os.PathLike):
        _add_file(Path(os.path.expanduser(source)), buffers)  # noqa: PTH111
        return Path, os.fspath(source)
    elif not (isinstance(source, _ARROW_TYPES) or _is_frame(source)):
        raise _UncacheableError
    try:
        buffers.append(pickle.dumps(source, 5, buffer_callback=lambda buffer: buffers.append(buffer.raw())))
    except (pickle.PicklingError, TypeError, AttributeError) as error:  # A frame may hold any object.
        raise _UncacheableError from error
    return kind


def _is_frame(source: Any) -> bool:
    return is_instance(source, "pandas", "DataFrame") or is_instance(source, "polars", "DataFrame")


def _add_file(data: Any, buffers: list[Any]) -> None:
    if isinstance(data, Path):
        status = data.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_SOURCE_BYTES:  # A pipe has one reading.
            raise _UncacheableError
        data = data.read_bytes()
    # An HDF5 file can take its data from other files.
    if any(
        bytes(data[offset : offset + 8]) == HDF5_SIGNATURE for offset in HDF5_OFFSETS if offset < len(data)
    ):
        raise _UncacheableError
    buffers.append(data)
