"""Three RTSP cameras on one `framelane pub --reconnect`, through many kills of their server.

python -m benchmarks.cameras. It needs `mediamtx`, and fails if a target is missed.
"""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import framelane as fl
from benchmarks.chaos_footprint import Footprint
from benchmarks.harness import describe_machine
from benchmarks.rtsp import Server, camera

_NAMES = ("door", "yard", "gate")
_SIZE = (640, 360)
_DEADLINE_S = 30
_WARM_UP_KILLS = 5
# A reader that is held up makes its lane's pool grow, by as many slots as it queues.
_SLACK = Footprint(descriptors=0, shared_kib=32 << 10, private_kib=8 << 10, gpu_mib=0)


class Viewers:
    """A reader for each camera. A lane that ends, or a time that does not grow, is an error."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._readers = [stack.enter_context(fl.Reader(name, wait=False)) for name in _NAMES]
        self._times = dict.fromkeys(self._readers, -1.0)

    def read_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self._read(left)

    def first_frames_after(self, moment_ns: int) -> list[float]:
        """How many seconds later each camera's next frame was published."""
        delays: dict[fl.Reader, float] = {}
        while len(delays) < len(self._readers):
            if time.monotonic_ns() > moment_ns + _DEADLINE_S * 1e9:
                raise RuntimeError(f"a camera gave no frame for {_DEADLINE_S} s")
            for reader, published_ns in self._read(1):
                if published_ns > moment_ns:
                    delays.setdefault(reader, (published_ns - moment_ns) / 1e9)
        return list(delays.values())

    def _read(self, timeout: float) -> list[tuple[fl.Reader, int]]:
        found = []
        with contextlib.suppress(fl.Timeout):
            for reader in fl.wait(self._readers, timeout):
                with reader.read(0) as frame:
                    assert frame.meta["pts"] > self._times[reader], "pts did not grow"
                    self._times[reader] = frame.meta["pts"]
                    found.append((reader, frame.timestamp_ns))
        return found


def _descriptors_beside_blocks(pid: int) -> int:
    """The blocks of the pools count as shared memory."""
    count = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += "memfd:framelane-frames" not in os.readlink(link)
    return count


def run(kills: int, longest_outage_s: float) -> tuple[list[float], list[Footprint]]:
    """The times to resume, and what `pub` held at the start and after each kill."""
    chance, delays, footprints = random.Random(0), [], []
    with contextlib.ExitStack() as stack:
        os.environ["FRAMELANE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        server = stack.enter_context(Server())
        for name in _NAMES:
            stack.enter_context(camera(server.url(name), _SIZE))
        viewers = Viewers(stack)
        sources = [f"{name}={server.url(name)}" for name in _NAMES]
        command = [sys.executable, "-m", "framelane", "pub", *sources, "--reconnect"]
        pub = stack.enter_context(subprocess.Popen(command, stdout=sys.stderr))
        stack.callback(pub.terminate)
        for life in range(kills + 1):
            server.start()
            resumed = viewers.first_frames_after(time.monotonic_ns())
            delays += resumed if life else []  # The first also waits for Python to start.
            viewers.read_for(chance.uniform(0.3, 1.5))
            footprint = Footprint.of([pub.pid], "cpu")
            footprints.append(footprint._replace(descriptors=_descriptors_beside_blocks(pub.pid)))
            server.kill()
            viewers.read_for(chance.uniform(0.1, longest_outage_s))
    return delays, footprints


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--outage", type=float, default=3.0, help="the longest, in seconds")
    parser.add_argument("--resume", type=float, default=3.0, help="the target, in seconds")
    options = parser.parse_args()
    delays, footprints = run(options.kills, options.outage)

    print(describe_machine(["av"]))
    p50, p90, worst = np.percentile(delays, [50, 90, 100])
    print(f"\n{len(delays)} resumes: p50 {p50:.2f} s, p90 {p90:.2f} s, worst {worst:.2f} s\n")
    print("| Kills | Descriptors | Private MiB | Shared MiB |\n|--:|--:|--:|--:|")
    warm = min(_WARM_UP_KILLS, options.kills // 2)
    for kills in sorted({warm, options.kills, *range(0, options.kills, 10)}):
        descriptors, shared_kib, private_kib, _ = footprints[kills]
        print(f"| {kills} | {descriptors} | {private_kib / 1024:.1f} | {shared_kib / 1024:.1f} |")
    if worst > options.resume:
        sys.exit(f"Frames took more than {options.resume:g} s to resume.")
    if not footprints[-1].is_within(footprints[warm], _SLACK):
        sys.exit("Memory or descriptors grew.")


if __name__ == "__main__":
    main()
