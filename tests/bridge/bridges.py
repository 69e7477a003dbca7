"""Real `framelane bridge` commands. The source lane is "cam", and its imported copy is "far"."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile

from support.peers import checked_seq, write_next
from support.processes import eventually

import framelane as fl

COMMAND = (sys.executable, "-m", "framelane", "bridge")
PATIENCE_S = 30


def free_endpoint(protocol="tcp"):
    """The port is left in TIME_WAIT, so that no other test is given it before Zenoh binds it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return f"{protocol}/127.0.0.1:{listener.getsockname()[1]}"


def run(*arguments, program=COMMAND, **options):
    command = [*program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


class Bridge:
    def __init__(self, *arguments, wrapper=()):
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*wrapper, *COMMAND, *arguments], stdout=self._output, stderr=subprocess.PIPE, text=True
        )

    def output(self):
        return os.pread(self._output.fileno(), 1 << 24, 0).decode(errors="replace")

    def await_output(self, text):
        eventually(lambda: text in self.output(), PATIENCE_S)

    def outcome(self):
        """The exit status, and what was written to stderr."""
        errors = self.process.communicate(timeout=PATIENCE_S)[1]
        return self.process.returncode, errors

    def kill(self):
        self.process.kill()
        self.process.wait(PATIENCE_S)

    def close(self):
        self.kill()
        if not self.process.stderr.closed:
            sys.stderr.write(self.outcome()[1])  # Shown when the test fails.
        self._output.close()


class Bridges(contextlib.ExitStack):
    """Starts commands, and kills them at the end of its `with` block."""

    def __init__(self, endpoint, wrappers=((), ()), options=()):
        super().__init__()
        self.endpoint = endpoint
        self.started = []
        self._wrappers = wrappers
        self._options = options

    def start(self, *arguments, wrapper=()):
        bridge = Bridge(*arguments, *self._options, wrapper=wrapper)
        self.callback(bridge.close)
        self.started.append(bridge)
        return bridge

    def exporter(self, *options):
        arguments = ("export", "cam", "--listen", self.endpoint, *options)
        return self.start(*arguments, wrapper=self._wrappers[0])

    def importer(self, *options, lane="far"):
        arguments = ("import", lane, "--name", "cam", "--connect", self.endpoint, *options)
        return self.start(*arguments, wrapper=self._wrappers[1])

    def ends(self, **reader_options):
        """The source's writer and the copy's reader, once the bridge has joined them."""
        writer = self.enter_context(fl.Writer("cam"))
        reader = self.enter_context(fl.Reader("far", **reader_options))
        writer.wait_for_readers(timeout=PATIENCE_S)
        return writer, reader


def assert_a_frame_crosses(writer, reader):
    write_next(writer)
    assert checked_seq(reader.read(PATIENCE_S)) == writer.stats().frames


def write_until_blocked(writer, shape):
    """Returns how many frames were written. Fails if the writer is never made to wait."""
    for count in range(1000):
        try:
            write_next(writer, shape, timeout=0.5)
        except fl.Timeout:
            return count
    raise AssertionError("nothing made the writer wait")
