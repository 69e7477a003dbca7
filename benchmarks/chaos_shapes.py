"""A share and a collector under random SIGKILL and SIGSTOP: python -m benchmarks.chaos_shapes

Four senders write to a collector, and four members split the frames of one writer. At the end,
one frame kills every member that takes it. The exit status is 1 after a frame that was torn, lost,
dropped, out of order, repeated with no kill or not given up at its third attempt, and after a hang,
a crash or a leak.
"""

import random
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

import numpy as np

from benchmarks import chaos_shapes_actors as actors
from benchmarks.chaos import POOL_SHRINKS_S, Chaos, Hang, main
from benchmarks.chaos_actors import Part, Role
from benchmarks.chaos_checks import MISSED, TORN, Counters, shared_counters
from benchmarks.chaos_ledger import ATTEMPTS, Event, Ledger, Verdict, judge
from benchmarks.chaos_process import Actor
from benchmarks.chaos_shapes_actors import (
    DONE,
    DROPPED,
    GIVEN_UP,
    HALT,
    HALTED_AT,
    PEERS,
    POISON_SEQ,
    RETRIED,
    SIGNALS,
    UNFINISHED,
    WANTS_POISON,
    Stage,
    member_number,
)

_CALM_FRAMES = 300  # An idle pool keeps the blocks of its last frames.


class ShapesChaos(Chaos):
    _verdict: Verdict | None = None  # Only a share that has drained can be judged.
    _poison_attempts: list[int] | None = None

    def counts(self) -> dict[str, int]:
        signals = self._stage.signals
        return {
            "frames collected": self._collector.frames,
            "shared frames done": int(signals[DONE]),
            "retries": int(signals[RETRIED]),
            "frames given up": int(signals[GIVEN_UP]),
            "attempts at poison": len(self._poison_attempts or ()),
        }

    def faults(self) -> dict[str, int]:
        signals, collected = self._stage.signals, self._stage.collected
        faults = {
            "torn frames": sum(int(actor.score[TORN]) for actor in self._actors),
            "gaps in order": int(self._collector.score[MISSED]),
        }
        if (verdict := self._verdict) is None:
            return faults
        uncollected = int(np.maximum(np.array(self._sent) - collected, 0).sum())
        miscounted = abs(verdict.done - signals[DONE]) + abs(verdict.given_up - signals[GIVEN_UP])
        poison_was_misjudged = self._poison_attempts != list(range(1, ATTEMPTS + 1))
        return faults | {
            "lost frames": verdict.lost + uncollected,
            "dropped frames": int(signals[DROPPED]),
            "repeated frames": verdict.repeated,
            "wrong attempts": verdict.wrong_attempts + poison_was_misjudged,
            "miscounted frames": int(miscounted),
        }

    def _cast(self, folder: Path) -> list[Actor]:
        lives = self._wanted_kills + 2
        collected = shared_counters(PEERS * lives, folder).reshape(PEERS, lives)
        signals, ledger = shared_counters(len(SIGNALS), folder), Ledger(folder / "ledger")
        self._stage = stage = Stage(signals, ledger, collected)
        self._sent = [shared_counters(lives, folder) for _ in range(PEERS)]
        unused = shared_counters(1, folder)

        def cast(role: Role, play: Callable[[Part], NoReturn], sent: Counters = unused) -> Actor:
            rng = random.Random(self._rng.getrandbits(64))
            score = shared_counters(HALTED_AT + 1, folder)
            return Actor(Part(role, 0, self._device, rng, score, sent, self._calm), play)

        self._writer = cast(
            Role("work", "writer", survivor=True), partial(actors.write_to_share, stage)
        )
        self._members = [
            cast(Role("work", "member"), partial(actors.work, stage, index))
            for index in range(PEERS)
        ]
        self._collector = cast(
            Role("results", "collector", survivor=True), partial(actors.collect, stage)
        )
        self._senders = [
            cast(Role("results", "sender"), partial(actors.send, stage, index), sent)
            for index, sent in enumerate(self._sent)
        ]
        return [self._writer, self._collector, *self._members, *self._senders]

    def _warm_up(self) -> None:
        on_host = self._device == "cpu"
        self._calm[0] = on_host  # CUDA allocates on first use, so it must see every kind of frame.
        cast = [self._writer, self._collector, self._members[0], self._senders[0]]
        for actor in cast:
            actor.start()
        self._require_progress(cast, frames=200)
        self._drain()
        time.sleep(0.5 if on_host else POOL_SHRINKS_S)
        self.baseline = self._footprint()
        self._calm[0] = self._stage.signals[HALT] = False

    def _replace(self, actor: Actor) -> None:
        self._enter_kill(actor)
        super()._replace(actor)

    def _enter_kill(self, actor: Actor) -> None:
        if actor in self._members:
            member = member_number(self._members.index(actor), actor.lives - 1)
            self._stage.ledger.add(Event.KILLING, member)

    def _calm_down(self) -> None:
        signals, ledger = self._stage.signals, self._stage.ledger
        self._poison()
        self._drain()
        entries = list(ledger)
        self._verdict = judge(entries, self._writer.frames)
        self._poison_attempts = [
            entry.attempt
            for entry in entries
            if entry.event == Event.TOOK and entry.seq == signals[POISON_SEQ]
        ]

    def _poison(self) -> None:
        """With no other kill and no restart, so that exactly one member must be left."""
        self._stage.signals[WANTS_POISON] = True
        deadline = time.monotonic() + self._pace.hang
        while sum(member.has_killed_itself() for member in self._members) < ATTEMPTS:
            if time.monotonic() > deadline:
                raise Hang(f"the poison frame did not get to {ATTEMPTS} members")
            time.sleep(0.01)

    def _drain(self) -> None:
        """Halts the writers, waits until all their frames have arrived, and kills the victims."""
        signals = self._stage.signals
        senders = {index: sender for index, sender in enumerate(self._senders) if sender.pid}
        self._calm[0] = True
        self._require_progress([self._writer], frames=_CALM_FRAMES)
        signals[HALT] = True

        def has_drained() -> bool:
            if not self._writer.score[HALTED_AT] or signals[UNFINISHED]:
                return False
            return all(
                0 < sender.score[HALTED_AT] == self._stage.collected[index, sender.lives - 1]
                for index, sender in senders.items()
            )

        if not self._await(has_drained, self._pace.hang):
            raise Hang(f"frames of living writers were still missing after {self._pace.hang} s")
        time.sleep(0.1)  # For the writer's log, and for the members to let go of their views.
        for actor in self._victims:
            actor.kill()
            actor.score[HALTED_AT] = 0


if __name__ == "__main__":
    sys.exit(main(ShapesChaos, __doc__))
