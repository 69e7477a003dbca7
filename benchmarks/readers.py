"""What each further reader costs a writer, and to attach: python -m benchmarks.readers"""

import tempfile
import time

import numpy as np

import framelane as fl
from benchmarks.harness import ALWAYS, FORK, describe_machine

WRITES, ATTACHMENTS = 200, 50
SPINS = {"polling": ALWAYS, "sleeping": 0}


def drain(lane: str, spin_us: float) -> None:
    with fl.Reader(lane, spin_us=spin_us) as reader:
        for frame in reader:
            assert frame.array[0] == frame.seq


def time_writes(writer: fl.Writer) -> float:
    """CPU time, since with more readers than cores the woken ones take the writer's."""
    message, clock, times = np.zeros(8, "int64"), time.thread_time_ns, []
    for seq in range(1, WRITES + 1):
        message[0] = seq
        before, start = clock(), clock()
        writer.write(message)
        times.append(clock() - start - (start - before))
        while any(reader.unread for reader in writer.stats().readers):
            time.sleep(0.001)
    return float(np.median(times))


def time_attaching(lane: str) -> float:
    times = []
    for _ in range(ATTACHMENTS):
        start = time.perf_counter_ns()
        with fl.Reader(lane, mode="latest") as reader:
            assert reader.read().array[0] == WRITES
            times.append(time.perf_counter_ns() - start)
    return float(np.median(times))


def measure(lane: str, count: int, spin_us: float) -> tuple[float, float]:
    readers = [FORK.Process(target=drain, args=(lane, spin_us), daemon=True) for _ in range(count)]
    for reader in readers:
        reader.start()
    with fl.Writer(lane) as writer:
        writer.wait_for_readers(count, timeout=60)
        times = time_writes(writer), time_attaching(lane)
    for reader in readers:
        reader.join()
        assert reader.exitcode == 0
    return times


if __name__ == "__main__":
    print(f"{describe_machine(['numpy'])}\n")
    print("| Readers | A 64 B write, us of CPU | One more attaches and reads, us |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for manner, spin_us in SPINS.items():
            for count in (1, 8, 32):
                write_ns, attach_ns = measure(f"{folder}/lane", count, spin_us)
                print(f"| {count} {manner} | {write_ns / 1e3:,.1f} | {attach_ns / 1e3:,.0f} |")
