"""A position in the event display, such as ``{"event": "12", "module": "3"}``."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from hitmill.schemas.errors import InputError

POSITION_FIELDS = ("event", "module", "sector", "row", "time")
"""The fields of a position, in the order by which views are sorted."""
NUMBER_PATTERN = r"[+-]?([0-9]{1,30}\.?|[0-9]{0,30}\.[0-9]{1,30})([eE][+-]?[0-9]{1,3})?"
"""The lengths are limited so that exact arithmetic on a match stays fast."""

Position = Mapping[str, str]
"""A subset of ``POSITION_FIELDS``. The values are strings, because JavaScript would round a 64-bit id."""


def validate_position(fields: Mapping[str, Any]) -> Position:
    """Return ``fields`` with each value converted to a string.

    Raises:
        InputError: A name is not in ``POSITION_FIELDS``.
    """
    for name in fields:
        if name not in POSITION_FIELDS:
            raise InputError(f"Unknown position field {name!r:.40}. Use {', '.join(POSITION_FIELDS)}.")
    return {name: str(value).strip() for name, value in fields.items()}


def parse_number(name: str, text: str) -> Fraction:
    """Return the exact value of ``text``, which is the field ``name`` of a position.

    Raises:
        InputError: ``text`` is not a number, or is not an integer for a field other than ``time``.
    """
    if re.fullmatch(NUMBER_PATTERN, text) and (name == "time" or Fraction(text).denominator == 1):
        return Fraction(text)
    raise InputError(f"`{name}` must be {'a number' if name == 'time' else 'an integer'}, got {text!r:.40}.")


def format_position(position: Position) -> str:
    """Return ``position`` as ``event=12, module=3``."""
    return ", ".join(f"{name}={value:.60}" for name, value in position.items())
