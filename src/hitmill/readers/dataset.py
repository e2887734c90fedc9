"""Reads a run, which is a table in memory or a list of files, whole or in batches."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from hitmill.arrays import concatenate, get_common_dtype, to_array
from hitmill.readers.column_checks import SAMPLE_ROWS, ColumnChecker, has_fractions
from hitmill.readers.column_mapping import ColumnMapping, MappingRequest, has_required_columns, map_columns
from hitmill.readers.file_sequence import FileSequenceValidator
from hitmill.readers.files import FILE_TYPES, File, Purpose, ReadRequest, Upload, open_files, open_sources
from hitmill.readers.hits import Hits, OnEdges
from hitmill.readers.memory import PLAIN_TABLES, TableColumns, open_memory, split_into_columns
from hitmill.readers.normalization import Categories, Normalizer
from hitmill.readers.planes import PlaneAssigner
from hitmill.readers.source import Block, Field, Fields, Source, check_column_count, expand_structs
from hitmill.schemas.errors import InputError
from hitmill.schemas.settings import Settings, cache_per_settings, parse_settings

ColumnTypes = dict[str, np.dtype[Any]]

FILE_SETTINGS = {"format", "file_role"}
"""The settings that change how even a table in memory is opened."""
CHECK_BATCH_ROWS = 2**18
MIN_PROBE_BYTES = 2**22
"""A larger binary file is opened a second time to sample its unknown floats, which saves reading them."""


class ColumnsWidenedError(Exception):
    """A batch needs wider types than earlier batches had. Read again, passing ``types``."""

    def __init__(self, types: ColumnTypes) -> None:
        super().__init__(types)
        self.types = types


def read(source: Any, **settings: Any) -> pa.Table:
    """Read hits as a table with the standard column names.

    Args:
        source: Any input of ``hitmill.cluster``.
        settings: ``detector`` and that detector's settings.

    Returns:
        One row per hit. Optional columns that the input lacks are left out.

    Raises:
        InputError: The input or a setting is invalid, or the columns are ambiguous.

    Example:
        >>> read({"col": [1], "row": [2], "tot": [30]}).to_pydict()
        {'x': [1], 'y': [2], 'charge': [30]}
    """
    return open_hits(source, settings, purpose="read").to_table()


def open_hits(
    source: Any,
    raw_settings: Mapping[str, Any],
    *,
    purpose: Purpose = "cluster",
    target: Any = None,
    categories: Categories | None = None,
) -> Hits:
    """Read all hits of ``source``. The arguments and errors are those of ``open_batches``."""
    is_table = isinstance(source, PLAIN_TABLES) or not isinstance(source, (list, tuple, File, *FILE_TYPES))
    if is_table and categories is None and not (raw_settings and FILE_SETTINGS & raw_settings.keys()):
        settings, table = parse_settings(raw_settings), split_into_columns(source)
        is_rectangular = type(source) is pa.Table or len(set(map(len, table.columns))) == 1
        if is_rectangular and (hits := _read_direct_columns(table, settings, purpose)) is not None:
            return hits
        source = table
    dataset = _Dataset(source, raw_settings, purpose, categories)
    return _concatenate_hits(list(dataset.read_blocks(None, target)))


def _read_direct_columns(table: TableColumns, settings: Settings, purpose: Purpose) -> Hits | None:
    """Return the hits of a table in memory that has ``ColumnMapping.direct_columns``, and else None.

    Such a table needs none of the state of a ``_Dataset``, which would add a third to a call on 100 hits.
    """
    fields, arrays = table
    mapping = _map_flat_columns(fields, _MAPPING_REQUESTS[purpose](settings))
    if mapping is None or not mapping.direct_columns:
        return None
    columns = {
        role: to_array(arrays[index], required_type, location)
        for role, index, required_type, location in mapping.direct_columns
    }
    hits = Hits(settings, columns, mapping.names.copy(), layout=mapping.layout)
    if mapping.unused_columns and len(hits):
        hits.unused_columns += dict.fromkeys(mapping.unused_columns)
    return hits


@lru_cache(256)
def _map_flat_columns(fields: Fields, request: MappingRequest) -> ColumnMapping | None:
    check_column_count(len(fields))
    is_flat = fields and all(field.struct_type is None for field in fields)
    return map_columns(fields, request) if is_flat else None


def _create_mapping_request(purpose: Purpose, settings: Settings) -> MappingRequest:
    needed_roles = () if purpose == "count" else settings.get_needed_roles(purpose == "cluster")
    overrides = tuple(settings.columns.items())
    return MappingRequest(type(settings), overrides, purpose, needed_roles, settings.float_roles)


_MAPPING_REQUESTS = {
    purpose: cache_per_settings(partial(_create_mapping_request, purpose)) for purpose in get_args(Purpose)
}


def open_batches(
    source: Any,
    raw_settings: Mapping[str, Any],
    batch_rows: int,
    types: ColumnTypes | None = None,
    *,
    purpose: Purpose = "cluster",
    on_edges: OnEdges | None = None,
    target: Any = None,
    categories: Categories | None = None,
    join_blocks: bool = True,
) -> Iterator[Hits]:
    """Read the hits of ``source`` in batches. Some checks run after the last batch, so exhaust the iterator.

    Args:
        source: Any input of ``hitmill.cluster``, or uploads.
        raw_settings: ``detector`` and that detector's settings, not yet validated.
        batch_rows: The maximum size of a batch.
        types: The minimum column types, from a ``ColumnsWidenedError``.
        purpose: Decides which columns are read.
        on_edges: Receives a raw run's TDC edges at its end. The run is then read once and its batches have
            no ``triggers``. Without it, the run is read twice.
        target: A ``Target`` on which a reader may decode. The columns are then its arrays.
        categories: The text ids of earlier calls, which keep their codes. It is extended.
        join_blocks: If false, the blocks of the format are not copied into larger batches, and may be empty.

    Yields:
        Batches with equal column types. Only an empty input gives an empty batch.

    Raises:
        InputError: The input or a setting is invalid, or the columns are ambiguous.
        ColumnsWidenedError: A later batch needs wider types. See ``retry_with_wider_types``.
        DecoderParametersError: Only with ``on_edges``. Read again without it.
    """
    blocks = _Dataset(source, raw_settings, purpose, categories).read_blocks(batch_rows, target, on_edges)
    is_started = False
    for batch in _resize_blocks(blocks, batch_rows) if join_blocks else blocks:
        columns = batch.columns
        dtypes = {name: values.dtype for name, values in columns.items()}
        if types and dtypes != types:
            dtypes = {name: get_common_dtype(name, [columns[name]], types.get(name)) for name in columns}
            if is_started and dtypes != types:
                raise ColumnsWidenedError(dtypes)
            batch.columns = {name: columns[name].astype(dtypes[name], copy=False) for name in columns}
        types, is_started = dtypes, True
        yield batch


def read_next_table(source: Any, raw_settings: Mapping[str, Any], normalizer: Normalizer, index: int) -> Hits:
    """Read the whole table number ``index`` of a stream. The errors are those of ``open_batches``.

    ``normalizer`` carries the row numbers, the entry numbers and the text ids from each table to the next.
    """
    dataset = _Dataset(source, raw_settings, "cluster", None)
    dataset.continue_run(normalizer, index)
    return _concatenate_hits(list(dataset.read_blocks(None, None)))


def retry_with_wider_types[R](consume: Callable[[ColumnTypes], R]) -> R:
    """Call ``consume(types)`` until it completes without ``ColumnsWidenedError``, and return its result.

    ``consume`` must pass ``types`` to ``open_batches``, and start from the beginning in each call.
    """
    types: ColumnTypes = {}
    while True:
        try:
            return consume(types)
        except ColumnsWidenedError as error:
            types = error.types


def estimate_row_count(source: Any, raw_settings: Mapping[str, Any]) -> int:
    """Estimate the hits in files or uploads from their metadata, or else from their unpacked size.

    Returns:
        The estimate, or 0 for an invalid input. Reading the input reports the error.
    """
    try:
        dataset = _Dataset(source, raw_settings, "cluster", None)
        row_count = 0
        for file in dataset.files or ():
            if not (file.format.is_text or file.format.is_raw):
                with closing(open_sources([file], dataset.create_request())) as sources:
                    estimate = next(sources).estimate_row_count
                    with file.add_error_context():
                        row_count += estimate() if estimate else max(file.size, file.unpacked_size) // 8
            else:
                row_count += max(file.size, file.unpacked_size) // 8
    except InputError:
        return 0
    return row_count


class _Dataset:
    """The tables of one run, and the state that carries over from each to the next."""

    def __init__(
        self, source: Any, raw_settings: Mapping[str, Any], purpose: Purpose, categories: Categories | None
    ) -> None:
        format_name = raw_settings.get("format")
        if format_name is not None and isinstance(source, np.ndarray) and not source.dtype.names:
            np.save(stream := io.BytesIO(), source)
            source = Upload(stream.getvalue(), name="array")
        self._source = source
        self._memory_table: Source | None = None
        self.files = open_files(source, format_name if isinstance(format_name, str) else None)
        self.settings: Settings
        if self.files:
            first = self.files[0].format
            if any(file.format != first and (file.format.is_raw or first.is_raw) for file in self.files):
                raise InputError(
                    "the raw files of a run must all be of one format; read the others separately"
                )
            self.settings = parse_settings(raw_settings, first.default_detector)
        else:
            self.settings = parse_settings(raw_settings)
        self._request = _MAPPING_REQUESTS[purpose](self.settings)
        self._normalizer = Normalizer({} if categories is None else categories)
        self._checker: ColumnChecker | None = None
        self._warnings: list[str] = []
        self._unused_columns: list[str] = []
        self._last_mapping: ColumnMapping | None = None
        self._earlier_table_count = 0

    def continue_run(self, normalizer: Normalizer, table_count: int) -> None:
        """Make these tables follow ``table_count`` earlier ones, which ``normalizer`` has converted."""
        self._normalizer, self._earlier_table_count = normalizer, table_count

    def create_request(self, **options: Any) -> ReadRequest:
        """Create the request for a format's reader."""
        has_columns = partial(has_required_columns, request=self._request)
        return ReadRequest(has_columns, self.settings, purpose=self._request.purpose, **options)

    def read_blocks(
        self, batch_rows: int | None, target: Any, on_edges: OnEdges | None = None
    ) -> Iterator[Hits]:
        """Yield the hits in the blocks of their format, and then complete the checks of unknown columns."""
        if self.settings.file_role:
            yield from self._read_planes(PlaneAssigner(self.files, self.settings), batch_rows)
        elif self.files is None:
            # Opening consumes an Arrow stream, so the exhaustive pass must reuse the table.
            self._memory_table = self._memory_table or open_memory(self._source)
            yield from self._read_table(self._memory_table, batch_rows)
        else:
            options = {"target": target, "on_edges": on_edges, "warnings": self._warnings}
            yield from self._read_files(self.files, self.create_request(batch_rows=batch_rows, **options))
        if self._checker and self.files and len(self.files) == 1:
            with self.files[0].add_error_context():
                self._finish_checks(self._checker)
        elif self._checker:
            self._finish_checks(self._checker)

    def _finish_checks(self, checker: ColumnChecker) -> None:
        checker.finish()
        if checker.is_exhaustive or not checker.needs_exhaustive_pass:
            return
        self._normalizer, self._warnings = Normalizer({}), []
        checker = self._checker = ColumnChecker(is_exhaustive=True)
        for _ in self.read_blocks(CHECK_BATCH_ROWS, None):
            if checker.is_finished and len(self.files or ()) <= 1:
                return

    def _read_planes(self, planes: PlaneAssigner, batch_rows: int | None) -> Iterator[Hits]:
        request = self.create_request(batch_rows=batch_rows, warnings=self._warnings)
        for index, file in enumerate(planes.files):
            self._normalizer.entry_count = 0
            if self._checker:
                self._checker.finish_measurement()
            for hits in self._read_files([file], request):
                with file.add_error_context():
                    planes.assign_block(hits, index)
                yield hits

    def _read_files(self, files: list[File], request: ReadRequest) -> Iterator[Hits]:
        is_sequence = request.purpose != "count" and (len(files) > 1 or files[0].format.is_appendable)
        validator = FileSequenceValidator(files, self.settings) if is_sequence else None
        with closing(open_sources(files, request)) as sources:
            for index, source in enumerate(sources):
                if self.settings.separate_files and is_sequence:
                    self._normalizer.entry_count, self._normalizer.event_prefix = 0, f"{index}:"
                    if self._checker:
                        self._checker.finish_measurement()
                blocks = self._read_table(source, request.batch_rows, files[index], index, validator)
                with files[index].add_error_context():
                    yield from blocks
        if validator:
            validator.check_last_measurement()

    def _read_table(
        self,
        source: Source,
        batch_rows: int | None,
        file: File | None = None,
        file_index: int = 0,
        validator: FileSequenceValidator | None = None,
    ) -> Iterator[Hits]:
        settings, normalizer, request = self.settings, self._normalizer, self._request
        table = _expand_nested_columns(source)
        if not table.fields:  # An empty JSON list has no columns, and nothing to refuse.
            needed = dict(request.needed_roles)
            roles = [
                role for role, spec in settings.spec.columns.items() if role in needed or not spec.is_time
            ]
            table = open_memory({role: np.empty(0, np.int64) for role in roles})
            request = request._replace(overrides=())
        mapping = map_columns(table.fields, request)
        if mapping.float_names and table.read_extremes:  # They usually spare the sample.
            extremes = {name: table.read_extremes(name) for name in mapping.float_names}
            floats = {name: [v for v in values if type(v) is float] for name, values in extremes.items()}
            mapping = self._refine_mapping(mapping, Block({n: np.array(floats[n], float) for n in floats}))
        unsampled = mapping.float_names
        if unsampled and file and (sample := self._probe_file(file, unsampled)):
            mapping, unsampled = self._refine_mapping(mapping, sample), ()
        names = mapping.read_names
        if self._checker and self._checker.is_exhaustive:
            names = tuple(dict.fromkeys(names + mapping.restart_columns))
        for block in table.read_blocks(names, batch_rows):
            if unsampled and len(block.columns[unsampled[0]]):
                mapping, unsampled = self._refine_mapping(mapping, block), ()
            first_row = normalizer.row_count
            columns, unknown_columns = normalizer.convert_block(block.columns, mapping, names)
            if mapping.is_single_event and "event" not in settings.columns and not settings.separate_files:
                events = np.full_like(columns["x"], self._earlier_table_count + file_index, np.uint32)
                columns = {"event": events, **columns}
            if block.has_comment_between_rows:
                self._check_comments(mapping)
            if normalizer.row_count > first_row:
                if mapping is not self._last_mapping:
                    self._check_mapping(mapping)
                if mapping.has_checks:
                    self._checker = self._checker or ColumnChecker()
                    self._checker.add_block(mapping, columns, unknown_columns)
            hits = Hits(
                settings,
                columns,
                dict(mapping.names),
                source.triggers,
                source.trigger_events,
                first_row,
                block.progress,
                self._unused_columns,
                self._warnings,
                normalizer.categories,
                mapping.layout,
                mapping.units,
            )
            if validator:
                validator.add_block(hits, file_index, block.starts_measurement)
            yield hits

    def _probe_file(self, file: File, names: tuple[str, ...]) -> Block | None:
        if file.size < MIN_PROBE_BYTES or file.format.is_text or file.format.is_raw:
            return None
        with closing(open_sources([file], self.create_request())) as sources:
            return next(_expand_nested_columns(next(sources)).read_blocks(names, SAMPLE_ROWS))

    def _refine_mapping(self, mapping: ColumnMapping, sample: Block) -> ColumnMapping:
        """Map the columns again, knowing which unknown floats are not whole numbers."""
        fractional = {name for name in mapping.float_names if has_fractions(sample.columns[name])}

        def refine(field: Field) -> Field:
            return field._replace(kind="fraction") if field.name in fractional else field

        return map_columns(tuple(map(refine, mapping.fields)), self._request)

    def _check_comments(self, mapping: ColumnMapping) -> None:
        if "event" in mapping.open_roles and "time" not in mapping.parts and not mapping.is_single_event:
            raise mapping.create_error(
                "Lines that start with # lie between the rows, and there is no `event` or `time` column. If "
                'they end frames, set format="frames". If they are comments, state that there is no `event`.',
                ["event"],
            )

    def _check_mapping(self, mapping: ColumnMapping) -> None:
        """Check the units of a table that has rows against earlier files and against the time window."""
        for role, earlier in self._last_mapping.measures.items() if self._last_mapping else ():
            if mapping.measures.get(role, earlier) != earlier:
                raise InputError(
                    f"its {role} is {mapping.measures[role]!r}, but an earlier file's is {earlier!r}; "
                    f"give the {role} one name and unit in all files of a run"
                )
        self._last_mapping = mapping
        if mapping.unused_columns:
            self._unused_columns[:] = dict.fromkeys(self._unused_columns + mapping.unused_columns)
        if (mapping.units or mapping.scales_ns) and self.settings.spec.time_unit == "ns":
            window, name = getattr(self.settings, "time_window", None), mapping.names.get("time")
            windows = {"time_window": window}
            for index, stage in enumerate(getattr(self.settings, "stages", None) or ()):
                windows[f"stages[{index}].time_window"] = stage.time_window
            for setting, value in windows.items():
                if "time" in mapping.scales_ns and value and value < 1:
                    raise InputError(
                        f"column {name!r:.60} is converted to ns, so {setting}={value} is less than 1 ns; "
                        "give `time_window` in ns"
                    )
            if "time" in mapping.units and "time_window" not in self.settings.model_fields_set:
                raise InputError(
                    f"column {name!r:.60} has the unit {mapping.units['time']!r:.40}, which cannot be "
                    f"converted to the ns of the default time_window={window}; set `time_window` in that unit"
                )


def _expand_nested_columns(source: Source) -> Source:
    for field in source.fields:
        if field.struct_type is not None:
            return expand_structs(source)
    return source


def _resize_blocks(blocks: Iterable[Hits], batch_rows: int) -> Iterator[Hits]:
    """Split and join blocks into batches of at most ``batch_rows`` rows, and mostly over half that."""
    pending: list[Hits] = []
    pending_rows = total_rows = 0
    for block in blocks:
        row_count = len(block)
        if pending_rows and pending_rows + row_count > batch_rows:
            yield _concatenate_hits(pending)
            pending, pending_rows = [], 0
        slice_count = -(-row_count // batch_rows)
        if slice_count > 1:
            bounds = [row_count * index // slice_count for index in range(slice_count + 1)]
            *full_batches, block = map(partial(_slice_hits, block), bounds, bounds[1:])
            yield from full_batches
        pending.append(block)
        pending_rows, total_rows = pending_rows + len(block), total_rows + row_count
        if pending_rows > batch_rows // 2:
            yield _concatenate_hits(pending)
            pending, pending_rows = [], 0
    if pending_rows or not total_rows:
        yield _concatenate_hits(pending)


def _slice_hits(hits: Hits, start: int, stop: int) -> Hits:
    columns = {name: values[start:stop] for name, values in hits.columns.items()}
    return replace(hits, columns=columns, first_row=hits.first_row + start)


def _concatenate_hits(blocks: list[Hits]) -> Hits:
    if len(blocks) == 1:
        return blocks[0]
    filled = [block for block in blocks if len(block)] or blocks[:1]
    columns = {
        name: concatenate(name, [block.columns[name] for block in filled]) for name in filled[0].columns
    }
    return replace(filled[0], columns=columns, progress=blocks[-1].progress)
