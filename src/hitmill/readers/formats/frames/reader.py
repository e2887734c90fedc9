"""The format ``frames``: selects the text, ``.npy`` or TIFF reader by a file's first bytes."""

from collections.abc import Iterator

from numpy.lib.format import MAGIC_PREFIX

from hitmill.readers.files import File, ReadRequest
from hitmill.readers.formats.frames.images import (
    FRAME_FIELDS,
    FrameCounter,
    read_npy_frames,
    read_tiff_frames,
)
from hitmill.readers.formats.frames.text import create_text_frames_source
from hitmill.readers.source import Source
from hitmill.schemas.formats import get_format_by_signature


def read_frames(files: list[File], request: ReadRequest) -> Iterator[Source]:
    """Yield the hits of each file. Frames are events from 0, counted through the files of the run.

    Raises:
        InputError: A file is truncated, or does not hold frames.
    """
    counter = FrameCounter()
    for file in files:
        if request.settings.separate_files:
            counter = FrameCounter()
        yield _create_source(file, request, counter)


def _create_source(file: File, request: ReadRequest, counter: FrameCounter) -> Source:
    if file.head.startswith(MAGIC_PREFIX):
        return Source(FRAME_FIELDS, lambda names, batch_rows: read_npy_frames(file, counter))
    if get_format_by_signature(file.head) is file.format:  # Only TIFF gives this format a signature.
        return Source(FRAME_FIELDS, lambda names, batch_rows: read_tiff_frames(file, counter))
    return create_text_frames_source(file, request, counter)
