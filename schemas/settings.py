"""The registry of detectors, and the validation of their settings for every interface."""

import weakref
from collections.abc import Callable, Hashable, Mapping
from difflib import get_close_matches
from functools import partial, wraps
from typing import Any

from pydantic import BaseModel, ValidationError

from hitmill.schemas.columns import escape_text
from hitmill.schemas.errors import InputError
from hitmill.schemas.pixel import CmsSettings, PixelSettings, Timepix3Settings
from hitmill.schemas.reading import get_table_settings
from hitmill.schemas.reconstruction import Stage, TimeWalk
from hitmill.schemas.tpc import TpcSettings

Settings = PixelSettings | CmsSettings | Timepix3Settings | TpcSettings
DETECTORS: dict[str, type[Settings]] = {
    "pixel": PixelSettings,
    "cms-phase1": CmsSettings,
    "timepix3": Timepix3Settings,
    "alice-tpc": TpcSettings,
}
TABLE_SETTINGS = {name for model in DETECTORS.values() for name in get_table_settings(model)}
"""The settings of any detector whose value is a table."""
NESTED_SETTINGS = ("stages", "time_walk")
SCALAR_TYPES = {bool, int, float, str, type(None)}
MAX_CACHED_SETTINGS = 64
MAX_SETTING_DEPTH = 3
"""That of the ``time_walk`` of a stage."""

_parsed_settings: dict[tuple[str, tuple[Any, ...] | None], Settings] = {}
_cached_values: dict[int, tuple[dict[Any, Any], Any]] = {}
"""By the id of a settings instance: its values, and the weak reference that removes this entry."""


def parse_settings(raw_settings: Mapping[str, Any], default_detector: str = "pixel") -> Settings:
    """Return the validated settings of the detector that ``raw_settings`` names, or of ``default_detector``.

    Values may be text, as in a query string.

    Raises:
        InputError: The detector is unknown, or a setting is unknown or invalid.
    """
    key = _create_key(raw_settings) if raw_settings else ()
    if (settings := _parsed_settings.get((default_detector, key))) is not None:
        return settings
    names = TABLE_SETTINGS.intersection(raw_settings) if key is None else ()
    if tables := {name: raw_settings[name] for name in names if type(raw_settings[name]) not in SCALAR_TYPES}:
        settings = parse_settings({**raw_settings, **dict.fromkeys(tables, True)}, default_detector)
        return share_cached_values(settings, settings.model_copy(update=tables), None)
    detector = raw_settings.get("detector") or default_detector
    if not isinstance(detector, str) or detector not in DETECTORS:
        raise InputError(f"unknown detector {detector!r}; choose from {', '.join(DETECTORS)}")
    fields = {**raw_settings, "detector": detector}
    settings = validate_model(DETECTORS[detector], fields, f"detector {detector}")
    if key is not None:
        if len(_parsed_settings) >= MAX_CACHED_SETTINGS:
            _parsed_settings.clear()
        _parsed_settings[default_detector, key] = settings
    return settings


def _create_key(value: Any, depth: int = 0) -> tuple[Any, ...] | None:
    """Return the content and types of nested settings, or None if they hold a table in memory."""
    is_mapping = depth == 0 or type(value) is dict
    if depth > MAX_SETTING_DEPTH or not (is_mapping or type(value) in (list, tuple)):
        return None
    key: list[Any] = [type(value)]
    for name, item in value.items() if is_mapping else enumerate(value):
        if type(item) in SCALAR_TYPES:
            key += name, type(item), item
        elif name not in TABLE_SETTINGS and (nested := _create_key(item, depth + 1)):
            key += name, nested
        else:
            return None
    return tuple(key)


def cache_per_settings[Model: BaseModel, Value](
    compute: Callable[[Model], Value],
) -> Callable[[Model], Value]:
    """Cache ``compute(settings)`` by the instance, which ``parse_settings`` reuses for equal settings.

    Hashing the settings would cost as much as ``compute``. The result must not refer to the instance, and of
    a table setting it may depend only on whether that is None.
    """

    @wraps(compute)
    def get_value(settings: Model) -> Value:
        try:
            value: Value = _cached_values[id(settings)][0][compute]
        except KeyError:
            value = _get_cached_values(settings)[compute] = compute(settings)
        return value

    return get_value


def share_cached_values[Model: BaseModel](original: Model, copy: Model, change: Hashable) -> Model:
    """Return ``copy``, which now shares its cached values with earlier copies with the same ``change``."""
    if copy is not original:
        _get_cached_values(copy, _get_cached_values(original).setdefault(("copy", change), {}))
    return copy


def _get_cached_values(settings: BaseModel, initial: dict[Any, Any] | None = None) -> dict[Any, Any]:
    if (key := id(settings)) not in _cached_values:
        values = {} if initial is None else initial
        _cached_values[key] = values, weakref.ref(settings, partial(_cached_values.pop, key))
    return _cached_values[key][0]


def validate_model[Model: BaseModel](
    model: type[Model], raw_settings: Mapping[str, Any], subject: str
) -> Model:
    """Return ``raw_settings`` as an instance of ``model``.

    Raises:
        InputError: It names each unknown or invalid setting. ``subject`` says whose settings they are.
    """
    try:
        return model.model_validate(raw_settings)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in error.errors():
            name = str(problem["loc"][0]) if problem["loc"] else ""
            if problem["type"] == "extra_forbidden" and len(problem["loc"]) == 1:
                known = get_close_matches(name, model.model_fields, 1) or model.model_fields
                text = f"{subject} has no setting {name!r}; it has {', '.join(known)}"
            else:
                reason = problem["msg"].removeprefix("Value error, ")
                if name in NESTED_SETTINGS:
                    text = _describe_nested_problem(problem, reason)
                else:
                    text = f"setting {name}={problem['input']!r:.80}: {reason}" if name else reason
            problems.setdefault(name, text)
        raise InputError("; ".join(problems.values())) from None


def _describe_nested_problem(problem: Mapping[str, Any], reason: str) -> str:
    """Name the field inside a setting, as in ``stages[0].radius``."""
    location = problem["loc"]
    parts = [part for part in location if isinstance(part, int) or part not in ("int", "float")]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{escape_text(part[:40])}" for part in parts)[
        1:
    ]
    if problem["type"] == "missing":
        return f"setting {path} is required"
    if problem["type"] == "extra_forbidden":
        model = TimeWalk if location[-2] == "time_walk" else Stage
        return f"setting {path} does not exist; choose from {', '.join(model.model_fields)}"
    return f"setting {path}={problem['input']!r:.80}: {reason}"
