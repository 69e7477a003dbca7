"""How fast `framelane record` and `play` are, how lanes keep in step, and what memory it takes.

Run it as: python -m benchmarks.recording VIDEO [--baseline PYTHON], where PYTHON has release 0.1.0,
which writes version 1 of the format. Its files go to the current folder's disk.
"""

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import av
import numpy as np

import framelane as fl
from benchmarks.harness import describe_machine

# It runs under each release, whose lanes only its own processes can join.
WRITE = """
import glob, itertools, os, subprocess, sys, time
import numpy as np, framelane as fl
arrays, count, command = np.load(sys.argv[1]), int(sys.argv[2]), sys.argv[4:]
boxes = [{"box": [0.5] * 4, "label": "cat", "score": 0.5}] * int(sys.argv[3])
more = {"boxes": boxes} if boxes else {}
with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
    with fl.Writer("cam") as writer:
        writer.wait_for_readers(timeout=60)
        threads = glob.glob(f"/proc/{process.pid}/task/*/schedstat")
        startup_s = sum(int(open(each).read().split()[0]) for each in threads) / 1e9
        start = time.perf_counter()
        for index, array in zip(range(count), itertools.cycle(arrays)):
            writer.write(array, meta={"pts": index / 30, **more})
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime - startup_s)
"""
WITH_BOXES = "The same, with 10 labelled boxes in `meta`"
RATES = {"cam": 30, "depth": 30, "imu": 400}


def command(*arguments: object, python: str = sys.executable) -> list[str]:
    return [python, "-m", "framelane", *map(str, arguments)]


def start(*arguments: object) -> subprocess.Popen:
    return subprocess.Popen(command(*arguments), stderr=subprocess.DEVNULL)


def time_record(
    python: str, arrays: Path, count: int, boxes: int, path: Path, *options: str
) -> np.ndarray:
    """The seconds until the file is finished and synced, and the recorder's CPU time in them."""
    path.unlink(missing_ok=True)
    record = command("record", "cam", path, *options, python=python)
    output = subprocess.check_output([python, "-c", WRITE, arrays, str(count), str(boxes), *record])
    return np.array(output.split(), float)


def time_play(path: Path, count: int) -> float:
    with start("play", path, "--speed", 0, "--wait-for-readers", 1), fl.Reader("cam") as reader:
        begin = time.perf_counter()
        assert sum(1 for _ in reader) == count
        return time.perf_counter() - begin


def peak_mb(process: subprocess.Popen) -> float:
    """Of its private memory, looked at until it ends. Lanes and the page cache are not its own."""
    peak = 0
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = max(peak, int(status.partition("RssAnon:")[2].partition("kB")[0] or 0))
        time.sleep(0.005)
    assert process.returncode == 0
    return peak / 1000


def record_system(path: Path, picture: np.ndarray, seconds: float, *, paced: bool) -> float:
    """Three lanes, whose timestamps are their times of publishing. Gives the recorder's memory."""
    arrays = {"cam": picture, "depth": np.ones((480, 640), "uint16"), "imu": np.ones(6, "float32")}

    def write(lane: str) -> None:
        with fl.Writer(lane) as writer:
            writer.wait_for_readers(timeout=60)
            begin = time.monotonic()
            for index in range(round(seconds * RATES[lane])):
                time.sleep(max(begin + index / RATES[lane] - time.monotonic(), 0) * paced)
                writer.write(arrays[lane])

    with start("record", *RATES, path, "--overwrite") as recorder:
        for lane in RATES:
            threading.Thread(target=write, args=[lane]).start()
        return peak_mb(recorder)


def replay_errors_ms(path: Path) -> dict[str, np.ndarray]:
    """For each frame of a camera: its offset from the nearest IMU frame, replayed less recorded."""
    replayed: dict[str, list[int]] = {lane: [] for lane in RATES}
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(fl.Reader(lane, wait=False)) for lane in RATES]
        stack.enter_context(start("play", path, "--restamp"))
        while readers:
            for reader in fl.wait(readers):
                try:
                    replayed[reader.address].append(reader.read().timestamp_ns)
                except fl.EndOfStream:
                    readers.remove(reader)
    recorded = {}
    for lane in RATES:
        with fl.open_recording(path, lanes=[lane]) as recording:
            recorded[lane] = np.array([frame.timestamp_ns for _, frame in recording])
    shifts = {lane: np.array(replayed[lane]) - recorded[lane] for lane in RATES}
    errors = {}
    for lane in ("cam", "depth"):
        nearest = np.abs(recorded["imu"] - recorded[lane][:, None]).argmin(1)
        errors[f"{lane} to the nearest imu frame"] = shifts[lane] - shifts["imu"][nearest]
    every = np.concatenate(list(shifts.values()))
    errors["any frame to the common clock"] = every - np.median(every)
    return {case: np.abs(error) / 1e6 for case, error in errors.items()}


def compare_speeds(folder: Path, pictures: np.ndarray, options: argparse.Namespace) -> None:
    print("\n| Case | Frames/s | MB/s | Size | Against version 1 | The same, by CPU time |")
    print("|---|--:|--:|--:|--:|--:|")
    arrays, mcap, small = folder / "arrays.npy", folder / "a.mcap", np.ones((1, 6), "float32")
    cases = [
        ("1080p to MCAP", pictures, options.frames, mcap),
        ("1080p, `--compress lz4`", pictures, options.frames, mcap, "--compress", "lz4"),
        ("1080p, `--compress zstd`", pictures, options.frames, mcap, "--compress", "zstd"),
        ("1080p to MP4", pictures, options.frames, folder / "a.mp4"),
        ("240x135 to MCAP", pictures[:, ::8, ::8], options.frames * 30, mcap),
        ("160x120 to MCAP", pictures[:, ::9, ::12], options.frames * 50, mcap),
        ("6 floats to MCAP", small, options.frames * 200, mcap),
        (WITH_BOXES, small, options.frames * 200, mcap),
    ]
    for case, data, count, path, *flags in cases:
        np.save(arrays, data)
        has_peer = options.baseline and path == mcap and not flags
        ours, ratios, work = [], [], (arrays, count, 10 * (case == WITH_BOXES), path)
        for _ in range(options.rounds if has_peer else 1):
            theirs = time_record(options.baseline, *work) if has_peer else 0
            ours.append(time_record(sys.executable, *work, *flags))
            ratios.append(theirs / ours[-1])
        rate, nbytes = count / np.median(ours, 0)[0], data[0].nbytes
        ratio = " | ".join(f"{each:.2f}x" if has_peer else "" for each in np.median(ratios, 0))
        share = path.stat().st_size / count / nbytes
        print(f"| {case} | {rate:,.0f} | {rate * nbytes / 1e6:,.0f} | {share:.1%} | {ratio} |")
        if case == cases[0][0]:
            rate = count / time_play(path, count)
            print(f"| `play` of that, cached | {rate:,.0f} | {rate * nbytes / 1e6:,.0f} | | | |")
        path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("video")
    parser.add_argument("--baseline", metavar="PYTHON")
    parser.add_argument("--frames", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    with av.open(options.video) as container:
        frames = itertools.islice(container.decode(video=0), 30)
        pictures = np.stack([f.to_ndarray(format="rgb24", width=1920, height=1080) for f in frames])

    print(describe_machine(["av", "mcap"]))
    with tempfile.TemporaryDirectory(dir=".") as folder, tempfile.TemporaryDirectory() as lanes:
        os.environ["FRAMELANE_DIR"] = lanes
        compare_speeds(Path(folder), pictures, options)

        print("\n| Error of the replayed offset | Median, ms | 99th percentile |\n|---|--:|--:|")
        record_system(path := Path(folder, "a.mcap"), pictures[0], options.seconds, paced=True)
        for case, errors in replay_errors_ms(path).items():
            print(f"| {case} | {np.median(errors):.2f} | {np.percentile(errors, 99):.2f} |")

        print("\n| Length, s | `record`, peak MB | `play`, peak MB |\n|--:|--:|--:|")
        for seconds in (options.seconds, 10 * options.seconds):
            recording_mb = record_system(path, pictures[0, ::3, ::3], seconds, paced=False)
            playing_mb = peak_mb(start("play", path, "--speed", 0))
            print(f"| {seconds:g} | {recording_mb:.1f} | {playing_mb:.1f} |")


if __name__ == "__main__":
    main()
