"""The checks that open real lanes."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np

import framelane as fl
from framelane.cli.doctor.findings import Finding
from framelane.lane.address import lane_folder

_READ_ONE_FRAME = """
import sys, framelane
with framelane.Reader(sys.argv[1], mode="latest") as reader:
    sys.stdout.buffer.write(reader.read().copy().tobytes())
"""


def send_frame(device: str) -> None:
    """Raises unless a frame of noise reaches another process intact, through a lane."""
    noise = np.random.default_rng().integers(0, 256, (480, 640, 3), np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "doctor.sock")
        with fl.Writer(address, device=device) as writer:
            writer.write(noise)
            command = [sys.executable, "-P", "-c", _READ_ONE_FRAME, address]
            reader = subprocess.run(command, capture_output=True)
    if reader.returncode:
        cause = reader.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(f"the reader ended with status {reader.returncode}. {cause}")
    if not reader.stdout.endswith(noise.tobytes()):
        raise RuntimeError("the frame arrived with other content than it was given")


def round_trip() -> Iterator[Finding]:
    send_frame("cpu")
    yield Finding("ok", "a frame went to another process and came back intact")


def folder() -> Iterator[Finding]:
    name = f"doctor {os.urandom(4).hex()}"
    with fl.Writer(name), fl.Reader(name, mode="latest"):
        yield Finding("ok", f"{lane_folder()} can hold lanes")
