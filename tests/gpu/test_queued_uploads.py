"""An upload for a named stream blocks nobody, and its slot waits for it."""

import numpy as np
import pytest
from support.gpu import occupy, warm_up

import framelane as fl

pytestmark = pytest.mark.gpu
SIZE = 4 << 20


def by_reading(reader, stream):
    return reader.read(10, stream=stream)


def by_moving(reader, stream):
    return reader.read(10).to("cuda", stream=stream)


def delay_uploads():
    """Returns the stream that they use."""
    import cupy

    from framelane.memory.cuda.driver import current_gpu
    from framelane.memory.cuda.streams import Stream

    uploads = cupy.cuda.Stream.from_external(Stream(current_gpu().own_stream))
    occupy(uploads, 1000)
    return uploads


@pytest.mark.parametrize(("target", "take"), [("cuda", by_reading), (None, by_moving)])
def test_an_upload_for_a_stream_is_queued_and_keeps_its_slot(torch, target, take):
    side = warm_up(torch)
    with fl.Writer("cam") as writer, fl.Reader("cam", device=target, mode="latest") as reader:
        for _ in range(3):  # Pinning a block, and a first allocation, may wait for the GPU.
            writer.write(np.zeros(SIZE, np.uint8))
            take(reader, side).release()
            torch.cuda.synchronize()
        writer.write(np.full(SIZE, 7, np.uint8))
        uploads = delay_uploads()
        frame = take(reader, side)
        assert not uploads.done
        for _ in range(8):
            writer.write(np.full(SIZE, 9, np.uint8))
        with torch.cuda.stream(side):
            assert torch.from_dlpack(frame).unique().tolist() == [7]


def test_a_frame_that_may_be_edited_is_uploaded_at_once(torch):
    side = warm_up(torch)
    with (
        fl.Reader("in", collect=True, writable=True) as reader,
        fl.Writer("in", connect=True) as writer,
    ):
        writer.write(np.full(SIZE, 7, np.uint8), timeout=10)
        frame = reader.read(10)
        delay_uploads()
        moved = frame.to("cuda", stream=side)
        frame.array[...] = 9
        assert np.unique(moved.copy()).tolist() == [7]


def test_an_upload_that_does_not_fit_is_refused_and_harms_nothing():
    from framelane.memory.cuda import scratch
    from framelane.memory.cuda.driver import current_gpu

    with pytest.raises(fl.LimitExceeded, match="is full"):
        scratch.lend(current_gpu(), 1 << 40)
    with fl.Writer("cam") as writer, fl.Reader("cam", device="cuda") as reader:
        writer.write(np.arange(5))
        assert reader.read(10).to("cpu").array.tolist() == [0, 1, 2, 3, 4]
