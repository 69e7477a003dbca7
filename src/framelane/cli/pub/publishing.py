"""Publishing each source's frames at their times, on a thread of its own.

FFmpeg answers no signal while it waits for input. So the main thread only watches, and on a stop it
closes the lanes and leaves behind whatever still waits.
"""

import contextlib
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import framelane as fl
from framelane._text import counted
from framelane.cli.pub.notices import Notices
from framelane.cli.pub.records import Cue, Job
from framelane.cli.pub.sources import prepare
from framelane.cli.running import SOURCE_THREAD, Progress, await_readers, until_stopped
from framelane.cli.text import describe_error
from framelane.sources import gpu_conversion
from framelane.sources.conversion import convert, plan_conversion
from framelane.sources.decoding import Decoded
from framelane.sources.pacing import Pacer, Thinner

_REDRAW_S = 0.2
_LONGEST_LOG_GAP_S = 3600
_PATIENCE_WITH_THREADS_S = 0.5


def _ready_to_publish(
    job: Job, cue: Cue, writer: fl.Writer, notices: Notices
) -> tuple[Any, dict[str, Any]]:
    """A filled draft of `writer` or an array to copy, and its meta. Every frame passes here."""
    if not isinstance(decoded := cue.content, Decoded):
        return cue.content, cue.meta or {}
    frame = decoded.frame
    if (gpu := job.gpu) is not None and not gpu_conversion.is_on_gpu(frame):
        what = f"{frame.width}x{frame.height} {frame.format.name}"
        notices.say_once(f"{gpu.name} cannot decode this codec as {what}, so the CPU does.")
    elif gpu is not None:
        plan = plan_conversion(frame, job.form, decoded.pixel_aspect)
        if gpu_conversion.can_convert(plan):
            return gpu_conversion.convert_into_draft(frame, plan, writer, gpu), plan.meta
        notices.say_once("Only the CPU can convert these colours, so frames pass through the host.")
    return convert(frame, job.form, decoded.pixel_aspect)


class Publisher:
    """One source, its thread and its writer."""

    def __init__(
        self, job: Job, say: Callable[[str], None], ended: "queue.Queue[Publisher]"
    ) -> None:
        self.job = job
        self.error: Exception | None = None
        self.frames = 0
        self.elapsed_s = 0.0
        self.busy_s = 0.0
        """All but the time slept to keep the pace."""
        self.thread = threading.Thread(target=self._run, name=SOURCE_THREAD, daemon=True)
        self._say, self._ended = say, ended
        self._stop = threading.Event()
        self._notices = Notices(self._say_unless_stopped)
        self._lock = threading.Lock()  # So that no lane opens after a stop.
        self._writer: fl.Writer | None = None

    def stop(self) -> None:
        """Closes the lane cleanly, unless it has ended."""
        self._stop.set()
        with self._lock:
            if self._writer is not None:
                self._writer.close()
                self.frames = self._writer.stats().frames

    def _run(self) -> None:
        job = self.job
        try:
            # Before the lane exists, so that a wrong source neither awaits readers nor ends them.
            source = prepare(job, self._notices, self._stop)
            with self._lock:
                if self._stop.is_set():
                    return
                self._writer = fl.Writer(job.lane, device="cpu" if job.is_in_a_vm else job.device)
            with self._writer as writer:
                await_readers(writer, job.readers, self._say_unless_stopped)
                self._play(writer, source(writer))
        except Exception as error:
            if not self._stop.is_set():
                self.error = error
        finally:
            self._ended.put(self)

    def _say_unless_stopped(self, text: str) -> None:
        if not self._stop.is_set():  # The interpreter may be ending.
            self._say(text)

    def _play(self, writer: fl.Writer, cues: Iterator[Cue]) -> None:
        job, count = self.job, 0
        pacer = Pacer(math.inf if job.fps == 0 else 1, self._stop.wait)
        thinner = Thinner(job.max_fps) if job.max_fps else None
        started, slept_s = time.monotonic(), 0.0
        for cue in cues:
            if self._stop.is_set():
                return
            if cue.is_live:
                pacer.restart()
            if thinner and not thinner.keeps(cue.seconds):
                if isinstance(cue.content, fl.Draft):
                    cue.content.discard()
                continue
            content, picture_meta = _ready_to_publish(job, cue, writer, self._notices)
            if not cue.is_live:
                ready = time.monotonic()
                pacer.wait_until(cue.seconds)
                slept_s += time.monotonic() - ready
                if self._stop.is_set():
                    return
            meta = None if job.is_fmvk else {**picture_meta, "pts": cue.seconds}
            if isinstance(content, fl.Draft):
                content.meta = meta
                content.publish()
            else:
                writer.write(content, meta=meta)
            self.frames = count = count + 1
            self.elapsed_s = time.monotonic() - started
            self.busy_s = self.elapsed_s - slept_s
            if count == job.frames:
                return


def publish(jobs: list[Job]) -> list[Publisher]:
    """Until all have ended, or a signal stops them. Of several, each failure is told at once."""
    ended: queue.Queue[Publisher] = queue.Queue()
    with Progress() as progress:

        def say_about(job: Job) -> Callable[[str], None]:
            return lambda text: progress.say(f"{job.lane}: {text}" if jobs[1:] else text)

        publishers = [Publisher(job, say_about(job), ended) for job in jobs]
        try:
            with until_stopped():
                for publisher in publishers:
                    publisher.thread.start()
                for publisher in _as_they_end(publishers, ended, progress):
                    if publisher.error is not None and jobs[1:]:
                        say_about(publisher.job)(describe_error(publisher.error))
        finally:
            for publisher in publishers:
                publisher.stop()
            deadline = time.monotonic() + _PATIENCE_WITH_THREADS_S
            for publisher in publishers:
                if publisher.thread.is_alive():
                    publisher.thread.join(max(deadline - time.monotonic(), 0))
    return publishers


def _as_they_end(
    publishers: list[Publisher], ended: "queue.Queue[Publisher]", progress: Progress
) -> Iterator[Publisher]:
    """Shows the progress meanwhile. A log gets it ever more seldom."""
    running, is_a_log = len(publishers), not sys.stderr.isatty()
    started, due_s = time.monotonic(), 10.0 if is_a_log else 0.0
    while running:
        with contextlib.suppress(queue.Empty):
            yield ended.get(timeout=_REDRAW_S)
            running -= 1
        if running and (age_s := time.monotonic() - started) >= due_s:
            due_s = age_s + min(age_s, _LONGEST_LOG_GAP_S) if is_a_log else 0.0
            progress.show(tally(publishers))


def tally(publishers: list[Publisher]) -> str:
    frames = sum(each.frames for each in publishers)
    count = counted(frames, "frame")
    if publishers[1:]:
        count += f" on {len(publishers)} lanes"
    if frames == 0:
        return count
    elapsed_s = max(each.elapsed_s for each in publishers)
    each_ms = 1000 * sum(each.busy_s for each in publishers) / frames
    return f"{count} in {elapsed_s:.1f} s, {each_ms:.2f} ms per frame"
