"""A request to stop reaches the end of a command's work exactly once."""

import contextlib
import signal
import threading
import time

import pytest

from framelane.cli.running import until_stopped


def swallow_a_stop(parent, number):
    with until_stopped():
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(number)
        threading.Event().wait()
    return "stopped"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_that_a_library_swallows_comes_again(spawn, number):
    assert spawn(swallow_a_stop, number).result() == "stopped"


def clean_up_slowly(parent):
    steps = []
    with until_stopped():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            time.sleep(0.2)
            steps.append("cleaned up")
    time.sleep(0.2)
    return [*steps, "went on"]


def test_a_stop_that_arrives_interrupts_nothing_more(spawn):
    assert spawn(clean_up_slowly).result() == ["cleaned up", "went on"]
