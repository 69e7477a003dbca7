"""What write() costs its caller, for values that are too small for the copy to matter."""

import importlib.util
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import framelane as fl
from benchmarks.harness import Case, Contender

_WRITES = 32  # In a sample.


class Writes(Contender):
    """The CPU time of each write(), to a reader that never makes it wait."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = make

    def lead(self, seconds: float) -> list[float]:
        value, clock = self.make(), time.thread_time_ns
        times: list[float] = []
        with fl.Writer("values") as writer, fl.Reader("values", mode="latest"):
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                start = clock()
                for _ in range(_WRITES):
                    writer.write(value)
                times.append((clock() - start) / _WRITES)
        return times

    def follow(self) -> None:
        """It has no part."""


def array() -> Any:
    return np.zeros(16, "float32")


def tensor() -> Any:
    import torch  # Not in the parent, which must stay without threads.

    return torch.zeros(16)


def flat_dict() -> Any:
    return {f"sensor {i}": array() for i in range(48)}


def nested_dict() -> Any:
    return {"obs": flat_dict(), "reward": 1.0, "done": False}


CASES = [
    Case(
        "CPU time of write(), 48 small arrays",
        {
            "framelane, a dict": partial(Writes, flat_dict),
            "framelane, nested, with scalars": partial(Writes, nested_dict),
        },
    )
]
if importlib.util.find_spec("torch"):
    CASES.append(
        Case(
            "CPU time of write(), one small array",
            {
                "framelane, torch": partial(Writes, tensor),
                "framelane, NumPy": partial(Writes, array),
            },
        )
    )
