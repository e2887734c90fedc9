"""Column roles, and the error that asks the caller to assign them."""

import json
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote

from pydantic import BaseModel

from hitmill.schemas.errors import InputError

RequiredType = Literal["integer", "number"]
Interface = Literal["python", "command", "http"]
MAX_LISTED_COLUMNS = 30
IGNORE = "ignore"
"""The key of the setting ``columns`` that lists columns with no role."""


@dataclass(frozen=True)
class ColumnSpec:
    """One role that an input column can have. A detector lists its roles in ``DetectorSpec.columns``."""

    required_type: RequiredType
    aliases: tuple[str, ...]
    """The usual column names in order of preference, in lower case and without punctuation."""
    is_required: bool = False
    is_id: bool = False
    """The column separates hits, as ``event`` does. It may be text, or be joined from several columns."""
    is_time: bool = False
    """The column's name may state a unit, which is converted for a detector whose times are in ns."""
    allows_missing: bool = False
    """The column is float64, with NaN for a missing value."""


EVENT_COLUMN = ColumnSpec(
    "integer",
    ("event", "eventnumber", "eventid", "eventnr", "eventno", "eventnum", "evt", "evtid", "evtnum", "ievent"),
    is_id=True,
)


class InputColumn(BaseModel):
    """A column of the input."""

    name: str
    type: str
    role: str | None = None
    is_known: bool = False
    """The column has a role, is a saved row index, or belongs to a known layout."""


class ColumnMappingDetails(BaseModel):
    """Everything that a caller needs to write the ``columns`` setting."""

    problem: str
    columns: list[InputColumn]
    roles: list[str]
    """All roles of the detector."""
    open_roles: list[str]
    """The roles that ``columns`` must assign, or set to None."""
    required_roles: list[str]
    """The roles that cannot be set to None."""
    overrides: dict[str, str | list[str] | None]
    """The ``columns`` setting of the failed call."""


class ColumnMappingError(InputError):
    """The input's columns are ambiguous until the ``columns`` setting assigns ``details.open_roles``."""

    def __init__(self, details: ColumnMappingDetails) -> None:
        super().__init__(details)
        self.details = details

    def __str__(self) -> str:
        return self.format_message("python")

    def format_message(self, interface: Interface) -> str:
        """Return the message, with a ``columns`` value in the syntax of ``interface``.

        The value has the placeholder NAME for each open role. It never proposes a column.
        """
        details = self.details
        unknown = [(column.name, column.type) for column in details.columns if not column.is_known]
        listing = f" Unrecognised columns: {format_columns(unknown)}." if unknown else ""
        overrides = {
            role: names for role, names in details.overrides.items() if role not in details.open_roles
        }
        optional = [role for role in details.open_roles if role not in details.required_roles]
        if interface == "python":
            pairs = [f'"{role}": {json.dumps(names) if names else None}' for role, names in overrides.items()]
            pairs += [f'"{role}": NAME' for role in details.open_roles]
            setting, absent = f"columns={{{', '.join(pairs)}}}", "None"
        else:
            pairs = [f"{role}={_join_names(names)}" for role, names in overrides.items()]
            value = ",".join([*pairs, *(f"{role}=NAME" for role in details.open_roles)])
            setting = (
                f"--columns {shlex.quote(value)}"
                if interface == "command"
                else f"columns={quote(value, '=,')}"
            )
            absent = "nothing"
        remedy = f"Pass `{setting}`, where NAME is a column's name"
        if optional:
            remedy += f", or {absent} for a role that the input lacks ({', '.join(optional)})"
        return f"{details.problem}{listing} {remedy}."


def format_columns(columns: Iterable[tuple[str, str]]) -> str:
    """Format ``(name, type)`` pairs for a message. Control characters in names are escaped."""
    entries = [f"{name[:40]!r} ({escape_text(type_name[:60])})" for name, type_name in columns]
    return ", ".join(entries[:MAX_LISTED_COLUMNS]) + (", ..." if len(entries) > MAX_LISTED_COLUMNS else "")


def escape_text(text: str) -> str:
    """Return ``text`` with non-printable characters, such as terminal escapes, as backslash sequences."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _join_names(names: str | list[str] | None) -> str:
    return escape_text("+".join(names) if isinstance(names, list) else names or "")
