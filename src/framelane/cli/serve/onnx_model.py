"""An .onnx file as a server's function, run by ONNX Runtime."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from framelane.errors import DeviceError, Error
from framelane.serving.kserve.model import Signature, Tensor

_CUDA = "CUDAExecutionProvider"
_ONLY_FATAL = 4  # Errors come as exceptions too, and would be printed twice.
# The types that ONNX Runtime exchanges with NumPy, and KServe's names for them.
_DATATYPES = {
    "tensor(bool)": "BOOL",
    "tensor(string)": "BYTES",
    "tensor(float16)": "FP16",
    "tensor(float)": "FP32",
    "tensor(double)": "FP64",
    **{f"tensor(int{bits})": f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"tensor(uint{bits})": f"UINT{bits}" for bits in (8, 16, 32, 64)},
}


class OnnxModel:
    """Several inputs, or several outputs, are a dict under the model's own names."""

    def __init__(self, path: Path, device: str, *, batched: bool, processes: int) -> None:
        self._session = _open_session(path, device, processes)
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self._inputs = [port.name for port in inputs]
        self._outputs = [port.name for port in outputs]
        self._texts = {port.name for port in inputs if port.type == "tensor(string)"}
        self._batched = batched
        for port in (*inputs, *outputs):
            if port.type not in _DATATYPES:
                raise Error(
                    f'"{port.name}" of {path} is a {port.type}, but only tensors of text and of '
                    "NumPy's real types can be served. Export the model with a Cast at that end, "
                    "or without it."
                )
            if batched and not port.shape and port in inputs:  # It would mix the callers' values.
                raise Error(
                    f'--max-batch needs a dynamic first axis, but "{port.name}" in {path} is a '
                    "scalar or has no stated shape. Export the model with one, or drop --max-batch."
                )
            if batched and port.shape and isinstance(port.shape[0], int):
                raise Error(
                    f'--max-batch needs a dynamic first axis, but that of "{port.name}" in {path} '
                    f"is fixed at {port.shape[0]}. Export the model with one, or drop --max-batch."
                )
        self.signature = Signature(
            "onnxruntime_onnx", tuple(map(_tensor, inputs)), tuple(map(_tensor, outputs))
        )

    def __call__(self, data: Any) -> Any:
        if not isinstance(data, dict):
            if len(self._inputs) != 1:
                raise ValueError(f"this model takes a dict with the keys {self._inputs}")
            data = {self._inputs[0]: data}
        for name in self._texts & data.keys():
            texts = np.array(data[name], object)
            # A batch of lists is joined leaf by leaf, which makes its axis the last.
            data = data | {name: np.moveaxis(texts, -1, 0).copy() if self._batched else texts}
        results = [
            array.tolist() if array.dtype == object else array
            for array in self._session.run(self._outputs, data)
        ]
        return results[0] if len(results) == 1 else dict(zip(self._outputs, results, strict=True))


def read_signature(load: Callable[[], OnnxModel]) -> Signature:
    """In a short-lived process, so that this one holds neither the weights nor a CUDA context."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_signature_of, load).result()
        except BrokenExecutor:
            raise Error("the process that loaded the model died") from None


def _signature_of(load: Callable[[], OnnxModel]) -> Signature:
    return load().signature


def _tensor(port: Any) -> Tensor:
    shape = tuple(length if isinstance(length, int) else -1 for length in port.shape)
    return Tensor(port.name, _DATATYPES[port.type], shape)


def _open_session(path: Path, device: str, processes: int) -> Any:
    kind, _, ordinal = device.partition(":")
    if kind == "opencl":
        raise DeviceError("ONNX Runtime has no OpenCL provider. Use --device cpu or cuda.")
    if not path.is_file():
        raise Error(f"there is no file {path}")
    runtime = _runtime()
    providers: list[Any] = ["CPUExecutionProvider"]
    if kind == "cuda":
        if _CUDA not in runtime.get_available_providers():
            raise DeviceError(
                "this ONNX Runtime has no CUDA provider. Use --device cpu, or run: "
                'pip uninstall onnxruntime && pip install "onnxruntime-gpu[cuda,cudnn]"'
            )
        with contextlib.redirect_stdout(sys.stderr):  # It prints what it cannot find.
            runtime.preload_dlls()  # Or CUDA and cuDNN from pip would not be found.
        providers.insert(0, (_CUDA, {"device_id": int(ordinal or 0)}))
    options = runtime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL
    if processes > 1:  # Or each would keep a thread spinning on every core.
        options.intra_op_num_threads = max(len(os.sched_getaffinity(0)) // processes, 1)
    try:
        session = runtime.InferenceSession(path, options, providers, enable_fallback=False)
    except Exception as error:  # Its exception classes have no other base in common.
        raise Error(f"ONNX Runtime cannot load {path}: {' '.join(str(error).split())}") from None
    session.disable_fallback()
    # When the provider's libraries do not load, it carries on with the CPU.
    if kind == "cuda" and _CUDA not in session.get_providers():
        raise DeviceError(
            f"ONNX Runtime could not start on {device}. Check nvidia-smi, and that the CUDA and "
            "cuDNN libraries that it needs are installed."
        )
    return session


def _runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read during the import.
    try:
        import onnxruntime
    except ImportError:
        raise Error('an .onnx file needs the onnx extra: pip install "framelane[onnx]"') from None
    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(_ONLY_FATAL)
    return onnxruntime
