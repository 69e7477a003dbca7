"""Lanes under random SIGKILL and SIGSTOP: python -m benchmarks.chaos --kills 5000 --seed 1

Writers and readers are in Python and in C, and every frame is checksummed. The exit status is 1
after a torn frame, a frame missed by a live FIFO reader, a hang, a crash or a leak. The seed fixes
each process's choices, but not their timing.
"""

import abc
import argparse
import contextlib
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.building import build_c
from benchmarks.chaos_actors import Part, Role, play
from benchmarks.chaos_checks import FRAMES, MISSED, TORN, shared_counters
from benchmarks.chaos_footprint import Footprint
from benchmarks.chaos_process import Actor, Crashed

ROLES = [
    Role("steady", "writer", survivor=True),
    Role("steady", "fifo", survivor=True),
    Role("steady", "fifo", "either"),
    Role("steady", "latest", "either"),
    Role("restarting", "writer"),
    Role("restarting", "fifo", "C", survivor=True),
    Role("restarting", "latest", survivor=True),
    Role("restarting", "fifo", "either"),
    Role("capped", "writer", capped=True),
    Role("capped", "fifo", survivor=True),
    Role("capped", "latest", "either"),
    # A writer in C cannot tell readers apart, so only its witness may be there when it starts.
    Role("steady C", "writer", "C", survivor=True),
    Role("steady C", "fifo", "C", survivor=True),
    Role("steady C", "fifo", "either"),
    Role("restarting C", "writer", "C"),
    Role("restarting C", "fifo", survivor=True),
]
_SHARE_KILLED_EARLY = 0.3
_KILLS_BETWEEN_CHECKS = 50
_FRAMES_OF_PROGRESS = 20  # More than any queue holds, so that they must be new ones.
POOL_SHRINKS_S = 7  # A pool keeps idle blocks for about 5 s.
_TICK_S = 0.002


@dataclass(frozen=True)
class Pace:
    """The longest of each random span, in seconds."""

    set_up: float  # From a process's start to an early kill.
    life: float  # From its first frame to any other kill.
    pause: float
    between_pauses: float
    hang: float  # Not random: how long a process may stand still while nobody is paused.
    slack: Footprint  # Allocators keep some memory. Descriptors and shared memory get no slack.


HOST = Pace(0.03, 0.35, 0.05, 0.1, 10, Footprint(0, 0, 16 << 10, 0))
GPU = Pace(1.5, 1.0, 0.2, 0.6, 30, Footprint(0, 0, 64 << 10, 16))


class Hang(Exception):
    """A process stood still although nothing held it back."""


class Chaos(abc.ABC):
    """Kills, pauses and restarts the actors that a subclass casts."""

    def __init__(self, kills: int, seed: int, device: str, folder: Path) -> None:
        self.kills = self.writer_kills = self.c_kills = self.early_kills = self.pauses = 0
        self.hangs = self.crashes = 0
        self.baseline: Footprint | None = None
        self.final: Footprint | None = None
        self._wanted_kills = kills
        self._device = device
        self._pace = HOST if device == "cpu" else GPU
        self._rng = random.Random(seed)
        self._calm = shared_counters(1, folder)
        self._actors = self._cast(folder)
        self._survivors = [actor for actor in self._actors if actor.role.survivor]
        self._victims = [actor for actor in self._actors if not actor.role.survivor]

    def run(self) -> None:
        try:
            self._warm_up()
            for actor in self._victims:
                self._start(actor)
            while self.kills < self._wanted_kills:
                self._kill_and_pause(min(self.kills + _KILLS_BETWEEN_CHECKS, self._wanted_kills))
                self._require_progress(self._actors)
            self._calm_down()
            self._await(self._is_back_at_baseline, 3 * POOL_SHRINKS_S, every=0.1)
        except (Hang, Crashed) as error:
            self.hangs += isinstance(error, Hang)
            self.crashes += isinstance(error, Crashed)
            print(f"after {self.kills} kills: {error}", file=sys.stderr)
        finally:
            for actor in self._actors:
                with contextlib.suppress(Crashed):
                    actor.kill()

    @property
    def is_flat(self) -> bool:
        if self.baseline is None or self.final is None:
            return False
        return self.final.is_within(self.baseline, self._pace.slack)

    @property
    def passed(self) -> bool:
        faults = sum(self.faults().values()) + self.hangs + self.crashes
        return faults == 0 and self.is_flat

    @abc.abstractmethod
    def counts(self) -> dict[str, int]:
        """Rows of the report that say what was tried."""

    @abc.abstractmethod
    def faults(self) -> dict[str, int]:
        """Rows of the report that must all be 0."""

    @abc.abstractmethod
    def _cast(self, folder: Path) -> list[Actor]: ...

    @abc.abstractmethod
    def _warm_up(self) -> None:
        """Takes the baseline, and leaves only the survivors running."""

    @abc.abstractmethod
    def _calm_down(self) -> None:
        """Leaves the survivors as they were at the baseline."""

    def _start(self, actor: Actor) -> None:
        actor.start()
        if self._rng.random() < _SHARE_KILLED_EARLY:
            actor.kill_at = time.monotonic() + self._rng.uniform(0, self._pace.set_up)

    def _kill_and_pause(self, until_kills: int) -> None:
        pace, uniform = self._pace, self._rng.uniform
        last_kill = time.monotonic()
        next_pause = last_kill + uniform(0, pace.between_pauses)
        while self.kills < until_kills:
            time.sleep(uniform(0, 2 * _TICK_S))
            now = time.monotonic()
            if now > last_kill + pace.hang:
                raise Hang(f"no new process got to its first frame in {pace.hang} s")
            for actor in self._actors:
                actor.require_alive()
                if actor.resume_at is not None and actor.resume_at <= now:
                    actor.resume()
            if now >= next_pause:
                self._rng.choice(self._actors).pause(until=now + uniform(0, pace.pause))
                self.pauses += 1
                next_pause = now + uniform(0, pace.between_pauses)
            for actor in self._victims:
                if actor.kill_at is None and actor.is_set_up:
                    actor.kill_at = now + uniform(0, pace.life)
                if actor.kill_at is not None and actor.kill_at <= now and self.kills < until_kills:
                    self._replace(actor)
                    last_kill = time.monotonic()

    def _replace(self, actor: Actor) -> None:
        actor.kill()
        self.kills += 1
        self.writer_kills += actor.role.kind in ("writer", "sender")
        self.c_kills += actor.is_in_c
        self.early_kills += not actor.is_set_up
        self._start(actor)

    def _require_progress(self, actors: Sequence[Actor], frames: int = _FRAMES_OF_PROGRESS) -> None:
        """Everyone must get on with no further signal, since the next kill could hide a hang."""
        began = time.monotonic()
        goals = {actor: actor.frames + frames for actor in actors}
        for actor in actors:
            actor.resume()

        def stuck() -> list[str]:
            return [f"the {actor.role}" for actor, goal in goals.items() if actor.frames < goal]

        if not self._await(lambda: not stuck(), self._pace.hang):
            raise Hang(f"{', '.join(stuck())} stood still for {self._pace.hang} s")
        for actor in actors:
            if actor.kill_at is not None:
                actor.kill_at += time.monotonic() - began

    def _await(self, condition: Callable[[], bool], seconds: float, every: float = _TICK_S) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for actor in self._actors:
                actor.require_alive()
            if condition():
                return True
            time.sleep(every)
        return False

    def _is_back_at_baseline(self) -> bool:
        self.final = self._footprint()
        return self.is_flat

    def _footprint(self) -> Footprint:
        """The least of a few looks, since a reader has one more socket while it dials."""
        looks = [Footprint.of([a.pid for a in self._survivors], self._device) for _ in range(3)]
        return Footprint(*map(min, *looks))


class BroadcastChaos(Chaos):
    def counts(self) -> dict[str, int]:
        return {"kills of C processes": self.c_kills, "frames checked": self._total(FRAMES)}

    def faults(self) -> dict[str, int]:
        return {"torn frames": self._total(TORN), "missed frames": self._total(MISSED)}

    def _total(self, column: int) -> int:
        return sum(int(a.score[column]) for a in self._actors if a.role.kind != "writer")

    def _cast(self, folder: Path) -> list[Actor]:
        published = {role.lane: shared_counters(self._wanted_kills + 2, folder) for role in ROLES}
        c_program = build_c("chaos_actor.c", folder)
        actors = []
        for role in ROLES:
            rng, score = random.Random(self._rng.getrandbits(64)), shared_counters(3, folder)
            part = Part(role, 0, self._device, rng, score, published[role.lane], self._calm)
            actors.append(Actor(part, play, c_program))
        return actors

    def _warm_up(self) -> None:
        """The baseline is taken once each survivor has handled frames, with its lane still open."""
        on_host = self._device == "cpu"
        self._calm[0] = on_host  # CUDA allocates on first use, so it must see every kind of frame.
        cast = [a for a in self._actors if a.role.survivor or a.role.kind == "writer"]
        for actor in cast:
            actor.start()
        self._require_progress(cast, frames=_FRAMES_OF_PROGRESS * (1 if on_host else 10))
        self._calm_down()
        time.sleep(0.5 if on_host else POOL_SHRINKS_S)
        self.baseline = self._footprint()
        self._calm[0] = False

    def _calm_down(self) -> None:
        self._calm[0] = True
        for actor in self._victims:
            actor.kill()


def report(chaos: Chaos, seconds: float) -> str:
    rows: dict[str, object] = {
        "kills": chaos.kills,
        "kills of writers": chaos.writer_kills,
        "kills during set-up": chaos.early_kills,
        "pauses": chaos.pauses,
        **chaos.counts(),
        **chaos.faults(),
        "hangs": chaos.hangs,
        "crashes": chaos.crashes,
    }
    if chaos.baseline is not None and chaos.final is not None:
        names = "descriptors", "shared memory, KiB", "private memory, KiB", "GPU memory, MiB"
        for name, before, after in zip(names, chaos.baseline, chaos.final, strict=True):
            if before or after:
                rows[name] = f"{before} -> {after}"
        rows["back at baseline"] = "yes" if chaos.is_flat else "no"
    rows["seconds"] = f"{seconds:.0f}"
    rows["result"] = "passed" if chaos.passed else "FAILED"
    return "\n".join(f"{name + ':':22}{value}" for name, value in rows.items())


def main(kind: type[Chaos], description: str | None) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--device", default="cpu", help='"cpu", "cuda" or "cuda:N"')
    arguments = parser.parse_args()
    if arguments.kills < 1:
        parser.error("--kills must be 1 or more")
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="framelane-chaos-") as folder:
        os.environ["FRAMELANE_DIR"] = f"{folder}/lanes"
        chaos = kind(arguments.kills, arguments.seed, arguments.device, Path(folder))
        chaos.run()
        print(report(chaos, time.monotonic() - began))
        return 0 if chaos.passed else 1


if __name__ == "__main__":
    sys.exit(main(BroadcastChaos, __doc__))
