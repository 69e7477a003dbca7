"""The chaos run of shares and collectors passes, and would not if a frame were mishandled."""

import dataclasses
import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.arrays import pattern
from support.processes import DEADLINE_S

import framelane as fl

ROOT = Path(__file__).parents[2]


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


@pytest.mark.slow
def test_a_short_run_passes():
    command = [sys.executable, "-m", "benchmarks.chaos_shapes", "--kills", "60", "--seed", "1"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert run.returncode == 0, run.stdout + run.stderr
    rows = {k: v.strip() for k, v in (line.split(":") for line in run.stdout.splitlines())}
    assert (rows["kills"], rows["attempts at poison"]) == ("60", "3")
    assert 0 < int(rows["kills of writers"]) < 60
    assert int(rows["frames collected"]) > 200
    assert int(rows["shared frames done"]) > 200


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
def test_the_ledger_judges_a_frames_history(load, tmp_path, history):
    module, (entries, expected) = load("chaos_ledger"), HISTORIES[history]
    ledger = module.Ledger(tmp_path / "ledger")
    for event, *numbers in entries:
        ledger.add(module.Event[event], *numbers)
    ledger.close()
    verdict = dataclasses.asdict(module.judge(ledger, frames=1))
    assert {name for name, count in verdict.items() if count} == expected


@pytest.mark.parametrize(
    ("order", "score"),
    [([1, 2], [2, 0, 0]), ([2], [1, 0, 1]), ([1, 1], [2, 0, 1]), ([1, 2, 3], [3, 1, 0])],
)
def test_the_collectors_check_notices_a_gap_a_repeat_and_a_wrong_bit(load, order, score):
    checks, frames = load("chaos_checks"), {}
    with fl.Reader("sink", collect=True) as reader, fl.Writer("sink", connect=True, name="0") as w:
        for seq in 1, 2, 3:
            image = pattern(seq)
            label = checks.Label(0, seq, checks.checksum(image))
            image[-1, -1, -1] ^= seq == 3
            w.write(image, meta=label)
            frames[seq] = reader.read(DEADLINE_S)
    found, collected = np.zeros(3, "int64"), np.zeros((1, 1), "int64")
    for seq in order:
        load("chaos_shapes_actors").check_collected(frames[seq], found, collected)
    assert found.tolist() == score
