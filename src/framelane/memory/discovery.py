"""The devices that this process can use."""

import os
import platform
from dataclasses import dataclass

from framelane import _native
from framelane.errors import DeviceError
from framelane.memory.cuda import driver as cuda
from framelane.memory.cuda.errors import check
from framelane.memory.opencl import driver as opencl


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceInfo:
    name: str
    """What to pass as `device`: "cpu", "cuda:N" or "opencl:N"."""
    model: str
    memory_bytes: int
    """All that the device has, whether free or not."""
    max_allocation_bytes: int | None
    """The cap on one array, or None where only the memory limits it."""
    compute_units: int
    """The CPUs that this process may use, CUDA's multiprocessors, or OpenCL's compute units."""
    uuid: str | None = None
    """A CUDA GPU's name in every process, as nvidia-smi and CUDA_VISIBLE_DEVICES spell it."""


def devices() -> list[DeviceInfo]:
    """The CPU, each CUDA GPU and each OpenCL device. A missing driver or extra just adds none.

    This loads the drivers, but creates no context and so takes no GPU memory.
    """
    return survey()[0]


def survey() -> tuple[list[DeviceInfo], dict[str, str]]:
    """The devices, and for each kind that has none, the reason."""
    found, absent = [_cpu()], {}
    for kind, list_devices in (("CUDA", cuda_gpus), ("OpenCL", opencl_devices)):
        try:
            found += list_devices()
        except DeviceError as error:
            absent[kind] = str(error)
    return found, absent


def _cpu() -> DeviceInfo:
    return DeviceInfo(
        name="cpu",
        model=platform.machine(),
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        max_allocation_bytes=None,
        compute_units=len(os.sched_getaffinity(0)),
    )


def cuda_gpus() -> list[DeviceInfo]:
    return [_cuda_gpu(ordinal) for ordinal in range(cuda.gpu_count())]


def _cuda_gpu(ordinal: int) -> DeviceInfo:
    """Without a Gpu, which would create a context."""
    api = cuda.api()
    device = check(api.cuDeviceGet(ordinal))
    multiprocessors = api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    model = bytes(check(api.cuDeviceGetName(256, device))).partition(b"\0")[0]
    return DeviceInfo(
        name=f"cuda:{ordinal}",
        model=model.decode(errors="replace").strip(),
        memory_bytes=int(check(api.cuDeviceTotalMem(device))),
        max_allocation_bytes=None,
        compute_units=int(check(api.cuDeviceGetAttribute(multiprocessors, device))),
        uuid=_native.describe_uuid(ordinal),
    )


def opencl_devices() -> list[DeviceInfo]:
    return [
        DeviceInfo(
            name=f"opencl:{ordinal}",
            model=f"{device.name.strip()} ({device.platform.name.strip()})",
            memory_bytes=device.global_mem_size,
            max_allocation_bytes=device.max_mem_alloc_size,
            compute_units=device.max_compute_units,
        )
        for ordinal, device in enumerate(opencl.all_devices())
    ]
