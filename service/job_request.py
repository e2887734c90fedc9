"""Parses and validates a submission's query and headers, before its body is read."""

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import Request
from pydantic import BaseModel, NonNegativeFloat

from hitmill.schemas.errors import InputError
from hitmill.schemas.formats import FORMATS, get_format, get_format_by_media_type, get_format_by_path
from hitmill.schemas.jobs import MAX_TAG_COUNT, MAX_TAG_LENGTH, RESULT_MEDIA_TYPE, Kind
from hitmill.schemas.reading import get_table_settings
from hitmill.schemas.resolve import ResolveSettings
from hitmill.schemas.settings import DETECTORS, parse_settings, validate_model
from hitmill.schemas.streams import ServiceStreamOptions, split_stream_options
from hitmill.store.records import JobSpec

MAX_QUERY_BYTES = 16384
MAX_NAME_LENGTH = 200
SETTINGS_MODELS: dict[Kind, list[type[BaseModel]]] = {
    "cluster": [*DETECTORS.values()],
    "resolve": [ResolveSettings],
    "stream": [*DETECTORS.values(), ServiceStreamOptions],
}
INPUT_FIELDS: dict[Kind, list[str]] = {
    "cluster": ["hits"],
    "resolve": ["segments", "links"],
    "stream": ["hits"],
}
TABLE_FIELDS = {
    kind: list(dict.fromkeys(name for model in models for name in get_table_settings(model)))
    for kind, models in SETTINGS_MODELS.items()
}
OPTION_DESCRIPTIONS = {
    "format": f"One of {', '.join(FORMATS)}. The default comes from Content-Type, or else from the file.",
    "name": "The job's name. The default is the first file's name.",
    "filename": "The body's file name, for its extension and for messages. The default is `name`.",
    "tag": "A tag by which to list the job. It can be repeated.",
    "labels": "`false` stores and returns no labels.",
    "source": "Replaces the body: a path, `file://` URL or `s3://` URL under one of `HITMILL_SOURCE_ROOTS`. "
    "The service never changes or deletes that file.",
    "wait": "Wait up to this many seconds for the job to finish. "
    f"With `Accept: {RESULT_MEDIA_TYPE}` the response is that of `/result`.",
}


class _TypedOptions(BaseModel):
    wait: NonNegativeFloat = 0
    labels: bool = True


@dataclass
class JobRequest:
    """A validated submission, without its body."""

    kind: Kind
    settings: dict[str, Any]
    """As text, as in the query. It includes ``labels``, but no table."""
    format: str | None
    """The name of the format that the query or the Content-Type states."""
    format_setting: str | None
    name: str | None
    filename: str
    tags: list[str]
    source: str | None
    wait_s: float
    removed_tables: Collection[str] = ()
    """For a rerun: the table settings of the original job to leave out."""


def parse_job_request(request: Request, kind: Kind) -> JobRequest:
    """Return what ``request`` submits as a job of ``kind``.

    Raises:
        InputError: An option or a setting is invalid.
    """
    job_request = _parse_query(request, kind)
    if not job_request.format and (
        media := get_format_by_media_type(request.headers.get("content-type", ""))
    ):
        job_request.format = media.name
    _validate_settings(job_request)
    return job_request


def parse_rerun_request(request: Request, original: JobSpec) -> JobRequest:
    """Return the ``original`` job with the changes in ``request``. An empty value resets a setting.

    Raises:
        InputError: An option or a merged setting is invalid.
    """
    job_request, first_file = _parse_query(request, original.kind), original.inputs[0]
    if job_request.source:
        raise InputError("A rerun uses the stored input, so it takes no `source`. Submit a new job instead.")
    removed = {name for name, value in request.query_params.items() if value == ""}
    merged = original.settings | job_request.settings
    job_request.settings = {name: value for name, value in merged.items() if name not in removed}
    job_request.removed_tables = removed.intersection(TABLE_FIELDS[original.kind])
    job_request.filename = first_file.name
    if "format" not in request.query_params:
        job_request.format, job_request.format_setting = first_file.format, original.format_setting
    job_request.name = job_request.name if "name" in request.query_params else original.name
    job_request.tags = job_request.tags if "tag" in request.query_params else original.tags
    _validate_settings(job_request)
    return job_request


def validate_fields(job_request: JobRequest, fields: Collection[str]) -> None:
    """Raise ``InputError`` if the form ``fields`` lack an input or include a table of another detector."""
    input_fields = INPUT_FIELDS[job_request.kind]
    if missing := [field for field in input_fields if field not in fields]:
        raise InputError(f"The form lacks the field {' and '.join(missing)}. Send it as multipart/form-data.")
    if ambiguous := [field for field in fields if "." in field and get_setting_name(field) in fields]:
        raise InputError(
            f"The form has both {ambiguous[0]} and {get_setting_name(ambiguous[0])}. Send only one."
        )
    if job_request.kind != "resolve" and (
        tables := set(map(get_setting_name, fields)).difference(input_fields)
    ):
        detectors = _list_possible_detectors(job_request)
        if unknown := tables.difference(*(get_table_settings(DETECTORS[name]) for name in detectors)):
            raise InputError(f"Detector {detectors[0]} has no setting {min(unknown)!r}.")


def get_setting_name(field: str) -> str:
    """Return the setting that a form field belongs to: ``calibration`` for ``calibration.a``."""
    return field.partition(".")[0]


def sanitize_file_name(name: str) -> str:
    """Return the base name of a client's path, with no control characters."""
    return _sanitize_name(name.replace("\\", "/").rpartition("/")[2])


def _sanitize_name(name: str) -> str:
    return "".join(character if character.isprintable() else "_" for character in name[-MAX_NAME_LENGTH:])


def _parse_query(request: Request, kind: Kind) -> JobRequest:
    if len(request.scope["query_string"]) > MAX_QUERY_BYTES:
        raise InputError(f"The query must have at most {MAX_QUERY_BYTES} bytes.")
    pairs = [(name, value) for name, value in request.query_params.multi_items() if name != "tag"]
    settings: dict[str, Any] = {name: None if value == "null" else value for name, value in pairs}
    if len(settings) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise InputError(f"Setting {name!r:.40} is given more than once.")
    options = {name: value for name in OPTION_DESCRIPTIONS if (value := settings.pop(name, None))}
    typed_options = validate_model(_TypedOptions, options, "a job")
    if "labels" in options:
        settings["labels"] = str(typed_options.labels).lower()
    return JobRequest(
        kind=kind,
        settings=settings,
        format=get_format(options["format"]).name if "format" in options else None,
        format_setting=options.get("format") if kind != "resolve" else None,
        name=_sanitize_name(options.get("name", "")) or None,
        filename=sanitize_file_name(options.get("filename") or options.get("name", "")),
        tags=_validate_tags(request.query_params.getlist("tag")),
        source=options.get("source"),
        wait_s=typed_options.wait,
    )


def _validate_tags(values: Iterable[str]) -> list[str]:
    tags = list(dict.fromkeys(filter(None, values)))
    if len(tags) > MAX_TAG_COUNT:
        raise InputError(f"A job can have at most {MAX_TAG_COUNT} tags, got {len(tags)}.")
    for tag in tags:
        if len(tag) > MAX_TAG_LENGTH or not tag.isprintable():
            raise InputError(
                f"A tag must have at most {MAX_TAG_LENGTH} printable characters, got {tag!r:.120}."
            )
    return tags


def _list_possible_detectors(job_request: JobRequest) -> list[str]:
    """Only the worker sees the file's first bytes, which can select the default detector."""
    if detector := job_request.settings.get("detector"):
        return [detector]
    if job_request.format:
        return [FORMATS[job_request.format].default_detector]
    if file_format := get_format_by_path(job_request.source or job_request.filename):
        return [file_format.default_detector]
    return list(dict.fromkeys(file_format.default_detector for file_format in FORMATS.values()))


def _validate_settings(job_request: JobRequest) -> None:
    kind, settings = job_request.kind, job_request.settings
    for name in TABLE_FIELDS[kind]:
        if settings.get(name) is not None:
            raise InputError(
                f"`{name}` is a table. Send it as a multipart field beside {INPUT_FIELDS[kind][0]}."
            )
    if kind == "resolve":
        validate_model(ResolveSettings, settings, "resolve")
        return
    settings = {name: value for name, value in settings.items() if name != "labels"}
    if kind == "stream":
        if job_request.source or job_request.settings.get("labels") == "true":
            raise InputError(
                "A stream takes its hits as batches and has no labels. Omit `source` and `labels`."
            )
        settings = split_stream_options(ServiceStreamOptions, settings)[1]
    first_detector, *other_detectors = _list_possible_detectors(job_request)
    try:
        parse_settings(settings, first_detector)
    except InputError:
        for detector in other_detectors:
            with suppress(InputError):
                parse_settings(settings, detector)
                return
        raise
