"""The chaos runs pass, and would not if a frame were torn, missed or mishandled."""

import dataclasses
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.arrays import pattern
from support.processes import DEADLINE_S, eventually

import framelane as fl
from benchmarks import chaos_checks as checks
from benchmarks.building import build_c
from benchmarks.chaos_actors import Part, Role, c_arguments
from benchmarks.chaos_ledger import Event, Ledger, judge
from benchmarks.chaos_shapes_actors import check_collected

ROOT = Path(__file__).parents[2]


def report_of(benchmark):
    """The rows of a short run that passes."""
    command = [sys.executable, "-m", f"benchmarks.{benchmark}", "--kills", "60", "--seed", "1"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert run.returncode == 0, run.stdout + run.stderr
    rows = {k: v.strip() for k, v in (line.split(":") for line in run.stdout.splitlines())}
    assert rows["kills"] == "60"
    assert 0 < int(rows["kills of writers"]) < 60
    assert int(rows["pauses"]) > 0
    return rows


@pytest.mark.slow
def test_a_short_run_of_plain_lanes_passes():
    rows = report_of("chaos")
    assert 0 < int(rows["kills of C processes"]) < 60
    assert int(rows["frames checked"]) > 200


@pytest.mark.slow
def test_a_short_run_of_a_share_and_a_collector_passes():
    rows = report_of("chaos_shapes")
    assert rows["attempts at poison"] == "3"
    assert int(rows["frames collected"]) > 200
    assert int(rows["shared frames done"]) > 200


def new_checker(published=(0, 0, 0), **options):
    return checks.Checker(np.zeros(3, "int64"), np.array(published), **options)


def write_labelled(writer, life, seq, *, is_torn=False):
    image = pattern(seq)
    label = checks.Label(life, seq, checks.checksum(image))
    image[-1, -1, -1] ^= is_torn
    writer.write(image, meta=label)


def frames_of(life, count, tear=None):
    """All that one life of a writer publishes."""
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        for seq in range(1, count + 1):
            write_labelled(writer, life, seq, is_torn=seq == tear)
        return [reader.read(DEADLINE_S) for _ in range(count)]


def test_the_checker_notices_one_wrong_bit():
    checker = new_checker(fifo=True)
    for frame in frames_of(0, 4, tear=3):
        checker.check(frame)
    assert checker.score.tolist() == [4, 1, 0]


def test_the_checker_notices_a_held_view_that_changes():
    checker = new_checker(fifo=True)
    first, second = frames_of(0, 2)
    label = checker.check(first)
    checker.check_again(first.array, label)
    assert checker.score[checks.TORN] == 0
    checker.check_again(second.array, label)
    assert checker.score[checks.TORN] == 1


@pytest.mark.parametrize(("fifo", "missed"), [(True, 2), (False, 0)])
def test_the_checker_counts_a_gap_against_a_fifo_reader_only(fifo, missed):
    checker = new_checker(fifo=fifo)
    with fl.Writer("cam") as writer, fl.Reader("cam", mode="latest") as reader:
        for seq in range(1, 5):
            write_labelled(writer, 0, seq)
            if seq in (1, 4):
                checker.check(reader.read(DEADLINE_S))
    assert checker.score.tolist() == [2, 0, missed]


def test_the_checker_notices_frames_lost_with_their_writer():
    checker = new_checker(published=[5], fifo=True)
    for frame in frames_of(0, 3):
        checker.check(frame)
    checker.check_end()
    assert checker.score[checks.MISSED] == 2


def test_a_witness_notices_the_lost_end_of_a_life_a_lost_life_and_a_late_start():
    checker = new_checker(published=[3, 10, 2], fifo=True, witness=True)
    for frame in frames_of(0, 2) + frames_of(2, 2)[1:]:
        checker.check(frame)
    assert checker.score[checks.MISSED] == 1 + 10 + 1


@pytest.fixture
def c_witness(tmp_path):
    """The part of a running witness in C."""
    counters = [checks.shared_counters(count, tmp_path) for count in (3, 3, 1)]
    part = Part(Role("cam", "fifo", "C", survivor=True), 0, "cpu", random.Random(1), *counters)
    with subprocess.Popen([build_c("chaos_actor.c", tmp_path), *c_arguments(part)]) as process:
        yield part
        process.kill()


def test_the_c_checker_notices_a_wrong_bit_a_lost_end_and_a_lost_life(c_witness):
    c_witness.published[:] = 3, 10, 2
    for life in 0, 2:
        with fl.Writer("cam") as writer:
            writer.wait_for_readers(timeout=DEADLINE_S)
            for seq in 1, 2:
                write_labelled(writer, life, seq, is_torn=(life, seq) == (0, 2))
    eventually(lambda: c_witness.score[checks.FRAMES] == 4)
    assert c_witness.score[checks.TORN] in (1, 2)  # It checks some frames again after a hold.
    assert c_witness.score[checks.MISSED] == 1 + 10


def took(member, attempt):
    return [("TOOK", member, 1, attempt)]


def finishing(member, attempt):
    return [*took(member, attempt), ("FINISHING", member, 1, attempt)]


def did(member, attempt):
    return [*finishing(member, attempt), ("FINISHED", member, 1, attempt)]


def killed(member):
    return [("KILLING", member)]


def failed(attempts):
    return [entry for n in range(1, attempts + 1) for entry in took(n, n) + killed(n)]


GAVE_UP = [("GAVE_UP", 0, 1)]
HISTORIES = {
    "done at once": (did(1, 1), {"done"}),
    "done after two kills": (failed(2) + did(3, 3), {"done"}),
    "killed in a done() that counted": (finishing(1, 1) + killed(1), {"done"}),
    "killed in a done() that did not": (finishing(1, 1) + killed(1) + did(2, 2), {"done"}),
    "killed in read()": (killed(1) + did(2, 2), {"done"}),
    "given up after three kills": (failed(3) + GAVE_UP, {"given_up"}),
    "never dealt": ([], {"lost"}),
    "not retried": (failed(1), {"lost"}),
    "dealt twice": (took(1, 1) + killed(1) + did(2, 1), {"done", "repeated"}),
    "retried although done": (did(1, 1) + killed(1) + did(2, 2), {"done", "repeated"}),
    "retried before the kill": (took(1, 1) + did(2, 2) + killed(1), {"done", "repeated"}),
    "retried with no kill": (did(1, 2), {"done", "wrong_attempts"}),
    "a fourth attempt": (failed(3) + did(4, 4), {"done", "wrong_attempts"}),
    "given up early": (failed(2) + GAVE_UP, {"given_up", "wrong_attempts"}),
    "given up although done": (failed(2) + did(3, 3) + GAVE_UP, {"given_up", "wrong_attempts"}),
}


@pytest.mark.parametrize("history", HISTORIES)
def test_the_ledger_judges_a_frames_history(tmp_path, history):
    entries, expected = HISTORIES[history]
    ledger = Ledger(tmp_path / "ledger")
    for event, *numbers in entries:
        ledger.add(Event[event], *numbers)
    ledger.close()
    verdict = dataclasses.asdict(judge(ledger, frames=1))
    assert {name for name, count in verdict.items() if count} == expected


@pytest.mark.parametrize(
    ("order", "score"),
    [([1, 2], [2, 0, 0]), ([2], [1, 0, 1]), ([1, 1], [2, 0, 1]), ([1, 2, 3], [3, 1, 0])],
)
def test_the_collectors_check_notices_a_gap_a_repeat_and_a_wrong_bit(order, score):
    frames = {}
    with fl.Reader("sink", collect=True) as reader, fl.Writer("sink", connect=True, name="0") as w:
        for seq in 1, 2, 3:
            write_labelled(w, 0, seq, is_torn=seq == 3)
            frames[seq] = reader.read(DEADLINE_S)
    found, collected = np.zeros(3, "int64"), np.zeros((1, 1), "int64")
    for seq in order:
        check_collected(frames[seq], found, collected)
    assert found.tolist() == score
