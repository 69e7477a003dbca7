"""Small CUDA kernels, compiled for the GPU at hand by NVRTC on first use."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

from framelane.errors import DeviceError
from framelane.memory.cuda.driver import Gpu
from framelane.memory.cuda.errors import check

_THREADS = 256
_MAX_BLOCKS = 1 << 16
_compiling = threading.Lock()  # Threads that import NVRTC at once see it half loaded.


class Kernel:
    """`source` defines `extern "C" __global__ void <name>(...)`, with a grid-stride loop."""

    def __init__(self, name: str, source: str) -> None:
        self._name = name
        self._source = source
        self._functions: dict[Gpu, Any] = {}

    def launch(self, gpu: Gpu, stream: int, items: int, arguments: Sequence[Any]) -> None:
        """`arguments` are ctypes values."""
        if gpu not in self._functions:
            with _compiling:
                self._functions[gpu] = self._functions.get(gpu) or self._load(gpu)
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        grid = min(-(-items // _THREADS), _MAX_BLOCKS), 1, 1
        with gpu as cuda:
            check(
                cuda.cuLaunchKernel(
                    self._functions[gpu],
                    *grid,
                    *(_THREADS, 1, 1),
                    0,
                    stream,
                    ctypes.addressof(pointers),
                    0,
                )
            )

    def compile(self, architecture: int, device: str) -> bytes:
        """`architecture` is the compute capability, such as 75 for 7.5."""
        try:
            from cuda.bindings import nvrtc
            from cuda.core import Program, ProgramOptions

            _, supported = nvrtc.nvrtcGetSupportedArchs()
            _, version, _ = nvrtc.nvrtcVersion()
        except (ImportError, RuntimeError) as error:
            raise DeviceError(
                f'compiling the kernel "{self._name}" needs NVRTC: pip install "framelane[cuda]"'
            ) from error
        if architecture not in supported:
            age, other = (
                ("old", "an older") if architecture < min(supported) else ("new", "a newer")
            )
            raise DeviceError(
                f"{device} (compute capability {architecture / 10}) is too {age} for the NVRTC of "
                f'CUDA {version}, which the kernel "{self._name}" needs. Install {other} '
                "cuda-bindings[all]."
            )
        options = ProgramOptions(arch=f"sm_{architecture}")
        return bytes(Program(self._source, "c++", options).compile("cubin").code)

    def _load(self, gpu: Gpu) -> Any:
        major, minor = (gpu.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        cubin = self.compile(10 * major + minor, gpu.name)
        with gpu as cuda:
            module = check(cuda.cuModuleLoadData(cubin))
            return check(cuda.cuModuleGetFunction(module, self._name.encode()))
