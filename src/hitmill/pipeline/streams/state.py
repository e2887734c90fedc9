"""Converts the state of a stream to an Arrow table and back, in the format of ``state_format``.

The table holds JSON and arrays. A value that JSON lacks is ``{"type": NAME, "value": ...}``. An object is
restored by creating it from the settings, as a new stream would, and then setting its stored attributes.
"""

import dataclasses
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from hitmill.detectors.base import BatchResult
from hitmill.detectors.batch import HitBatch
from hitmill.kernels.timepix3.decoder import Findings, WordDecoder
from hitmill.pipeline.serialization import decode_data, encode_data
from hitmill.pipeline.stage_merger import StageMerger
from hitmill.pipeline.streams.state_format import CLOCK_FIELDS, FORMAT_VERSION, STORED_TYPES
from hitmill.pipeline.streams.steps import ClusteredBatch, FramingState, HeldResult, MergingState
from hitmill.readers import Hits
from hitmill.readers.stream import StreamReader
from hitmill.result import Outcome
from hitmill.schemas.counters import Counters
from hitmill.schemas.errors import HitmillError

_TYPE_NAMES = {stored.cls: name for name, stored in STORED_TYPES.items()}


class ResultStore(Protocol):
    """Keeps the results that wait behind an open cluster, so that the state does not grow with them."""

    def save_result(self, table: pa.Table) -> Any:
        """Store ``table``, and return its key, which is JSON data."""

    def pop_result(self, key: Any) -> pa.Table:
        """Return the table of ``key``. It can be deleted once the next state has been stored."""


def dump_state(framing: FramingState, merging: MergingState, store: ResultStore) -> pa.Table:
    """Return the state of a stream that has merged all its frames. Waiting results move to ``store``."""
    return _Encoder(store).dump_values(framing, merging)


def load_state(table: pa.Table, framing: FramingState, store: ResultStore) -> MergingState:
    """Restore the new object ``framing`` from the result of ``dump_state``, and return the merging state.

    Raises:
        HitmillError: A later release has stored ``table``.
        InputError: A table that the settings name cannot be read.
    """
    merging = MergingState()
    _Decoder(framing, store, copies_arrays=True).load_values(table, framing, merging)
    return merging


def dump_batch(batch: HitBatch, framing: FramingState) -> pa.Table:
    """Return the ``batch`` of a frame of ``framing``, for another process to cluster."""
    return _Encoder().dump_values(framing.reader, batch.source, batch.chunks, list(batch.boundaries))


def load_batch(table: pa.Table, framing: FramingState) -> HitBatch:
    """Return the argument of ``dump_batch``. ``framing`` is a new object with the stream's settings."""
    return HitBatch(*_Decoder(framing).load_values(table, framing.reader, None, None, None)[1:])


def dump_results(results: ClusteredBatch | BatchResult) -> pa.Table:
    """Return ``results`` as a table."""
    return _Encoder().dump_values(results)


def load_results(table: pa.Table) -> Any:
    """Return the argument of ``dump_results``. Its arrays are views of ``table``."""
    return _Decoder().load_values(table, None)[0]


def _create_loader(store: ResultStore) -> Callable[[Any], BatchResult]:
    return lambda key: load_results(store.pop_result(key))


class _Encoder:
    def __init__(self, store: ResultStore | None = None) -> None:
        self._store = store

    def dump_values(self, *values: Any) -> pa.Table:
        return encode_data({"stream_state": FORMAT_VERSION, "values": list(map(self._encode, values))})

    def _encode(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str | range | np.ndarray):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, list):  # A list of text ids can be long.
            return value if value and isinstance(value[0], str) else list(map(self._encode, value))
        name, content = self._describe_value(value)
        return {"type": name, "value": content}

    def _describe_value(self, value: Any) -> tuple[str, Any]:
        if name := _TYPE_NAMES.get(type(value)):
            return self._describe_object(name, value)
        match value:
            case tuple() | deque() if not hasattr(value, "_fields"):
                return "tuple" if isinstance(value, tuple) else "deque", list(map(self._encode, value))
            case dict():
                pairs = [[self._encode(key), self._encode(item)] for key, item in value.items()]
                return "counter" if isinstance(value, Counter) else "dict", pairs
            case bytes():
                return "bytes", np.frombuffer(value, np.uint8)
            case np.dtype():
                return "dtype", value.str
            case Counters():
                return "counters", value.model_dump()
            case Outcome():
                return "outcome", self._encode(vars(value))
            case Hits():
                return "source", self._encode([value.columns, value.names, value.layout, dict(value.units)])
            case HeldResult() if self._store:
                if value.result:
                    value.key = self._store.save_result(dump_results(value.result))
                    value.result, value.load_result = None, _create_loader(self._store)
                return "held_result", value.key
        raise TypeError(f"state_format.py does not list {type(value).__name__}.")

    def _describe_object(self, name: str, value: Any) -> tuple[str, Any]:
        if isinstance(value, StageMerger) and value._detector is None:
            return "unused", None
        attributes = STORED_TYPES[name].attributes
        fields = {field: self._encode(getattr(value, attribute)) for field, attribute in attributes.items()}
        if isinstance(value, WordDecoder):
            fields |= {field: value.state[index].tolist() for field, index in CLOCK_FIELDS.items()}
        return name, fields


@dataclasses.dataclass
class _Decoder:
    framing: FramingState | None = None
    store: ResultStore | None = None
    copies_arrays: bool = False

    def load_values(self, table: pa.Table, *initial_values: Any) -> list[Any]:
        data = decode_data(table)
        if data["stream_state"] > FORMAT_VERSION:
            raise HitmillError("A later release of hitmill has stored this stream's state. Upgrade this one.")
        return list(map(self._decode, data["values"], initial_values))

    def _decode(self, data: Any, initial: Any = None) -> Any:
        """``initial`` is the value in a new stream. If it is an object, it is updated and returned."""
        if isinstance(data, np.ndarray):
            return data.copy() if self.copies_arrays else data
        if isinstance(data, list):
            return data if data and isinstance(data[0], str) else list(map(self._decode, data))
        if not isinstance(data, dict):
            return data
        name, content = data["type"], data["value"]
        match name:
            case "dict" | "counter":
                items = {self._decode(key): self._decode(item) for key, item in content}
                return items if name == "dict" else Counter(items)
            case "tuple" | "deque":
                return (tuple if name == "tuple" else deque)(map(self._decode, content))
            case "unused":
                return initial
            case "bytes":
                return content.tobytes()
            case "dtype":
                return np.dtype(content)
            case "counters":
                counters = initial or Counters()  # The mergers of two stages share one object.
                counters.add(Counters(**content))
                return counters
            case "outcome":
                return Outcome(**self._decode(content))
            case "source":
                assert self.framing is not None
                return self.framing.reader.create_source(*self._decode(content))
            case "held_result":
                assert self.store is not None
                return HeldResult(None, content, _create_loader(self.store))
        return self._restore_object(name, content, initial)

    def _restore_object(self, name: str, fields: dict[str, Any], value: Any) -> Any:
        cls, attributes = STORED_TYPES[name]
        if issubclass(cls, tuple):
            return cls(**{attribute: self._decode(fields[field]) for field, attribute in attributes.items()})
        if value is None:
            value = object.__new__(cls)  # All its attributes are stored.
        self._create_members(value, fields)
        for field, attribute in attributes.items():
            setattr(value, attribute, self._decode(fields[field], getattr(value, attribute, None)))
        if isinstance(value, WordDecoder):
            for field, index in CLOCK_FIELDS.items():
                value.state[index] = fields[field]
        elif isinstance(value, Findings):
            value._update_corrections()
        return value

    def _create_members(self, value: Any, fields: dict[str, Any]) -> None:
        """Create the objects that ``value`` creates only on its first input."""
        if isinstance(value, StreamReader) and fields["format_name"]:
            value.set_format(fields["format_name"])
        elif isinstance(value, MergingState) and fields["merger"]:
            assert self.framing is not None
            assert self.framing.framer.source is not None
            value.open_merger(self.framing.framer.source, self.framing.framer.get_detector())
        elif isinstance(value, StageMerger):
            value.add(
                BatchResult(Counters(), {"clusters": self._decode(fields["merger"]["value"]["empty_table"])})
            )
