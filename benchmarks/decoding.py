"""`pub --device cuda` beside the bare decoder: python -m benchmarks.decoding VIDEO

VIDEO is encoded again as a camera would: 1080p H.264 at 5 Mbit/s, with no B-frames.
"""

import argparse
import contextlib
import importlib.util
import io
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import psutil

import framelane as fl
from benchmarks.harness import FORK, describe_machine
from framelane.memory.cuda.driver import gpu_by_ordinal
from framelane.sources.decoding import Settings
from framelane.sources.video import decode_file

RATE, GROUP, WARM_UP = 30, 60, 100
PUB = "from framelane.cli import main; main()"
# What `pub` does with a codec that NVDEC lacks: the CPU decodes and converts, and then uploads.
PUB_ON_CPU = f"from framelane.sources import decoding; decoding.nvdec_of = lambda _: None; {PUB}"


def encode(video: str) -> list[bytes]:
    """The packets of a few groups of pictures."""
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 1920, 1080, "yuv420p"
    encoder.time_base, encoder.bit_rate = Fraction(1, RATE), 5_000_000
    encoder.options = {"preset": "veryfast", "bf": "0", "g": str(GROUP)}
    packets = []
    with av.open(video) as container:
        for index, frame in zip(range(2 * GROUP), container.decode(video=0), strict=False):
            scaled = frame.reformat(1920, 1080, "yuv420p")
            scaled.pts, scaled.time_base, scaled.pict_type = index, encoder.time_base, 0
            packets += encoder.encode(scaled)
    return [bytes(packet) for packet in [*packets, *encoder.encode()]]


def mux(packets: list[bytes], count: int) -> list[bytes]:
    """MPEG-TS that repeats them, in a piece for each frame."""
    file, ends = io.BytesIO(), []
    with av.open(file, "w", "mpegts", options={"flush_packets": "1"}) as container:
        stream = container.add_mux_stream("h264", RATE, width=1920, height=1080)
        for index in range(count):
            packet = av.Packet(packets[index % len(packets)])
            packet.stream, packet.time_base = stream, Fraction(1, RATE)
            packet.pts = packet.dts = index
            container.mux(packet)
            ends.append(file.tell())
    whole = file.getvalue()
    return [whole[start:end] for start, end in zip([0, *ends], [*ends[:-1], None], strict=False)]


def measure(frames: Iterable[object], process: psutil.Process, count: int) -> tuple[float, float]:
    """Frames a second, and the CPU seconds of `process` for each."""
    marks = []
    for index, _ in enumerate(frames):
        if index in (WARM_UP, count - WARM_UP):
            marks.append((time.perf_counter(), sum(process.cpu_times()[:2])))
    seconds, cpu = np.diff(marks, axis=0)[0] / (count - 2 * WARM_UP)
    return 1 / seconds, cpu


def bare_ffmpeg(path: Path, count: int) -> tuple[float, float]:
    return measure(decode_file(path, Settings(gpu=gpu_by_ordinal(0))), psutil.Process(), count)


def bare_nvidia(path: Path, count: int) -> tuple[float, float]:
    import PyNvVideoCodec as nvc

    demuxer = nvc.CreateDemuxer(filename=str(path))
    decoder = nvc.CreateDecoder(gpuid=0, codec=demuxer.GetNvCodecId(), usedevicememory=True)
    frames = (frame for packet in demuxer for frame in decoder.Decode(packet))
    return measure(frames, psutil.Process(), count)


@contextlib.contextmanager
def pub(program: str, device: str, *arguments: str) -> Iterator[psutil.Process]:
    options = "--device", device, "--wait-for-readers", "1"
    command = [sys.executable, "-c", program, "pub", *arguments, *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield psutil.Process(process.pid)
            assert process.wait(30) == 0, f"pub ended with status {process.returncode}"
        finally:
            process.kill()


def through_pub(path: Path, count: int, program: str, device: str) -> tuple[float, float]:
    with pub(program, device, "cam", str(path), "--fps", "0") as process, fl.Reader("cam") as cam:
        return measure(cam, process, count)


def send_live(server: socket.socket, pieces: list[bytes], streams: int) -> float:
    """Returns when the first frame was due."""
    server.settimeout(60)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(server.accept()[0]) for _ in range(streams)]
        start = time.monotonic()
        for index, piece in enumerate(pieces):
            time.sleep(max(start + index / RATE - time.monotonic(), 0))
            for client in clients:
                client.sendall(piece)
    return start


def many_streams(pieces: list[bytes], streams: int, device: str) -> str:
    """Its readers never delay `pub`, and so would drop what they or it could not keep up with."""
    lanes, arrivals = [f"cam{number}" for number in range(streams)], []
    readers = [fl.Reader(lane, mode="recent", depth=RATE, wait=False) for lane in lanes]
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as sender:
        url = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        sending, running = sender.submit(send_live, server, pieces, streams), list(readers)
        with pub(PUB, device, *(f"{lane}={url}" for lane in lanes)) as process:
            half, marks = streams * len(pieces) // 2, []
            while running:
                for reader in fl.wait(running):
                    try:
                        arrivals.append((reader.read().seq, time.monotonic()))
                    except fl.EndOfStream:
                        running.remove(reader)
                    if len(arrivals) in (half, 2 * half - 4 * streams):
                        marks.append((time.monotonic(), sum(process.cpu_times()[:2])))
    seqs, times = np.transpose(arrivals[half:])
    p50, worst = np.percentile(times - sending.result() - (seqs - 1) / RATE, [50, 100]) * 1e3
    seconds, cpu = np.subtract(marks[-1], marks[0]) if marks[1:] else (np.nan, np.nan)
    return (
        f"{streams} live streams at {RATE} frames/s: {len(arrivals):,} of "
        f"{streams * len(pieces):,} frames arrived. In the second half they were {p50:.0f} ms old "
        f"at the median and {worst:.0f} at most, and pub took {cpu / seconds:.2f} cores."
    )


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, FORK) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--frames", type=int, default=1500)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--seconds", type=int, default=20, help="of the live streams")
    options = parser.parse_args()
    packets, count = in_fresh_process(encode, options.video), options.frames
    path = Path(os.environ["FRAMELANE_DIR"], "clip.ts")
    path.write_bytes(b"".join(mux(packets, count)))

    rows = {}
    if options.device != "cpu":
        rows["NVDEC alone, through FFmpeg"] = (bare_ffmpeg,)
        if importlib.util.find_spec("PyNvVideoCodec"):
            rows["NVDEC alone, through PyNvVideoCodec"] = (bare_nvidia,)
    rows["pub"] = through_pub, PUB, options.device
    rows["pub, decoding on the CPU"] = through_pub, PUB_ON_CPU, options.device
    print(
        describe_machine(["av"]), "\n\n| 1080p H.264 | Frames/s | CPU ms a frame |\n|---|--:|--:|"
    )
    for title, (function, *arguments) in rows.items():
        rate, cpu = in_fresh_process(function, path, count, *arguments)
        print(f"| {title} | {rate:,.0f} | {cpu * 1e3:.2f} |", flush=True)
    pieces = mux(packets, RATE * options.seconds)
    print("\n" + in_fresh_process(many_streams, pieces, options.streams, options.device))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FRAMELANE_DIR"] = folder
        main()
