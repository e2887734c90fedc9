"""The stored state of an open stream: the name under which each class and attribute is stored.

Stored names never change. After renaming an attribute, list it as ``stored_name="_new_name"``. If a field is
added or changes its meaning, raise ``FORMAT_VERSION`` and convert the earlier versions in ``state.py``: the
states in ``tests/pipeline/data`` must always continue. Unlisted attributes are derived from the settings.
"""

from typing import Any, NamedTuple

from hitmill.detectors.base import BatchResult, LabelSegment, Merger
from hitmill.detectors.batch import Boundary, RowChunk
from hitmill.detectors.pixel.boundary_merge import BoundaryMerger
from hitmill.detectors.pixel.relabeling import PixelMerger, _ActiveBatch
from hitmill.kernels.pixel.relabel import LabelMapping
from hitmill.kernels.timepix3 import clock, records
from hitmill.kernels.timepix3.decoder import Finding, Findings, WordDecoder
from hitmill.pipeline.partitioning import HitBuffer
from hitmill.pipeline.stage_merger import StageMerger, _LabelWindow, _WaitingChunk
from hitmill.pipeline.streams.framing import StreamFramer
from hitmill.pipeline.streams.sink import StreamSink
from hitmill.pipeline.streams.steps import ClusteredBatch, FramingState, MergingState
from hitmill.readers.formats.timepix3.measurement import RunContext
from hitmill.readers.formats.timepix3.stream import RawStreamDecoder, _StreamPass
from hitmill.readers.formats.timepix3.tdc import EdgeCollector
from hitmill.readers.normalization import Normalizer, _SpellingValidator
from hitmill.readers.stream import StreamReader

FORMAT_VERSION = 1


class StoredType(NamedTuple):
    """A class, and the attribute that each stored field holds. They are restored in this order."""

    cls: type[Any]
    attributes: dict[str, str]


def _describe_type(cls: type[Any], /, *unchanged: str, **attributes: str) -> StoredType:
    """Each attribute in ``unchanged`` is stored under its own name, without the leading underscore."""
    return StoredType(cls, {name.lstrip("_"): name for name in unchanged} | attributes)


STORED_TYPES = {
    # Reading
    "framing": _describe_type(FramingState, "next_index", "reader", "framer"),
    "reader": _describe_type(
        StreamReader,
        *("format_name", "_table_count", "_first_columns", "_unused_columns", "_warnings"),
        *("_normalizer", "_decoder"),
    ),
    "normalizer": _describe_type(Normalizer, "categories", "row_count", "entry_count", "_spellings"),
    "spellings": _describe_type(_SpellingValidator, "_canonical_ids", "_other_texts"),
    # Raw Timepix3 runs
    "raw_decoder": _describe_type(
        RawStreamDecoder,
        *("is_settled", "_pass_count", "_scanned_bytes", "_first_time", "_edge_kind", "_recent_edges"),
        *("_gap_warning", "_context", "_findings", "_pass"),
    ),
    "raw_context": _describe_type(RunContext, "layout", "has_decoded_hits"),
    "raw_pass": _describe_type(_StreamPass, "_remainder", "_byte_count", "edges", "warnings", "_decoder"),
    "edges": _describe_type(EdgeCollector, "_times", "_pending", "_pending_count"),
    "edge_words": _describe_type(records.Edges, "subtypes", "times_ns"),
    "findings": _describe_type(Findings, "_stale_globals", "_stale_clocks", "_shifts"),
    "finding": _describe_type(Finding, "kind", "start", "evidence", "value"),
    "word_decoder": _describe_type(WordDecoder, "position", "outdated_position", "_has_used_stale_words"),
    # Framing
    "framer": _describe_type(
        StreamFramer, "source", "_row_count", "_names", "_buffer", "_watermark", "_lower_key", "_edges"
    ),
    "hit_buffer": _describe_type(HitBuffer, "_names", "entries"),
    "row_chunk": _describe_type(RowChunk, "columns", "rows"),
    "boundary": _describe_type(Boundary, "key", "is_upper"),
    # Merging. A result's `merge_state` has the fields of `BatchLayout` as its keys.
    "clustered_batch": _describe_type(ClusteredBatch, "results", "device", "stages_s"),
    "batch_result": _describe_type(BatchResult, "counters", "tables", "labels", "merge_state"),
    "merging": _describe_type(MergingState, "outcome", "_stages_s", "_sink", "_merger"),
    "sink": _describe_type(StreamSink, "_edges", "_frames", "_output_row_count"),
    "merger": _describe_type(Merger, "counters"),
    "pixel_merger": _describe_type(
        PixelMerger,
        *("counters", "_boundary_merger", "_empty_table", "_closed", "_fragment_labels", "_row_stops"),
        *("_waiting", "_active", "_event_counts", "_output_row_count", "_output_cluster_count"),
        "_next_link_hit_count",
    ),
    "boundary_merger": _describe_type(BoundaryMerger, "_fragments", "_hits", "_members"),
    "active_batch": _describe_type(
        _ActiveBatch,
        *("rows", "interior", "interior_row", "_start", "_stop", "_shift", "_labels", "_has_labels"),
        *("_scattered", "_first_rows", "_exterior", "_is_fragment", "_exterior_labels"),
    ),
    "stage_merger": _describe_type(
        StageMerger,
        *("_merger", "_stage_merger", "_buffer", "_open_batches", "_key", "_lower", "_labels", "_waiting"),
        *("_referenced", "_empty_table", "_row_stop", "_cluster_count", "_cut_count"),
    ),
    "label_window": _describe_type(_LabelWindow, "start", "stop", "_offset", "_buffer"),
    "waiting_chunk": _describe_type(
        _WaitingChunk, "rows", "cluster_rows", "row_stop", "label_segments", result="load_result"
    ),
    "label_segment": _describe_type(LabelSegment, "rows", "labels", "mapping"),
    "label_mapping": _describe_type(LabelMapping, "start", "stop", "shift", "exceptions"),
}


def _get_chip_slice(field: int) -> slice:
    return slice(clock.FIRST_CHIP_FIELD + field, clock.CLOCK_STATE_SIZE, clock.CHIP_FIELD_COUNT)


CLOCK_FIELDS: dict[str, int | slice] = {
    "reference": clock.REFERENCE,
    "origin_position": clock.ORIGIN_POSITION,
    "origin_period": clock.ORIGIN_PERIOD,
    "gap_position": clock.GAP_POSITION,
    "gap_length": clock.GAP_LENGTH,
    "gap_period": clock.GAP_PERIOD,
    "gap_hit_count": clock.GAP_HIT_COUNT,
    "unconfirmed_count": clock.UNCONFIRMED_COUNT,
    "unconfirmed_position": clock.UNCONFIRMED_POSITION,
    "unconfirmed_reference": clock.UNCONFIRMED_REFERENCE,
    "unconfirmed_period": clock.UNCONFIRMED_PERIOD,
    "reset_position": clock.RESET_POSITION,
    "hit_count": clock.HIT_COUNT,
    "global_times": _get_chip_slice(clock.GLOBAL_TIME),
    "global_positions": _get_chip_slice(clock.GLOBAL_POSITION),
    "previous_global_times": _get_chip_slice(clock.PREVIOUS_GLOBAL_TIME),
    "first_global_positions": _get_chip_slice(clock.FIRST_GLOBAL_POSITION),
    "hits_before_global": _get_chip_slice(clock.HITS_BEFORE_GLOBAL),
    "stale_global_times": _get_chip_slice(clock.STALE_GLOBAL_TIME),
    "status": records.STATUS,
    "next_header": records.NEXT_HEADER,
    "chunk_position": records.CHUNK_POSITION,
    "chip": records.CHIP,
    "chip_limit": records.CHIP_LIMIT,
    "invalid_edge_count": records.INVALID_EDGE_COUNT,
    "earliest_hit": records.EARLIEST_HIT,
    "latest_hit": records.LATEST_HIT,
    "last_edge": records.LAST_EDGE,
    "chip_flags": slice(records.FIRST_CHIP_FLAG, records.FIRST_GLOBAL_LOW),
    "global_lows": slice(records.FIRST_GLOBAL_LOW, records.STATE_SIZE),
}
"""The stored name of each field in ``WordDecoder.state``."""
