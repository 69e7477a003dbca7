"""Device names. Inside the package a device is a Gpu, or None for the host."""

import re

from framelane.memory.cuda.driver import Gpu, current_gpu, gpu_by_ordinal


def resolve_device(device: object) -> Gpu | None:
    """`device` is "cpu", "cuda" or "cuda:N", or an object that prints as one, like torch's."""
    match = re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", str(device))
    if match is None:
        raise ValueError(f'a device is "cpu", "cuda" or "cuda:N", not {device!r}')
    if match[0] == "cpu":
        return None
    return current_gpu() if match[1] is None else gpu_by_ordinal(int(match[1]))


def ordinal_of(gpu: Gpu | None) -> int:
    """As the core takes it."""
    return -1 if gpu is None else gpu.ordinal


def device_name(gpu: Gpu | None) -> str:
    return "cpu" if gpu is None else gpu.name
