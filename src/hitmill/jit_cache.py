"""Compiles functions with Numba and caches the machine code on disk.

Numba's own cache keeps an index apart from its data files, so a concurrent or failed write can pair a key
with the wrong code. Here an entry is one file. Its name is a digest of everything that the code depends on,
it is published by an atomic rename, and it starts with a checksum. Any load or save error is a cache miss.
"""

import hashlib
import inspect
import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import compiler, config, event, serialize
from numba.core.caching import NullCache

log = logging.getLogger("hitmill.compile")

CHECKSUM_BYTES = 32
CODEGEN_OPTIONS = ("OPT", "BOUNDSCHECK", "ENABLE_AVX", "LOOP_VECTORIZE", "SLP_VECTORIZE")


def get_cache_directory() -> Path:
    """Return the directory of hitmill's caches: under ``NUMBA_CACHE_DIR``, else under the user's cache."""
    base = config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base, "hitmill")


@cache
def hash_file(path: str | Path) -> str:
    """Return the SHA-256 digest that the source file at ``path`` had on the first call.

    Call it while the file is imported. An upgrade may replace the file before its code is compiled.
    """
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:  # Code from a prompt or a notebook has no file, so it gets a digest that never recurs.
        return os.urandom(CHECKSUM_BYTES).hex()


SOURCE_DIGEST = hash_file(__file__)


def load_entry(name: str) -> bytes | None:
    """Return the payload of the cache entry ``name``, or None if it is absent, unreadable or damaged."""
    try:
        content = (get_cache_directory() / name).read_bytes()
    except (OSError, RuntimeError):  # Path.home raises RuntimeError for a user without a home directory.
        return None
    checksum, payload = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
    return payload if checksum == _compute_checksum(name, payload) else None


def save_entry(name: str, payload: bytes) -> None:
    """Store ``payload`` atomically as the cache entry ``name``. A failure is logged and otherwise ignored."""
    try:
        directory = get_cache_directory()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=directory, suffix=".tmp", delete_on_close=False) as file:
            file.write(_compute_checksum(name, payload) + payload)
            file.close()
            Path(file.name).replace(directory / name)
    except (OSError, RuntimeError) as error:
        log.debug("cannot save the cache entry %s: %s", name, error)


def _compute_checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


class _CodeCache(NullCache):  # type: ignore[misc]
    """The cache of one function, with the interface that Numba's dispatcher calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _get_entry_name(self, signature: Any, codegen: Any) -> str:
        key = (
            codegen.magic_tuple(),  # The target triple, the CPU model and its features.
            (sys.version, numba.__version__, llvmlite.__version__, np.__version__),
            [repr(getattr(config, option)) for option in CODEGEN_OPTIONS],
            (hash_file(inspect.getfile(self._function)), SOURCE_DIGEST),
            str(signature),
        )
        return f"{self._function.__qualname__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.bin"

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's cache refreshes the context first, which takes most of a second. These functions call
        # nothing in Numba's runtime, so they do not need it.
        payload = load_entry(self._get_entry_name(signature, context.codegen()))
        try:
            return compiler.CompileResult._rebuild(context, *pickle.loads(payload)) if payload else None
        except Exception as error:
            log.debug("cannot load the cached code of %s: %r", self._function.__qualname__, error)
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # Such code holds addresses of this process.
            save_entry(self._get_entry_name(signature, result.codegen), serialize.dumps(result._reduce()))


def compile_cached(
    function: Callable[..., Any], signature: Any, name: str, nogil: bool = True
) -> Callable[..., Any]:
    """Compile ``function`` for one signature, or load its machine code from the cache.

    Args:
        function: Must not allocate. The cache key covers its own source file and its ``__qualname__``, so a
            function that inlines code of other files must have their digest in its ``__qualname__``.
        signature: The Numba signature of the arguments. A call does not check it.
        name: The function's name in the log.
        nogil: Whether a call releases the interpreter lock.

    Returns:
        The compiled entry point.
    """
    dispatcher = numba.njit(function, nogil=nogil, _nrt=False, error_model="numpy")
    dispatcher._cache = _CodeCache(function)
    with event.install_timer(
        "numba:compile", lambda seconds: log.info("compiled %s in %.1f s", name, seconds)
    ):
        compiled: Callable[..., Any] = dispatcher.compile(signature)
    return compiled
