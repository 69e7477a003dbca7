"""Code that names no stream is safe on any, and naming one narrows the wait to it."""

import ctypes
import gc

import pytest
from support.arrays import values_in
from support.gpu import occupy, warm_up
from support.processes import eventually

import framelane as fl
from framelane import _native
from framelane.memory.cuda.kernel import Kernel

pytestmark = pytest.mark.gpu
SIZE = 1 << 20


def held(writer):
    return writer.stats().readers[0].held


def use_frames_on_a_side_stream(device):
    import torch

    side, results = warm_up(torch), torch.zeros((12, SIZE), dtype=torch.uint8, device="cuda")
    with fl.Writer("cam", device=device) as writer, fl.Reader("cam", device="cuda") as reader:
        for value, result in enumerate(results):
            writer.write(bytes([value]) * SIZE)
            tensor = torch.from_dlpack(reader.read(5))
            with torch.cuda.stream(side):
                occupy(side, 20)
                result.copy_(tensor)
            tensor.record_stream(side)
            del tensor
    side.synchronize()
    assert [row.unique().tolist() for row in results] == [[value] for value in range(12)]


def fill_drafts_on_a_side_stream(kept):
    import torch

    side = warm_up(torch)
    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam") as reader:
        for value in range(1, 4):
            with writer.loan(SIZE, "uint8") as draft:
                tensor = torch.from_dlpack(draft)
                with torch.cuda.stream(side):
                    occupy(side, 50)
                    tensor.fill_(value)
                tensor = tensor if kept else None
            if kept:
                with torch.cuda.stream(side):
                    tensor.fill_(9)
            assert values_in(reader.read(5)) == [value]


def test_a_frame_outlasts_its_use_on_a_side_stream(device):
    use_frames_on_a_side_stream(device)


@pytest.mark.parametrize("kept", [False, True])
def test_a_draft_waits_for_a_side_stream(kept):
    fill_drafts_on_a_side_stream(kept)


def act_as_with_an_old_driver(parent):
    _native.forget_context_events()
    use_frames_on_a_side_stream("cuda")
    fill_drafts_on_a_side_stream(False)
    fill_drafts_on_a_side_stream(True)
    write_a_memory_between_fills("write")


def test_all_that_holds_without_context_events(spawn):
    spawn(act_as_with_an_old_driver).result()


def test_naming_a_stream_narrows_the_wait_to_it(torch):
    named, other = warm_up(torch), warm_up(torch)
    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam") as reader:
        drafts = [writer.loan(SIZE, "uint8", stream=named) for _ in range(2)]
        occupy(other, 1500)
        with torch.cuda.stream(named):
            for draft in drafts:
                torch.from_dlpack(draft).fill_(1)
                draft.publish()
            torch.from_dlpack(reader.read(5, stream=named)).clone()
            eventually(lambda: held(writer) == 0)
            assert not other.query()
            torch.from_dlpack(reader.read(5)).clone()
        named.synchronize()
        assert held(writer) == 1
        eventually(lambda: held(writer) == 0)
        assert other.query()


def test_a_stream_that_was_only_lent_may_be_destroyed(torch):
    import cupy

    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam") as reader:
        for value in range(100):
            writer.write(bytes([value]) * 100)
            frame, stream = reader.read(5), cupy.cuda.Stream(non_blocking=True)
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                assert int(torch.from_dlpack(frame).sum()) == 100 * value
            del stream
            _reuse_of_its_memory = [b"\xff" * size for size in range(16, 4096, 16)]
            frame.release(torch.cuda.default_stream() if value % 2 else None)
        eventually(lambda: held(writer) == 0)


@pytest.mark.parametrize("kind", ["draft", "memory"])
@pytest.mark.parametrize("take", ["from_dlpack", "asarray"])
def test_a_second_consumer_follows_the_first(torch, kind, take):
    import cupy

    side, second = warm_up(torch), cupy.cuda.Stream(non_blocking=True)
    with fl.Writer("cam", device="cuda") as writer, fl.Memory.create(SIZE, device="cuda") as memory:
        draft = writer.loan(SIZE, "uint8")
        array = lambda: draft.array if kind == "draft" else memory.array(SIZE, "uint8")  # noqa: E731
        for value in (1, 5):  # The first round loads the kernels, and so waits.
            with torch.cuda.stream(side):
                first = torch.from_dlpack(array())
                occupy(side, 100)
                first.fill_(value)
            with second:
                getattr(cupy, take)(array())[...] += 1
            assert values_in(array()) == [value + 1]


def write_a_memory_between_fills(through):
    import torch

    side, later = warm_up(torch), warm_up(torch)
    with (
        fl.Writer("cam", device="cuda") as writer,
        fl.Reader("cam") as reader,
        fl.Server("echo", lambda array: array),
        fl.Client("echo") as client,
    ):
        view = fl.Memory.create(SIZE, device="cuda").array(SIZE, "uint8")
        tensor = torch.from_dlpack(view)
        for value in range(1, 4):
            torch.cuda.synchronize()
            with torch.cuda.stream(side):
                occupy(side, 100)
                tensor.fill_(value)
            if through == "write":
                writer.write(view)
                result = lambda: reader.read(5)  # noqa: E731
            else:
                result = client.submit(view, copy=through == "submit").result
            if through == "reference":
                result()
            with torch.cuda.stream(later):
                tensor.fill_(9)
            assert values_in(result()) == [value]


@pytest.mark.parametrize("through", ["write", "submit", "reference"])
def test_a_memory_is_sent_as_it_was_filled_and_may_be_refilled_at_once(through):
    write_a_memory_between_fills(through)


def test_memory_is_not_unmapped_under_a_kernel(torch):
    side, result = warm_up(torch), torch.zeros((2, SIZE), dtype=torch.uint8, device="cuda")
    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam") as reader:
        writer.write(b"\7" * SIZE)
        frame = torch.from_dlpack(reader.read(5))
    block = torch.from_dlpack(fl.Memory.create(SIZE, device="cuda").array(SIZE, "uint8")).fill_(7)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        occupy(side, 300)
        result[0].copy_(frame)
        result[1].copy_(block)
    del frame, block, writer, reader
    gc.collect()
    side.synchronize()
    assert result.unique().tolist() == [7]


def test_our_pinning_does_not_make_a_users_copy_asynchronous(torch):
    side = warm_up(torch)
    on_gpu = torch.full((SIZE,), 7, dtype=torch.uint8, device="cuda")
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader, torch.cuda.stream(side):
        for _ in range(6):  # Both ends pin every block.
            writer.write(torch.zeros_like(on_gpu))
            reader.read(5).to("cuda")
        with writer.loan(SIZE, "uint8") as draft:
            assert not torch.from_dlpack(draft).is_pinned()
            occupy(side)
            torch.from_dlpack(draft).copy_(on_gpu, non_blocking=True)
        frame = reader.read(5)
        assert values_in(frame) == [7]
        assert not torch.from_dlpack(frame).is_pinned()
        torch.from_dlpack(frame).add_(1)
        assert values_in(frame.to("cuda")) == [8]


def use_a_stream_of_another_context(parent, kind, is_named):
    import torch
    from cuda.bindings import driver as cuda

    from framelane.memory.cuda.errors import check

    torch.zeros(1, device="cuda")
    if kind == "green":
        whole = check(cuda.cuDeviceGetDevResource(0, cuda.CUdevResourceType(1)))
        part = check(cuda.cuDevSmResourceSplitByCount(1, whole, 0, 16))[:1]
        green = check(cuda.cuGreenCtxCreate(check(cuda.cuDevResourceGenerateDesc(part, 1)), 0, 1))
        context = check(cuda.cuCtxFromGreenCtx(green))
        stream = check(cuda.cuGreenCtxStreamCreate(green, 1, 0))
        check(cuda.cuCtxPushCurrent(context))
    else:
        handle = ctypes.c_void_p()
        assert ctypes.CDLL("libcuda.so.1").cuCtxCreate_v2(ctypes.byref(handle), 0, 0) == 0
        context, stream = cuda.CUcontext(handle.value), check(cuda.cuStreamCreate(1))
    source = 'extern "C" __global__ void nap() { for (int i = 0; i < 400; ++i) __nanosleep(1e6); }'
    cubin = Kernel("nap", source).compile(
        int("{}{}".format(*torch.cuda.get_device_capability())), ""
    )
    nap = check(cuda.cuModuleGetFunction(check(cuda.cuModuleLoadData(cubin)), b"nap"))
    check(cuda.cuCtxPopCurrent())

    def use(contents):
        if not is_named:
            contents.__dlpack__(stream=int(stream))
        check(cuda.cuCtxPushCurrent(context))
        check(cuda.cuLaunchKernel(nap, 1, 1, 1, 1, 1, 1, 0, stream, 0, 0))
        check(cuda.cuCtxPopCurrent())

    named = stream if is_named else None
    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam") as reader:
        with writer.loan(4, "uint8", stream=named) as draft:
            use(draft)
        frame = reader.read(5)
        check(cuda.cuStreamQuery(stream))
        use(frame)
        frame.release(named)
        assert held(writer) == 1
        eventually(lambda: held(writer) == 0)
        check(cuda.cuStreamQuery(stream))

        writer.write(b"x")
        frame = reader.read(5)
        frame.__dlpack__(stream=int(stream))
        check(cuda.cuStreamDestroy(stream))
        check(cuda.cuGreenCtxDestroy(green) if kind == "green" else cuda.cuCtxDestroy(context))
        frame.release()
        eventually(lambda: held(writer) == 0)
        assert writer.write(b"x") == reader.read(5).seq


@pytest.mark.parametrize("kind", ["green", "second"])
@pytest.mark.parametrize("is_named", [True, False])
def test_a_stream_of_another_context_is_waited_for_like_any(spawn, kind, is_named):
    spawn(use_a_stream_of_another_context, kind, is_named).result()
