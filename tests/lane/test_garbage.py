"""What only garbage holds counts toward no limit."""

import gc

import numpy as np
import pytest

import framelane as fl


@pytest.fixture(autouse=True)
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


def leave_in_a_cycle(thing, generation=None):
    cycle = [thing]
    cycle.append(cycle)
    if generation is not None:
        gc.collect(generation)  # It survives this one, and so grows older.


@pytest.mark.parametrize("generation", [None, 1])
def test_frames(device, generation):
    with fl.Writer("cam", device=device) as writer, fl.Reader("cam", max_held=2) as reader:
        for seq in range(1, 8):
            writer.write(b"x")
            leave_in_a_cycle(reader.read(5).array, generation)
            assert reader.stats().received == seq


def test_drafts():
    with fl.Writer("cam") as writer:
        for _ in range(600):
            leave_in_a_cycle(writer.loan(1, "uint8"))
        assert writer.write(b"x") == 1


def test_replies():
    with fl.Server("echo", lambda x: x), fl.Client("echo", max_held=2) as client:
        for value in range(8):
            reply = client.call_frame(np.array([value]), timeout=10)
            assert reply.array[0] == value
            leave_in_a_cycle(reply)
