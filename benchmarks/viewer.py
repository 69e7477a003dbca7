"""Whether the viewer slows ten writers of 1080p RGB at 30 frames/s. Needs playwright and chromium.

    python -m benchmarks.viewer

Each writer is a process that copies an array into its lane. Like a camera, it loses the frames
whose moment has passed. The page shows all ten, in a headless browser on the same cores.
"""

import argparse
import contextlib
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import framelane as fl
from benchmarks.harness import FORK, describe_machine
from framelane.sources.julia import render_julia

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.browser import open_page

RATE = 30
BUFFERS = 3  # As a camera's driver has: a writer may be this many frames late and lose none.
WARM_UP_S = 3
COUNT_PICTURES = """
    const context = CanvasRenderingContext2D.prototype, draw = context.drawImage;
    window.pictures = 0;
    context.drawImage = function (...image) { pictures++; draw.apply(this, image); };
"""


def write(index: int, lost: list[int]) -> None:
    image = np.empty((1080, 1920, 3), np.uint8)
    render_julia(image, index)
    with fl.Writer(f"cam{index}") as writer:
        tick = math.ceil(time.monotonic() * RATE)
        while True:
            writer.write(image, meta={"tick": tick})
            late = max(math.floor(time.monotonic() * RATE) - BUFFERS - tick, 0)
            lost[index] += late
            tick += 1 + late
            time.sleep(max(tick / RATE - time.monotonic(), 0))


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def viewing() -> Iterator[tuple[int, str]]:
    command = [sys.executable, "-m", "framelane", "view", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            yield viewer.pid, viewer.stdout.readline().strip()
        finally:
            viewer.terminate()


def measure(case: str, seconds: float, lost: list[int], viewer: int, page=None) -> None:
    def sample() -> list[np.ndarray]:
        pictures = page.evaluate("pictures") if page else 0
        session = page and page.context.browser.new_browser_cdp_session()
        browser = session.send("SystemInfo.getProcessInfo")["processInfo"] if page else []
        lanes = [lane.stats for lane in fl.lanes()]
        figures = [time.monotonic(), [lane.frames for lane in lanes], lost[:], pictures]
        cpu = [
            sum(cpu_seconds(lane.pid) for lane in lanes),
            cpu_seconds(viewer),
            sum(process["cpuTime"] for process in browser),
        ]
        return list(map(np.array, [*figures, cpu]))

    time.sleep(WARM_UP_S)
    before = sample()
    time.sleep(seconds)
    took, frames, missed, pictures, cpu = (b - a for a, b in zip(before, sample(), strict=True))
    rates = " ".join(f"{rate:.1f}" for rate in frames / took)
    shares = " | ".join(f"{share:.0%}" for share in cpu / took)
    print(f"| {case} | {rates} | {missed.sum()} | {pictures / took / len(lost):.1f} | {shares} |")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=float, default=20, help="for each case")
    parser.add_argument("--lanes", type=int, default=10)
    options = parser.parse_args()

    with contextlib.ExitStack() as stack:
        os.environ["FRAMELANE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        lost = FORK.RawArray("q", options.lanes)
        for index in range(options.lanes):
            writer = FORK.Process(target=write, args=(index, lost))
            writer.start()
            stack.callback(writer.kill)
        pid, url = stack.enter_context(viewing())
        while len(fl.lanes()) < options.lanes:
            time.sleep(0.1)

        print(f"{describe_machine(['av', 'aiohttp'])}. CPU is in shares of one core.\n")
        print(
            "| Case | Frames/s of each writer | Frames lost | Pictures/s of a tile "
            "| Writers' CPU | Viewer's CPU | Browser's CPU |\n|---|---|--:|--:|--:|--:|--:|"
        )
        measure("No page", options.seconds, lost, pid)
        with open_page(viewport={"width": 1920, "height": 1080}) as page:
            page.add_init_script(COUNT_PICTURES)
            page.goto(url)
            page.locator("canvas").first.wait_for()
            measure("Page open", options.seconds, lost, pid, page)


if __name__ == "__main__":
    main()
