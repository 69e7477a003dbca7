"""Another thread's graph capture ends no lane and frees no slot. With named streams it survives."""

import contextlib
import gc
import threading
import time

import numpy as np
import pytest
from support.arrays import values_in
from support.gpu import occupy, warm_up
from support.peers import in_thread
from support.processes import eventually

import framelane as fl

pytestmark = pytest.mark.gpu
SIZE = 4 << 20


@contextlib.contextmanager
def capture_elsewhere():
    """In the global mode, which is the easiest to ruin. Yields a future of whether it survived."""
    from cuda.bindings import runtime

    def capture():
        stream = runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking)[1]
        assert not runtime.cudaStreamBeginCapture(stream, runtime.cudaStreamCaptureMode(0))[0]
        begun.set()
        over.wait(30)
        return not runtime.cudaStreamEndCapture(stream)[0]

    gc.collect()  # Or another test's frames might die meanwhile.
    begun, over = threading.Event(), threading.Event()
    survived = in_thread(capture)
    assert begun.wait(30)
    try:
        yield survived
    finally:
        over.set()
        survived.result(30)


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize("kept", [True, False])
def test_frames_wait_for_their_kernels_during_a_capture(torch, is_named, kept):
    side, result = warm_up(torch), torch.zeros(SIZE, dtype=torch.uint8, device="cuda")
    named = side if is_named else None
    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam") as reader:
        with capture_elsewhere() as survived, torch.cuda.stream(side):
            with writer.loan(SIZE, "uint8", stream=named) as draft:
                occupy(side)
                tensor = torch.from_dlpack(draft).fill_(7)
                tensor = tensor if kept else None
            frame = reader.read(5)
            assert values_in(frame) == [7]
            occupy(side)
            result.copy_(torch.from_dlpack(frame))
            frame.release(named)
            time.sleep(0.02)
            assert writer.stats().readers[0].held == 1
            eventually(lambda: writer.stats().readers[0].held == 0)
        assert side.query()
        assert survived.result() or not is_named
        assert result.unique().tolist() == [7]
        assert writer.write(b"x") == reader.read(5).seq


def test_copies_allocation_and_freeing_spare_a_capture(torch, device):
    side, tensor = warm_up(torch), torch.ones(SIZE, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    with capture_elsewhere() as survived:
        with fl.Writer("cam", device=device) as writer, fl.Reader("cam") as reader:
            for data in (tensor, tensor[::2], np.ones(3 * SIZE, "uint8")):
                writer.write(data, stream=side)
                assert values_in(reader.read(5).to("cuda")) == [1]
        del writer, reader
        time.sleep(0.3)  # The blocks are unmapped and unpinned in the background.
    assert survived.result()


def test_a_server_spares_a_capture(torch):
    with fl.Server("add", lambda x: x + 1, device="cuda"), fl.Client("add") as client:
        client.call(np.zeros(1 << 16, "uint8"))
        with capture_elsewhere() as survived:
            for value in range(3):
                assert values_in(client.call(np.full(1 << 16, value, "uint8"))) == [value + 1]
    assert survived.result()


def test_a_named_stream_may_itself_be_captured(torch):
    side, counter = warm_up(torch), torch.zeros(1, device="cuda").add_(1)
    graph = torch.cuda.CUDAGraph()
    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam") as reader:
        writer.write(b"x")
        frame = reader.read(5, stream=side)
        with torch.cuda.graph(graph, stream=side):
            counter.add_(1)
            frame.release()
            eventually(lambda: writer.stats().readers[0].held == 0)
    graph.replay()
    assert counter.item() == 2


@pytest.mark.parametrize("flag", ["cudaStreamDefault", "cudaStreamNonBlocking"])
def test_a_reader_that_launches_at_once_may_read_during_a_capture(torch, flag):
    """Such a reader puts a fill of its own on the default stream."""
    from cuda.bindings import runtime

    total = torch.zeros(1 << 24, device="cuda")  # Adding to it outlasts the launch.
    captured = runtime.cudaStreamCreateWithFlags(getattr(runtime, flag))[1]
    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam") as reader:
        for turn in range(1, 41):
            writer.write(np.ones(1, "float32"))
            torch.cuda.synchronize()
            if is_capturing := turn % 5 == 0:
                mode = runtime.cudaStreamCaptureMode(0)
                assert not runtime.cudaStreamBeginCapture(captured, mode)[0]
            frame = reader.read(5)
            if is_capturing:
                assert not runtime.cudaStreamEndCapture(captured)[0]
            total.add_(torch.from_dlpack(frame))
            with contextlib.suppress(fl.Timeout):
                reader.read(0)
            del frame
    assert total.unique().tolist() == [40]
