"""Datasets and checks for the loader's tests. Importing this skips a module where torch is not."""

import collections
import contextlib
import ctypes
import dataclasses
import importlib
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs torch")
DataLoader = importlib.import_module("framelane.torch").DataLoader
TorchLoader = torch.utils.data.DataLoader

# torch advises against more workers than cores.
many_workers = pytest.mark.filterwarnings("ignore:This DataLoader will create")

# Counts of 4-byte elements, on either side of the 64 KiB from which a tensor arrives with no copy.
SMALL, LARGE = 24, 24 << 10
both_sizes = pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])
# A new interpreter takes seconds to import torch.
START_METHODS = [
    "fork",
    pytest.param("spawn", marks=pytest.mark.slow),
    pytest.param("forkserver", marks=pytest.mark.slow),
]

Pair = collections.namedtuple("Pair", ["image", "label"])


@dataclasses.dataclass
class Record:
    image: object
    label: object


class Items(torch.utils.data.Dataset):
    """Item `index` is `make(index, *args)`."""

    def __init__(self, length, make, *args):
        self.length, self.make, self.args = length, make, args

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index >= self.length:
            raise IndexError(index)
        return self.make(index, *self.args)


def filled(index, size=LARGE):
    return torch.full((size,), index, dtype=torch.int32)


def filled_with_pid(index, size=LARGE):
    return filled(index, size), os.getpid()


def unchanged(value):
    return value


def number_in(tensor):
    """The one value that a tensor is filled with."""
    low, high = tensor.min().item(), tensor.max().item()
    assert low == high, f"the tensor holds values from {low} to {high}"
    return low


def numbers_in(batches):
    return [number_in(row) for batch in batches for row in batch]


def block_for_ever():
    """A C call that keeps the GIL and that no signal interrupts."""
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def running_processes():
    """The parent and the session of each process that has not ended, by pid."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            state, parent, _, session = (path / "stat").read_text().rpartition(")")[2].split()[:4]
            if state != "Z":
                found[int(path.name)] = (int(parent), int(session))
    return found


def children():
    return {pid for pid, (parent, _) in running_processes().items() if parent == os.getpid()}


def is_dense(tensor):
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != step:
            return False
        step *= size
    return tensor.numel() > 0


def assert_same_tensor(actual, expected, device):
    for name in ("dtype", "layout", "requires_grad", "is_nested"):
        assert getattr(actual, name) == getattr(expected, name), name
    assert actual.device.type == (device or expected.device.type)
    if expected.is_nested:
        for pair in zip(actual.unbind(), expected.unbind(), strict=True):
            assert torch.equal(pair[0].cpu(), pair[1])
        return
    assert actual.shape == expected.shape
    if actual.is_meta:
        return
    if expected.layout != torch.strided:
        assert torch.equal(actual.cpu().to_dense(), expected.to_dense())
    elif expected.is_quantized:
        assert actual.qscheme() == expected.qscheme()
        assert torch.equal(actual.cpu().dequantize(), expected.dequantize())
    else:
        if is_dense(expected) and expected.nbytes == expected.untyped_storage().nbytes():
            assert actual.stride() == expected.stride()
        elif is_dense(expected):  # A slice's dimensions of size 1 have strides of no meaning.
            assert actual.squeeze().stride() == expected.squeeze().stride()
        assert torch.equal(actual.cpu(), expected)


def assert_same(actual, expected, device=None):
    """Equal in type and value at every level, with every tensor on `device` if one is given."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert_same_tensor(actual, expected, device)
    elif isinstance(expected, np.ndarray):
        assert actual.dtype == expected.dtype
        assert np.array_equal(actual, expected)
    elif isinstance(expected, Mapping):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()), device)
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, device)
    elif hasattr(expected, "__dict__"):
        assert_same(vars(actual), vars(expected), device)
    else:
        assert actual == expected
