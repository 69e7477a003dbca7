"""Real `record` and `play` commands, and a quicker way to the same files in this process."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from support.commands import running
from support.processes import DEADLINE_S

import framelane as fl
from framelane._output import OutputFile
from framelane.recording.mcap_sink import McapSink
from framelane.recording.mp4_sink import Mp4Sink
from framelane.recording.recorder import Recorder


def outcome(process):
    """The exit status, and what was written to stderr."""
    errors = process.communicate(timeout=DEADLINE_S)[1].decode()
    assert "Traceback" not in errors
    return process.returncode, errors


@contextlib.contextmanager
def recorded_by_command(path, *options, wrapper=()):
    """Gives a writer, and the `framelane record` that has joined it."""
    with (
        running("record", "cam", path, *options, wrapper=wrapper) as process,
        fl.Writer("cam") as writer,
    ):
        writer.wait_for_readers(timeout=DEADLINE_S)
        yield writer, process


@contextlib.contextmanager
def recorded(path, *, overwrite=False, device="cpu"):
    """Gives a writer whose frames are in `path` after the block."""
    with OutputFile(path, overwrite=overwrite) as file, ThreadPoolExecutor() as pool:
        sink = Mp4Sink(file) if path.suffix == ".mp4" else McapSink(file, "cam")
        recorder = Recorder(file, sink, max_frames=None, seconds=None)
        with fl.Writer("cam", device=device) as writer:
            work = pool.submit(recorder.run, fl.Reader("cam", device="cpu"), lambda: None)
            yield writer
        work.result(DEADLINE_S)


@contextlib.contextmanager
def played(path, *options):
    """Gives a reader, and the `framelane play` that it has joined."""
    with (
        running("play", path, "replay", "--wait-for-readers", 1, *options) as process,
        fl.Reader("replay", max_held=64) as reader,
    ):
        yield reader, process
