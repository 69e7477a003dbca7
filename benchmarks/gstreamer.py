"""The CPU that 1080p takes between two GStreamer processes, beside shmsink and unixfdsink.

Run `make gstreamer` first. unixfdsink is run with the options of GStreamer 1.28. To use another
GStreamer than the system's, put its `lib` folder in LD_LIBRARY_PATH.
"""

import argparse
import os
import select
import shlex
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.harness import describe_machine

RATE = 200
# Stated in full, or a scaler would convert colours for some contenders only.
VIDEO = "video/x-raw,format=NV12,colorimetry=bt709,chroma-site=mpeg2"
CAPS = f"{VIDEO},width=1920,height=1080,framerate={RATE}/1"
PLUGIN_FOLDER = Path(__file__).parents[1] / "build/gstreamer"
# No sink keeps its last buffer, so that each reuses the fewest.
END = "name=end enable-last-sample=false"
# All three offer upstream their own memory, and begin once the reader is there.
TRANSPORTS = {
    "framelanesink": (
        "framelanesink lane={socket} wait-for-readers=1",
        "framelanesrc lane={socket}",
    ),
    "shmsink": ("shmsink socket-path={socket} shm-size=400000000", "shmsrc socket-path={socket}"),
    "unixfdsink": (
        "unixfdsink socket-path={socket} min-memory-size=0",
        "unixfdsrc socket-path={socket}",
    ),
}
SCALE = f"videoscale method=nearest-neighbour ! {VIDEO},width=480,height=270 !"
DRAW = f"videotestsrc pattern=black ! {CAPS}"
# What comes before the sink, and after the source.
CASES = {
    "The hand-off alone": (f"blanksrc ! {CAPS}", ""),
    "Drawn in place, and scaled by the reader": (DRAW, SCALE),
    "From upstream's own buffer, and scaled": (
        f"videotestsrc ! {CAPS} ! identity drop-allocation=true ! imagefreeze ! {CAPS}",
        SCALE,
    ),
}


def build_timer(folder: Path) -> Path:
    query = ["pkg-config", "--cflags", "--libs", "gstreamer-video-1.0", "gstreamer-allocators-1.0"]
    flags = shlex.split(subprocess.check_output(query, text=True))
    source, program = Path(__file__).with_name("gstreamer_timer.c"), folder / "gstreamer_timer"
    subprocess.run(["cc", "-O2", source, "-o", program, *flags, "-ldl"], check=True)
    return program


def result_of(process: subprocess.Popen[bytes], timeout: float) -> float:
    assert process.stdout
    if not select.select([process.stdout], [], [], timeout)[0] or process.poll() is not None:
        raise RuntimeError(f"no result from {process.args!r}")
    return float(process.stdout.readline())


def measure(timer: Path, case: str, transport: str, frames: int) -> tuple[float, float]:
    """The writer's and the reader's microseconds of CPU for each frame."""
    (before, after), (sink, source) = CASES[case], TRANSPORTS[transport]
    timeout = 30 + 10 * frames / RATE
    processes: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "socket")

        def start(pipeline: str) -> None:
            line = [timer, pipeline.format(socket=socket), str(frames)]
            processes.append(subprocess.Popen(line, stdout=subprocess.PIPE))

        try:
            # A burst for a late reader would grow the peers' pools for good.
            start(f"{before} ! {sink} {END} ts-offset=500000000")
            while not socket.exists() and processes[0].poll() is None:
                time.sleep(0.01)
            # shmsrc alone needs the caps, but all get them, to pass through as many elements.
            start(f"{source} ! {CAPS} ! {after} fakesink {END} sync=false")
            return result_of(processes[0], timeout), result_of(processes[1], timeout)
        finally:
            for process in reversed(processes):
                # Only a writer that ends in good order removes shmsink's file in /dev/shm.
                process.terminate()
                process.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose title contains this")
    parser.add_argument("--frames", type=int, default=300, help="for each turn")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    options = parser.parse_args()
    os.environ["GST_PLUGIN_PATH"] = str(PLUGIN_FOLDER)

    with tempfile.TemporaryDirectory() as folder:
        timer = build_timer(Path(folder))
        names = [n for n, (sink, _) in TRANSPORTS.items() if subprocess.call([timer, sink]) == 0]
        if "framelanesink" not in names:
            raise SystemExit("Run `make gstreamer` first.")
        version = subprocess.check_output([timer], text=True).strip()
        print(f"{describe_machine(['framelane'])}, {version}")
        for name in TRANSPORTS.keys() - names:
            print(f"This GStreamer has no suitable {name}.")
        print("\n| Case | Contender | Writer us | Reader us | Both us | Range | Both / first |")
        print("|---|---|--:|--:|--:|--:|--:|")
        for case in (case for case in CASES if options.only in case):
            turns: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
            for _ in range(options.rounds):
                for name in names:
                    turns[name].append(measure(timer, case, name, options.frames))
            first = statistics.median(map(sum, turns[names[0]]))
            for row, (name, times) in enumerate(turns.items()):
                writer, reader = map(statistics.median, zip(*times, strict=True))
                sums = [sum(pair) for pair in times]
                both = statistics.median(sums)
                print(
                    f"| {'' if row else case} | {name} | {writer:,.0f} | {reader:,.0f} "
                    f"| {both:,.0f} | {min(sums):,.0f} to {max(sums):,.0f} | {both / first:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
