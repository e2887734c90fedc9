"""An image, and its three file formats. Each holds the counts, the bin edges and the spectrum."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from hitmill.readers.files import expand_user
from hitmill.schemas.errors import InputError
from hitmill.schemas.images import IMAGE_FORMATS
from hitmill.writers import FilePath, atomic_write, validate_output

MARKER = "hitmill_image"
"""This key of the description identifies hitmill's images. Its value is the version of the description."""
MAX_EXACT_FLOAT32 = 2**24


@dataclass(frozen=True, eq=False)
class Image:
    """Cluster counts by position and, optionally, by time of flight."""

    counts: NDArray[np.int32]
    """Indexed ``[y, x]``, or ``[tof, y, x]`` with ``tof_edges``."""
    tof_edges: NDArray[np.float64] | None
    """A bin includes its lower edge and excludes its upper edge."""
    spectrum: NDArray[np.int64]
    """The sum of ``counts`` in each ``tof`` bin. Without ``tof_edges`` it has one entry."""
    outside_count: int
    """The clusters of the module that are in no cell: outside the frame or the edges, or without ``tof``."""
    super_resolution: float

    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write the image atomically.

        Args:
            path: Its extension selects the format: ``.tiff``, ``.tif``, ``.h5``, ``.hdf5`` or ``.npy``.
            overwrite: Whether to replace any existing file, and not only an empty one or an earlier image.

        Raises:
            InputError: ``path`` is invalid.
            HitmillError: The file cannot be written.
        """
        path = validate_image_output(path, overwrite=overwrite)
        with atomic_write(path) as temporary_path, temporary_path.open("w+b") as file:
            write_image(self, file, get_image_format(path))


def write_image(image: Image, file: BinaryIO, format_name: str) -> None:
    """Write ``image`` to the empty, seekable ``file`` as ``tiff``, ``hdf5`` or ``npy``."""
    {"tiff": _write_tiff, "npy": _write_npy, "hdf5": _write_hdf5}[format_name](image, file)


def get_image_format(path: Path) -> str:
    """Return the format that the extension of ``path`` selects, or raise ``InputError``."""
    if path.suffix.lower() not in IMAGE_FORMATS:
        raise InputError(f"{path}: the name of an image must end in one of {', '.join(IMAGE_FORMATS)}.")
    return IMAGE_FORMATS[path.suffix.lower()]


def validate_image_output(path: FilePath, inputs: Iterable[Any] = (), *, overwrite: bool = False) -> Path:
    """Return ``path`` with ``~`` expanded. The arguments and errors are those of ``validate_output``."""
    get_image_format(path := expand_user(path))
    validate_output(path, "image", _is_image, inputs, overwrite=overwrite)
    return path


def read_image(path: FilePath) -> Image:
    """Read a file that ``hitmill image`` or ``Image.save`` has written.

    Args:
        path: The file. Its extension selects the format.

    Returns:
        The counts, the ``tof`` edges, the spectrum and the number of clusters outside the bins.

    Raises:
        InputError: The file cannot be read, or is not an image of hitmill.
    """
    return _create_image(*_read_file(expand_user(path), with_counts=True))


def decode_npy_image(file: BinaryIO) -> Image:
    """Return the image that ``write_image`` has written to ``file`` as ``npy``."""
    counts = np.load(file)
    return _create_image(json.loads(np.load(file).item()), counts)


def _create_image(description: dict[str, Any], counts: Any) -> Image:
    edges = description.get("tof_edges")
    return Image(
        np.asarray(counts, np.int32).reshape(description["shape"]),
        None if edges is None else np.array(edges, np.float64),
        np.array(description["spectrum"], np.int64),
        int(description["outside_count"]),
        float(description["super_resolution"]),
    )


def _read_file(path: Path, with_counts: bool) -> tuple[dict[str, Any], Any]:
    read = _READERS[get_image_format(path)]
    try:
        description, counts = read(path, with_counts)
        if MARKER in description:
            return description, counts
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except MemoryError:
        raise
    except Exception:  # Each library has its own errors for a file that it cannot read.
        pass
    raise InputError(f"{path} is not a complete image file of hitmill.")


def _is_image(path: Path) -> bool:
    try:
        return bool(_read_file(path, with_counts=False))
    except InputError:
        return False


def _describe_image(image: Image) -> dict[str, Any]:
    description = {
        MARKER: 1,
        "shape": image.counts.shape,
        "super_resolution": image.super_resolution,
        "outside_count": image.outside_count,
        "spectrum": image.spectrum.tolist(),
    }
    return description if image.tof_edges is None else description | {"tof_edges": image.tof_edges.tolist()}


def _write_tiff(image: Image, file: BinaryIO) -> None:
    """ImageJ's own types are uint16 and float32. Counts that both would round go in a plain int32 TIFF."""
    import tifffile

    counts, maximum = image.counts, int(image.counts.max())
    dtype = np.uint16 if maximum < 2**16 else np.float32 if maximum <= MAX_EXACT_FLOAT32 else np.int32
    metadata: dict[str, Any] = {"axes": "ZYX"[-counts.ndim :], "Info": json.dumps(_describe_image(image))}
    if (edges := image.tof_edges) is not None:
        metadata["Labels"] = [f"tof {low:.9g} to {high:.9g}" for low, high in np.c_[edges[:-1], edges[1:]]]
    tifffile.imwrite(
        file,
        (page.astype(dtype).tobytes() for page in counts.reshape(-1, *counts.shape[-2:])),
        shape=counts.shape,
        dtype=dtype,
        imagej=dtype is not np.int32,
        photometric="minisblack",
        rowsperstrip=counts.shape[-2],
        metadata=metadata,
    )


def _read_tiff(path: Path, with_counts: bool) -> tuple[dict[str, Any], Any]:
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        metadata = tiff.imagej_metadata or (tiff.shaped_metadata or [{}])[0]
        return json.loads(metadata["Info"]), tiff.asarray() if with_counts else None


def _write_npy(image: Image, file: BinaryIO) -> None:
    """``np.load(path)`` reads the first array and ignores the second, which is the description as JSON."""
    np.save(file, image.counts)
    np.save(file, np.bytes_(json.dumps(_describe_image(image)).encode()))


def _read_npy(path: Path, with_counts: bool) -> tuple[dict[str, Any], Any]:
    counts = np.load(path, mmap_mode="r")
    with path.open("rb") as file:
        file.seek(counts.offset + counts.nbytes)
        return json.loads(np.load(file).item()), np.array(counts) if with_counts else None


def _write_hdf5(image: Image, file: BinaryIO) -> None:
    import h5py

    try:
        with h5py.File(file, "w") as root:
            root["counts"] = image.counts
            for name, value in _describe_image(image).items():
                (root if name in ("spectrum", "tof_edges") else root.attrs)[name] = value
    except RuntimeError as error:  # h5py raises this when the flush on closing fails.
        raise OSError(error) from error


def _read_hdf5(path: Path, with_counts: bool) -> tuple[dict[str, Any], Any]:
    import h5py

    with h5py.File(path, "r") as file:
        arrays = {name: file[name][:] for name in ("spectrum", "tof_edges") if name in file}
        return dict(file.attrs) | arrays, file["counts"][:] if with_counts else None


_READERS = {"tiff": _read_tiff, "npy": _read_npy, "hdf5": _read_hdf5}
