"""Parquet files."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hitmill.readers.files import File, ReadRequest, raise_concatenation_error, read_each_file
from hitmill.readers.source import Block, Source, make_arrow_fields

SEARCH_BYTES = 2**24
MIN_THREADED_BYTES = 2**16
"""A smaller file is decoded in less time than Arrow's threads take to wake."""


@read_each_file
def read_parquet(file: File, request: ReadRequest) -> Iterator[Source]:
    """Yield the table in a Parquet file."""

    def read_blocks(names: Sequence[str], batch_rows: int | None) -> Iterator[Block]:
        if file.is_upload:
            # The stated sizes are those after run-length encoding, so the values are counted too.
            sizes = (max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in list_chunks(names))
            file.check_unpacked_size(sum(sizes))
        if batch_rows and any(field.is_jagged for field in fields if field.name in names):
            value_count = sum(chunk.num_values for chunk in list_chunks(names))
            batch_rows = max(batch_rows * len(names) * row_count // max(value_count, 1), 1)
        if batch_rows is None or row_count <= batch_rows:
            table = parquet.read(list(names), use_threads=file.size >= MIN_THREADED_BYTES)
            yield Block({name: table[name] for name in names})
            return
        rows_read = 0
        # An iterator keeps all that it has read, so each row group gets its own.
        for group in range(parquet.num_row_groups):
            for batch in parquet.iter_batches(batch_rows, [group], list(names)):
                rows_read += len(batch)
                yield Block({name: batch[name] for name in names}, rows_read / row_count)

    def list_chunks(names: Sequence[str]) -> Iterator[pq.ColumnChunkMetaData]:
        prefixes = tuple(f"{name}." for name in names)
        for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                if f"{chunk.path_in_schema}.".startswith(prefixes):
                    yield chunk

    def read_extremes(name: str) -> list[Any]:
        statistics = [chunk.statistics for chunk in islice(list_chunks([name]), 1)]
        return [value for each in statistics if each and each.has_min_max for value in (each.min, each.max)]

    def estimate_row_count() -> int:
        lists = [field.name for field in fields if field.is_jagged]
        return int(max(row_count, sum(chunk.num_values for chunk in list_chunks(lists)) // 4 if lists else 0))

    with file.open() as stream:
        parquet = pq.ParquetFile(stream, pre_buffer=False, buffer_size=2**20, page_checksum_verification=True)
        fields, row_count = make_arrow_fields(parquet.schema_arrow), parquet.metadata.num_rows
        _check_single_file(stream, file.size, parquet.metadata)
        yield Source(fields, read_blocks, estimate_row_count=estimate_row_count, read_extremes=read_extremes)


def _check_single_file(stream: pa.NativeFile, size: int, metadata: pq.FileMetaData) -> None:
    """Refuse concatenated files, of which Arrow would read only the last footer.

    That footer leaves at least the first file's size unaccounted for, so the first boundary lies within that
    many bytes of the start. In a single file, only page indexes and Bloom filters are unaccounted for.
    """
    data_end = 4
    if metadata.num_row_groups and metadata.num_columns:
        chunk = metadata.row_group(metadata.num_row_groups - 1).column(metadata.num_columns - 1)
        data_end = (chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size
    gap = size - 8 - metadata.serialized_size - data_end
    for offset in range(0, gap, SEARCH_BYTES):
        if (index := stream.read_at(min(SEARCH_BYTES, gap - offset) + 8, offset).find(b"PAR1PAR1")) >= 0:
            raise_concatenation_error(offset + index + 4)
