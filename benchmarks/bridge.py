"""The lossless bridge against plain zenoh-python, between two network namespaces. Needs root.

    python -m benchmarks.bridge

Each starts from a NumPy array in one process, and ends with one in another. Plain Zenoh publishes
`array.tobytes()` with blocking congestion control. The bridge has a writer and a reader as well as
its two commands. They take turns, and the ratio is the median over pairs of turns.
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
WARM_UP_S = 0.15
BRIDGE = [sys.executable, "-m", "framelane", "bridge"]
LANE = ["frames", "--insecure"]  # Plain Zenoh does not encrypt either.
ITSELF = [sys.executable, "-m", "benchmarks.bridge"]


def plain_session(role: str) -> zenoh.Session:
    """With the bridge's buffer sizes, and without shared memory, which would skip the network."""
    config = zenoh.Config()
    for key, size in BUFFERS.items():
        config.insert_json5(key, str(size))
    config.insert_json5("listen/endpoints", "[]")
    config.insert_json5(f"{role}/endpoints", f'["{PLAIN_ENDPOINT}"]')
    for feature in ("scouting/multicast", "scouting/gossip", "transport/shared_memory"):
        config.insert_json5(f"{feature}/enabled", "false")
    return zenoh.open(config)


def send_turns() -> None:
    """For each line of input, frames that begin with 1 for a while, and then one with 0."""
    with plain_session("listen") as session, fl.Writer("frames") as writer:
        publisher = session.declare_publisher(
            "frames", congestion_control=zenoh.CongestionControl.BLOCK
        )
        writer.wait_for_readers(timeout=20)
        while not publisher.matching_status.matching:
            time.sleep(0.01)
        senders = {"plain": lambda array: publisher.put(array.tobytes()), "bridge": writer.write}
        for line in sys.stdin:
            contender, seconds, size = line.strip().split(",")
            send, array = senders[contender], np.ones(SHAPES[size], np.uint8)
            end = time.monotonic() + WARM_UP_S + float(seconds)
            while time.monotonic() < end:
                send(array)
            array[0, 0, 0] = 0
            send(array)


def receive_turns() -> None:
    """For each line of input, prints the frames a second of one turn."""
    with plain_session("connect") as session, fl.Reader("frames") as reader:
        subscriber = session.declare_subscriber("frames")
        receivers: dict[str, Callable[[], np.ndarray]] = {
            "plain": lambda: np.frombuffer(subscriber.recv().payload.to_bytes(), np.uint8),
            "bridge": lambda: reader.read(20).array,
        }
        for line in sys.stdin:
            receive, times = receivers[line.split(",")[0]], []
            while receive().item(0):
                times.append(time.monotonic())
            times.append(time.monotonic())
            warm = [moment for moment in times if moment >= times[0] + WARM_UP_S]
            warm = warm if len(warm) > 1 else times
            print((len(warm) - 1) / (warm[-1] - warm[0]), flush=True)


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


def compare(seconds: float, turns: int) -> None:
    with (
        joined_namespaces() as (near, far),
        tempfile.TemporaryDirectory() as here,
        tempfile.TemporaryDirectory() as there,
        running([*near, *BRIDGE, "export", *LANE, "--listen", BRIDGE_ENDPOINT], here),
        running([*far, *BRIDGE, "import", *LANE, "--connect", BRIDGE_ENDPOINT], there),
        running([*near, *ITSELF, "--role", "send"], here) as sender,
        running([*far, *ITSELF, "--role", "receive"], there) as receiver,
    ):

        def turn(contender: str, size: str) -> float:
            for process in (receiver, sender):
                print(contender, seconds, size, sep=",", file=process.stdin, flush=True)
            return float(receiver.stdout.readline())

        print(f"{'Frames a second':<16}{'plain':>10}{'bridge':>10}{'bridge MB/s':>13}{'ratio':>8}")
        for size, shape in SHAPES.items():
            rates = [(turn("plain", size), turn("bridge", size)) for _ in range(turns)]
            plain, bridge = map(statistics.median, zip(*rates, strict=True))
            ratio = statistics.median(ours / theirs for theirs, ours in rates)
            megabytes = bridge * np.prod(shape) / 1e6
            print(f"{size:<16}{plain:>10.0f}{bridge:>10.0f}{megabytes:>13.0f}{ratio:>8.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of a turn")
    parser.add_argument("--turns", type=int, default=4, help="for each contender and size")
    parser.add_argument("--role", choices=["send", "receive"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role == "send":
        send_turns()
    elif options.role == "receive":
        receive_turns()
    elif os.geteuid() != 0:
        parser.exit(1, "making network namespaces needs root\n")
    else:
        compare(options.seconds, options.turns)


if __name__ == "__main__":
    main()
