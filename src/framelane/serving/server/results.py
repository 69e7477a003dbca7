"""From what the function returned to one reply for each request."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from framelane.memory.layout import ArraySpec, spell_path
from framelane.memory.source import HostSource

_MAX_FORMS = 4096


class ResultForm(NamedTuple):
    """How a batch's result was arranged, for requests of one layout."""

    specs: tuple[ArraySpec, ...]
    is_list: bool
    # The batch size, if each item of a list has it as its first axis, or an array as a later axis.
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
        plain = form if form.is_list else ResultForm(form.specs, False, None)
        if form in self._forms or plain in self._forms:
            return False
        if form.repeated_size is not None or (form.is_list and batch_size > 1):
            return True
        self.add(form)
        return False

    def add(self, form: ResultForm) -> None:
        if len(self._forms) >= _MAX_FORMS:  # Clients choose the layouts.
            self._forms.clear()
        self._forms.add(form)


def form_of(specs: tuple[ArraySpec, ...], result: Any, replies: list[Any]) -> ResultForm:
    """`replies` are what `replies_for` made of the result of a batch."""
    size, is_list = len(replies), isinstance(result, list)
    if is_list:
        repeats = all(shape[:1] == (size,) for reply in replies for shape in _shapes(reply))
    else:
        repeats = size > 1 and any(size in shape for shape in _shapes(replies[0]))
    return ResultForm(specs, is_list, size if repeats else None)


def _shapes(reply: Any) -> list[tuple[int, ...]]:
    return [array.shape for array in reply.values()] if isinstance(reply, dict) else [reply.shape]


def arrays_in(result: Any, batch_size: int | None) -> list[Any]:
    """Every array of the result, in order. `batch_size` is None on a server that does not batch."""
    if batch_size is None or not isinstance(result, list):
        return _arrays_of_one(result)
    if len(result) != batch_size:
        raise ValueError(
            f"the function returned a list of {len(result)} for a batch of {batch_size}, but a "
            "list must hold one result for each request. If it lists a model's outputs, return "
            'them in a dict, as in {"boxes": boxes, "scores": scores}, or the only one by itself.'
        )
    return [array for one in result for array in _arrays_of_one(one)]


def _arrays_of_one(result: Any) -> list[Any]:
    if type(result) is np.ndarray:
        return [result]
    is_dict = isinstance(result, Mapping)
    arrays = list(result.values()) if is_dict else [result]
    for index, array in enumerate(arrays):
        # A tuple of outputs would pass for a result per request whenever the lengths agreed.
        if array is None or isinstance(array, tuple | list | str | Mapping):
            place = f" at {spell_path((list(result)[index],))}" if is_dict else ""
            raise TypeError(
                "the function must return an array or a dict of arrays, or with max_batch a list "
                f"of one for each request, but it gave {type(array).__name__}{place}. Several "
                'outputs go in a dict, as in {"boxes": boxes, "scores": scores}.'
            )
    return [np.asarray(a) if isinstance(a, int | float | complex) else a for a in arrays]


def replies_for(result: Any, fetched: list[HostSource], batch_size: int | None) -> list[Any]:
    """`fetched` holds the result's arrays, on the host, in the order of `arrays_in`."""
    is_one_array = type(result) is np.ndarray or not isinstance(result, (Mapping, list))
    if batch_size is None:
        return [_whole(fetched[0]) if is_one_array else _rebuild(result, map(_whole, fetched))]
    if isinstance(result, list):
        arrays = map(_whole, fetched)
        return [_rebuild(one, arrays) for one in result]
    for source in fetched:
        if source.shape[:1] != (batch_size,):
            raise ValueError(
                f"the function returned an array of shape {source.shape} for a batch of "
                f"{batch_size}. Its first axis must be the batch, without any padding rows."
            )
    if is_one_array and fetched[0].element.numpy is not None and len(fetched[0].shape) > 1:
        return list(fetched[0].array)
    return [_rebuild(result, (_row(s, row) for s in fetched)) for row in range(batch_size)]


def _rebuild(result: Any, arrays: Iterator[Any]) -> Any:
    if type(result) is np.ndarray or not isinstance(result, Mapping):
        return next(arrays)
    return {name: next(arrays) for name in result}


def _whole(source: HostSource) -> Any:
    return source if source.element.numpy is None else source.array


def _row(source: HostSource, row: int) -> Any:
    array = source.array[row, ...]
    return HostSource(source.element, array.shape, array) if source.element.numpy is None else array
