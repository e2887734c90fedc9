"""What a call learns about its input before reading it, and how it reports its progress."""

import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hitmill.readers import Upload
from hitmill.readers.files import expand_user
from hitmill.readers.memory import PLAIN_TABLES

Progress = Callable[[float], None]

PROGRESS_BAR_DELAY_S = 0.5


def get_stored_size(source: Any) -> int | None:
    """Return the bytes in files that can be read repeatedly, or None for a pipe or a table in memory."""
    if isinstance(source, PLAIN_TABLES):
        return None
    if isinstance(source, list | tuple):
        total = 0
        for item in source:
            if isinstance(item, list | tuple) or (size := get_stored_size(item)) is None:
                return None
            total += size
        return total if source else None
    if isinstance(source, Upload):
        return get_stored_size(source.data) if isinstance(source.data, Path) else len(source.data)
    if isinstance(source, str | os.PathLike):
        with suppress(OSError, ValueError):  # The readers report the cause.
            status = expand_user(source).stat()
            return status.st_size if stat.S_ISREG(status.st_mode) else None
    return None


def resolve_paths(files: Any) -> Any:
    """Return a file or a list of files with absolute paths, which survive a change of directory."""
    if isinstance(files, list | tuple):
        return [resolve_paths(file) for file in files]
    return expand_user(files).absolute() if isinstance(files, str | os.PathLike) else files


def make_monotonic(progress: Progress) -> Progress:
    """Wrap ``progress`` so that it repeats its highest fraction while an input is read a second time."""
    maximum = 0.0

    def report_progress(fraction: float) -> None:
        nonlocal maximum
        maximum = max(maximum, fraction)
        progress(maximum)

    return report_progress


@contextmanager
def open_progress_bar() -> Iterator[Progress | None]:
    """Yield a function that updates a bar on the standard error, or None if that is no terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    from tqdm import tqdm

    bar_format = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(total=1.0, bar_format=bar_format, delay=PROGRESS_BAR_DELAY_S, leave=False, miniters=0) as bar:

        def update_bar(fraction: float) -> None:
            if fraction < bar.n:  # The input is being read again.
                bar.reset()
            bar.update(fraction - bar.n)

        yield update_bar
