"""Functions that a worker process can import."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

from framelane._native import is_tracing


def act(order):
    """Does what a dict says, and returns it with this process's pid."""
    if "touch" in order:
        Path(order["touch"]).write_text(str(os.getpid()))
    while "until" in order and not Path(order["until"]).exists():
        time.sleep(0.005)
    if "signal" in order:
        # After os.kill, this thread could go on and reply before another took the signal.
        signal.raise_signal(signal.Signals[order["signal"]])
    if "raise" in order:
        raise KeyError(order["raise"])
    return order | {"pid": os.getpid()}


def describe_batch(batch, metas):
    if (batch["x"] < 0).any():
        raise ValueError("negative")
    names = [f"{name} {meta}" for name, meta in zip(batch["name"], metas, strict=True)]
    return {"twice": batch["x"] * 2, "name": names, "size": [len(names)] * len(names)}


def end_a_fork(_):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    child.start()
    child.terminate()
    child.join(10)
    child.kill()
    return child.exitcode


def fork_and_die():
    """The fork lasts as long as the lane folder."""
    if os.fork() == 0:
        while os.path.exists(os.environ["FRAMELANE_DIR"]):
            time.sleep(0.01)
        os._exit(0)
    os._exit(3)


def optimization(_):
    return sys.flags.optimize


def slowly_double(x):
    time.sleep(0.002)
    return x * 2


def build_unless_broken():
    """Notes each try, and fails while the file "broken" is in the lane folder."""
    folder = Path(os.environ["FRAMELANE_DIR"])
    is_broken = (folder / "broken").exists()  # First, since a test removes it on seeing the note.
    with open(folder / "tries", "a") as tries:
        print(time.monotonic(), file=tries)
    if is_broken:
        raise FileNotFoundError("no weights")
    return act


def spin(seconds):
    """Returns this process's pid, if it is being profiled."""
    pid = os.getpid() if is_tracing() else None
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return pid
