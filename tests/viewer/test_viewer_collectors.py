"""A collector's frames are its own, so the viewer shows only its figures."""

import asyncio

import pytest

import framelane as fl
from framelane.lane.address import parse_address
from framelane.viewer.board import Board
from framelane.viewer.polling import StatsPoller


@pytest.mark.parametrize("address", [None, "sink"])
def test_a_collector_is_never_joined(address, monkeypatch):
    joined = []
    monkeypatch.setattr("framelane.viewer.tile.open_reader", joined.append)
    board, poller = (
        Board([address] if address else []),
        StatsPoller([parse_address(address)] if address else [], [] if address else None),
    )
    with fl.Reader("sink", collect=True) as reader, fl.Writer("sink", connect=True) as writer:
        writer.write(b"frame")
        reader.read(20)
        for _ in range(3):
            update, _ = board.update({}, asyncio.run(poller.poll(0)))
    poller.close()
    board.close()
    assert not joined
    assert [(lane.name, len(lane.stats.senders)) for lane in update.lanes] == [("sink", 1)]
