"""Validation on the host that reports the first invalid row. It favours a clear message over speed."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from hitmill.kernels.language import Array
from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.schemas.errors import InputError


class TableValidator:
    """Checks of a table. Each raises ``InputError`` if it fails.

    Args:
        columns: The table. Device arrays are copied to the host.
        table_name: The prefix of each message, if any.
        names: The input's name of each column, where it differs.
        get_input_row: Converts a row index of ``columns`` to the row that a message names.
    """

    def __init__(
        self,
        columns: Mapping[str, Array],
        table_name: str = "",
        names: Mapping[str, str] | None = None,
        get_input_row: Callable[[int], int] = int,
    ) -> None:
        self.columns: dict[str, NDArray[Any]] = {name: CpuTarget().upload(columns[name]) for name in columns}
        self._table_name, self._names, self._get_input_row = table_name, names or {}, get_input_row

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.columns[name]

    def raise_error(self, problem: str) -> NoReturn:
        """Report ``problem`` for this table."""
        raise InputError(f"{self._table_name}: {problem}" if self._table_name else problem) from None

    def raise_changed_error(self) -> NoReturn:
        """Report that a kernel saw an invalid value that no check finds."""
        self.raise_error("the values changed while they were being read; do not modify them during the call")

    def require(self, name: str, is_valid: NDArray[np.bool_], problem: str) -> None:
        """Report the first value of column ``name`` for which ``is_valid`` is false, with ``problem``."""
        if not is_valid.all():
            row = int(is_valid.argmin())
            location = f"column {self._names.get(name, name)!r}, row {self._get_input_row(row)}"
            self.raise_error(f"{location}: {self[name][row]} {problem}")

    def require_range(self, name: str, start: int, stop: Any, remedy: str) -> None:
        """Require ``start <= value < stop`` in column ``name``. ``stop`` may have one value for each row."""
        is_valid = (self[name] >= start) & (self[name] < stop)
        if not is_valid.all():
            row_stop = stop if isinstance(stop, int) else stop[is_valid.argmin()]
            self.require(name, is_valid, f"is outside the range {start} <= {name} < {row_stop}; {remedy}")

    def require_unique(self, names: Iterable[str]) -> None:
        """Require that no two rows are equal in all the columns of ``names`` that the table has."""
        keys = {name: self[name] for name in names if name in self.columns}
        order = np.lexsort(list(keys.values()))
        is_repeat = np.logical_and.reduce(
            [values[order[1:]] == values[order[:-1]] for values in keys.values()]
        )
        if is_repeat.any():
            earliest = order[1:][is_repeat].argmin()
            first, second = int(order[:-1][is_repeat][earliest]), int(order[1:][is_repeat][earliest])
            key = ", ".join(f"{name} {values[first]}" for name, values in keys.items())
            rows = f"row {self._get_input_row(second)} is a duplicate of row {self._get_input_row(first)}"
            self.raise_error(f"{rows} ({key}); keep one of them")
