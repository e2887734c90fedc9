"""Resolves track segments and their links into a table of tracks."""

from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from hitmill.arrays import Array, RequiredType
from hitmill.devices.selection import activate_target, open_target
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import MAX_ROWS, Target
from hitmill.kernels.tracks.link_order import Links
from hitmill.kernels.tracks.stages import (
    MAX_CLUSTERS,
    InvalidGraphError,
    SegmentFeatures,
    resolve_tracks,
)
from hitmill.readers import read_columns
from hitmill.result import Tracks, create_result_table
from hitmill.schemas.counters import Counters
from hitmill.schemas.errors import InputError
from hitmill.schemas.resolve import NOMINAL_FIELD_T, ResolveSettings
from hitmill.schemas.settings import validate_model
from hitmill.validation import TableValidator

KINEMATICS: dict[str, RequiredType] = {"q_pt": "number", "z_min": "number", "z_max": "number"}


def resolve(
    segments: Any, links: Any, *, device: str | Target = "auto", threads: int | None = None, **settings: Any
) -> Tracks:
    """Join linked segments into tracks.

    Args:
        segments: A table, in any form that hits may take, of ``segment`` (an id) and optionally all of
            ``n_clusters``, ``q_pt``, ``z_min`` and ``z_max``.
        links: A table of ``source`` and ``target`` (ids of segments) and optionally ``round``.
        device: ``auto``, ``cpu``, ``gpu`` or ``gpu:N``.
        threads: The number of CPU threads. The default is one for each core.
        settings: ``magnetic_field_t``, the field in tesla.

    Returns:
        A result whose table ``tracks`` has each ``segment`` and its ``track``, the minimum id in that track.
        With ``q_pt`` and z, it also has the segment's ``leg`` and its ``position`` in that leg.

    Raises:
        InputError: A table or a setting is invalid.
        DeviceError: The GPU is absent or has failed.

    Example:
        >>> resolve({"segment": [4, 7, 9]}, {"source": [9], "target": [4]}).tracks["track"].to_pylist()
        [4, 7, 4]
    """
    timer = StageTimer()
    resolve_settings = validate_model(ResolveSettings, settings, "resolve")
    segment_columns = _read_segments(segments)
    link_columns = read_columns(
        links, {"source": "integer", "target": "integer"}, {"round": "integer"}, "links"
    )
    if max(len(segment_columns["segment"]), len(link_columns["source"])) > MAX_ROWS:
        raise InputError(
            f"`segments` and `links` may have at most {MAX_ROWS:,} rows each. Split them by event."
        )
    timer.record_stage("read")
    target = open_target(device, threads, [*segment_columns.values(), *link_columns.values()])
    with activate_target(target):
        inputs = target.upload_columns(segment_columns | link_columns)
        features = (
            SegmentFeatures(*(inputs[name] for name in SegmentFeatures._fields)) if "q_pt" in inputs else None
        )
        uploaded_links = Links(inputs.get("round", np.uint8(0)), inputs["source"], inputs["target"])
        field_ratio = abs(resolve_settings.magnetic_field_t) / NOMINAL_FIELD_T
        if target.on_gpu:
            timer.record_stage("upload")
        try:
            resolved = resolve_tracks(target, inputs["segment"], features, uploaded_links, field_ratio, timer)
        except InvalidGraphError:
            _raise_input_error(
                TableValidator(segment_columns, "segments"), TableValidator(link_columns, "links")
            )
        ids = inputs["segment"]  # Copied, or the result would change with the caller's array.
        columns = {"segment": target.start_download(ids, target.allocate_host(len(ids), ids.dtype))}
        columns |= target.download_columns(resolved.columns)
        if target.on_gpu:
            timer.record_stage("download")
    return Tracks(
        tracks=create_result_table(columns, resolve_settings),
        counters=Counters(hits_in=len(segment_columns["segment"]), clusters=resolved.track_count),
        device=target.name,
        stages_s=timer.stages_s,
    )


def _read_segments(source: Any) -> dict[str, Array]:
    segment_columns = read_columns(
        source, {"segment": "integer"}, {"n_clusters": "integer", **KINEMATICS}, "segments"
    )
    if not KINEMATICS.keys() & segment_columns.keys():
        return {"segment": segment_columns["segment"]}
    if missing := [name for name in SegmentFeatures._fields if name not in segment_columns]:
        raise InputError(
            f"segments: missing columns: {', '.join(missing)}. "
            f"Pass all of {', '.join(SegmentFeatures._fields)} for legs and positions, "
            "or omit q_pt, z_min and z_max for tracks alone."
        )
    return segment_columns


def _raise_input_error(segments: TableValidator, links: TableValidator) -> NoReturn:
    """Identify the invalid row, which the kernels only flag, and raise ``InputError``."""
    segments.require_unique(["segment"])
    if "q_pt" in segments.columns:
        segments.require_range("n_clusters", 0, MAX_CLUSTERS, "pass each segment's cluster count")
        for name in KINEMATICS:
            with np.errstate(over="ignore"):
                is_finite = np.isfinite(segments[name].astype(np.float32))
            segments.require(name, is_finite, "is not a finite float32; correct or remove the row")
    for name in "source", "target":
        is_known = _is_known_id(links[name], segments["segment"])
        links.require(name, is_known, "is an unknown segment id; add that segment or remove the link")
    links.raise_changed_error()


def _is_known_id(values: NDArray[Any], ids: NDArray[Any]) -> NDArray[np.bool_]:
    limits = np.iinfo(ids.dtype)
    return (values >= limits.min) & (values <= limits.max) & np.isin(values.astype(ids.dtype), ids)
