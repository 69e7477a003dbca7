"""The checks of what a machine may lack: GPUs, ivshmem devices and the right to profile."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import framelane as fl
from framelane._native import RegionFile, ivshmem_devices
from framelane.cli.doctor.findings import Finding
from framelane.cli.doctor.trials import send_frame
from framelane.cli.text import size
from framelane.lane.address import parse_address
from framelane.memory.discovery import cuda_gpus, opencl_devices
from framelane.memory.opencl import driver

_KERNEL = "kernel void twice(global int *values) { values[get_global_id(0)] *= 2; }"


def cuda() -> Iterator[Finding]:
    try:
        first, *others = cuda_gpus()
    except fl.DeviceError as error:
        if Path("/dev/nvidiactl").exists():
            yield Finding("warning", "the NVIDIA driver is there, but cannot be used", str(error))
        else:
            yield Finding("absent", "no NVIDIA GPU, which only GPU lanes need", str(error))
        return
    send_frame(first.name)  # Only one, since a context takes memory from the work on a GPU.
    yield Finding("ok", f"{_describe(first)}. A frame on it reached another process intact.")
    for gpu in others:
        yield Finding("ok", _describe(gpu))


def opencl() -> Iterator[Finding]:
    try:
        devices = opencl_devices()
    except fl.DeviceError as error:
        yield Finding("absent", "no device, which only OpenCL servers need", str(error))
        return
    for info, device in zip(devices, driver.all_devices(), strict=True):
        if fault := _run_kernel(device):
            advice = f"Update its driver, or choose another device. It says: {fault}"
            yield Finding("warning", f"{_describe(info)}. It cannot run a kernel.", advice)
        else:
            yield Finding("ok", f"{_describe(info)}. It ran a kernel.")


def _run_kernel(device: Any) -> str | None:
    """What went wrong, if anything."""
    cl, values = driver.api(), np.arange(64, dtype=np.int32)
    try:
        queue = cl.CommandQueue(cl.Context([device]))
        on_device = cl.array.to_device(queue, values)
        cl.Program(queue.context, _KERNEL).build().twice(queue, values.shape, None, on_device.data)
        return None if np.array_equal(on_device.get(), 2 * values) else "a wrong result"
    except cl.Error as error:
        return " ".join(str(error).split())[:400]


def _describe(device: fl.DeviceInfo) -> str:
    return f"{device.name} is {device.model}, with {size(device.memory_bytes)}"


def ivshmem() -> Iterator[Finding]:
    devices = ivshmem_devices()
    if not devices:
        advice = "Give a guest one with -device ivshmem-plain. A host names the backing file."
        yield Finding("absent", "no device, which only a virtual machine needs", advice)
    for device in devices:
        address = parse_address(f"ivshmem:{device}")
        try:
            region = RegionFile(address, True)  # To test the right. Nothing is written.
        except fl.Error as error:
            yield Finding("warning", f"{address.name} cannot hold a lane", str(error))
        else:
            yield Finding("ok", f"{address.name} has {size(region.size)}, and can be mapped")


def profiling() -> Iterator[Finding]:
    capabilities = fl.profile.capabilities()
    yield Finding("ok", ", ".join(each.method for each in capabilities if each.available))
    for each in capabilities:
        if not each.available:
            yield Finding("absent", each.method, each.reason or "")
