"""The decompressed size of an Arrow IPC stream, which Arrow reports only after decompressing it."""

import struct

import pyarrow as pa


def compute_unpacked_size(stream: pa.NativeFile) -> int:
    """Return the decompressed bytes of the batches after the current position, from their headers."""
    size = 0
    while True:
        prefix = stream.read(8)
        if len(prefix) < 8 or prefix[4:] == bytes(4):
            return size
        header = stream.read(min(struct.unpack("<4xI", prefix)[0], stream.size() - stream.tell()))
        body = stream.tell()
        # The slots are those of Message, DictionaryBatch and RecordBatch in Arrow's Message.fbs.
        message = _follow_offset(header, 0)
        message_type, batch = (
            header[_find_field(header, message, 1)],
            _follow_offset(header, _find_field(header, message, 2)),
        )
        if message_type == 2:
            batch = _follow_offset(header, _find_field(header, batch, 1))
        if message_type in (2, 3):
            size += _read_uint64(header, batch, 0)
            if _find_field(header, batch, 3):
                buffers = _follow_offset(header, _find_field(header, batch, 2))
                for index in range(struct.unpack_from("<I", header, buffers)[0]):
                    offset, length = struct.unpack_from("<qq", header, buffers + 4 + 16 * index)
                    if length:  # a compressed buffer starts with its full length
                        size += max(struct.unpack("<q", stream.read_at(8, body + offset))[0], 0)
        stream.seek(min(body + _read_uint64(header, message, 3), stream.size()))


def _find_field(flatbuffer: bytes, table: int, slot: int) -> int:
    """Return the offset of a field of a FlatBuffers table, or 0 if it is absent."""
    vtable = table - struct.unpack_from("<i", flatbuffer, table)[0]
    if 4 + 2 * slot >= struct.unpack_from("<H", flatbuffer, vtable)[0]:
        return 0
    offset: int = struct.unpack_from("<H", flatbuffer, vtable + 4 + 2 * slot)[0]
    return offset and table + offset


def _follow_offset(flatbuffer: bytes, position: int) -> int:
    return position + int(struct.unpack_from("<I", flatbuffer, position)[0])


def _read_uint64(flatbuffer: bytes, table: int, slot: int) -> int:
    position = _find_field(flatbuffer, table, slot)
    return position and int(struct.unpack_from("<Q", flatbuffer, position)[0])
