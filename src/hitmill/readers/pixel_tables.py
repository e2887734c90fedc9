"""Masks and calibrations: as tables of pixels, as images, and in Corryvreckan's form."""

import io
import re
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hitmill.arrays import Array, ColumnLocation, concatenate, to_array, to_arrow, to_floats
from hitmill.readers.auxiliary_tables import name_errors, open_table, read_whole_columns
from hitmill.readers.column_mapping import (
    assign_columns,
    find_field,
    format_fields,
    get_override_names,
    is_row_index,
    normalize_name,
)
from hitmill.readers.files import FILE_TYPES, File, ReadRequest, is_file_list
from hitmill.readers.normalization import Categories, Normalizer
from hitmill.readers.source import Fields, Source, has_default_names
from hitmill.schemas.columns import ColumnSpec
from hitmill.schemas.errors import InputError
from hitmill.schemas.formats import detect_format, get_format_by_signature
from hitmill.schemas.settings import Settings

POSITION_ROLES = ("x", "y", "module")
MIN_MULTILEVEL_IMAGE_WIDTH = 8
"""A narrower matrix with more than two distinct values is more likely a table that lacks its header."""

_MASK_SPECS = {"mask": ColumnSpec("number", ("mask", "masked"))}
_HOT_PIXEL_COLUMNS = ("hits", "typical")
_TIFF_MAGIC = (b"II*\0", b"II+\0", b"MM\0*", b"MM\0+")
_CORRYVRECKAN_START = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s*#[^\r\n]*[\r\n])*\s*[pcr][ \t]+\d")
_CORRYVRECKAN_LINE = re.compile(r"p\s+(\d{1,18})\s+(\d{1,18})|c\s+(\d{1,18})|r\s+(\d{1,18})")


class Mask(NamedTuple):
    """A hit is masked if it matches a row of one of these tables. Each may also have ``module``."""

    pixels: dict[str, Array]
    """The columns ``x`` and ``y``."""
    x_lines: dict[str, Array] = {"x": np.empty(0, np.int64)}  # noqa: RUF012
    y_lines: dict[str, Array] = {"y": np.empty(0, np.int64)}  # noqa: RUF012


def read_mask(source: Any, settings: Settings, categories: Categories | None = None) -> Mask:
    """Read a mask: a table or list of pixels, an image indexed ``[y, x]``, or a Corryvreckan mask file.

    Args:
        source: A path, an upload, a table or a 2-D array; or a mapping from modules to their own masks. With
            ``file_role="module"``, a list of files has one for each module.
        settings: The settings of the hits, whose column names the table may use.
        categories: ``Hits.categories``, so that text modules get the hits' codes. It is extended.

    Raises:
        InputError: The mask cannot be read, or has an unknown column.
    """
    with name_errors("mask"):
        if settings.file_role and is_file_list(source):
            source = dict(enumerate(source))
        if isinstance(source, Mapping) and source and all(map(_is_module_mask, source.items())):
            return _read_module_masks(source, settings, categories or {})
        return _read_one_mask(source, settings, categories)


def _read_one_mask(source: Any, settings: Settings, categories: Categories | None) -> Mask:
    source = _open_file(source)
    if isinstance(source, File) and (mask := _read_corryvreckan_mask(source)):
        return mask
    if (image := _read_binary_image(source)) is None:
        with _open_pixel_table(source, settings, _MASK_SPECS) as table:
            if not _is_mask_image(table, settings):
                return Mask(_read_pixel_table(table, settings, _MASK_SPECS, categories))
            image = _read_matrix(table)
            if image.shape[1] < MIN_MULTILEVEL_IMAGE_WIDTH and len(np.unique(image)) > 2:
                raise InputError(
                    f"{image.shape[1]} unnamed columns are neither coordinates (x, y) nor an image of "
                    "two values; add a header that names the columns"
                )
    y, x = np.nonzero(image)
    return Mask({"x": np.ascontiguousarray(x), "y": np.ascontiguousarray(y)})


def _is_module_mask(item: tuple[Any, Any]) -> bool:
    """Return whether ``item`` is a module with its mask, and not a column with its name."""
    key, value = item
    return isinstance(key, Integral) or (_is_image_or_number(value) and not isinstance(value, Real))


def _read_module_masks(sources: Mapping[Any, Any], settings: Settings, categories: Categories) -> Mask:
    keys = {"module": pa.array([str(key) for key in sources], pa.string())}
    if "module" in categories:
        modules = Normalizer(categories).convert_ids("module", keys, ("module",))
    else:
        modules = Normalizer({}).convert_numeric_ids(keys, ("module",))
    masks = []
    for module, (key, source) in zip(modules, sources.items(), strict=True):
        with name_errors(f"module {key!r:.60}"):
            mask = _read_one_mask(source, settings, categories)
            if (mask.pixels.get("module", module) != module).any():
                raise InputError("its column `module` names another module")
        masks.append(
            [
                table | {"module": np.full_like(next(iter(table.values())), module, modules.dtype)}
                for table in mask
            ]
        )
    return Mask._make(
        {role: concatenate(role, [table[role] for table in tables]) for role in tables[0]}
        for tables in zip(*masks, strict=True)
    )


def read_calibration(
    source: Any, settings: Settings, constant_names: Collection[str], categories: Categories | None = None
) -> dict[str, Array]:
    """Read a calibration: a table, or a mapping from each constant's name to an image or a number.

    Args:
        source: A path, an upload, a table or such a mapping. Images are indexed ``[y, x]``.
        settings: The settings of the hits, whose column names the table may use.
        constant_names: The constants that a calibration can have.
        categories: ``Hits.categories``, so that text modules get the hits' codes. It is extended.

    Returns:
        The constants as float64, with NaN for blank cells, and the columns ``x``, ``y`` and ``module`` that
        the input has. Without ``x`` and ``y`` there is one row, or one row per module.

    Raises:
        InputError: The calibration cannot be read, or has an unknown column.
    """
    specs = {name: ColumnSpec("number", (name,)) for name in constant_names}
    with name_errors("calibration"):
        if isinstance(source, Mapping) and source and all(map(_is_image_or_number, source.values())):
            source = _convert_images(source)
        with _open_pixel_table(source, settings, specs) as table:
            if table.fields and has_default_names(table.fields):
                raise InputError(
                    "the columns have no names; add a header, or give a mapping from each constant's name "
                    f"({', '.join(specs)}) to its image"
                )
            columns = _read_pixel_table(table, settings, specs, categories)
            row_count = max(map(len, columns.values()), default=0)
            if columns.keys().isdisjoint(POSITION_ROLES) and row_count != 1:
                raise InputError(f"it has {row_count} rows and no x and y; give one row, or add the pixels")
            return columns


def _open_pixel_table(
    source: Any, settings: Settings, specs: Mapping[str, ColumnSpec]
) -> AbstractContextManager[Source]:
    def has_required_columns(fields: Fields) -> bool:
        roles = _assign_pixel_columns(fields, settings, specs).keys()
        return roles >= {"x", "y"} or (specs is not _MASK_SPECS and bool(roles & specs.keys()))

    return open_table(source, ReadRequest(has_required_columns))


def _assign_pixel_columns(
    fields: Fields, settings: Settings, specs: Mapping[str, ColumnSpec]
) -> dict[str, Fields]:
    """Assign the position by the hits' overrides if the table has those columns, else by the aliases."""
    specs = {role: settings.spec.columns[role] for role in POSITION_ROLES} | dict(specs)
    overrides: dict[str, tuple[str, ...]] = {}
    for roles in (("x", "y"), ("module",)):
        names = {role: get_override_names(settings.columns.get(role)) for role in roles}
        present = {
            role: parts
            for role, parts in names.items()
            if parts and all(find_field(fields, [name]) for name in parts)
        }
        # In a table with the standard names, those and the constants keep their own meaning.
        has_clash = any(
            normalize_name(name) in specs.keys() - {role} for role in present for name in present[role]
        )
        is_partial = any(parts and role not in present for role, parts in names.items())
        if not ((has_clash or is_partial) and all(find_field(fields, [role]) for role in roles)):
            overrides |= present
    assigned = assign_columns(fields, specs, overrides)
    if "x" in assigned and _is_strip_detector(settings):
        assigned.setdefault("y", ())
    return assigned


def _is_strip_detector(settings: Settings) -> bool:
    return not settings.columns.get("y", True)


def _read_pixel_table(
    table: Source, settings: Settings, specs: Mapping[str, ColumnSpec], categories: Categories | None
) -> dict[str, Array]:
    fields, is_mask = table.fields, specs is _MASK_SPECS
    if not fields:
        return {"x": np.empty(0, np.int64), "y": np.empty(0, np.int64)}
    assigned: dict[str, Fields]
    if has_default_names(fields):
        if len(fields) > 2 and table.is_text:
            raise InputError(
                "the file has no header, so its third column is ambiguous; add one, as in x y module"
            )
        assigned = {"y": ()} | {role: (field,) for role, field in zip(POSITION_ROLES, fields, strict=False)}
        assigned = assigned if len(fields) > 1 or _is_strip_detector(settings) else {}
    else:
        assigned = _assign_pixel_columns(fields, settings, specs)
    missing = [role for role in "xy" if role not in assigned]
    if missing and (is_mask or len(missing) == 1):
        raise InputError(f"no column is named {', '.join(missing)}; it has {format_fields(fields)}")
    used = [field for parts in assigned.values() for field in parts]
    unknown = [field for field in fields if field not in used and not is_row_index(field)]
    if is_mask:
        unknown = [] if "mask" in assigned else [f for f in unknown if f.name not in _HOT_PIXEL_COLUMNS]
    if unknown:
        raise InputError(
            f"unknown columns {format_fields(unknown)}; remove them, or rename them to one of "
            f"{', '.join([*POSITION_ROLES, *specs])}"
        )
    block = read_whole_columns(table, list({field.name: None for field in used}))
    block = {name: to_arrow(values) for name, values in block.items()}
    columns: dict[str, Array] = {}
    for role in (role for role in (*POSITION_ROLES, *specs) if role in assigned):
        names = tuple(field.name for field in assigned[role])
        if role == "module" and categories and "module" in categories:
            columns[role] = Normalizer(categories).convert_ids(role, block, names)
        elif role in specs:
            columns[role] = to_floats(block[names[0]], ColumnLocation(names[0]))
        elif names:
            columns[role] = Normalizer({}).convert_numeric_ids(block, names)
        else:
            columns[role] = np.zeros_like(columns["x"])
    if is_mask and "mask" in columns:
        is_masked = to_array(columns.pop("mask"), "integer", ColumnLocation(assigned["mask"][0].name)) != 0
        columns = {role: values[is_masked] for role, values in columns.items()}
    return columns


def _is_mask_image(table: Source, settings: Settings) -> bool:
    """Two or three unnamed columns are coordinates unless they are boolean, and one lists strips."""
    if not table.fields or not has_default_names(table.fields):
        return False
    return len(table.fields) > len(POSITION_ROLES) or table.fields[0].type_name == "bool"


def _open_file(source: Any) -> Any:
    if isinstance(source, list | tuple) and len(source) == 1 and isinstance(source[0], FILE_TYPES):
        source = source[0]
    if not isinstance(source, FILE_TYPES):
        return source
    file = File(source)
    if file.format.is_raw and not get_format_by_signature(file.head):
        file.format = detect_format(b"")  # The frame in a .pmf file is a text matrix.
    return file


def _read_corryvreckan_mask(file: File) -> Mask | None:
    with file.add_error_context(), file.open() as stream:
        if get_format_by_signature(file.head) or not file.format.is_text:
            return None
        text = file.decode_text(stream)
        if not _CORRYVRECKAN_START.match(head := text.read(2**16)):
            return None
        entries = []
        for number, line in enumerate((head + text.read()).decode("utf-8-sig", "replace").splitlines(), 1):
            if entry := line.partition("#")[0].strip():
                if not (match := _CORRYVRECKAN_LINE.fullmatch(entry)):
                    raise InputError(f"line {number} ({entry!r:.60}) is none of `p X Y`, `c X` and `r Y`")
                entries.append(list(map(int, match.groups("-1"))))
    x, y, x_lines, y_lines = (values[values >= 0] for values in np.array(entries, np.int64).T)
    return Mask({"x": x, "y": y}, {"x": x_lines}, {"y": y_lines})


def _read_binary_image(source: Any) -> Array | None:
    """Return the image in a TIFF file, or None for any other input."""
    if not isinstance(source, File) or not source.head.startswith(_TIFF_MAGIC):
        return None
    import tifffile

    with (
        source.add_error_context(),
        source.open() as stream,
        tifffile.TiffFile(io.BytesIO(stream.read())) as tiff,
    ):
        source.check_unpacked_size(8 * tiff.series[0].size)
        if (image := tiff.asarray()).ndim != 2:
            raise InputError(f"the image has the shape {image.shape}; give one grey-scale image")
        return image


def _read_matrix(table: Source) -> Array:
    names = [field.name for field in table.fields]
    columns = read_whole_columns(table, names)
    return np.column_stack([to_floats(to_arrow(columns[name]), ColumnLocation(name)) for name in names])


def _is_image_or_number(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], (list, tuple, *FILE_TYPES))
    is_image = getattr(value, "ndim", 0) == 2 and value.shape[1] > 1
    return is_image or isinstance(value, (Real, *FILE_TYPES))


def _convert_images(sources: Mapping[str, Any]) -> dict[str, Array]:
    """Convert images of one shape, and numbers that hold for all pixels, to a table."""
    images: dict[str, Array] = {}
    for name, source in sources.items():
        with name_errors(repr(name)):
            source = _open_file(source)
            if isinstance(source, Real):
                images[name] = np.array(source, np.float64)
            elif (image := _read_binary_image(source)) is not None:
                images[name] = image
            else:
                with open_table(source, ReadRequest(has_default_names)) as table:
                    if not table.fields or not has_default_names(table.fields):
                        raise InputError("an image must be a matrix of numbers with no header")
                    images[name] = _read_matrix(table)
    shapes = {name: image.shape for name, image in images.items() if image.ndim}
    if len(set(shapes.values())) > 1:
        raise InputError(f"the images must have one shape; found {shapes}")
    shape = next(iter(shapes.values()), (1,))
    columns = {name: np.broadcast_to(image, shape).ravel() for name, image in images.items()}
    return dict(zip("yx", np.indices(shape).reshape(2, -1), strict=True)) | columns if shapes else columns
