"""From what the function returned to one reply for each request."""

from typing import Any, NamedTuple

import numpy as np

from framelane.lane.values import ArrayAt, build, take_apart
from framelane.memory.layout import Path, spell_path
from framelane.memory.source import HostSource

_MAX_FORMS = 4096
_ONE_ARRAY = ArrayAt(0)


class ResultForm(NamedTuple):
    """How a batch's result was arranged, for requests of one kind."""

    kind: object
    lists: tuple[Path, ...]  # Where it has one with an item for each request.
    keys: tuple[tuple[Any, ...], ...]  # Of its dicts and tuples.
    # The batch size, if a dict or tuple is as long, or an array has it as a later axis, or each
    # item of a list as its first.
    repeated_size: int | None


class CheckedForms:
    """The forms of result that are known to have one row, or one item, for each request.

    A length can equal the batch size by chance, as that of [boxes, scores] does for a batch of two.
    Only a run with another batch size tells. A server's workers share one of these.
    """

    def __init__(self) -> None:
        self._forms: set[ResultForm] = set()

    def needs_trial(self, form: ResultForm, batch_size: int) -> bool:
        # An array's first axis is the batch if it once was the only axis of that length.
        plain = form if form.lists else form._replace(repeated_size=None)
        if form in self._forms or plain in self._forms:
            return False
        if form.repeated_size is not None or (form.lists and batch_size > 1):
            return True
        self.add(form)
        return False

    def add(self, form: ResultForm) -> None:
        if len(self._forms) >= _MAX_FORMS:  # Clients choose the layouts.
            self._forms.clear()
        self._forms.add(form)


class Result:
    """What the function returned, taken apart. `size` is None on a server that does not batch.

    In a batch's result, an array has a row for each request and a list an item. Dicts and tuples
    only hold those together.
    """

    def __init__(self, value: Any, size: int | None) -> None:
        self._size = size
        self._lists: list[Path] = []
        self._keys: list[tuple[Any, ...]] = []
        self._repeats = False
        self._template: Any
        parts: tuple[Any, list[Any], list[Path]]
        parts = (_ONE_ARRAY, [value], [()]) if type(value) is np.ndarray else take_apart(value)
        self._template, self.arrays, self.paths = parts

    def divide(self, fetched: list[HostSource]) -> list[Any]:
        """A reply for each request. `fetched` are `arrays` on the host, perhaps still unfilled."""
        if self._size is None:
            return [build(self._template, lambda index: _whole(fetched[index]))]
        return self._divide(self._template, (), fetched, self._size)

    def form(self, kind: object) -> ResultForm:
        """After `divide`."""
        repeated_size = self._size if self._repeats else None
        return ResultForm(kind, tuple(self._lists), tuple(self._keys), repeated_size)

    def _divide(self, part: Any, path: Path, fetched: list[HostSource], size: int) -> list[Any]:
        if type(part) is ArrayAt:
            return self._rows(fetched[part.position], path, size)
        if type(part) is list:
            return self._items(part, path, fetched, size)
        if part is None:
            return [None] * size
        if type(part) not in (dict, tuple):  # It may tell one client of another's request.
            raise TypeError(
                f"the function returned one {type(part).__name__}{_at(path)} for a whole batch. "
                "Return a list, with one for each request."
            )
        keys = tuple(part if type(part) is dict else range(len(part)))
        self._keys.append(keys)
        # With an entry for each request, each client would get a column of everybody's rows.
        self._repeats |= 1 < size == len(keys)
        columns = [self._divide(part[key], (*path, key), fetched, size) for key in keys]
        rows = [tuple([column[row] for column in columns]) for row in range(size)]
        return [dict(zip(keys, row, strict=True)) for row in rows] if type(part) is dict else rows

    def _rows(self, source: HostSource, path: Path, size: int) -> list[Any]:
        if source.shape[:1] != (size,):
            raise TypeError(
                f"the function returned an array of shape {source.shape}{_at(path)} for a batch of "
                f"{size}. Its first axis must be the batch, without any padding rows."
            )
        self._repeats |= size > 1 and size in source.shape[1:]
        if source.element.numpy is not None and len(source.shape) > 1:
            return list(source.array)
        rows = [source.array[row, ...] for row in range(size)]
        return [_whole(HostSource(source.element, row.shape, row)) for row in rows]

    def _items(
        self, items: list[Any], path: Path, fetched: list[HostSource], size: int
    ) -> list[Any]:
        if len(items) != size:
            raise TypeError(
                f"the function returned a list of {len(items)}{_at(path)} for a batch of {size}, "
                "but a list must hold one result for each request. If it lists a model's outputs, "
                'return them in a tuple, or in a dict, as in {"boxes": boxes, "scores": scores}.'
            )
        shapes = []

        def array_at(index: int) -> Any:
            shapes.append(fetched[index].shape)
            return _whole(fetched[index])

        replies: list[Any] = build(items, array_at)
        self._lists.append(path)
        self._repeats |= bool(shapes) and all(shape[:1] == (size,) for shape in shapes)
        return replies


def _at(path: Path) -> str:
    return f" at {spell_path(path)}" if path else ""


def _whole(source: HostSource) -> Any:
    return source if source.element.numpy is None else source.array
