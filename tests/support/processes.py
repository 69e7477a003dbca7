"""Real child processes, driven through a pipe, with a deadline on every wait."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback

DEADLINE_S = 60

# The fork server has no threads and no CUDA, so children start clean and in milliseconds.
_context = multiprocessing.get_context("forkserver")
# framelane loads its parts on first use, which fails in a child without descriptors or rights.
_PARTS = [
    "framelane.lane.discovery",
    "framelane.serving.client.client",
    "framelane.serving.server.server",
]
_context.set_forkserver_preload([*_PARTS, "pytest"])


class Pipe:
    """One end of the conversation between a test and its child."""

    def __init__(self, connection):
        self._connection = connection

    def send(self, value=None):
        self._connection.send((True, value))

    def receive(self, timeout=DEADLINE_S):
        assert self._connection.poll(timeout), f"the other process said nothing for {timeout} s"
        succeeded, value = self._connection.recv()
        assert succeeded, f"the child failed:\n{value}"
        return value

    def has_message(self):
        return self._connection.poll(0)


def _run(function, connection, environment, args, kwargs):
    os.environ.clear()
    os.environ.update(environment)
    try:
        connection.send((True, function(Pipe(connection), *args, **kwargs)))
    except BaseException:
        connection.send((False, traceback.format_exc()))
        raise SystemExit(1) from None


class Child(Pipe):
    """Runs `function(parent, *args)`. Its result, or its failure, is its last message."""

    def __init__(self, function, *args, **kwargs):
        ours, theirs = _context.Pipe()
        super().__init__(ours)
        self._process = _context.Process(
            target=_run, args=(function, theirs, dict(os.environ), args, kwargs)
        )
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def result(self, timeout=DEADLINE_S):
        value = self.receive(timeout)
        self._process.join(timeout)
        assert self._process.exitcode == 0, f"the child ended with {self._process.exitcode}"
        return value

    def kill(self):
        """Returns once the process is gone."""
        self._process.kill()
        self._process.join(DEADLINE_S)

    def pause(self):
        """Returns once every thread has stopped."""
        os.kill(self.pid, signal.SIGSTOP)
        eventually(lambda: all(state == "T" for state in self._thread_states()))

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def close(self):
        self.kill()
        self._process.close()
        self._connection.close()

    def _thread_states(self):
        for thread in os.listdir(f"/proc/{self.pid}/task"):
            with (
                contextlib.suppress(FileNotFoundError, ProcessLookupError),  # It has just ended.
                open(f"/proc/{self.pid}/task/{thread}/stat") as stat,
            ):
                yield stat.read().rpartition(")")[2].split()[0]


def eventually(condition, timeout=DEADLINE_S):
    """Return the first true result of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(0.005)
    return result


def wait_to_be_killed():
    time.sleep(10 * DEADLINE_S)
