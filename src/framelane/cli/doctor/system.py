"""The checks of the limits, and of the extras."""

import importlib.util
import resource
from collections.abc import Iterator

from framelane._native import headrooms
from framelane.cli.doctor.findings import Finding
from framelane.cli.text import size

_EXTRAS = {
    "cuda": (("cuda.bindings", "cuda.core"), "GPU lanes"),
    "kserve": (("tritonclient", "grpc", "aiohttp"), "serving over gRPC and HTTP"),
    "media": (
        (
            *("av", "PIL", "tifffile", "imagecodecs", "OpenEXR"),
            *("mcap", "rosbags", "lz4", "zstandard", "aiohttp"),
        ),
        "video, images, recording and the viewer",
    ),
    "metrics": (("prometheus_client",), "metrics for Prometheus"),
    "onnx": (("onnxruntime",), "serving ONNX models"),
    "opencl": (("pyopencl",), "servers on OpenCL devices"),
    "zenoh": (("zenoh", "cryptography"), "the bridge to other machines"),
}
_PROCESS_LIMITS = {
    resource.RLIMIT_AS: ("address space", "ulimit -v"),
    resource.RLIMIT_FSIZE: ("size of a file, and so of a frame,", "ulimit -f"),
}
_LITTLE_MEMORY = 256 << 20
_USUAL_DESCRIPTORS = 1024


def memory() -> Iterator[Finding]:
    if not (found := headrooms()):
        advice = "Mount /proc, or a shortage may end in a kill and not in an error."
        yield Finding("warning", "the memory that is left cannot be read", advice)
    elif (least := min(found))[0] < _LITTLE_MEMORY:
        advice = "Stop other programs, or raise the limit (docker run --memory, MemoryMax=)."
        yield Finding("warning", f"only {size(least[0])} are left {least[1]}", advice)
    else:
        yield Finding("ok", f"{size(least[0])} are left {least[1]}")
    for kind, (what, command) in _PROCESS_LIMITS.items():
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            summary = f"the {what} is limited to {size(limit)}"
            yield Finding("warning", summary, f"Run: {command} unlimited")


def descriptors() -> Iterator[Finding]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    summary = f"a process may open {soft}" + (f", and raise that to {hard}" if hard > soft else "")
    if soft >= _USUAL_DESCRIPTORS:
        yield Finding("ok", summary)
    else:
        advice = (
            "Each reader and each block takes some. Raise the limit with ulimit -n, LimitNOFILE= "
            "or docker run --ulimit nofile=."
        )
        yield Finding("warning", summary, advice)


def extras() -> Iterator[Finding]:
    installed = [name for name, (modules, _) in _EXTRAS.items() if all(map(_exists, modules))]
    if installed:
        yield Finding("ok", ", ".join(installed))
    for name, (_, purpose) in _EXTRAS.items():
        if name not in installed:
            yield Finding("absent", f"{name}, for {purpose}", f'pip install "framelane[{name}]"')


def _exists(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Of its parent.
        return False
