"""Publishes recorded frames with the gaps that they had."""

from collections.abc import Iterator

from framelane.lane.frame import Draft
from framelane.lane.internal import loan_like, raw_arrays
from framelane.lane.writer import Writer
from framelane.recording.format import RecordedFrame
from framelane.recording.mcap_source import Recording

_LONE_FRAME_GAP_NS = 40_000_000


def timeline(recording: Recording, *, loop: bool) -> Iterator[tuple[float, RecordedFrame]]:
    """Each frame, and when it is due in seconds. A loop starts again after the mean gap."""
    start_ns = 0
    while True:
        elapsed_ns, gaps, previous_ns = 0, 0, None
        for frame in recording:
            if previous_ns is not None:
                elapsed_ns += max(frame.time_ns - previous_ns, 0)
                gaps += 1
            previous_ns = frame.time_ns
            yield (start_ns + elapsed_ns) / 1e9, frame
        if not loop:
            return
        start_ns += elapsed_ns + (elapsed_ns // gaps if gaps else _LONE_FRAME_GAP_NS)


def draft_of(frame: RecordedFrame, writer: Writer) -> Draft:
    """A draft that is filled with the frame's arrays."""
    draft = loan_like(frame.layout, writer)
    for target, source in zip(raw_arrays(draft), frame.arrays, strict=True):
        target[:] = source
    return draft
