"""A role in the chaos run, and the succession of processes that play it."""

import dataclasses
import os
import random
import signal
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from benchmarks.chaos_actors import Part, play_in_c
from benchmarks.chaos_checks import FRAMES
from benchmarks.harness import die_with_parent


class Crashed(Exception):
    """A process ended without being killed."""


class Actor:
    """Its processes are forks of this one, which imports framelane but never uses it.

    Those in Python call `play`, and those in C go on to execute `c_program`.
    """

    def __init__(
        self, part: Part, play: Callable[[Part], NoReturn], c_program: Path | None = None
    ) -> None:
        self.role = part.role
        self.score = part.score
        self.pid = 0
        self.lives = 0
        self.is_in_c = False
        self.kill_at: float | None = None
        self.resume_at: float | None = None
        self._part = part
        self._play = play
        self._c_program = c_program
        self._frames_at_start = 0

    @property
    def frames(self) -> int:
        return int(self.score[FRAMES])

    @property
    def is_set_up(self) -> bool:
        return self.frames > self._frames_at_start

    def start(self) -> None:
        rng = random.Random(self._part.rng.getrandbits(64))
        part = dataclasses.replace(self._part, life=self.lives, rng=rng)
        self.lives += 1
        self._frames_at_start = self.frames
        language = self.role.language
        self.is_in_c = language == "C" or (language == "either" and rng.random() < 0.5)
        act = partial(self._play, part)
        if self.is_in_c:
            assert self._c_program is not None
            act = partial(play_in_c, part, self._c_program)
        parent = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            _play_as_child(act, parent)

    def kill(self) -> None:
        """Returns once the process is gone."""
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            self._reap(0, expected=-signal.SIGKILL)

    def pause(self, until: float) -> None:
        os.kill(self.pid, signal.SIGSTOP)
        self.resume_at = until

    def resume(self) -> None:
        if self.resume_at is not None:
            os.kill(self.pid, signal.SIGCONT)
            self.resume_at = None

    def require_alive(self) -> None:
        if self.pid:
            self._reap(os.WNOHANG, expected=None)

    def has_killed_itself(self) -> bool:
        if self.pid:
            self._reap(os.WNOHANG, expected=-signal.SIGKILL)
        return not self.pid

    def _reap(self, options: int, expected: int | None) -> None:
        pid, status = os.waitpid(self.pid, options)
        if pid:
            self.pid, self.kill_at, self.resume_at = 0, None, None
            if (code := os.waitstatus_to_exitcode(status)) != expected:
                language = "C" if self.is_in_c else "Python"
                raise Crashed(f"the {self.role} in {language} ended by itself, with status {code}")


def _play_as_child(act: Callable[[], NoReturn], parent: int) -> NoReturn:
    try:
        die_with_parent()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent ends everyone.
        if os.getppid() == parent:
            act()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
