"""The routes from which the dashboard builds its forms."""

from functools import cache
from pkgutil import resolve_name
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Response

from hitmill.schemas.formats import FORMATS
from hitmill.schemas.reading import RawSettings
from hitmill.schemas.settings import DETECTORS

FORMAT_FIELDS = ("name", "extensions", "default_detector", "is_streamable")

router = APIRouter(tags=["dashboard"])


@router.get("/v1/settings")
def get_settings_schemas() -> dict[str, Any]:
    """The JSON Schemas of the `detectors`, their `outputs`, the `reading` settings, and the `formats`."""
    return {
        "detectors": {name: model.model_json_schema() for name, model in DETECTORS.items()},
        "outputs": {name: model.spec.outputs for name, model in DETECTORS.items()},
        "reading": list(RawSettings.model_fields),
        "formats": [{field: getattr(entry, field) for field in FORMAT_FIELDS} for entry in FORMATS.values()],
    }


@router.get(
    "/v1/example", response_class=Response, responses={200: {"content": {"application/octet-stream": {}}}}
)
def get_example(
    detector: Annotated[str, Query(json_schema_extra={"enum": [*DETECTORS]})] = "timepix3",
) -> Response:
    """A small simulated file of the detector, to submit as a first job. 422 if it has no example."""
    examples = {name: model.spec.example for name, model in DETECTORS.items() if model.spec.example}
    if detector not in examples:
        raise HTTPException(422, f"No example for detector={detector!r:.40}. Use {', '.join(examples)}.")
    file_name, content = _simulate_example(examples[detector])
    headers = {"Content-Disposition": f'attachment; filename="{file_name}"'}
    return Response(content, headers=headers, media_type="application/octet-stream")


@cache
def _simulate_example(function_name: str) -> tuple[str, bytes]:
    example: tuple[str, bytes] = resolve_name(function_name)()
    return example
