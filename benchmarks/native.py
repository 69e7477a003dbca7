"""A polling hand-off from C beside iceoryx2's from Rust: python -m benchmarks.native

It needs a C compiler, and cargo with access to its registry.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.building import build_c
from benchmarks.harness import Case, Contender, describe_machine, main

SIZES = {"64 B": 64, "1080p": 1920 * 1080 * 3}


class Program(Contender):
    """It runs both sides and times itself. See hand_off.c."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size

    def lead(self, seconds: float) -> list[float]:
        return (np.frombuffer(self._run(0, seconds), np.uint64) / 2).tolist()

    def follow(self) -> None:
        self._run(1, 0)

    def close(self) -> None:
        """iceoryx2 leaves a segment behind."""
        turn = Path(os.environ["FRAMELANE_DIR"]).name
        for path in Path("/dev/shm").glob(f"framelane_bench_{turn}_*"):
            path.unlink(missing_ok=True)

    def _run(self, side: int, seconds: float) -> bytes:
        # Otherwise it would poll for ever after the other side has failed.
        ending_with_us = "setpriv", "--pdeathsig", "KILL"
        words = *ending_with_us, self.path, side, self.size, seconds
        return subprocess.check_output(list(map(str, words)))


def build_iceoryx2(folder: Path) -> Path | None:
    """From a copy, so that cargo leaves nothing among the sources."""
    name = "iceoryx2_hand_off"
    crate = shutil.copytree(Path(__file__).with_name(name), folder / name)
    build = ["cargo", "build", "--quiet", "--release", "--target-dir", crate / "target"]
    if shutil.which("cargo") is None or subprocess.run(build, cwd=crate).returncode != 0:
        return None
    return crate / "target" / "release" / name


def compare(folder: Path) -> int:
    programs = {"framelane from C": build_c("hand_off.c", folder)}
    if iceoryx2 := build_iceoryx2(folder):
        programs["iceoryx2 0.10 from Rust, tuned"] = iceoryx2
    cases = [
        Case(
            f"Hand-off, polling, {label}",
            {name: partial(Program, path, size) for name, path in programs.items()},
        )
        for label, size in SIZES.items()
    ]
    main(cases, describe_machine(["framelane"]), rounds=9)
    if not iceoryx2:
        print("iceoryx2 is missing, since cargo could not build it.", file=sys.stderr)
    return 0 if iceoryx2 else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(compare(Path(scratch)))
