"""The setting ``file_role="module"``: each file is one plane of a telescope."""

from itertools import accumulate

import numpy as np

from hitmill.readers.files import File, is_file_list
from hitmill.readers.hits import Hits
from hitmill.schemas.errors import InputError
from hitmill.schemas.settings import Settings


class PlaneAssigner:
    """Gives the blocks of each file, read on its own, the file's index as their module.

    Raises:
        InputError: ``file_role`` does not apply to the input or to the other settings.
    """

    def __init__(self, files: list[File] | None, settings: Settings) -> None:
        if files is None:
            raise InputError("`file_role` needs a list of files; a table in memory needs a column `module`.")
        if "module" not in settings.spec.columns:
            raise InputError(f"detector={settings.detector!r} has no modules, so `file_role` cannot be set.")
        if settings.separate_files:
            raise InputError("`file_role` keeps the event numbers and `separate_files` does not; set one.")
        masks = vars(settings).get("mask")
        if is_file_list(masks) and len(masks) != len(files):
            raise InputError(
                f"`mask` lists {len(masks)} files for {len(files)} planes. Give one for each plane, or a "
                "mapping from a plane's index to its mask."
            )
        self.files, self._end_offsets = files, list(accumulate(file.size for file in files))
        self._first: tuple[File, list[str], bool] | None = None
        """The first file with hits, its roles, and whether it has TDC edges."""

    def assign_block(self, hits: Hits, file_index: int) -> None:
        """Update ``hits`` in place. Each plane has its own TDC edges, so ``tof`` becomes a column.

        Raises:
            InputError: The file has modules of its own, or other columns than the first file.
        """
        file, columns = self.files[file_index], hits.columns
        if "module" in columns:
            raise InputError(
                f"file_role='module' would replace its column {hits.names['module']!r:.60}. If the file is "
                "one sensor, set `module` to no column in `columns`; otherwise omit `file_role`."
            )
        bytes_read = self._end_offsets[file_index] - file.size * (1 - hits.progress)
        hits.progress = bytes_read / max(self._end_offsets[-1], 1)
        has_edges = hits.triggers is not None and "time" in columns
        if len(hits):
            self._first = first_file, roles, needs_tof = self._first or (file, list(columns), has_edges)
            if columns.keys() != set(roles):
                raise InputError(
                    f"it has {', '.join(columns)}, but {first_file.name} has {', '.join(roles)}; "
                    "all planes need the same columns"
                )
            warning = f"{first_file.name} has no TDC edges, so the clusters have no tof."
            if needs_tof:
                columns["tof"] = hits.compute_time_of_flight(columns["time"])
            elif has_edges and warning not in hits.warnings:
                hits.warnings.append(warning)
        columns["module"], hits.triggers = np.full(len(hits), file_index, np.int32), None
        hits.columns = {role: columns[role] for role in hits.settings.spec.columns if role in columns}
