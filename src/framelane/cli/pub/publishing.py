"""Publishing a source's frames, each at its time."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import framelane as fl
from framelane._text import counted
from framelane.cli.pub.records import Cue, Job
from framelane.cli.pub.sources import prepare
from framelane.cli.running import Progress, await_readers
from framelane.sources.pacing import Pacer


@dataclass
class Tally:
    frames: int = 0
    elapsed_s: float = 0
    busy_s: float = 0
    """All but the time slept to keep the pace."""

    def __str__(self) -> str:
        count = counted(self.frames, "frame")
        if self.frames == 0:
            return count
        each_ms = 1000 * self.busy_s / self.frames
        return f"{count} in {self.elapsed_s:.1f} s, {each_ms:.2f} ms per frame"


def publish(job: Job, limit: int | None, readers: int, tally: Tally) -> None:
    """`tally` is kept up to date, since Ctrl-C leaves no way to return it."""
    with Progress() as progress:
        # Before the lane exists, so that a wrong source neither waits for readers nor ends them.
        source = prepare(job, progress)
        with fl.Writer(job.lane, device="cpu" if job.is_in_a_vm else job.device) as writer:
            await_readers(writer, readers, progress)
            try:
                _play(job, writer, source(writer), limit, tally, progress)
            finally:
                tally.frames = writer.stats().frames  # A signal may come between the two counts.


def _play(
    job: Job,
    writer: fl.Writer,
    cues: Iterator[Cue],
    limit: int | None,
    tally: Tally,
    progress: Progress,
) -> None:
    pacer = Pacer(math.inf if job.fps == 0 else 1)
    started, slept_s = time.monotonic(), 0.0
    for content, seconds, is_live in cues:
        if not is_live:
            ready = time.monotonic()
            pacer.wait_until(seconds)
            slept_s += time.monotonic() - ready
        meta = None if job.is_fmvk else {"pix_fmt": job.form.pix_fmt, "pts": seconds}
        if isinstance(content, fl.Draft):
            content.meta = meta
            content.publish()
        else:
            writer.write(content, meta=meta)
        tally.frames += 1
        tally.elapsed_s = time.monotonic() - started
        tally.busy_s = tally.elapsed_s - slept_s
        progress.show(str(tally))
        if tally.frames == limit:
            return
