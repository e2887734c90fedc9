"""ROOT trees and RNTuples: flat, or with one entry per event and a list of hits in each."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import awkward
import numpy as np
import uproot
from uproot.interpretation.jagged import AsJagged
from uproot.interpretation.numerical import Numerical
from uproot.interpretation.strings import AsStrings

from hitmill.readers.files import File, ReadRequest, raise_concatenation_error, read_each_file
from hitmill.readers.memory import convert_column, make_field
from hitmill.readers.source import Block, Field, Fields, Source, make_numpy_field, shorten_paths
from hitmill.schemas.errors import InputError

TREES = ("TTree", "TNtuple", "TNtupleD")
NTUPLES = ("ROOT::RNTuple", "ROOT::Experimental::RNTuple")
_CPP_NAME = re.compile(r"[\w:<>,* &\[\]-]*", re.ASCII)


@read_each_file
def read_root(file: File, request: ReadRequest) -> Iterator[Source]:
    """Yield the selected TTree or RNTuple of a ROOT file."""

    @cache
    def open_table(name: str) -> "_Tree | _Ntuple":
        return (_Tree if class_names[name] in TREES else _Ntuple)(directory[name])

    def get_fields(name: str) -> Fields:
        return open_table(name).fields

    def read_blocks(names: Sequence[str], batch_rows: int | None) -> Iterator[Block]:
        is_jagged = any(field.is_jagged for field in table.fields if field.name in names)
        size = table.get_unpacked_size(names) if file.is_upload or (batch_rows and is_jagged) else 0
        file.check_unpacked_size(size)
        if batch_rows and is_jagged:
            batch_rows = max(2 * len(names) * batch_rows * table.entry_count // max(size, 1), 1)
        # Blocks end where baskets do, or a long basket would be decompressed again for each block.
        starts = [0]
        for start in table.get_basket_starts(names) if batch_rows else ():
            if starts[-1] + (batch_rows or 0) // 2 < start < table.entry_count:
                starts.append(int(start))
        for start, stop in pairwise([*starts, table.entry_count]):
            columns = {name: convert_column(name, table.read_column(name, start, stop)) for name in names}
            yield Block(columns, stop / table.entry_count if stop else 1.0)

    def estimate_row_count() -> int:
        lists = [field.name for field in table.fields if field.is_jagged]
        return max(table.entry_count, table.get_unpacked_size(lists) // (4 * len(lists)) if lists else 0)

    # uproot would parse a file name as a URL. From a stream it can read no other file.
    with file.open() as stream, uproot.open(stream, array_cache=None) as directory:
        end = directory.file.fEND
        if file.size < end:
            raise InputError(f"the file has {file.size} of its {end} bytes, so it is truncated")
        if file.size > end and stream.read_at(5, end) == file.head[:5]:
            raise_concatenation_error(end)
        if file.is_upload:
            _check_class_names(directory.file)
        class_names = directory.classnames(cycle=False, filter_classname=[*TREES, *NTUPLES])
        table = open_table(request.select_table({name: partial(get_fields, name) for name in class_names}))
        yield Source(table.fields, read_blocks, estimate_row_count=estimate_row_count)


def _check_class_names(root_file: Any) -> None:
    """uproot generates Python code from class descriptions, so an upload's may hold only C++ names."""
    for versions in root_file.streamers.values():
        for streamer in versions.values():
            names = [streamer.name]
            for element in streamer.elements:
                keys = ("fName", "fTypeName", "fCountName", "fCountClass")
                names += [element.member(key, none_if_missing=True) or "" for key in keys]
            if not all(_CPP_NAME.fullmatch(name) for name in names):
                raise InputError(f"its description of the class {streamer.name!r:.60} is not valid C++")


class _Tree:
    def __init__(self, tree: Any) -> None:
        self.entry_count: int = tree.num_entries
        columns: dict[str, tuple[Any, str | None, Field]] = {}
        for path, branch in tree.iteritems():
            if branch.branches:
                continue
            values = branch.interpretation
            jagged = isinstance(values, AsJagged)
            values = values.content if jagged else values
            dtype: Any = values.to_dtype if isinstance(values, Numerical) else np.dtype(object)
            for leaf in dtype.names or [None]:  # a leaf list, as in "x/I:y/I"
                field = make_numpy_field("", dtype[leaf] if leaf else dtype)._replace(is_jagged=jagged)
                if isinstance(values, AsStrings):
                    field = field._replace(kind="text", type_name="string")
                columns[f"{path}.{leaf}" if leaf else path] = branch, leaf, field
        self._columns = {name: columns[path] for name, path in shorten_paths(list(columns)).items()}
        self.fields = tuple(field._replace(name=name) for name, (_, _, field) in self._columns.items())

    def read_column(self, name: str, start: int, stop: int) -> Any:
        branch, leaf, field = self._columns[name]
        values = branch.array(entry_start=start, entry_stop=stop, library="ak" if field.is_jagged else "np")
        return values[leaf] if leaf else values

    def get_basket_starts(self, names: Sequence[str]) -> list[int]:
        """Return the first entry of each basket, in the branch that has the fewest."""
        return list(min((self._columns[name][0].entry_offsets for name in names), key=len))

    def get_unpacked_size(self, names: Sequence[str]) -> int:
        branches = [self._columns[name][0] for name in names]
        stored_bytes = sum(
            branch.basket_uncompressed_bytes(basket)
            for branch in branches
            for basket in range(branch.num_baskets)
        )
        return int(max(stored_bytes, self.entry_count * len(names)))


class _Ntuple:
    def __init__(self, ntuple: Any) -> None:
        self._ntuple = ntuple
        self.entry_count: int = ntuple.num_entries
        empty = dict(_find_leaves(ntuple.to_akform()[0].length_zero_array(highlevel=False), ()))
        paths = {".".join(path): path for path in empty}
        self._paths = {name: paths[joined] for name, joined in shorten_paths(list(paths)).items()}
        self.fields = tuple(
            make_field(name, convert_column(name, empty[path])) for name, path in self._paths.items()
        )

    def read_column(self, name: str, start: int, stop: int) -> Any:
        first, *rest = self._paths[name]
        values = self._ntuple[first].array(entry_start=start, entry_stop=stop)
        return values[tuple(rest)] if rest else values

    def get_basket_starts(self, names: Sequence[str]) -> list[int]:
        return [cluster.num_first_entry for cluster in self._ntuple.cluster_summaries]

    def get_unpacked_size(self, names: Sequence[str]) -> int:
        pages = (
            page for cluster in self._ntuple.page_link_list for column in cluster for page in column.pages
        )
        return int(max(sum(4 * page.num_elements for page in pages), self.entry_count * len(names)))


def _find_leaves(layout: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if path and not layout.fields:
        yield path, awkward.Array(layout)
    for name in layout.fields:
        yield from _find_leaves(layout[name], (*path, name))
