"""Arrow IPC, as a stream or as a file (Feather)."""

import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from hitmill.readers.files import File, ReadRequest, raise_concatenation_error, read_each_file
from hitmill.readers.formats.arrow_sizes import compute_unpacked_size
from hitmill.readers.source import Block, Source, get_row_ranges, make_arrow_fields
from hitmill.schemas.errors import InputError

FILE_MAGIC = b"ARROW1"
SINGLE_READ_BYTES = 2**22
"""Up to this size, one read of the whole file costs less than several, or than a memory map."""


@read_each_file
def read_arrow(file: File, request: ReadRequest) -> Iterator[Source]:
    """Yield the table in an Arrow file or stream."""

    def read_blocks(names: Sequence[str], batch_rows: int | None) -> Iterator[Block]:
        if batch_rows is None:
            table = pa.Table.from_batches([batch for batch, _ in batch_reader.read_batches(names)])
            yield Block(dict(zip(names, table.columns, strict=True)))
            return
        reader, mapped, progress = batch_reader, None, 0.0
        if isinstance(stream, pa.OSFile):  # Arrow reads a slice of a batch only from a memory map.
            mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            reader = _BatchReader(pa.BufferReader(mapped), start)
        lists = [field.name for field in fields if field.is_jagged and field.name in names]
        for batch, end in reader.read_batches(names):
            value_count = max([len(batch), 1, *(_count_values(batch[name]) for name in lists)])
            for first, last, fraction in get_row_ranges(
                len(batch), max(batch_rows * len(batch) // value_count, 1)
            ):
                columns = (batch if last - first == len(batch) else batch[first:last]).columns
                if mapped:  # Copies let the pages be released and the file change.
                    columns = [pa.concat_arrays([column]) for column in columns]
                    mapped.madvise(mmap.MADV_DONTNEED)
                yield Block(
                    dict(zip(names, columns, strict=True)), progress + fraction * (end / file.size - progress)
                )
            progress = end / file.size

    start = 8 if file.head.startswith(FILE_MAGIC) else 0
    with file.open() as stream:
        if isinstance(file.data, Path) and file.size <= SINGLE_READ_BYTES:
            stream = pa.BufferReader(stream.read_buffer(file.size))
        if start:
            pa.ipc.open_file(stream)  # Validates the footer. A stream lies between it and the magic number.
        if file.is_upload:
            stream.seek(start)
            file.check_unpacked_size(compute_unpacked_size(stream))
        batch_reader = _BatchReader(stream, start)
        fields = make_arrow_fields(batch_reader.schema)
        yield Source(fields, read_blocks)


def _count_values(lists: pa.Array) -> int:
    return len(getattr(getattr(lists, "storage", lists), "values", lists))


class _BatchReader:
    """The stream that begins at byte ``start``. If that is not 0, a file's footer follows it."""

    def __init__(self, stream: pa.NativeFile, start: int) -> None:
        stream.seek(start)
        self._stream, self._start, self._reader = stream, start, pa.ipc.open_stream(stream)
        self.schema: pa.Schema = self._reader.schema

    def read_batches(self, names: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, int]]:
        """Yield each batch, or one empty batch, with the byte offset of its end."""
        stream = self._stream
        end = first = stream.tell()
        for batch in self._reader:
            end = stream.tell()
            batch = batch.select(list(names))
            batch.validate(full=True)  # Arrow trusts the lengths and offsets that it reads
            yield batch, end
        # Arrow accepts the end of the file as the end of the stream. Only a marker advances the position.
        if stream.tell() == end:
            raise InputError(
                f"the Arrow stream stops at byte {end} with no end-of-stream marker, so it is truncated "
                "or its writer was not closed; write or send it again"
            )
        if not self._start and stream.tell() < stream.size():
            raise InputError(f"bytes follow the Arrow stream's end at byte {stream.tell()}; send one stream")
        if self._start:
            footer_end = stream.size() - len(FILE_MAGIC) - 4
            footer_start = footer_end - int.from_bytes(stream.read_at(4, footer_end), "little")
            if footer_start - (position := stream.tell()) >= 2 * len(FILE_MAGIC):
                raise_concatenation_error(position)
        if end == first:
            empty = [pa.nulls(0, self.schema.field(name).type) for name in names]
            yield pa.RecordBatch.from_arrays(empty, list(names)), stream.size()
