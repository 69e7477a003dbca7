"""A server under load, on the CPU: python -m benchmarks.serving_load"""

import argparse
import concurrent.futures
import os
import statistics
import tempfile
import time

import framelane as fl
from benchmarks.harness import FORK, describe_machine

SERVICE_S = 0.02


def hold_the_gil(count: int) -> int:
    return sum(number * number for number in range(count))


def wait(value: int) -> int:
    time.sleep(SERVICE_S)
    return value


def rate_of(function, value: int, seconds: float, **options) -> float:
    """Calls a second, with every worker busy."""
    with fl.Server("m", function, **options), fl.Client("m") as client:
        results = client.map(iter(lambda: value, None))
        for _ in range(10):
            next(results)
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            next(results)
            count += 1
        return count / (time.perf_counter() - start)


def offer(rate: float, timeout: float, seconds: float) -> float:
    """Useful replies a second, to calls that come at `rate` whatever becomes of them."""
    with fl.Client("m") as client:
        futures, start = [], time.perf_counter()
        for number in range(round(rate * seconds)):
            time.sleep(max(start + number / rate - time.perf_counter(), 0))
            futures.append(client.submit(number, timeout=timeout))
        return sum(f.done() and f.exception() is None for f in futures) / seconds


def overload(capacity: float, timeout: float, seconds: float, **options) -> float:
    with concurrent.futures.ProcessPoolExecutor(4, FORK) as clients:
        clients.submit(int).result()  # They fork before the server has threads.
        with fl.Server("m", wait, **options):
            shares = [clients.submit(offer, 5 * capacity / 4, timeout, seconds) for _ in range(4)]
            return sum(share.result() for share in shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(describe_machine(["numpy"]))

    setups = [{"workers": 1}, {"workers": 2}, {"processes": 1}, {"processes": 2}]
    turns = [
        [rate_of(hold_the_gil, 300_000, options.seconds, **setup) for setup in setups]
        for _ in range(options.rounds)
    ]
    rates = [statistics.median(column) for column in zip(*turns, strict=True)]
    print("\n| A function that holds the GIL | Calls/s | / one process |\n|---|--:|--:|")
    for setup, rate in zip(setups, rates, strict=True):
        print(f"| {setup} | {rate:.1f} | {rate / rates[2]:.2f}x |", flush=True)

    capacity = rate_of(wait, 0, options.seconds)
    print(
        f"\n| At 5 times {capacity:.1f} calls/s | Useful replies/s | Of capacity |\n|---|--:|--:|"
    )
    for timeout, setup in (0.03, {}), (0.1, {}), (1, {}), (0.1, {"max_queue": 2}):
        useful = overload(capacity, timeout, 2 * options.seconds, **setup)
        print(f"| timeout={timeout} {setup or ''} | {useful:.1f} | {useful / capacity:.0%} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FRAMELANE_DIR"] = folder
        main()
