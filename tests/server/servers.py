"""A server in a child, whose function a test can hold still or make fail."""

import contextlib
import signal
import threading

import numpy as np
import pytest
from support.processes import eventually

import framelane as fl

PATIENCE_S = 20
HOLD, FAIL = -1, -2

gate = threading.Event()
_answering = threading.Lock()
holding = []
seen = []  # The first element of each row, for each run of `double`.


def number(value, size=4):
    return np.full(size, value, np.int64)


def double(x):
    """A request of HOLD waits for the gate, and one of FAIL raises."""
    firsts = x[..., 0].reshape(-1).tolist()
    seen.append(firsts)
    if HOLD in firsts:
        holding.append(True)
        gate.wait()
    if FAIL in firsts:
        raise ValueError("this request is bad")
    x *= 2
    return x


def echo(x):
    return x


def assert_doubles(client, value=21):
    assert client.call(number(value), timeout=PATIENCE_S).tolist() == [2 * value] * 4


def firsts_of(futures):
    return [int(future.result(PATIENCE_S).flat[0]) for future in futures]


@contextlib.contextmanager
def interrupted_once_blocked():
    """Expects the Ctrl-C that comes when two ticks of a timer find the block at the same place.

    For a child, since pytest's own timeout needs SIGALRM.
    """
    places = [None]

    def tick(_, frame):
        places.append((frame.f_code, frame.f_lasti))
        if places[-1] == places[-2]:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)  # Or a late tick may be followed at once.

    signal.signal(signal.SIGALRM, tick)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        yield


def _stats(server):
    return server.stats()


def _close(server):
    threading.Thread(target=server.close).start()


def _open_gate(server):
    gate.set()


def _count_holding(server):
    return len(holding)


def _seen(server):
    return seen


def _answer_questions(parent, server, usual_handler):
    eventually(lambda: signal.getsignal(signal.SIGINT) is not usual_handler)
    parent.send()
    with contextlib.suppress(EOFError):
        while True:
            question = parent.receive(None)
            with _answering:
                parent.send(question(server))


def _serve(parent, function, options):
    with fl.Server("model", function, **options) as server:
        arguments = parent, server, signal.getsignal(signal.SIGINT)
        threading.Thread(target=_answer_questions, args=arguments, daemon=True).start()
        server.serve_forever()
    _answering.acquire()  # The last answer goes before the child's result.


class Served:
    """Serves `function` as "model" in `child`, from the moment that this returns."""

    def __init__(self, spawn, function=double, **options):
        if options.get("device") == "cuda":
            options.setdefault("arrays", "cupy")
        self.child = spawn(_serve, function, options)
        self.pid = self.child.pid
        self.child.receive()

    def ask(self, question):
        """What `question(server)` returns in the child."""
        self.child.send(question)
        return self.child.receive()

    def stats(self):
        return self.ask(_stats)

    def seen(self):
        return self.ask(_seen)

    def hold(self, client):
        """Returns the future of a call that keeps one worker until `open_gate`."""
        before = self.ask(_count_holding)
        future = client.submit(number(HOLD))
        eventually(lambda: self.ask(_count_holding) > before, PATIENCE_S)
        return future

    def open_gate(self):
        self.ask(_open_gate)

    def start_closing(self):
        self.ask(_close)
