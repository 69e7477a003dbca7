"""Signals, threads, forks and exits. The checks are in scenarios.c."""

import pytest
from c_programs import succeed


@pytest.fixture
def outcome(built):
    return lambda *arguments: succeed(built("tests/c/scenarios.c"), *arguments).strip()


def test_a_signal_ends_a_wait_only_through_its_handlers_interrupt(outcome, address):
    assert outcome("signals", address) == "ok"


def test_threads_share_both_ends_and_their_frames(outcome, address):
    assert outcome("threads", address) == "ok"


def test_a_fork_keeps_its_frames_and_leaves_its_parents_lane_alone(outcome, address):
    assert outcome("forks", address) == "ok"


def test_a_writer_that_exits_without_closing_has_died(outcome, address, monkeypatch):
    monkeypatch.setenv("FRAMELANE_SILENCE_S", "0.5")
    assert outcome("exit_without_closing", address) == "ok"


def test_writing_to_a_frame_is_a_segmentation_fault(outcome):
    assert outcome("write_to_a_frame", "cam") == "ok"
