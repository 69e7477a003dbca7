"""Work to be profiled, and ways to look into a real profile."""

import collections
import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time

from support.commands import command
from support.processes import DEADLINE_S

from framelane.profile.report import load


def burn(seconds):
    """Pure Python, for this much CPU time. The clock is a system call, so it is read rarely."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        for _ in range(2000):
            pass


def chunks_of(profile):
    with tempfile.TemporaryDirectory() as folder:
        profile.save(f"{folder}/trace.json")
        return load(f"{folder}/trace.json")


def rows(chunks, field):
    return [row for chunk in chunks for row in getattr(chunk, field)]


def samples(chunks, state="running", depth=-1):
    """By the name of the innermost function."""
    counts = collections.Counter()
    for chunk in chunks:
        for stack in chunk.stacks:
            counts[chunk.functions[stack.functions[depth]].name] += getattr(stack, state)
    return +counts


def pids_in(chunks, function):
    return {chunk.pid for chunk in chunks if function in [f.name for f in chunk.functions]}


def samplers():
    return [thread for thread in threading.enumerate() if thread.name == "framelane-sampler"]


@contextlib.contextmanager
def profiler(*arguments, **options):
    """`framelane profile` in a session of its own, all of which is killed when the block ends."""
    with subprocess.Popen(
        command("profile", *arguments),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def outcome(process):
    output, errors = process.communicate(timeout=DEADLINE_S)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def run_profiler(*arguments, **options):
    with profiler(*arguments, **options) as process:
        return outcome(process)
