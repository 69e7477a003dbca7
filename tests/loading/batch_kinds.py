"""What users put in a batch. Each entry makes the same value for the same `size` every time."""

import collections

import numpy as np
from loaders import Pair, Record, torch


class Mask(torch.Tensor):
    pass


class Custom:
    def __init__(self, tensor):
        self.parts = {"tensor": tensor, "name": "custom"}


class Reduced:
    """Chooses its own way through pickle."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        return Reduced, (self.tensor + 0,)


def ramp(size):
    return torch.arange(size, dtype=torch.float32)


def grid(size):
    return ramp(size).reshape(-1, 4)


def packed(size):
    rows = [grid(size // 2), grid(size)]
    return torch.nn.utils.rnn.pack_sequence(rows, enforce_sorted=False)


def per_channel(size):
    scales, zeros = torch.tensor([1.0, 2.0, 3.0, 4.0]), torch.arange(4)
    return torch.quantize_per_channel(grid(4 * size) % 99, scales, zeros, 1, torch.qint8)


def as_type(dtype):
    return lambda size: (ramp(4 * size) % 7).to(dtype)


DTYPES = [
    *("bool", "uint8", "int8", "int16", "uint16", "int64", "float16", "bfloat16", "float64"),
    *("complex64", "complex128", "float8_e4m3fn"),
]
TENSORS = {
    **{name: as_type(getattr(torch, name)) for name in DTYPES},
    "empty": lambda size: torch.empty(0, size),
    "no dimensions": lambda size: torch.tensor(size),
    "conjugate": lambda size: torch.complex(ramp(size), ramp(size)).conj(),
    "negated": lambda size: torch.complex(ramp(size), ramp(size)).conj().imag,
    "transposed": lambda size: grid(size).T,
    "channels last": lambda size: ramp(size).reshape(2, -1, 2, 3).permute(0, 3, 1, 2),
    "channels last, one channel": lambda size: ramp(size).reshape(2, -1, 2, 1).permute(0, 3, 1, 2),
    "offset": lambda size: ramp(2 * size)[3:],
    "stepped": lambda size: grid(4 * size)[::2, 1:],
    "expanded": lambda size: ramp(size).expand(3, size),
    "overlapping": lambda size: ramp(size).unfold(0, 4, 2),
    "odd bytes": lambda size: [ramp(4 * size + 1).to(torch.uint8), ramp(size).double()],
    "requires grad": lambda size: ramp(size).requires_grad_(),
    "parameter": lambda size: torch.nn.Parameter(ramp(size)),
    "subclass": lambda size: ramp(size).as_subclass(Mask),
    "sparse": lambda size: grid(size).to_sparse(),
    "sparse rows": lambda size: grid(size).to_sparse_csr(),
    "quantized": lambda size: torch.quantize_per_tensor(ramp(4 * size) % 99, 0.5, 3, torch.quint8),
    "quantized by channel": per_channel,
    "nested": lambda size: torch.nested.nested_tensor([ramp(size), ramp(5)]),
}
STRUCTURES = {
    "namedtuple": lambda size: Pair(ramp(size), 3),
    "dataclass": lambda size: Record(ramp(size), ["a", ramp(2)]),
    "custom class": lambda size: Custom(ramp(size)),
    "own reduction": lambda size: Reduced(ramp(size)),
    "ragged": lambda size: [ramp(length) for length in (size, 0, size + 1, 3)],
    "ordered": lambda size: collections.OrderedDict(b=ramp(size), a=(ramp(size), {4: None})),
    "user dict": lambda size: collections.UserDict(ids=ramp(size)),
    "text": lambda size: ["größe\0 \U0001f39e" * size, b"\xff\0" * 2 * size, bytearray(4 * size)],
    "nothing": lambda size: None,
    "no tensors": lambda size: ((), [], {}, {1, 2}, 2**70, range(size)),
    "numpy": lambda size: [grid(size).numpy(), grid(size).numpy().T, grid(2 * size).numpy()[::2]],
    "numpy scalars": lambda size: [np.float32(size), np.array(size), np.empty((0, size))],
    "numpy records": lambda size: np.ones(size, [("a", ">i4"), ("b", "U2"), ("c", "M8[s]")]),
    "numpy objects": lambda size: np.array([None, "a", size], object),
}
# Moving these to a device has rules of its own, or none.
HOST_ONLY = {
    "packed sequence": packed,
    "jagged": lambda size: torch.nested.nested_tensor([ramp(size), ramp(5)], layout=torch.jagged),
    "meta": lambda size: torch.empty(size, device="meta"),
}
KINDS = TENSORS | STRUCTURES | HOST_ONLY
