"""The checks that precede any long work: each output can be written, and destroys no data."""

# With pathlib these calls take as long as clustering a small file.
# ruff: noqa: PTH111, PTH116

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hitmill.schemas.errors import InputError
from hitmill.schemas.formats import FORMATS
from hitmill.schemas.settings import DETECTORS, TABLE_SETTINGS, parse_settings
from hitmill.writers.atomic_file import FilePath, stat_output
from hitmill.writers.output_kinds import identify_output
from hitmill.writers.tables import get_output_format, load_writer_class


def validate_cluster_outputs(
    output: FilePath,
    labels: FilePath | None,
    peaks: FilePath | None,
    inputs: Any,
    settings: Mapping[str, Any],
    *,
    overwrite: bool = False,
) -> None:
    """Validate the output files of a clustering call.

    Args:
        output: The file for the clusters.
        labels: The file for the labels, if any.
        peaks: The file for the peaks, if any.
        inputs: The hits.
        settings: The unparsed settings. The files of table settings count as inputs.
        overwrite: As for ``validate_output``.

    Raises:
        InputError: ``validate_table_outputs`` fails, the detector has no such output, or the settings
            request peaks that have no file.
    """
    outputs = {"labels": labels, "peaks": peaks}
    detector = settings.get("detector")
    # Without the setting, the input's format selects the detector. An unknown one is rejected later.
    names = [detector] if detector else {entry.default_detector for entry in FORMATS.values()}
    specs = [model.spec for name, model in DETECTORS.items() if name in list(names)]
    available = {kind for spec in specs for kind in spec.outputs}
    for kind, path in outputs.items():
        if specs and path is not None and kind not in available:
            subject = f"detector={detector!r}" if detector else "The default detector"
            raise InputError(f"{subject} has no {kind}. Pass no {kind} file.")
    is_peaks_file_missing = peaks is None and "peaks" in available and "peaks" in settings
    if is_peaks_file_missing and getattr(parse_settings(settings), "peaks", False):
        raise InputError("The setting peaks requires a peaks file: --peaks-file, or peaks_file= in Python.")
    sources = [inputs, *(settings[name] for name in TABLE_SETTINGS if name in settings)]
    validate_table_outputs({"clusters": output, **outputs}, sources, overwrite=overwrite)


def validate_table_outputs(
    outputs: Mapping[str, FilePath | None], inputs: Iterable[Any] = (), *, overwrite: bool = False
) -> None:
    """Validate the table files of one call.

    Args:
        outputs: The path of each kind of output (see ``identify_output``). None is skipped.
        inputs: As for ``validate_output``.
        overwrite: As for ``validate_output``.

    Raises:
        InputError: ``validate_output`` fails, an extension selects no writable format, or two outputs are
            the same file.
    """
    paths = {kind: os.path.expanduser(path) for kind, path in outputs.items() if path is not None}
    if len(paths) > 1 and len(set(map(_get_file_id, paths.values()))) < len(paths):
        raise InputError(f"The outputs {', '.join(paths.values())} would overwrite each other. Rename one.")
    inputs = list(inputs)
    for kind, path in paths.items():
        get_output_format(path)
        validate_output(path, kind, partial(_is_table_of_kind, kind), inputs, overwrite=overwrite)


def validate_output(
    path: FilePath,
    kind: str,
    is_same_kind: Callable[[Path], bool],
    inputs: Iterable[Any] = (),
    *,
    overwrite: bool = False,
) -> None:
    """Validate one output file of any format.

    Args:
        path: The file to write.
        kind: Its content, for the error message, such as ``report``.
        is_same_kind: Whether the non-empty file at a path is an earlier output of this kind.
        inputs: The call's inputs. Paths count, also inside a list or a mapping; other values are skipped.
        overwrite: Allow the replacement of any file that is not an input.

    Raises:
        InputError: No file can be created at ``path``, it is an input, or it holds other data.
    """
    status = stat_output(path)
    if status is None:
        return
    if (status.st_dev, status.st_ino) in map(_get_file_id, _find_paths(inputs)):
        raise InputError(f"{path} is an input, and would be overwritten. Choose another output name.")
    if not (overwrite or status.st_size == 0 or is_same_kind(Path(path))):
        raise InputError(
            f"{path} exists and is not an earlier {kind} output of hitmill. Choose another output name, "
            "or replace it with --overwrite (overwrite=True in Python)."
        )


def _is_table_of_kind(kind: str, path: Path) -> bool:
    file_format = get_output_format(path)
    try:
        header = load_writer_class(file_format.writer).read_header(path)
    except Exception:  # Each library has its own errors for a file that it cannot read.
        return False
    is_empty = file_format.is_text and not header.column_names
    return is_empty or identify_output(header, has_metadata=not file_format.is_text) == kind


def _find_paths(sources: Iterable[Any]) -> Iterator[str]:
    for source in sources:
        if isinstance(source, str | os.PathLike):
            yield os.path.expanduser(source)
        elif isinstance(source, Mapping):
            yield from _find_paths(value for value in source.values() if isinstance(value, str | os.PathLike))
        elif isinstance(source, list | tuple) and source and isinstance(source[0], str | os.PathLike):
            yield from _find_paths(source)


def _get_file_id(path: str) -> object:
    """Return a key that all names of one file share, whether it exists or not."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
