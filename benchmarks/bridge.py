"""The lossless bridge against plain zenoh-python, between two network namespaces. Needs root.

    python -m benchmarks.bridge

Each starts from a NumPy array in one process, and ends with one in another. Plain Zenoh publishes
`array.tobytes()` with blocking congestion control. The bridge has a writer and a reader as well as
its two commands. So has "relayed", which is plain Zenoh between two lanes, with no checks, meta or
timestamps. They take turns, and a share is the median over rounds of turns. CPU time is that of
all of a contender's processes.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import zenoh

import framelane as fl
from framelane.bridge.session import BUFFERS

SHAPES = {
    "64x64 RGB": (64, 64, 3),
    "320x240 RGB": (240, 320, 3),
    "640x480 RGB": (480, 640, 3),
    "1080p RGB": (1080, 1920, 3),
    "4K RGBA": (2160, 3840, 4),
}
ADDRESSES = ("192.0.2.1", "192.0.2.2")
PLAIN_ENDPOINT = f"tcp/{ADDRESSES[0]}:7447"
BRIDGE_ENDPOINT = f"tcp/{ADDRESSES[0]}:7448"
RELAY_ENDPOINT = f"tcp/{ADDRESSES[0]}:7449"
WARM_UP_S = 0.15
BRIDGE = [sys.executable, "-m", "framelane", "bridge"]
LANE = ["frames", "--insecure"]  # Plain Zenoh does not encrypt either.
ITSELF = [sys.executable, "-m", "benchmarks.bridge"]


def plain_session(role: str, endpoint: str = PLAIN_ENDPOINT) -> zenoh.Session:
    """With the bridge's buffer sizes, and without shared memory, which would skip the network."""
    config = zenoh.Config()
    for key, size in BUFFERS.items():
        config.insert_json5(key, str(size))
    config.insert_json5("listen/endpoints", "[]")
    config.insert_json5(f"{role}/endpoints", f'["{endpoint}"]')
    for feature in ("scouting/multicast", "scouting/gossip", "transport/shared_memory"):
        config.insert_json5(f"{feature}/enabled", "false")
    return zenoh.open(config)


def matched_publisher(session: zenoh.Session) -> zenoh.Publisher:
    blocking = zenoh.CongestionControl.BLOCK
    publisher = session.declare_publisher("frames", congestion_control=blocking)
    while not publisher.matching_status.matching:
        time.sleep(0.01)
    return publisher


def relay_out() -> None:
    with plain_session("listen", RELAY_ENDPOINT) as session:
        publisher = matched_publisher(session)
        for frame in fl.Reader("relayed", spin_us=0):
            publisher.put(frame.array.tobytes())


def relay_in() -> None:
    with plain_session("connect", RELAY_ENDPOINT) as session, fl.Writer("relayed") as writer:
        writer.wait_for_readers()
        subscriber = session.declare_subscriber("frames")
        for sample in subscriber:
            writer.write(np.frombuffer(sample.payload.to_bytes(), np.uint8))


def send_turns() -> None:
    """For each line of input, frames that begin with 1 for a while, and then one with 0."""
    with (
        plain_session("listen") as session,
        fl.Writer("frames") as writer,
        fl.Writer("relayed") as relayed,
    ):
        writer.wait_for_readers(timeout=20)
        relayed.wait_for_readers(timeout=20)
        publisher = matched_publisher(session)
        senders = {
            "plain": lambda array: publisher.put(array.tobytes()),
            "relayed": relayed.write,
            "bridge": writer.write,
        }
        for line in sys.stdin:
            contender, seconds, size = line.strip().split(",")
            send, array = senders[contender], np.ones(SHAPES[size], np.uint8)
            end = time.monotonic() + WARM_UP_S + float(seconds)
            while time.monotonic() < end:
                send(array)
            array[0, 0, 0] = 0
            send(array)


def receive_turns() -> None:
    """For each line of input, prints the frames a second of one turn, and their number."""
    with (
        plain_session("connect") as session,
        fl.Reader("frames") as reader,
        fl.Reader("relayed") as relayed,
    ):
        subscriber = session.declare_subscriber("frames")
        receivers: dict[str, Callable[[], np.ndarray]] = {
            "plain": lambda: np.frombuffer(subscriber.recv().payload.to_bytes(), np.uint8),
            "relayed": lambda: relayed.read(20).array,
            "bridge": lambda: reader.read(20).array,
        }
        for line in sys.stdin:
            receive, times = receivers[line.split(",")[0]], []
            while receive().item(0):
                times.append(time.monotonic())
            times.append(time.monotonic())
            warm = [moment for moment in times if moment >= times[0] + WARM_UP_S]
            warm = warm if len(warm) > 1 else times
            print((len(warm) - 1) / (warm[-1] - warm[0]), len(times), flush=True)


@contextlib.contextmanager
def running(command: list[str], folder: str = "") -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "FRAMELANE_DIR": folder},
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def joined_namespaces() -> Iterator[list[list[str]]]:
    """A command prefix for each of two new network namespaces, joined by a veth pair."""
    keeper = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with running(keeper) as first, running(keeper) as second:
        prefixes = []
        for process in (first, second):
            process.stdout.readline()
            prefixes.append(["nsenter", "--net", "--target", str(process.pid)])
        pair = f"ip link add wire type veth peer name wire netns {second.pid}"
        subprocess.run([*prefixes[0], *pair.split()], check=True)
        for prefix, address in zip(prefixes, ADDRESSES, strict=True):
            for setting in (f"address add {address}/24 dev wire", "link set wire up"):
                subprocess.run([*prefix, "ip", *setting.split()], check=True)
        yield prefixes


def cpu_seconds(process: subprocess.Popen[str]) -> float:
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in threads) / 1e9


def compare(seconds: float, turns: int, sizes: list[str]) -> None:
    with (
        joined_namespaces() as (near, far),
        tempfile.TemporaryDirectory() as here,
        tempfile.TemporaryDirectory() as there,
        running([*near, *BRIDGE, "export", *LANE, "--listen", BRIDGE_ENDPOINT], here) as exporter,
        running([*far, *BRIDGE, "import", *LANE, "--connect", BRIDGE_ENDPOINT], there) as importer,
        running([*near, *ITSELF, "--role", "send"], here) as sender,
        running([*far, *ITSELF, "--role", "receive"], there) as receiver,
        running([*near, *ITSELF, "--role", "relay-out"], here) as outward,
        running([*far, *ITSELF, "--role", "relay-in"], there) as inward,
    ):
        between = {"plain": [], "relayed": [outward, inward], "bridge": [exporter, importer]}

        def turn(contender: str, size: str) -> tuple[float, float]:
            """Frames a second, and CPU microseconds for each."""
            processes = [sender, *between[contender], receiver]
            before = sum(map(cpu_seconds, processes))
            for process in (receiver, sender):
                print(contender, seconds, size, sep=",", file=process.stdin, flush=True)
            rate, frames = map(float, receiver.stdout.readline().split())
            return rate, (sum(map(cpu_seconds, processes)) - before) / frames * 1e6

        print(f"{'':<22}{'frames/s':>10}{'of plain':>10}{'CPU us/frame':>14}")
        for size in sizes:
            rounds = [{name: turn(name, size) for name in between} for _ in range(turns)]
            for name in between:
                rate, cpu = map(statistics.median, zip(*(r[name] for r in rounds), strict=True))
                share = statistics.median(r[name][0] / r["plain"][0] for r in rounds)
                print(f"{size:<14}{name:<8}{rate:>10.0f}{share:>10.0%}{cpu:>14.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of a turn")
    parser.add_argument("--turns", type=int, default=3, help="for each contender and size")
    parser.add_argument("--size", choices=SHAPES, action="append", help="by default, all")
    roles = {
        "send": send_turns,
        "receive": receive_turns,
        "relay-out": relay_out,
        "relay-in": relay_in,
    }
    parser.add_argument("--role", choices=roles, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        roles[options.role]()
    elif os.geteuid() != 0:
        parser.exit(1, "making network namespaces needs root\n")
    else:
        compare(options.seconds, options.turns, options.size or list(SHAPES))


if __name__ == "__main__":
    main()
