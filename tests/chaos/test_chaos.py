"""The chaos run passes, and would not if a frame were torn or missed."""

import importlib
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.arrays import pattern
from support.processes import DEADLINE_S, eventually

import framelane as fl

ROOT = Path(__file__).parents[2]


@pytest.fixture
def checks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.chaos_checks")


def new_checker(checks, published=(0, 0, 0), **options):
    return checks.Checker(np.zeros(3, "int64"), np.array(published), **options)


def frames_of(checks, life, count, tear=None):
    """All that one life of a writer publishes."""
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        for seq in range(1, count + 1):
            image = pattern(seq)
            label = checks.Label(life, seq, checks.checksum(image))
            image[-1, -1, -1] ^= seq == tear
            writer.write(image, meta=label)
        return [reader.read(5) for _ in range(count)]


@pytest.mark.slow
def test_a_short_run_passes():
    command = [sys.executable, "-m", "benchmarks.chaos", "--kills", "60", "--seed", "1"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert run.returncode == 0, run.stdout + run.stderr
    rows = {k: v.strip() for k, v in (line.split(":") for line in run.stdout.splitlines())}
    assert rows["kills"] == "60"
    assert int(rows["kills of writers"]) > 0
    assert 0 < int(rows["kills of C processes"]) < 60
    assert int(rows["pauses"]) > 0
    assert int(rows["frames checked"]) > 200


def test_the_checker_notices_one_wrong_bit(checks):
    checker = new_checker(checks, fifo=True)
    for frame in frames_of(checks, 0, 4, tear=3):
        checker.check(frame)
    assert checker.score.tolist() == [4, 1, 0]


def test_the_checker_notices_a_held_view_that_changes(checks):
    checker = new_checker(checks, fifo=True)
    first, second = frames_of(checks, 0, 2)
    label = checker.check(first)
    checker.check_again(first.array, label)
    assert checker.score[checks.TORN] == 0
    checker.check_again(second.array, label)
    assert checker.score[checks.TORN] == 1


@pytest.mark.parametrize(("fifo", "missed"), [(True, 2), (False, 0)])
def test_the_checker_counts_a_gap_against_a_fifo_reader_only(checks, fifo, missed):
    checker, image = new_checker(checks, fifo=fifo), pattern(1)
    with fl.Writer("cam") as writer, fl.Reader("cam", mode="latest") as reader:
        for seq in range(1, 5):
            writer.write(image, meta=checks.Label(0, seq, checks.checksum(image)))
            if seq in (1, 4):
                checker.check(reader.read(5))
    assert checker.score.tolist() == [2, 0, missed]


def test_the_checker_notices_frames_lost_with_their_writer(checks):
    checker = new_checker(checks, published=[5], fifo=True)
    for frame in frames_of(checks, 0, 3):
        checker.check(frame)
    checker.check_end()
    assert checker.score[checks.MISSED] == 2


def test_a_witness_notices_the_lost_end_of_a_life_a_lost_life_and_a_late_start(checks):
    checker = new_checker(checks, published=[3, 10, 2], fifo=True, witness=True)
    for frame in frames_of(checks, 0, 2) + frames_of(checks, 2, 2)[1:]:
        checker.check(frame)
    assert checker.score[checks.MISSED] == 1 + 10 + 1


@pytest.fixture
def c_witness(checks, tmp_path):
    """The part of a running witness in C."""
    from benchmarks.building import build_c
    from benchmarks.chaos_actors import Part, Role, c_arguments

    counters = [checks.shared_counters(count, tmp_path) for count in (3, 3, 1)]
    part = Part(Role("cam", "fifo", "C", survivor=True), 0, "cpu", random.Random(1), *counters)
    with subprocess.Popen([build_c("chaos_actor.c", tmp_path), *c_arguments(part)]) as process:
        yield part
        process.kill()


def test_the_c_checker_notices_a_wrong_bit_a_lost_end_and_a_lost_life(checks, c_witness):
    c_witness.published[:] = 3, 10, 2
    for life in 0, 2:
        with fl.Writer("cam") as writer:
            writer.wait_for_readers(timeout=DEADLINE_S)
            for seq in 1, 2:
                image = pattern(seq)
                label = checks.Label(life, seq, checks.checksum(image))
                image[-1, -1, -1] ^= (life, seq) == (0, 2)
                writer.write(image, meta=label)
    eventually(lambda: c_witness.score[checks.FRAMES] == 4)
    assert c_witness.score[checks.TORN] in (1, 2)  # It checks some frames again after a hold.
    assert c_witness.score[checks.MISSED] == 1 + 10
