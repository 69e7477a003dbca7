"""Real `record` and `play` commands, and a quicker way to the same files in this process."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

from support.commands import running
from support.processes import DEADLINE_S

import framelane as fl
from framelane.recording.archive import Archive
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
def recorded_lanes(path, *lanes, device="cpu", compression="", **options):
    """Gives a writer for each lane, whose frames are in `path` after the block."""
    sink = functools.partial(McapSink, compression=compression)
    with (
        Archive(path, Mp4Sink if path.suffix == ".mp4" else sink, **options) as archive,
        ThreadPoolExecutor() as pool,
    ):
        recorder = Recorder(archive)
        for lane in lanes:
            recorder.join(lane)
        with contextlib.ExitStack() as stack:
            writers = [stack.enter_context(fl.Writer(lane, device=device)) for lane in lanes]
            work = pool.submit(recorder.run)
            yield writers
        work.result(DEADLINE_S)


@contextlib.contextmanager
def recorded(path, **options):
    with recorded_lanes(path, "cam", **options) as (writer,):
        yield writer


def read(path, **options):
    with fl.open_recording(path, **options) as recording:
        return [frame for _, frame in recording]


@contextlib.contextmanager
def played(path, *options):
    """Gives a reader, and the `framelane play` that it has joined."""
    with (
        running("play", path, "replay", "--wait-for-readers", 1, *options) as process,
        fl.Reader("replay", max_held=64) as reader,
    ):
        yield reader, process
