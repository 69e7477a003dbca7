"""Frames follow the GPU's work in both directions, and the host waits for none of it.

That a call did not wait is shown by its stream being still busy afterwards.
"""

import time

import numpy as np
import pytest
from support.arrays import values_in
from support.gpu import occupy, warm_up
from support.processes import eventually

import framelane as fl

pytestmark = pytest.mark.gpu
SIZE = 4 << 20


def report_values(parent, **options):
    with fl.Reader("cam", spin_us=0, **options) as reader:
        for frame in reader:
            parent.send(set(frame.copy().ravel()[::4099].tolist()))


@pytest.mark.parametrize("named_by", ["loan", "dlpack", "publish"])
def test_a_sleeping_reader_gets_a_frame_published_behind_a_slow_kernel(torch, spawn, named_by):
    side = warm_up(torch)
    child = spawn(report_values)
    with fl.Writer("cam", device="cuda") as writer:
        writer.wait_for_readers(timeout=60)
        for value in (1, 2, 3):
            draft = writer.loan(SIZE, "uint8", stream=side if named_by == "loan" else None)
            with torch.cuda.stream(side if named_by == "dlpack" else None):
                tensor = torch.from_dlpack(draft)
            with torch.cuda.stream(side):
                occupy(side)
                tensor.fill_(value)
            draft.publish(side if named_by == "publish" else None)
            assert not side.query()
            assert child.receive() == {value}  # With no further call by the writer.


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_written_tensor_may_be_reused_at_once_in_stream_order(torch, spawn, device):
    side = warm_up(torch)
    child = spawn(report_values)
    with fl.Writer("cam", device=device) as writer, torch.cuda.stream(side):
        writer.wait_for_readers(timeout=60)
        tensor = torch.zeros(SIZE, dtype=torch.uint8, device="cuda")
        for _ in range(2):  # So that the pool has grown and is pinned.
            writer.write(tensor)
            assert child.receive() == {0}
        occupy(side)
        writer.write(tensor.fill_(1))
        tensor.fill_(2)
        assert not side.query()
        assert child.receive() == {1}


@pytest.mark.parametrize("origin", ["cuda", "cpu"])
@pytest.mark.parametrize("target", ["cuda", "cpu"])
def test_a_written_frame_keeps_its_memory_until_it_is_copied(torch, origin, target):
    import cupy

    warm_up(torch)
    default = torch.cuda.default_stream()
    with (
        fl.Writer("in", device=origin) as source,
        fl.Reader("in", device="cuda", mode="latest") as relay,
        fl.Writer("out", device=target) as writer,
        fl.Reader("out") as reader,
    ):
        for value in range(1, 5):
            source.write(np.full(SIZE, value, "uint8"), meta=value)
            frame = relay.read(5)
            if is_warm := value > 2:  # The pool has grown and is pinned.
                occupy(cupy.cuda.Stream.null, 1000)
            writer.write(frame)
            del frame
            assert not (is_warm and default.query())
            for _ in range(4):
                source.write(np.zeros(SIZE, "uint8"))
                relay.read(5)
            with reader.read(5) as copy:
                assert (copy.meta, values_in(copy)) == (value, [value])


def test_frames_stay_in_order_when_a_later_one_finishes_first(torch):
    side = warm_up(torch)
    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam") as reader:
        with writer.loan(8, "uint8", stream=side) as draft, torch.cuda.stream(side):
            occupy(side)
            torch.from_dlpack(draft).fill_(1)
        writer.write(b"\2")
        assert not side.query()
        writer.close()
        assert [frame.copy()[0] for frame in reader] == [1, 2]


def test_a_frame_waits_for_no_later_work_and_no_other_stream(torch):
    slow, quick = warm_up(torch), warm_up(torch)
    with (
        fl.Writer("slow", device="cuda") as slow_writer,
        fl.Writer("quick", device="cuda") as quick_writer,
        fl.Reader("quick") as reader,
    ):
        # Loaned first, since mapping a new block may wait for the GPU.
        first = slow_writer.loan(8, "uint8", stream=slow)
        second, third = (quick_writer.loan(8, "uint8", stream=quick) for _ in range(2))
        for draft, stream, ms in (first, slow, 2000), (second, quick, 50), (third, quick, 2000):
            occupy(stream, ms)
            draft.publish()
        assert reader.read(5).seq == 1
        assert not slow.query()
        assert not quick.query()
        assert reader.read(5).seq == 2


def write_on_request(parent):
    with fl.Writer("cam", device="cuda") as writer:
        parent.send()
        while values := parent.receive():
            for value in values:
                writer.write(bytes([value]) * SIZE)
            parent.send()


@pytest.mark.parametrize("named_by", ["read", "dlpack", "release"])
def test_a_frame_released_behind_a_slow_read_is_not_overwritten(torch, spawn, named_by):
    side = warm_up(torch)
    child = spawn(write_on_request)
    child.receive()
    with fl.Reader("cam", mode="latest") as reader:
        result = torch.empty(SIZE, dtype=torch.uint8, device="cuda")
        child.send([7])
        child.receive()
        frame = reader.read(5, stream=side if named_by == "read" else None)
        with torch.cuda.stream(side if named_by == "dlpack" else None):
            tensor = torch.from_dlpack(frame)
        with torch.cuda.stream(side):
            occupy(side, 1000)
            result.copy_(tensor)
        del tensor
        frame.release(side if named_by == "release" else None)
        child.send([8, 9, 10, 11])
        child.receive()
        assert not side.query()
        side.synchronize()
        assert result.unique().tolist() == [7]


def test_slots_that_only_await_the_gpu_make_read_wait(torch):
    side = warm_up(torch)
    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam", max_held=2) as reader:
        for value in range(3):
            writer.write(bytes([value]))
        frames = [reader.read(5, stream=side) for _ in range(2)]
        occupy(side)
        frames.clear()
        with pytest.raises(fl.Timeout):
            reader.read(0)
        assert fl.wait([reader], 0) == []
        assert reader.read(5).seq == 3
        assert side.query()
        eventually(lambda: writer.stats().readers[0].held == 0)


def test_a_discarded_draft_is_not_reused_under_its_kernel(torch):
    side = warm_up(torch)
    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam") as reader:
        draft = writer.loan(SIZE, "uint8")
        with torch.cuda.stream(side):
            occupy(side)
            torch.from_dlpack(draft).fill_(1)
        draft.discard()
        writer.write(bytes(SIZE))
        side.synchronize()
        assert not reader.read(5).copy().any()


def test_a_draft_follows_the_per_thread_default_stream():
    import cupy

    stream = cupy.cuda.Stream.ptds
    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam") as reader:
        for value in (1, 2):  # The first round loads the kernels, and so waits.
            with writer.loan(SIZE, "uint8", stream=stream) as draft, stream:
                array = cupy.from_dlpack(draft)
                occupy(stream)
                array.fill(value)
            frame = reader.read(5)
            assert stream.done
            assert (frame.copy() == value).all()


def test_a_cupy_stream_may_die_before_the_frame_that_it_read():
    import cupy

    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam") as reader:
        for value in range(20):
            writer.write(bytes([value]) * 100)
            frame = reader.read(5)
            with cupy.cuda.Stream(non_blocking=True):
                assert int(cupy.from_dlpack(frame).sum()) == 100 * value
            frame.release()
        eventually(lambda: writer.stats().readers[0].held == 0)


def publish_behind_a_fault(parent):
    import cupy

    fault = cupy.RawKernel('extern "C" __global__ void fault() { __trap(); }', "fault")
    fault.compile()
    writer = fl.Writer("cam", device="cuda")
    writer.wait_for_readers(timeout=60)
    writer.write(b"good")
    with writer.loan(4, "uint8"):
        occupy(cupy.cuda.Stream.null, 50)
        fault((1,), (1,), ())
    parent.receive()
    with pytest.raises(fl.DeviceError, match="failed"):
        writer.loan(4, "uint8")


def test_a_frame_whose_kernel_faults_is_never_seen(spawn):
    child = spawn(publish_behind_a_fault)
    with fl.Reader("cam") as reader:
        assert reader.read(30).copy().tobytes() == b"good"
        with pytest.raises(fl.PeerDied):
            reader.read(30)
    child.send()
    child.receive()


def test_waiting_for_the_gpu_is_not_a_busy_loop(torch):
    side = warm_up(torch)
    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam") as reader:
        with writer.loan(8, "uint8", stream=side):
            occupy(side, 1000)
        before = time.process_time()
        reader.read(5)
        assert time.process_time() - before < 0.2
