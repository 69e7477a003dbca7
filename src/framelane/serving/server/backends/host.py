"""The CPU as a device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane import _native
from framelane._native import require_headroom
from framelane.memory.layout import ArraySpec, layout_of
from framelane.memory.source import describe_at
from framelane.memory.transfer import on_host
from framelane.memory.view import View
from framelane.serving.server.backends.base import Fetch, Pending
from framelane.serving.server.request import Request
from framelane.serving.server.results import Result

_WORTH_CHECKING = 64 << 20


class HostBackend:
    copies_asynchronously = False

    def __init__(self, torch: Any, *, copy: bool) -> None:
        self._torch = torch
        self._copy = copy or torch is not None  # torch would write to read-only memory.
        if torch is not None:
            torch.set_grad_enabled(False)

    def anticipate(self, requests: Sequence[Request]) -> None:
        """Its inputs are made once the batch is known."""

    def stage(self, requests: Sequence[Request], batched: bool) -> Pending[list[Any]]:
        if (size := len(requests) * requests[0].layout.nbytes) > _WORTH_CHECKING:
            require_headroom(size)  # A client's block may be huge and cost it nothing.
        arrays = []
        for index, spec in enumerate(requests[0].layout.specs):
            if len(requests) == 1:
                array = requests[0].host_array(index)
                array = array.copy() if self._copy else array
                array = array[np.newaxis] if batched else array
            else:
                array = np.empty((len(requests), *spec.shape), spec.element.storage)
                for row, request in enumerate(requests):
                    array[row] = request.host_array(index)
            is_plain = self._torch is None and spec.element.numpy is not None
            arrays.append(array if is_plain else self._wrap(array, spec))
        return lambda: arrays

    def fetch(self, result: Result) -> Fetch:
        parts = zip(result.paths, result.arrays, strict=True)
        return Fetch(lambda: result.divide([on_host(describe_at(*part, None)) for part in parts]))

    def require_working(self) -> None:
        """No failure breaks the CPU."""

    def close(self) -> None:
        """It holds nothing."""

    def _wrap(self, array: NDArray[Any], spec: ArraySpec) -> Any:
        # Our own view, since NumPy exports neither these types nor every read-only array.
        array = array if array.flags.c_contiguous else array.copy()
        lease = _native.lend_foreign(array.ctypes.data, array.nbytes, -1, array)
        layout = layout_of((ArraySpec(None, spec.dtype, array.shape),))
        view = View(lease, layout, 0, array.flags.writeable)
        return view if self._torch is None else self._torch.from_dlpack(view)
