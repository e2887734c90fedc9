"""Dense frames as binary images: a 2-D or 3-D ``.npy`` array, or the pages of a TIFF file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hitmill.arrays import Array
from hitmill.readers.files import File
from hitmill.readers.formats.numpy import StoredArray
from hitmill.readers.source import Block, Field, get_row_ranges
from hitmill.schemas.errors import InputError

FRAME_FIELDS = (
    Field("event", "integer"),
    Field("x", "integer"),
    Field("y", "integer"),
    Field("value", "float"),
)
BLOCK_PIXELS = 2**20


@dataclass
class FrameCounter:
    """Numbers the frames through all the files of a run."""

    count: int = 0


def make_frame_block(
    pixels: NDArray[np.int64], values: Array, shape: tuple[int, ...], first_frame: int, progress: float
) -> Block:
    """Return the hits at ``pixels``: flat indices into frames of ``shape``, from ``first_frame`` on."""
    rows, x = np.divmod(pixels, shape[-1])
    frames, y = np.divmod(rows, shape[-2])
    return Block({"event": first_frame + frames, "x": x, "y": y, "value": values}, progress)


def _extract_hits(
    values: Array, start: int, shape: tuple[int, ...], first_frame: int, progress: float
) -> Block:
    pixels = np.flatnonzero(values > 0)
    return make_frame_block(start + pixels, values[pixels], shape, first_frame, progress)


def _check_frames(shape: tuple[int, ...], dtype: Any) -> None:
    if len(shape) not in (2, 3) or 0 in shape[-2:] or dtype is None or dtype.kind not in "biuf":
        raise InputError(
            f"expected numbers indexed [y, x] or [frame, y, x]; found {dtype} with the shape {shape}"
        )


def read_npy_frames(file: File, counter: FrameCounter) -> Iterator[Block]:
    """Yield the hits of a ``.npy`` file. An array in Fortran order is read whole.

    Raises:
        InputError: The array is truncated, or is not a frame or a stack of frames.
    """
    with file.open() as stream:
        array = StoredArray(stream, file.size)
        _check_frames(array.shape, array.dtype)
        size = math.prod(array.shape)
        values: Any = array
        if array.is_fortran_order:
            values = array.read_values(size).reshape(array.shape, order="F").flat
        for start, stop, progress in get_row_ranges(size, BLOCK_PIXELS):
            yield _extract_hits(values[start:stop], start, array.shape, counter.count, progress)
    counter.count += math.prod(array.shape[:-2])


def read_tiff_frames(file: File, counter: FrameCounter) -> Iterator[Block]:
    """Yield the hits of each page of a TIFF file. Thumbnails are skipped.

    Raises:
        InputError: A page is in colour, the file is truncated, or an upload unpacks to too many bytes.
    """
    import tifffile

    with file.open() as stream, tifffile.TiffFile(stream, name="frames.tif") as tiff:
        page_count, byte_count = len(tiff.pages), 0
        _check_page_chain(tiff, page_count)
        yield _extract_hits(np.empty(0, np.uint8), 0, (1, 1), 0, 0.0)
        for index in range(page_count):
            page = tiff.pages.get(index, cache=False).aspage()
            if page.is_reduced:
                continue
            _check_frames(page.shape, page.dtype)
            # tifffile itself saves a stack of 3 or 4 frames as the planes of one page.
            if page.axes != "YX" and not (page.axes.endswith("YX") and tiff.is_shaped):
                raise InputError(f"page {index} has the axes {page.axes}; expected a greyscale image")
            _check_page_data(page, index, file.size)
            byte_count += page.nbytes
            file.check_unpacked_size(byte_count)
            values = page.asarray(maxworkers=1).ravel()
            for start, stop, _ in get_row_ranges(len(values), BLOCK_PIXELS):
                yield _extract_hits(
                    values[start:stop], start, page.shape, counter.count, (index + 1) / page_count
                )
            counter.count += math.prod(page.shape[:-2])


def _check_page_data(page: Any, index: int, file_size: int) -> None:
    """Raise InputError if a strip or tile of ``page`` is missing. tifffile would fill it with zeros."""
    segments = list(zip(page.dataoffsets, page.databytecounts, strict=False))
    is_stored = all(0 < offset < offset + size <= file_size for offset, size in segments)
    if not is_stored or len(segments) < math.prod(page.chunked):
        raise InputError(f"the pixels of page {index} are incomplete; the file is truncated or damaged")


def _check_page_chain(tiff: Any, page_count: int) -> None:
    """Raise InputError if pages are missing. tifffile only logs a link to a page that it cannot read."""
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    link = tiff.filehandle.read(tiff.tiff.offsetsize)
    stated_count = (tiff.imagej_metadata or {}).get("images", 1)
    if link != bytes(tiff.tiff.offsetsize) or page_count < stated_count:
        raise InputError(
            f"the TIFF file has more images than its {page_count} readable pages. It is truncated, or a "
            "stack without a page for each image; save such a stack as BigTIFF or .npy."
        )
