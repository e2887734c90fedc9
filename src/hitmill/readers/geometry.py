"""The setting ``geometry``: a table, TrackML's ``detectors.csv``, or ACTS's digitization JSON."""

import json
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from hitmill.arrays import Array, ColumnLocation, to_arrow, to_floats
from hitmill.readers.auxiliary_tables import name_errors, open_table, read_whole_columns
from hitmill.readers.column_mapping import assign_columns, find_field, format_fields, is_row_index
from hitmill.readers.files import FILE_TYPES, File, ReadRequest
from hitmill.readers.hits import Hits
from hitmill.readers.normalization import Normalizer
from hitmill.readers.source import Fields, Source
from hitmill.readers.time_units import split_unit
from hitmill.schemas.columns import ColumnSpec
from hitmill.schemas.errors import InputError

LOCAL_NAMES = ("pitch_x", "pitch_y", "origin_x", "origin_y", "shift_x", "shift_y")
CENTRE_NAMES = ("centre_x", "centre_y", "centre_z")
ROTATION_NAMES = tuple(f"rot_{row}{column}" for column in "uvw" for row in "xyz")
CONSTANT_NAMES = LOCAL_NAMES + CENTRE_NAMES + ROTATION_NAMES[:6]
"""In the order of ``kernels.imaging.positions``. A local z of 0 needs no third column of the rotation."""

ALL_BITS = 2**64 - 1
ACTS_HEADER = "acts-geometry-hierarchy-map"
ACTS_LEVELS = {"volume": (56, 8), "boundary": (48, 8), "layer": (36, 12), "approach": (28, 8)}
ACTS_LEVELS |= {"sensitive": (8, 20), "extra": (0, 8)}
"""The lowest bit and the width of each field of an ACTS ``GeometryIdentifier``."""
MAX_JSON_BYTES = 2**28

_TRACKML_ID_NAMES = ("volume_id", "layer_id", "module_id")
_TRACKML_HALF_SIZES = {"origin_x": "module_maxhu", "origin_y": "module_hv"}
_ALIASES: dict[str, tuple[str, ...]] = {"pitch_x": ("pitchu",), "pitch_y": ("pitchv",)}
_ALIASES |= {f"centre_{axis}": (f"center{axis}", f"c{axis}") for axis in "xyz"}
_SPECS = {
    name: ColumnSpec("number", (name.replace("_", ""), *_ALIASES.get(name, ())))
    for name in (*LOCAL_NAMES, *CENTRE_NAMES, *ROTATION_NAMES, *_TRACKML_HALF_SIZES.values())
}

Geometry = dict[str, Any]
"""The arrays of a ``GeometryTable`` on the host, and the flag ``has_placement``."""


def read_geometry(source: Any, hits: Hits) -> Geometry:
    """Read a geometry.

    Args:
        source: A path, an upload, a table, a mapping of numbers for all modules, or ACTS's parsed JSON.
        hits: Any hits of the input. They say which columns name a module, and their text ids are extended.

    Raises:
        InputError: The geometry cannot be read, or a column or a value is invalid.
    """
    with name_errors("geometry"):
        if isinstance(source, FILE_TYPES):
            source = _read_acts_file(file := File(source)) or file
        if isinstance(source, Mapping) and ACTS_HEADER in source:
            return _convert_acts_map(source)
        request = ReadRequest(lambda fields: "pitch_x" in assign_columns(fields, _SPECS, {}))
        with open_table(expand_single_row(source), request) as table:
            return _read_table(table, hits)


def expand_single_row(source: Any) -> Any:
    """Return a mapping of numbers as a table of one row, and any other ``source`` unchanged."""
    if isinstance(source, Mapping) and source and all(isinstance(value, Real) for value in source.values()):
        return {name: [value] for name, value in source.items()}
    return source


def _create_geometry(masks: Array, keys: Array, columns: Mapping[str, Any], has_placement: bool) -> Geometry:
    """Sort the rows by descending mask, so that the most specific match comes first, and then by key."""
    order = np.lexsort([keys, ~masks])
    masks, keys = masks[order], keys[order]
    is_new_level = np.append(True, masks[1:] != masks[:-1])
    if (is_repeat := ~is_new_level[1:] & (keys[1:] == keys[:-1])).any():
        first, second = order[is_repeat.argmax() :][:2]
        raise InputError(f"rows {first} and {second} describe the same module; keep one of them")
    defaults = dict.fromkeys(CONSTANT_NAMES, 0.0) | {"rot_xu": 1.0, "rot_yv": 1.0}
    constants = [np.broadcast_to(columns.get(name, defaults[name]), len(keys)) for name in CONSTANT_NAMES]
    return {
        "masks": masks[is_new_level],
        "level_starts": np.append(np.flatnonzero(is_new_level), len(keys)),
        "keys": keys,
        "constants": np.column_stack(constants)[order].ravel(),
        "has_placement": has_placement,
    }


def _find_module_fields(fields: Fields, hits: Hits) -> Fields:
    """Use the hits' own module columns if the table has them, so that both give the same ids."""
    hit_names = hits.names.get("module", "module").split("+")
    for names in (hit_names, _TRACKML_ID_NAMES if len(hit_names) == len(_TRACKML_ID_NAMES) else hit_names):
        matches = tuple(field for name in names if (field := find_field(fields, [name])))
        if len(matches) == len(names):
            return matches
    field = find_field(fields, hits.settings.spec.columns["module"].aliases)
    return (field,) if field else ()


def _read_table(table: Source, hits: Hits) -> Geometry:
    fields = table.fields
    assigned = {name: parts[0].name for name, parts in assign_columns(fields, _SPECS, {}).items()}
    module_names = tuple(field.name for field in _find_module_fields(fields, hits))
    used_names = list(dict.fromkeys([*assigned.values(), *module_names]))
    is_trackml = assigned.keys() >= set(_TRACKML_HALF_SIZES.values())
    required = [
        *LOCAL_NAMES[:2],
        *(() if assigned.keys().isdisjoint(ROTATION_NAMES) else CONSTANT_NAMES[-6:]),
    ]
    if missing := [name for name in required if name not in assigned]:
        raise InputError(f"no column is named {', '.join(missing)}; it has {format_fields(fields)}")
    unknown = [field for field in fields if field.name not in used_names and not is_row_index(field)]
    unknown = [field for field in unknown if field.kind != "text" or not module_names]  # Text is a remark.
    if unknown and not is_trackml:
        raise InputError(
            f"unknown columns {format_fields(unknown)}; remove them, or rename them to one of module, "
            f"{', '.join(LOCAL_NAMES + CENTRE_NAMES + ROTATION_NAMES)}"
        )
    if is_trackml and module_names == ("module_id",) and find_field(fields, ["layer_id"]):
        raise InputError(
            "`module_id` repeats in each layer; set columns module=volume_id+layer_id+module_id for the hits"
        )
    lengths = [field for field in fields if field.name in assigned.values()]
    if len(units := {field.unit or split_unit(field.name)[1] for field in lengths} - {""}) > 1:
        raise InputError(f"the columns state the units {sorted(units)!r:.80}; give all lengths in one unit")
    block = {name: to_arrow(values) for name, values in read_whole_columns(table, used_names).items()}
    columns = {name: to_floats(block[own], ColumnLocation(own)) for name, own in assigned.items()}
    for name, values in columns.items():
        is_valid = np.isfinite(values) & (values > 0 if name in LOCAL_NAMES[:2] else True)
        if not is_valid.all():
            row, remedy = int(is_valid.argmin()), "give a finite number, and a positive one for a pitch"
            ColumnLocation(assigned[name]).raise_error(row, f"{values[row]} is not valid", remedy)
    for name, half_size in _TRACKML_HALF_SIZES.items():
        if half_size in columns:
            columns.setdefault(name, -columns[half_size])

    row_count = len(columns["pitch_x"])
    if not row_count or (row_count > 1 and not module_names):
        raise InputError(f"it has {row_count} rows; give one row, or one for each value of a column `module`")
    if not module_names:
        keys = np.zeros(1, np.uint64)
    elif "module" in hits.categories:
        keys = Normalizer(hits.categories).convert_ids("module", block, module_names)
    else:
        keys = Normalizer({}).convert_numeric_ids(block, module_names)
    masks = np.full(row_count, ALL_BITS if module_names else 0, np.uint64)
    has_placement = not columns.keys().isdisjoint(CENTRE_NAMES + ROTATION_NAMES)
    return _create_geometry(masks, keys.astype(np.uint64), columns, has_placement)


def _read_acts_file(file: File) -> Any:
    """Return the content of ACTS's JSON file, or None for any other file."""
    if file.format.name != "json":
        return None
    with file.add_error_context(), file.open() as stream:
        text = file.decode_text(stream).read(MAX_JSON_BYTES)
        return json.loads(text) if f'"{ACTS_HEADER}"'.encode() in text else None


def _convert_acts_map(content: Mapping[str, Any]) -> Geometry:
    """An entry applies to the ids that share its fields down to its last non-zero one, and its ``extra``."""
    masks, keys, rows = [], [], []
    if not isinstance(entries := content.get("entries"), list) or not entries:
        raise InputError("ACTS's JSON has no list `entries`")
    for index, entry in enumerate(entries):
        try:
            key = mask = 0
            for name, (shift, width) in ACTS_LEVELS.items():
                if not 0 <= (value := entry.get(name, 0)) < 2**width:
                    raise ValueError(f"{name}={value} does not fit {width} bits")
                if value:
                    key |= value << shift
                    mask |= 2**width - 1 if name == "extra" else ALL_BITS >> shift << shift
            rows.append(_convert_segmentation(entry["value"].get("geometric")))
        except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
            raise InputError(f"entry {index} is not a valid digitization entry: {problem}") from None
        masks.append(mask)
        keys.append(key)
    columns = dict(zip(LOCAL_NAMES, np.array(rows).T, strict=False))
    if np.isnan(columns["pitch_x"]).all():
        raise InputError("no entry has a `geometric` segmentation; give a geometric digitization file")
    return _create_geometry(np.array(masks, np.uint64), np.array(keys, np.uint64), columns, False)


def _convert_segmentation(geometric: Any) -> list[float]:
    """Return the two pitches and the two origins. An axis without bins, as along a strip, gives NaN."""
    pitches, origins = [np.nan] * 2, [np.nan] * 2
    for index, axis in enumerate(geometric["segmentation"]["binningdata"][:2] if geometric else ()):
        if axis.get("type", "equidistant") != "equidistant":
            raise ValueError("its bins are not equidistant")
        if not all(isinstance(axis[name], Real) for name in ("min", "max", "bins")):
            raise ValueError("its `min`, `max` and `bins` must be numbers")
        pitches[index], origins[index] = (axis["max"] - axis["min"]) / axis["bins"], float(axis["min"])
        if not 0 < pitches[index] < np.inf:
            raise ValueError(f"its pitch is {pitches[index]}")
    return pitches + origins
