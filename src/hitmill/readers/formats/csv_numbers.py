"""Decimal commas and thousands separators in text tables."""

from collections.abc import Mapping

import pyarrow.compute as pc

from hitmill.arrays import ArrowColumn, ColumnLocation

_GROUP_SPACE = r"\x{A0}\x{202F}"
"""No-break spaces, which can only be thousands separators."""


def detect_decimal_mark(columns: Mapping[str, ArrowColumn], delimiter: str, first_row: int) -> str | None:
    """Return the decimal mark that the string ``columns`` show, or None if they have none.

    Semicolons imply decimal commas, and other delimiters points. The other mark may be a thousands
    separator, so it is accepted only if some cell rules that out.

    Raises:
        InputError: A mark may be either. The row in the message is offset by ``first_row``.
    """
    usual, other = ",." if delimiter == ";" else ".,"
    exponent = r"[eE][+-]?\d+"
    patterns = {
        usual: rf"^\s*[+-]?[\d{other}{_GROUP_SPACE}]*[{usual}]\d+({exponent})?\s*$",
        other: rf"^\s*[+-]?((0?|\d{{4,}}|\d+([{_GROUP_SPACE}]\d{{3}})+)[{other}]\d+"
        rf"|\d+[{other}](\d\d?|\d{{4,}}|\d+{exponent}))\s*$",
    }
    for sample in ([text[:1000] for text in columns.values()], columns.values()):
        for mark, pattern in patterns.items():
            if any(_find_first_match(text, pattern) >= 0 for text in sample):
                return mark
    for name, text in columns.items():
        if (row := _find_first_match(text, _make_thousands_pattern(other))) >= 0:
            problem = (
                f"in {text[row].as_py()!r:.60}, {other!r} may be the decimal mark or a thousands separator"
            )
            ColumnLocation(name, first_row).raise_error(
                row, problem, "give the mark in the setting `decimal`"
            )
    return None


def normalize_decimals(text: ArrowColumn, mark: str) -> ArrowColumn:
    """Remove the thousands separators from ``text``, and replace its decimal ``mark`` with a point."""
    other = "," if mark == "." else "."
    if pc.string_is_ascii(text).combine_chunks().false_count:
        text = pc.replace_substring_regex(text, rf"[{_GROUP_SPACE}](\d{{3}})", r"\1")
    if pc.any(pc.match_substring(text, other)).as_py():
        is_grouped = pc.match_substring_regex(text, _make_thousands_pattern(other))
        text = pc.if_else(is_grouped, pc.replace_substring(text, other, ""), text)
    return text if mark == "." else pc.replace_substring(text, ",", ".")


def _make_thousands_pattern(separator: str) -> str:
    return rf"^\s*[+-]?[1-9]\d{{0,2}}([{separator}]\d{{3}})+([^{separator}\d]\d*)?\s*$"


def _find_first_match(text: ArrowColumn, pattern: str) -> int:
    rows = pc.indices_nonzero(pc.match_substring_regex(text, pattern)) if len(text) else []
    return int(rows[0].as_py()) if len(rows) else -1
