"""Converts blocks of an input's own columns to the standard columns."""

from collections.abc import Mapping
from itertools import count
from typing import Any, NoReturn
from unicodedata import normalize

import numpy as np
import pyarrow as pa

from hitmill.arrays import (
    Array,
    ColumnLocation,
    decode_text,
    encode_distinct,
    has_decoded_words,
    is_list,
    is_text_column,
    to_array,
    to_arrow,
    to_floats,
)
from hitmill.readers.column_mapping import ColumnMapping
from hitmill.readers.source import remove_extension_type
from hitmill.readers.time_units import FINE_STEP_NS, convert_to_ns
from hitmill.schemas.errors import InputError

Categories = dict[str, list[str]]
"""See ``Hits.categories``."""


class Normalizer:
    """Converts the blocks of one run, in order.

    Args:
        categories: The text ids so far, which it extends.
    """

    def __init__(self, categories: Categories) -> None:
        self.categories = categories
        self.row_count = 0
        self.entry_count = 0
        """The rows of a jagged input so far, which number its events."""
        self.event_prefix = ""
        """Keeps the text events of separate files apart."""
        self._codes: dict[str, dict[str, int]] = {}
        self._spellings: dict[str, _SpellingValidator] = {}

    def convert_block(
        self, block: Mapping[str, Any], mapping: ColumnMapping, names: tuple[str, ...]
    ) -> tuple[dict[str, Array], Mapping[str, Any]]:
        """Convert one block, of which the columns ``names`` were read.

        Returns:
            The columns by role, and the input's columns with one value per hit.

        Raises:
            InputError: A value is missing or does not have its role's type.
        """
        columns: dict[str, Array] = {}
        if mapping.is_jagged:
            block, columns["event"] = self._flatten_lists(block, mapping, names)
        plain_columns, first_row = mapping.plain_columns, self.row_count
        for role, parts in mapping.parts.items():
            if role in plain_columns and role not in self.categories:
                name, required_type, location = plain_columns[role]
                location = ColumnLocation(name, first_row) if first_row else location
                columns[role] = to_array(block[name], required_type, location)
            elif not parts:
                columns[role] = np.zeros_like(columns["x"])
            elif mapping.specs[role].is_id:
                columns[role] = self.convert_ids(role, block, parts)
            else:
                columns[role] = to_floats(block[parts[0]], ColumnLocation(parts[0], first_row))
        for role, unit_ns in mapping.scales_ns.items():
            location = ColumnLocation(mapping.parts[role][0], self.row_count)
            if role == "time" and (fine_name := mapping.fine_time):
                coarse = to_array(columns[role], "integer", location)
                fine = to_array(block[fine_name], "integer", ColumnLocation(fine_name, self.row_count))
                columns[role] = coarse.astype(np.float64) * unit_ns - fine.astype(np.float64) * FINE_STEP_NS
            else:
                columns[role] = convert_to_ns(columns[role], unit_ns, location)
        self.row_count += len(next(iter(columns.values())))
        return columns, block

    def convert_ids(self, role: str, block: Mapping[str, Any], parts: tuple[str, ...]) -> Array:
        """Convert the columns ``parts`` to one integer id: a number, packed numbers or a category code.

        The run's first rows decide whether the role is a category.

        Raises:
            InputError: A value is missing, is not an integer in a numeric column, or has two spellings.
        """
        is_category = role in self.categories
        text_names = [] if self.row_count else [name for name in parts if is_text_column(block[name])]
        if is_category or text_names:
            encoded = [(name, *encode_distinct(block[name])) for name in parts]
            encoded = [(name, indices, decode_text(distinct)) for name, indices, distinct in encoded]
            if is_category or any(has_decoded_words(text) for name, _, text in encoded if name in text_names):
                return self._encode_categories(role, encoded)
        return self.convert_numeric_ids(block, parts)

    def convert_numeric_ids(self, block: Mapping[str, Any], parts: tuple[str, ...]) -> Array:
        """Convert the integer columns ``parts`` to one id, the first in the highest bits."""
        if len(parts) == 1:
            return self._convert_id_column(block[parts[0]], ColumnLocation(parts[0], self.row_count))
        # The bit fields have equal widths, so an id is the same in every batch and run.
        bit_count = 64 // len(parts)
        packed: Any = None
        for name in parts:
            location = ColumnLocation(name, self.row_count)
            values = self._convert_id_column(block[name], location)
            low = -(2 ** (bit_count - 1)) if values.dtype.kind == "i" else 0
            if len(values) and (int(values.min()) < low or int(values.max()) >= low + 2**bit_count):
                row = int(((values < low) | (values >= low + 2**bit_count)).argmax())
                problem = f"{values[row]} does not fit the {bit_count} bits of each of {len(parts)} columns"
                location.raise_error(row, problem, "join fewer columns, or add a column that numbers them")
            bits = values.astype(np.uint64) & np.uint64(2**bit_count - 1)
            packed = bits if packed is None else (packed << np.uint64(bit_count)) | bits
        return packed  # type: ignore[no-any-return]

    def _convert_id_column(self, values: Any, location: ColumnLocation) -> Array:
        ids = to_array(values, "integer", location)
        if len(ids) and is_text_column(values):
            self._spellings.setdefault(location.column, _SpellingValidator()).add_block(
                values, location.column
            )
        return ids

    def _encode_categories(self, role: str, parts: list[tuple[str, Array, pa.Array]]) -> Array:
        """Number text ids in order of first appearance. Several columns are joined with ``+``.

        Each of ``parts`` is a column's name and the result of ``encode_distinct``, after ``decode_text``.
        """
        indices: Any = None
        texts: list[str] = []
        for name, part_indices, distinct in parts:
            part_texts = distinct.to_pylist()
            if None in part_texts:
                row = (part_indices == part_texts.index(None)).argmax()
                ColumnLocation(name, self.row_count).raise_missing_value(row)
            if indices is None:
                indices, texts = part_indices, part_texts
            else:
                indices, pairs = encode_distinct(indices.astype(np.int64) * len(part_texts) + part_indices)
                index_pairs = (divmod(pair, len(part_texts)) for pair in pairs.to_pylist())
                texts = [f"{texts[first]}+{part_texts[second]}" for first, second in index_pairs]
        labels, codes = self.categories.setdefault(role, []), self._codes.setdefault(role, {})
        codes.update(zip(labels[len(codes) :], count(len(codes))))  # A mask may have added labels.
        prefix = self.event_prefix if role == "event" else ""
        block_labels = [prefix + normalize("NFC", label) for label in texts]
        for label in block_labels:
            if "\ufffd" in label:  # Distinct invalid bytes decode to this one character.
                raise InputError(f"the {role} {label!r:.60} is not valid UTF-8; save the file as UTF-8")
        labels.extend(label for label in dict.fromkeys(block_labels) if label not in codes)
        block_codes = np.array([codes.setdefault(label, len(codes)) for label in block_labels], np.int64)
        return block_codes[indices]  # type: ignore[no-any-return]

    def _flatten_lists(
        self, block: Mapping[str, Any], mapping: ColumnMapping, names: tuple[str, ...]
    ) -> tuple[dict[str, Any], Array]:
        """Convert one row per event to one row per hit, and also return each hit's entry number."""
        import pyarrow.compute as pc

        role_names = {name for parts in mapping.parts.values() for name in parts}
        columns = {name: remove_extension_type(to_arrow(block[name])) for name in names}
        first_name, hit_counts = "", np.empty(0, np.int64)
        for name in [name for name in names if is_list(columns[name].type)]:
            lengths, location = pc.list_value_length(columns[name]), ColumnLocation(name, self.entry_count)
            counts = to_array(lengths if name in role_names else lengths.fill_null(0), "integer", location)
            if not first_name:
                first_name, hit_counts = name, counts
            elif (differs := counts != hit_counts).any():
                if name in role_names:
                    entry = differs.argmax()
                    problem = (
                        f"the entry has {counts[entry]} values, and {hit_counts[entry]} in {first_name!r}"
                    )
                    location.raise_error(entry, problem, "give one value per hit in each list")
                del columns[name]  # It lists something other than hits, such as tracks.
        entries = np.repeat(np.arange(len(hit_counts)), hit_counts)
        flat = {
            name: pc.list_flatten(values) if is_list(values.type) else values.take(to_arrow(entries))
            for name, values in columns.items()
        }
        self.entry_count += len(hit_counts)
        return flat, entries + (self.entry_count - len(hit_counts))


class _SpellingValidator:
    """Refuses distinct texts in one id column that parse as the same integer, such as ``010`` and ``10``."""

    def __init__(self) -> None:
        self._canonical_ids: list[Array] = []
        """The ids whose text equals ``str(id)``. They cannot collide with one another."""
        self._other_texts: dict[int, str] = {}

    def add_block(self, values: Any, name: str) -> None:
        """Validate ``values``, a block of the column ``name`` in which each text is an integer.

        Raises:
            InputError: An id has two spellings in the blocks so far.
        """
        import pyarrow.compute as pc

        location = ColumnLocation(name)
        texts = pc.utf8_trim_whitespace(pc.unique(to_arrow(values).cast(pa.large_string())))
        ids = to_array(texts, "integer", location)
        differs = pc.not_equal(to_arrow(ids).cast(texts.type), texts)
        is_other = to_array(differs, "integer", location).astype(bool)
        self._canonical_ids.append(ids[~is_other])
        for number, text in zip(ids[is_other].tolist(), texts.filter(differs).to_pylist(), strict=True):
            if self._other_texts.setdefault(number, text) != text:
                self._raise_collision(name, number, text)
        if self._other_texts:
            for chunk in self._canonical_ids if is_other.any() else self._canonical_ids[-1:]:
                for number in filter(self._other_texts.__contains__, chunk.tolist()):
                    self._raise_collision(name, number, str(number))

    def _raise_collision(self, name: str, number: int, text: str) -> NoReturn:
        raise InputError(
            f"column {name!r:.60}: the ids {self._other_texts[number]!r:.40} and {text!r:.40} are both the "
            f"number {number}, so their hits would be merged. If they are one id, convert the column to "
            "integers; if not, prefix each id with a letter"
        )
