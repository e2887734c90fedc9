"""Assembles the Lua script of each operation from the files in ``lua/``."""

import re
from functools import cache
from hashlib import sha1
from importlib.resources import files
from typing import NamedTuple

from hitmill.store.celery_app import create_message_template
from hitmill.store.records import FORMAT_VERSION

SOURCE_FILES = ("common", "migration", "jobs", "leases", "streams")
_DEFINITION = re.compile(r"^(?=local |function |operations\.)", re.MULTILINE)
_DEFINED_NAME = re.compile(r"(?:local )?(?:function )?([\w.]+)")
_NAME = re.compile(r"(?:operations\.)?\w+")


class Script(NamedTuple):
    """A Lua script, and the name under which Redis caches it."""

    source: str
    sha: str


@cache
def build_script(operation: str) -> Script:
    """Return the script that runs the function ``operations.OPERATION``, with only the definitions it uses.

    Redis executes every definition in each call. With all of them, a small job costs it a tenth more.
    """
    definitions, main = _load_definitions(), _read_source("main").replace("OPERATION", operation)
    used_names, pending_sources = set[str](), [main]
    while pending_sources:
        new_names = definitions.keys() & set(_NAME.findall(pending_sources.pop())) - used_names
        used_names |= new_names
        pending_sources += [definitions[name] for name in new_names]
    used_definitions = (definition for name, definition in definitions.items() if name in used_names)
    source = "".join(["local operations = {}\n", *used_definitions, main])
    return Script(source, sha1(source.encode(), usedforsecurity=False).hexdigest())


@cache
def _load_definitions() -> dict[str, str]:
    """Return the source of each top-level statement, by the one name that it defines."""
    message = re.sub(r"@([A-Z]+)@", r"]=] .. \1 .. [=[", create_message_template())
    source = (
        f"local FORMAT_VERSION = {FORMAT_VERSION}\n"
        f"local function fill_message_template(ID, QUEUE, SEQUENCE) return [=[{message}]=] end\n"
    )
    definitions: dict[str, str] = {}
    for definition in _DEFINITION.split(source + "".join(map(_read_source, SOURCE_FILES)))[1:]:
        name = _DEFINED_NAME.findall(definition)[0]
        assert name not in definitions, f"Two Lua statements define {name}."
        definitions[name] = definition
    return definitions


def _read_source(name: str) -> str:
    """The comments are removed, so that a name in one does not count as used."""
    source = files("hitmill.store").joinpath("lua", f"{name}.lua").read_text()
    return re.sub(r"(^| )-- .*", "", source, flags=re.MULTILINE)
