"""Assigns roles to an input's columns, and lists the unknown columns whose values must be checked."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache
from typing import NamedTuple

from hitmill.arrays import ColumnLocation
from hitmill.readers.files import Purpose
from hitmill.readers.layouts import LAYOUTS, Layout
from hitmill.readers.source import Field, Fields, has_default_names
from hitmill.readers.time_units import COARSE_STEP_NS, parse_time_unit, split_unit
from hitmill.schemas.columns import (
    IGNORE,
    ColumnMappingDetails,
    ColumnMappingError,
    ColumnSpec,
    InputColumn,
    escape_text,
    format_columns,
)
from hitmill.schemas.errors import InputError
from hitmill.schemas.settings import Settings

Overrides = Mapping[str, str | tuple[str, ...] | None]
"""The setting ``columns``."""

# The names that pandas, polars and R give to a saved row index.
_ROW_INDEX = re.compile(r"|index|unnamed\d+|indexlevel\d+|rownr")
# Beside a module or event column, a column with such a name may distinguish two that share a number.
_QUALIFIER_NAMES = {
    "module": re.compile(
        r"plane|chip|layer|sensor|module|detector|volume|ladder|stave|station|wafer"
        r"|^(dut|roc|det|dis[ck]|asic|side|sector|board|fe|frontend)(id|nr|no|num|number|index)?$"
    ),
    "event": re.compile(r"^run(number|id|nr|no|num)?$"),
}
MAX_NAME_LENGTH = 200
"""Only this many characters of a name are compared or reported."""
MAX_REPORTED_COLUMNS = 1000
_OPAQUE_KINDS = ("array", "other")
FRAMES_HINT = 'If the file holds frames (matrices of pixel values), set format="frames".'


class MappingRequest(NamedTuple):
    """The settings that a column mapping depends on, as a cache key."""

    settings_model: type[Settings]
    overrides: tuple[tuple[str, str | tuple[str, ...] | None], ...]
    purpose: Purpose
    needed_roles: tuple[tuple[str, str], ...]
    """See ``ReadSettings.get_needed_roles``."""
    float_roles: tuple[str, ...] = ()
    """See ``ReadSettings.float_roles``."""


class ColumnMapping:
    """The roles of a table's columns. Instances are cached by ``map_columns`` and must not be changed.

    Attributes:
        parts: For each role, the input columns that make it. ``y`` has none for strips.
        names: For each role, the input's names as messages show them.
        plain_columns: The arguments of ``to_array`` for each role that is one numeric column.
        direct_columns: The same with each role and column index, if the table needs no other conversion and
            no check by value. Otherwise it is empty.
        units: For each time role, the unit that the input states, unless it is converted.
        scales_ns: For each time role that is converted, the nanoseconds in its unit.
        layout: See ``Hits.layout``.
        fine_time: The column that refines the time, see ``Layout.fine_time``.
        candidates: Unknown columns that could fill an open role, so must have one value in each event.
        qualifiers: Unknown columns that must have one value in each module or event, with that role.
        restart_columns: Unknown columns that may show that the event numbers start again.
        float_names: The candidates and qualifiers whose values decide whether they are whole numbers.
        read_names: All columns to read.
        measures: The name and unit of ``time`` and ``charge``, which the files of a run must share.

    Raises:
        InputError: The names and types alone show that the columns are missing or ambiguous.
    """

    def __init__(self, fields: Fields, request: MappingRequest) -> None:
        detector = request.settings_model.spec
        self.fields, self.specs, self.overrides = fields, detector.columns, dict(request.overrides)
        self._assigned, layouts = self._assign_with_layouts()
        assigned = self._assigned
        self.layout = _find_charge_layout(assigned["charge"][0], layouts) if "charge" in assigned else None
        self.is_jagged = any(field.is_jagged for parts in assigned.values() for field in parts)
        self.has_events = "event" in assigned or self.is_jagged
        self.is_single_event = not self.has_events and any(layout.is_single_event for layout in layouts)
        self.open_roles = self._find_open_roles(request.purpose)
        self._unknown = self._find_unknown_fields(layouts)
        self._plan_checks(request.purpose)
        self._check_roles(request)

        unread = self._find_unread_roles(request)
        used = {role: assigned[role] for role in self.specs if role in assigned and role not in unread}
        self.parts = {role: tuple(field.name for field in parts) for role, parts in used.items()}
        self.names = {role: escape_text("+".join(names)) for role, names in self.parts.items() if names}
        text_roles = {
            role for role in used if self.specs[role].is_id and any(f.kind != "integer" for f in used[role])
        }
        self.plain_columns = {
            role: (
                names[0],
                "number" if role in request.float_roles else self.specs[role].required_type,
                ColumnLocation(names[0]),
            )
            for role, names in self.parts.items()
            if len(names) == 1 and role not in text_roles and not self.specs[role].allows_missing
        }
        self.measures = {
            role: _describe_measure(used[role][0]) for role in ("time", "charge") if role in used
        }
        self._plan_time_conversion(used, layouts, detector.time_unit == "ns")
        used_names = [name for names in self.parts.values() for name in names]
        used_names += [self.fine_time] if self.fine_time else []
        self.read_names = tuple(dict.fromkeys([*used_names, *self.candidates, *self.qualifiers]))
        self.unused_columns = [escape_text(f.name) for f in fields if f.name and f.name not in used_names]
        is_plain = self.plain_columns.keys() == self.parts.keys() and not (
            self.is_jagged or self.is_single_event
        )
        is_direct = is_plain and not (self.has_checks or self.units or self.scales_ns)
        indices = {field.name: index for index, field in enumerate(fields)}
        self.direct_columns = [
            (role, indices[name], required_type, location)
            for role, (name, required_type, location) in self.plain_columns.items()
            if is_direct
        ]

    def create_error(
        self, problem: str, roles: Iterable[str] = (), needed_role: str = ""
    ) -> ColumnMappingError:
        """Create the error that lists ``roles`` and every open role that an unknown column could fill.

        ``needed_role`` cannot be set to None, because a setting depends on it.
        """
        roles = {*roles, *(role for field in self._unknown for role in self.get_fillable_roles(field))}
        role_by_name = {field.name: role for role, parts in self._assigned.items() for field in parts}
        unknown_names = {field.name for field in self._unknown}
        columns = [
            InputColumn(
                name=field.name[:MAX_NAME_LENGTH],
                type=(field.type_name or field.kind)[:MAX_NAME_LENGTH],
                role=role_by_name.get(field.name),
                is_known=field.name not in unknown_names,
            )
            for field in self.fields[:MAX_REPORTED_COLUMNS]
        ]
        details = ColumnMappingDetails(
            problem=problem,
            columns=columns,
            roles=list(self.specs),
            open_roles=[role for role in self.specs if role in roles],
            required_roles=[
                role for role, spec in self.specs.items() if spec.is_required or role == needed_role
            ],
            overrides={
                role: list(names) if isinstance(names, tuple) else names
                for role, names in self.overrides.items()
            },
        )
        return ColumnMappingError(details)

    def create_candidate_error(self, name: str, reason: str) -> ColumnMappingError:
        """Create the error for the unknown column ``name``, which could fill an open role."""
        roles = dict.fromkeys(role for field in self._unknown for role in self.get_fillable_roles(field))
        return self.create_error(
            f"No column found for {_format_roles(role for role in self.specs if role in roles)}, and "
            f"{name!r:.60} {reason}: "
            "if it has such a role and is ignored, distinct hits would be merged or lose their charge."
        )

    def get_fillable_roles(self, field: Field) -> list[str]:
        """Return the open roles that the unknown column ``field`` could fill, judged by its type."""
        if self.is_jagged and not field.is_jagged and "event" not in self._assigned:
            return []  # Each entry is an event, so the column has one value in each.
        roles = self.open_roles
        if self._is_alias(field) or not self._has_hit_length(field):
            roles = [role for role in roles if role == "event" and field.kind in ("integer", "float")]
        return [role for role in roles if _could_fill(field, self.specs[role])]

    def _assign_with_layouts(self) -> tuple[dict[str, Fields], list[Layout]]:
        present = _group_by_name(self.fields).keys()
        layouts = [layout for layout in LAYOUTS if present >= set(layout.required.split())]
        specs = dict(self.specs)
        for role, name in (pair for layout in layouts for pair in layout.roles if pair[0] in specs):
            specs[role] = replace(specs[role], aliases=(name, *specs[role].aliases))
        assigned = assign_columns(self.fields, specs, self.overrides)
        if "time" not in assigned:
            assigned.pop("tof", None)
        assigned_names = {normalize_name(field.name) for parts in assigned.values() for field in parts}
        has_module = "module" in assigned or "module" in self.overrides
        return assigned, [
            layout
            for layout in layouts
            if not layout.is_single_event or (has_module and assigned_names >= set(layout.required.split()))
        ]

    def _find_open_roles(self, purpose: Purpose) -> list[str]:
        settled = {*self._assigned, *self.overrides, "tof"}
        if self.has_events:
            settled.add("event")
        if self.has_events or self.is_single_event:
            settled.add("time")
        if purpose == "count":
            settled |= {"event", "time", "charge"}
        return [role for role in self.specs if role not in settled]

    def _find_unknown_fields(self, layouts: list[Layout]) -> list[Field]:
        """Return the columns with no role, layout or override. An unused alias counts only for ``event``."""
        known = {name for layout in layouts for name in f"{layout.required} {layout.optional}".split()}
        known.update(name for role in self.overrides if role != IGNORE for name in self.specs[role].aliases)
        used = {field for parts in self._assigned.values() for field in parts}
        return [
            field
            for field in self.fields
            if field not in used
            and normalize_name(field.name) not in known
            and not is_row_index(field)
            and (not self._is_alias(field) or "event" in self.open_roles)
        ]

    def _is_alias(self, field: Field) -> bool:
        """Return whether ``field`` is a second column for an assigned role, as ``tot`` beside ``charge``."""
        name = normalize_name(field.name)
        return any(
            name in spec.aliases
            for role, spec in self.specs.items()
            if role in self._assigned and not spec.is_id
        )

    def _has_hit_length(self, field: Field) -> bool:
        return all(field.length_group == parts[0].length_group for parts in self._assigned.values() if parts)

    def _is_comparable(self, field: Field) -> bool:
        is_per_hit = self._has_hit_length(field) and field.is_jagged <= self.is_jagged
        return is_per_hit and field.kind not in _OPAQUE_KINDS

    def _plan_checks(self, purpose: Purpose) -> None:
        comparable = [field for field in self._unknown if self._is_comparable(field)]
        id_roles = ["module"] if purpose == "count" else ["module", "event"]
        self.qualifiers = {
            field.name: role
            for role in id_roles
            if role in self._assigned and (role == "event" or role not in self.overrides)
            for field in comparable
            if _could_fill(field, self.specs[role])
            and _QUALIFIER_NAMES[role].search(normalize_name(field.name))
        }
        others = [field for field in comparable if field.name not in self.qualifiers]
        self.candidates = {field.name: roles for field in others if (roles := self.get_fillable_roles(field))}
        has_restart_check = "event" in self._assigned and "event" in id_roles
        self.restart_columns = tuple(field.name for field in others if has_restart_check)
        checked = {*self.candidates, *self.qualifiers}
        self.float_names = tuple(f.name for f in comparable if f.kind == "float" and f.name in checked)
        self.has_event_checks = bool(
            self.candidates or self.restart_columns or "event" in self.qualifiers.values()
        )
        self.has_checks = self.has_event_checks or bool(self.qualifiers)

    def _check_roles(self, request: MappingRequest) -> None:
        assigned = self._assigned
        if missing := [
            role for role, spec in self.specs.items() if spec.is_required and role not in assigned
        ]:
            problem = f"No column found for {_format_roles(missing)}."
            if has_default_names(self.fields):
                problem += f" The input has no header, so its columns are named by position. {FRAMES_HINT}"
            raise self.create_error(problem, missing)
        for role, setting in request.needed_roles:
            if role not in assigned:
                problem = f"The setting `{setting}` needs a `{role}` column, and none was found."
                raise self.create_error(problem, [role], needed_role=role)
        ignores_time = request.purpose == "cluster" and "time" in self._find_unread_roles(request)
        if ignores_time and "time" in assigned and not (self.has_events or self.is_single_event):
            raise self.create_error(
                f"The hits have a time ({assigned['time'][0].name!r:.60}) and no `event` column, so "
                "ignoring the time would merge the whole run. Set `time_window`, or assign the columns.",
                [role for role in ("event", "time") if role not in self.overrides or role == "time"],
            )
        for field in (field for parts in assigned.values() for field in parts if field.kind == "array"):
            raise InputError(f"column {field.name!r:.60} is {field.type_name}; give one number per row")
        for field in self._unknown:
            if not self._is_comparable(field) and self.get_fillable_roles(field):
                raise self.create_candidate_error(field.name, "cannot be read as one value per hit")

    def _find_unread_roles(self, request: MappingRequest) -> set[str]:
        if request.purpose == "count":
            return {"time", "tof", "charge"} | (set() if self.candidates else {"event"})
        is_time_needed = "time" in dict(request.needed_roles) or request.purpose == "read"
        return set() if is_time_needed or self.specs.get("time", _OPTIONAL).is_required else {"time", "tof"}

    def _plan_time_conversion(self, used: dict[str, Fields], layouts: list[Layout], is_ns: bool) -> None:
        times = {role: parts[0] for role, parts in used.items() if self.specs[role].is_time}
        self.units = {role: unit for role, f in times.items() if (unit := f.unit or split_unit(f.name)[1])}
        self.scales_ns: dict[str, float] = {}
        self.fine_time: str | None = None
        if not is_ns:
            return
        for role, unit in list(self.units.items()):
            if (unit_ns := parse_time_unit(unit)) is not None:
                self.scales_ns[role] = unit_ns
                del self.units[role]
        if "time" in times and self.scales_ns.get("time", COARSE_STEP_NS) == COARSE_STEP_NS:
            name = normalize_name(times["time"].name)
            for layout in layouts:
                fine = layout.fine_time and find_field(self.fields, [layout.fine_time])
                if fine and name in layout.required.split() and fine not in self._assigned.get(IGNORE, ()):
                    self.fine_time, self.scales_ns["time"] = fine.name, COARSE_STEP_NS
                    self.units.pop("time", None)
        self.scales_ns = {role: unit_ns for role, unit_ns in self.scales_ns.items() if unit_ns != 1}


_OPTIONAL = ColumnSpec("number", ())
map_columns = lru_cache(256)(ColumnMapping)
"""Return the ``ColumnMapping`` of ``fields`` under a ``MappingRequest``."""


@lru_cache(256)
def has_required_columns(fields: Fields, request: MappingRequest) -> bool:
    """Return whether a table has a column for each required role and each override."""
    specs = request.settings_model.spec.columns
    try:
        assigned = assign_columns(fields, specs, dict(request.overrides))
    except InputError:
        return False
    return all(role in assigned for role, spec in specs.items() if spec.is_required)


def assign_columns(
    fields: Fields, specs: Mapping[str, ColumnSpec], overrides: Overrides
) -> dict[str, Fields]:
    """Assign columns to roles: by ``overrides``, else by the aliases in ``specs``.

    Returns:
        The columns of each role that has any. ``y`` has an empty tuple if it is overridden with None.

    Raises:
        InputError: An override is invalid, or two columns have the name of an assigned one.
    """
    assigned: dict[str, Fields] = {}
    for role, names in overrides.items():
        if role not in specs and role != IGNORE:
            raise InputError(f"setting columns: {role!r:.40} is not one of {', '.join([*specs, IGNORE])}")
        if names:
            assigned[role] = tuple(_get_field(fields, name) for name in get_override_names(names))
            if len(assigned[role]) > 1 and role != IGNORE and not specs[role].is_id:
                raise InputError(f"setting columns: only event and module may join columns, not {role}")
        elif role == "y":
            assigned[role] = ()  # Strips: every hit is in row 0.
    taken = {field for parts in assigned.values() for field in parts}
    free = tuple(field for field in fields if field not in taken)
    for role, spec in specs.items():
        if role in overrides:
            continue
        field = find_field(free, spec.aliases, prefer_integers=spec.required_type == "integer")
        if not field and spec.is_time:
            stems = {normalize_name(split_unit(field.name)[0]): field for field in reversed(free)}
            field = next((stems[alias] for alias in spec.aliases if alias in stems), None)
        if field:
            assigned[role] = (field,)
    return assigned


def get_override_names(names: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Return the column names in one value of the setting ``columns``."""
    return (names,) if isinstance(names, str) else names or ()


def find_field(fields: Fields, names: Iterable[str], prefer_integers: bool = False) -> Field | None:
    """Return the field that matches the earliest of ``names`` after ``normalize_name``, or None.

    Raises:
        InputError: Several fields have exactly the matching field's name.
    """
    groups = _group_by_name(fields)
    matches = [
        field
        for name in names
        for field in sorted(groups.get(normalize_name(name), ()), key=lambda field: field.name != name)
    ]
    if not matches:
        return None
    best = min(matches, key=lambda field: prefer_integers and field.kind != "integer")
    if (count := sum(field.name == best.name for field in groups[normalize_name(best.name)])) > 1:
        raise InputError(f"{count} columns are named {best.name!r}; rename or remove all but one")
    return best


@lru_cache(1024)
def normalize_name(name: str) -> str:
    """Return ``name`` in lower case, without punctuation or a unit in brackets."""
    return re.sub(r"\[.*\]|\(.*\)|[\W_]", "", name[:MAX_NAME_LENGTH].lower())


def is_row_index(field: Field) -> bool:
    """Return whether ``field`` is named like a saved row index."""
    return bool(_ROW_INDEX.fullmatch(normalize_name(field.name)))


def format_fields(fields: Iterable[Field]) -> str:
    """Format the names and types of ``fields`` for a message."""
    return format_columns((field.name, field.type_name or field.kind) for field in fields)


@lru_cache(16)
def _group_by_name(fields: Fields) -> dict[str, list[Field]]:
    groups: dict[str, list[Field]] = {}
    for field in fields:
        groups.setdefault(normalize_name(field.name), []).append(field)
    return groups


def _get_field(fields: Fields, name: str) -> Field:
    if field := find_field(fields, [name]):
        return field
    similar = get_close_matches(name, [field.name for field in fields], 1)
    hint = f"did you mean {similar[0]!r}?" if similar else f"it has {format_fields(fields)}"
    raise InputError(f"setting columns: the input has no column {name!r:.60}; {hint}")


def _find_charge_layout(charge: Field, layouts: list[Layout]) -> str | None:
    names = (layout.name for layout in layouts if layout.charge_code == charge.name.lower())
    return next(names, charge.layout or None)


def _could_fill(field: Field, spec: ColumnSpec) -> bool:
    if field.kind == "text":
        return spec.is_id
    if field.kind == "time":
        return spec.is_time
    return field.kind != "fraction" or spec.required_type == "number"


def _format_roles(roles: Iterable[str]) -> str:
    return ", ".join(f"`{role}`" for role in roles)


def _describe_measure(field: Field) -> str:
    spelling = re.sub(r"[\W_]", "", field.name[:MAX_NAME_LENGTH].lower())
    return f"{spelling} in {field.unit}" if field.unit else spelling
