"""The OpenAPI descriptions of the routes that create jobs. They parse their own query and body."""

from typing import Any

from hitmill.schemas.jobs import Kind
from hitmill.schemas.settings import DETECTORS
from hitmill.service.job_request import INPUT_FIELDS, OPTION_DESCRIPTIONS, SETTINGS_MODELS, TABLE_FIELDS

_FILE_SCHEMA = {"type": "string", "format": "binary"}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A request that repeats a key returns that key's job and creates no other.",
    "schema": {"type": "string"},
}


def describe_submission(kind: Kind) -> dict[str, Any]:
    """Return the ``openapi_extra`` of the route that submits a job of ``kind``."""
    content = _describe_form(INPUT_FIELDS[kind] + TABLE_FIELDS[kind])
    options = ["name", "tag", "wait"]
    if kind == "cluster":
        content = {"application/octet-stream": {"schema": dict(_FILE_SCHEMA)}, **content}
        options = list(OPTION_DESCRIPTIONS)
    return {"parameters": _describe_parameters(kind, options), "requestBody": {"content": content}}


def describe_rerun() -> dict[str, Any]:
    """Return the ``openapi_extra`` of the route that reruns a job."""
    options = [name for name in OPTION_DESCRIPTIONS if name not in ("filename", "source")]
    content = _describe_form(TABLE_FIELDS["cluster"])
    return {"parameters": _describe_parameters("cluster", options), "requestBody": {"content": content}}


def describe_stream() -> dict[str, Any]:
    """Return the ``openapi_extra`` of the route that opens a stream."""
    parameters = _describe_parameters("stream", ["format", "name", "tag"])
    return {"parameters": parameters, "requestBody": {"content": _describe_form(TABLE_FIELDS["stream"])}}


def _describe_form(fields: list[str]) -> dict[str, Any]:
    properties = dict.fromkeys(fields, _FILE_SCHEMA)
    return {"multipart/form-data": {"schema": {"type": "object", "properties": properties}}}


def _describe_parameters(kind: Kind, options: list[str]) -> list[dict[str, Any]]:
    schemas: dict[str, dict[str, Any]] = {
        name: {"type": "string", "description": OPTION_DESCRIPTIONS[name]} for name in options
    }
    if kind != "resolve":
        schemas["detector"] = {"type": "string", "enum": list(DETECTORS)}
    for model in SETTINGS_MODELS[kind]:
        for name, schema in model.model_json_schema()["properties"].items():
            if name not in TABLE_FIELDS[kind]:
                # Defaults differ between detectors, and a query encodes a mapping as text.
                is_mapping = schema.get("type") == "object" or "$ref" in str(schema)
                query_schema = {"type": "string"} if is_mapping else schema
                schemas.setdefault(name, {key: query_schema[key] for key in query_schema if key != "default"})
                schemas[name].setdefault("description", schema.get("description", ""))
    parameters = [
        {"name": name, "in": "query", "description": schema.pop("description", ""), "schema": schema}
        for name, schema in schemas.items()
    ]
    return [*parameters, _IDEMPOTENCY_KEY]
