"""Numbers of many frames, sorted and searched with no object for each."""

import bisect
import functools
from array import array
from collections.abc import Iterable, Iterator, Sequence

import numpy as np


class SortedTable:
    """Rows of doubles, all added before any is read. Count times from a moment nearby."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._added = array("d")

    def add(self, row: Iterable[float]) -> None:
        self._added.extend(row)

    def __iter__(self) -> Iterator[tuple[float, ...]]:
        return zip(*self._columns, strict=True)

    def between(self, low: float, high: float) -> Iterator[tuple[float, ...]]:
        """The rows whose first number is at least `low` and below `high`."""
        columns = self._columns
        first = bisect.bisect_left(columns[0], low)
        last = bisect.bisect_left(columns[0], high, first)
        if first == last:
            return iter(())
        return zip(*[column[first:last] for column in columns], strict=True)

    @functools.cached_property
    def _columns(self) -> list[Sequence[float]]:
        columns = np.frombuffer(self._added).reshape(-1, self._width).T
        del self._added
        order = np.lexsort(columns[::-1])
        return [column[order].data for column in columns]


def ranked(values: Iterable[float]) -> Sequence[float]:
    numbers = np.fromiter(values, float)
    numbers.sort()
    return numbers.data
