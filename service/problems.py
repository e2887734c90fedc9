"""JSON responses, and errors as RFC 9457 problem details."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from hitmill.schemas.errors import HitmillError, InputError
from hitmill.schemas.jobs import Problem
from hitmill.store.errors import BlobNotFoundError, CapacityError

MEDIA_TYPE = "application/problem+json"
DOCUMENTED_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"description": text, "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
    for status, text in [
        ("4XX", "The request is invalid or, with 429, the service is full: retry after Retry-After seconds."),
        ("503", "Redis or the blob store is unavailable. Retry after Retry-After seconds."),
    ]
}

log = logging.getLogger(__name__)


def create_json_response(model: BaseModel, status: int = 200) -> Response:
    """Return ``model`` as JSON, without the second validation that FastAPI's ``response_model`` runs."""
    return Response(model.model_dump_json(), status, media_type="application/json")


def create_problem_response(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    """Return an error response with the HTTP ``status`` and the message ``detail``."""
    detail = detail.encode(errors="backslashreplace").decode()
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail)
    return Response(body.model_dump_json(), status, headers, MEDIA_TYPE)


def register_error_handlers(app: FastAPI) -> None:
    """Make ``app`` respond to every exception with problem details."""
    for error_type in (HTTPException, RequestValidationError, HitmillError, Exception):
        app.add_exception_handler(error_type, _handle_error)


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            return create_problem_response(error.status_code, error.detail, error.headers)
        case RequestValidationError():
            return create_problem_response(422, "; ".join(map(_format_validation_error, error.errors())))
        case InputError():
            return create_problem_response(422, str(error))
        case BlobNotFoundError():
            return create_problem_response(404, str(error))
        case CapacityError():
            return create_problem_response(429, str(error), {"Retry-After": "2"})
        case HitmillError():
            log.warning("%s", error, extra={"action": "refuse"})
            return create_problem_response(503, str(error), {"Retry-After": "1"})
    return create_problem_response(500, "Internal error. The service's log has the details.")


def _format_validation_error(error: Mapping[str, Any]) -> str:
    reason = "unknown parameter" if error["type"] == "extra_forbidden" else error["msg"]
    return f"{error['loc'][-1]}: {reason}"
