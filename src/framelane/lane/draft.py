"""Draft: a frame that the writer is still filling."""

from typing import Any

import numpy as np

from framelane import _native
from framelane.errors import Closed
from framelane.lane.contents import Contents


class Draft(_native.DraftBase, Contents):
    """A slot to fill in place. As a context manager it publishes, or discards on an exception.

    Its arrays turn read-only when it is published. A slice or tensor cannot, so if one is alive
    then, readers get a copy. The slot is not reused while the draft or any view of it lives.
    """

    __slots__ = ()

    def __repr__(self) -> str:
        state = "open" if self._writable else "published" if self._lease else "discarded"
        return f"<Draft {self._describe()} on {self.device}, {state}>"

    def __setitem__(self, name: str, array: Any) -> None:
        """Only for `draft[name] += 1`, which stores the same array back."""
        interface = getattr(array, "__array_interface__", None)
        if interface is None or interface != getattr(self[name], "__array_interface__", None):
            raise TypeError(f"an array cannot be replaced. Fill it: draft[{name!r}][...] = data")

    def _array_at(self, index: int, *, named: bool = False) -> Any:
        array = super()._array_at(index, named=named)
        if self._writable and isinstance(array, np.ndarray):
            self._freeze_later(array)
        return array

    def _gone(self) -> Closed:
        return Closed("this draft was discarded. Loan another.")

    def _finished(self) -> Closed:
        return Closed("this draft is published. Loan another.") if self._lease else self._gone()
