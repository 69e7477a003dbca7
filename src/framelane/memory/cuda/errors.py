"""What the CUDA driver's failures mean."""

import sys
from typing import Any

from framelane.errors import DeviceError

OUT_OF_MEMORY = 2
_KERNEL_FAULTS = range(700, 720)
RESTART_ADVICE = (
    "After a fault in a kernel, only restarting this process makes the GPU usable again."
)
IN_PLACE_WRITE = (
    "This process held a frame of a GPU lane at the time, so a likely cause is an in-place write "
    "to it, such as tensor.add_(1), or donating it to JAX. They are read-only: edit a clone."
)


class CudaError(DeviceError):
    def __init__(self, status: Any) -> None:
        self.status = int(status)
        # Looked up, since the profiler uses this module and must not load NumPy with that one.
        native = sys.modules.get("framelane._native")
        may_be_edit = self.status in _KERNEL_FAULTS and native and native.holds_gpu_frames()
        cause = f"{IN_PLACE_WRITE} " if may_be_edit else ""
        super().__init__(
            f"CUDA reported {getattr(status, 'name', status)}. {cause}{RESTART_ADVICE}"
        )


def check(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status, if any."""
    if result[0]:
        raise CudaError(result[0])
    return result[1] if len(result) > 1 else None
