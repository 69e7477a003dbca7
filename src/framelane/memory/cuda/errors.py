"""What the CUDA driver's failures mean."""

from typing import Any

from framelane import _native


def check(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status, if any. Raises DeviceError."""
    if result[0]:
        raise _native.gpu_error(int(result[0]))
    return result[1] if len(result) > 1 else None
