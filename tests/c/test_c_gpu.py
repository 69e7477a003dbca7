"""C and CUDA peers on a real GPU."""

import math
import tempfile

import numpy as np
import pytest
from libframelane import COLLECT, CUDA, DEADLINE_NS, NO_WAIT, WRITABLE, CError
from support.gpu import occupy
from support.peers import have_written, start_writer
from support.processes import DEADLINE_S
from support.regions import MIB, BackingFile

import framelane as fl

pytestmark = pytest.mark.gpu

JULIA = "examples/cuda/julia.cu"
JULIA_FRAMES, JULIA_SHAPE, EVERY = 300, (720, 1280, 3), 16
SHAPE = 512, 512
WARM_UP = 6  # Frames, after which kernels are loaded, and the pool has grown and is pinned.


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def stream(cupy):
    """One that the default stream does not wait for."""
    stream = cupy.cuda.Stream(non_blocking=True)
    occupy(stream, 0)
    yield stream
    stream.synchronize()


@pytest.fixture(params=["named", "NULL"])
def handle(request, stream):
    return stream.ptr if request.param == "named" else None


@pytest.fixture
def region():
    """In shared memory, which can be pinned."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield BackingFile(f"{folder}/vm1", 32 * MIB).ivshmem


@pytest.fixture(params=["cuda", "cpu", "ivshmem"])
def ends(request, lib):
    """A C writer and a Python reader."""
    is_region = request.param == "ivshmem"
    address = request.getfixturevalue("region") if is_region else "cam"
    writer = lib.writer(address, device=None if is_region else request.param.encode())
    with fl.Reader(address) as reader:
        lib.writer_wait_for_readers(writer, 1, DEADLINE_NS)
        yield writer, reader


def next_copy(reader):
    with reader.read(DEADLINE_S) as frame:
        return frame.copy()


def as_cupy(cupy, tensor, dtype):
    assert (tensor.device_type, tensor.device_id) == (CUDA, 0)
    shape = tuple(tensor.shape[: tensor.ndim])
    memory = cupy.cuda.UnownedMemory(tensor.data, math.prod(shape) * tensor.bits // 8, None, 0)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def julia_samples():
    """Some pixels of each frame of julia.cu."""
    y, x = np.mgrid[-360:360:EVERY, -640:640:EVERY] * (2.4 / 720)
    angles = 2 * np.pi * np.arange(JULIA_FRAMES) / JULIA_FRAMES
    c = 0.7885 * np.exp(1j * angles)[:, None, None]
    z = (x + 1j * y) * np.ones_like(c)
    steps, is_inside = np.zeros(z.shape, int), np.ones(z.shape, bool)
    for _ in range(128):
        is_inside &= z.real**2 + z.imag**2 < 4
        steps += is_inside
        z = np.where(is_inside, z * z + c, 0)
    return np.stack([2 * steps, 4 * steps, 255 - steps], -1).clip(0, 255)


def assert_is_julia(samples):
    """Rounding changes a few pixels. A frame from before its kernel is more like another one."""
    expected = julia_samples()
    assert len(samples) == JULIA_FRAMES
    for index, sample in enumerate(samples):
        agreement = (expected == sample).all(-1).mean((1, 2))
        assert (agreement.argmax(), agreement[index] > 0.95) == (index, True)


def test_julia_feeds_torch_on_a_gpu_lane(start, torch):
    julia, samples = start(JULIA, "fractal"), []
    with fl.Reader("fractal") as reader:
        for frame in reader:
            tensor = torch.from_dlpack(frame)
            assert (tensor.is_cuda, tensor.shape, tensor.dtype) == (True, JULIA_SHAPE, torch.uint8)
            samples.append(tensor[::EVERY, ::EVERY].cpu().numpy())
        del frame, tensor
    assert julia.wait(DEADLINE_S) == 0, julia.stderr.read()
    assert_is_julia(samples)


def test_julia_feeds_a_host_reader_through_a_region(start, region):
    julia = start(JULIA, region)
    with fl.Reader(region) as reader:
        samples = [frame.array[::EVERY, ::EVERY].copy() for frame in reader]
    assert julia.wait(DEADLINE_S) == 0, julia.stderr.read()
    assert_is_julia(samples)


def test_the_example_reader_follows_a_python_gpu_lane(start):
    reader = start("examples/c/reader.c", "cam")
    with fl.Writer("cam", device="cuda") as writer:
        writer.wait_for_readers(timeout=DEADLINE_S)
        for _ in range(20):
            writer.write(np.ones((4, 6)), timeout=DEADLINE_S)
    output, errors = reader.communicate(timeout=DEADLINE_S)
    assert reader.returncode == 0, errors
    assert output.splitlines() == [f"frame {seq}: [4x6] on cuda:0" for seq in range(1, 21)]


def test_a_released_frame_stays_until_the_work_on_it_is_over(lib, spawn, cupy, stream, handle):
    child, idle = start_writer(spawn, "cuda"), cupy.cuda.Stream(non_blocking=True)
    reader = lib.reader()

    def copy_next_frame(delay_ms):
        (seq,) = have_written(child)
        frame = lib.read(reader)
        with stream:
            view = as_cupy(cupy, lib.frame_find(frame, None).contents, "uint8")
            copy = cupy.empty_like(view)
            occupy(stream, delay_ms)
            cupy.add(view, 0, out=copy)
        lib.frame_release(frame, handle)
        for _ in range(WARM_UP):  # These would take its slot.
            have_written(child)
            lib.frame_release(lib.read(reader), idle.ptr)
        stream.synchronize()
        return seq, np.unique(copy.get()).tolist()

    for delay_ms in 0, 1000:
        seq, values = copy_next_frame(delay_ms)
        assert values == [seq]


def test_a_draft_is_seen_only_after_its_kernel(lib, cupy, stream, handle):
    writer = lib.writer(device=b"cuda")
    with fl.Reader("cam") as reader:
        for value in range(1, WARM_UP + 2):
            draft = lib.loan(writer, np.empty(SHAPE, "int32"))
            if value > WARM_UP:
                occupy(stream)
            with stream:
                as_cupy(cupy, lib.draft_array(draft, 0).contents.tensor, "int32").fill(value)
            lib.publish(draft, stream=handle)
            if value > WARM_UP:
                assert not stream.done
                lib.close(writer)  # It has to wait for that frame.
            assert np.unique(next_copy(reader)).tolist() == [value]
        with pytest.raises(fl.EndOfStream):
            reader.read(DEADLINE_S)


def test_write_copies_a_gpu_array_after_earlier_work_and_before_later(
    lib, ends, cupy, stream, handle
):
    writer, reader = ends
    source = cupy.empty(SHAPE, "int32")
    for value in range(1, WARM_UP + 2):
        if value > WARM_UP:
            occupy(stream)
        with stream:
            source.fill(value)
            lib.write(writer, source, stream=handle)
            source.fill(-1)
        assert np.unique(next_copy(reader)).tolist() == [value]
        stream.synchronize()


@pytest.mark.parametrize("ends", ["cuda", "cpu"], indirect=True)
def test_write_does_not_wait_for_the_stream_of_a_gpu_array(lib, ends, cupy, stream):
    writer, reader = ends
    with stream:
        source = cupy.ones(SHAPE, "int32")
    for _ in range(WARM_UP):
        lib.write(writer, source, stream=stream.ptr)
        next_copy(reader)
    occupy(stream, 1000)
    lib.write(writer, source, stream=stream.ptr)
    assert not stream.done
    assert next_copy(reader).all()


def test_a_host_array_may_be_reused_at_once_behind_a_long_kernel(lib, ends, stream, handle):
    writer, reader = ends
    expected = np.arange(math.prod(SHAPE), dtype="int32").reshape(SHAPE)
    for take_part in lambda array: array, lambda array: array.T[::-2]:
        source = expected.copy()
        occupy(stream)
        lib.write(writer, take_part(source), stream=handle)
        source[...] = -1
        assert np.array_equal(next_copy(reader), take_part(expected))


def test_one_frame_takes_arrays_from_the_gpu_and_the_host(lib, ends, cupy):
    writer, reader = ends
    on_gpu, on_host = cupy.arange(1000, dtype="float32"), np.arange(7)
    lib.write(writer, {"gpu": on_gpu, "host": on_host})
    got = next_copy(reader)
    assert (got["gpu"].tolist(), got["host"].tolist()) == (list(range(1000)), list(range(7)))


def test_a_strided_gpu_array_is_refused_and_the_lane_goes_on(lib, ends, cupy):
    writer, reader = ends
    source = cupy.ones((4, 6), "int32")
    with pytest.raises(CError, match=r"INVALID: .*dense"):
        lib.write(writer, source.T)
    assert lib.write(writer, source) == 1
    assert next_copy(reader).sum() == 24


@pytest.mark.parametrize("flags", [0, COLLECT], ids=["copied", "collected"])
def test_a_kernel_may_edit_a_writable_frame(lib, cupy, flags):
    reader = lib.reader(flags=WRITABLE | NO_WAIT | flags)
    with fl.Writer("cam", device="cuda", connect=bool(flags)) as writer:
        writer.wait_for_readers(1, timeout=DEADLINE_S)
        for value in range(WARM_UP):
            writer.write(cupy.full(SHAPE, value, np.int32))
            frame = lib.read(reader)
            image = as_cupy(cupy, lib.frame_find(frame, None).contents, np.int32)
            image += 100
            assert (image == value + 100).all()
            lib.frame_release(frame, None)


def test_editing_a_writable_frame_leaves_other_readers_alone(lib, cupy):
    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam") as other:
        reader = lib.reader(flags=WRITABLE)
        writer.write(cupy.ones(SHAPE, np.int32))
        frame = lib.read(reader)
        as_cupy(cupy, lib.frame_find(frame, None).contents, np.int32).fill(7)
        cupy.cuda.Device().synchronize()
        lib.frame_release(frame, None)
        with other.read(DEADLINE_S) as untouched:
            assert (cupy.from_dlpack(untouched) == 1).all()
