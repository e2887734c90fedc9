"""Generates a command's options from the settings models."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from pydantic import BaseModel

from hitmill.cli.options import OptionDecorator, combine_options
from hitmill.schemas.reading import get_table_settings


def add_setting_options(*models: type[BaseModel], only: Iterable[str] | None = None) -> OptionDecorator:
    """Return a decorator that adds one option for each setting of ``models``, or for those in ``only``.

    The command passes the values that it receives to ``get_settings``.
    """
    names = dict.fromkeys(name for model in models for name in model.model_fields)
    ordered_names = sorted(names if only is None else only, key=lambda name: name != "detector")
    return combine_options(*(_create_option(name, models) for name in ordered_names))


def get_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that are on the command line. The models validate them and supply the defaults."""
    return {name: value for name, value in options.items() if value is not None}


def _create_option(name: str, models: tuple[type[BaseModel], ...]) -> OptionDecorator:
    owners = [model for model in models if name in model.model_fields]
    field, flag = owners[0].model_fields[name], "--" + name.replace("_", "-")
    if name == "detector":
        return click.option(flag, metavar="NAME", help=f"One of {', '.join(map(_get_detector, models))}.")
    help_text = " ".join(filter(None, [field.description, _format_defaults(name, owners)]))
    if len(owners) < len(models):
        help_text += f" For {', '.join(map(_get_detector, owners))}."
    if field.annotation is bool:
        return click.option(f"{flag}/--no-{flag[2:]}", default=None, help=help_text)
    if name in get_table_settings(owners[0]):
        return click.option(flag, metavar="FILE", help=help_text, callback=_parse_table)
    if name == "columns":
        return click.option(
            flag, metavar="ROLE=NAME,...", multiple=True, help=help_text, callback=_join_values
        )
    return click.option(flag, metavar="VALUE", help=help_text)


def _get_detector(model: type[BaseModel]) -> str:
    return str(model.model_fields["detector"].default)


def _format_defaults(name: str, owners: list[type[BaseModel]]) -> str:
    first, *others = (model.model_fields[name].get_default(call_default_factory=True) for model in owners)
    defaults = [] if first is None or first is False or first == {} else [str(first)]
    defaults += [
        f"{default} for {_get_detector(model)}"
        for default, model in zip(others, owners[1:], strict=True)
        if default != first
    ]
    return f"Default: {'; '.join(defaults)}." if defaults else ""


def _parse_table(ctx: click.Context, option: click.Parameter, value: str | None) -> Any:
    """Parse a path, a JSON list such as ``[[3, 4], [3, 5]]``, or files and numbers as in ``a=a.txt,b=2``."""
    if not value or os.path.exists(value):  # noqa: PTH110
        return value and Path(value)
    if value.startswith("["):
        try:
            return json.loads(value)
        except ValueError as error:
            raise click.BadParameter(f"it is neither a file nor JSON ({error})") from None
    if re.match(r"\w+=", value):
        pairs = [pair.split("=", 1) for pair in re.split(r",\s*(?=\w+=)", value)]
        entries = {name: _parse_number_or_path(text) for name, text in pairs}
        if len(entries) < len(pairs):
            raise click.BadParameter("it names a constant twice")
        return entries
    return Path(value)


def _parse_number_or_path(text: str) -> float | Path:
    with suppress(ValueError):
        return Path(text) if Path(text).exists() else float(text)
    return Path(text)


def _join_values(ctx: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    return ",".join(values) or None
