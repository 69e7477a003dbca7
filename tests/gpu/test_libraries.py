"""GPU frames and drafts in torch, CuPy and JAX, and moves between the host and the GPU."""

import os

import numpy as np
import pytest
from support.arrays import assert_same, pattern
from support.gpu import occupy

import framelane as fl
from framelane.memory.cuda.kernel import Kernel

pytestmark = pytest.mark.gpu
IMAGE = pattern(1, (48, 64, 3), "int16")


@pytest.fixture
def writer():
    with fl.Writer("cam", device="cuda") as writer:
        yield writer


@pytest.fixture
def reader(writer):
    with fl.Reader("cam") as reader:
        yield reader


def address_of(frame):
    return frame.array.__cuda_array_interface__["data"][0]


def test_torch_and_cupy_see_a_frame_with_no_copy(writer, reader, torch):
    import cupy

    writer.write(IMAGE)
    frame = reader.read(5)
    for tensor in (torch.from_dlpack(frame), torch.as_tensor(frame.array, device="cuda")):
        assert tensor.data_ptr() == address_of(frame)
        assert_same(tensor.cpu().numpy(), IMAGE)
    for array in (cupy.from_dlpack(frame), cupy.asarray(frame.array)):
        assert array.data.ptr == address_of(frame)
        assert_same(array.get(), IMAGE)


def exchange_with_jax(parent):
    import jax

    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam") as reader:
        writer.write(IMAGE)
        frame = reader.read(5)
        array = jax.dlpack.from_dlpack(frame)
        assert array.unsafe_buffer_pointer() == address_of(frame)
        writer.write(array // 2)
        assert_same(reader.read(5).array, IMAGE // 2)
        with writer.loan(IMAGE.shape, jax.numpy.int16) as draft:
            assert jax.dlpack.from_dlpack(draft).unsafe_buffer_pointer() == address_of(draft)
    with fl.Writer("host") as writer, fl.Reader("host") as reader:
        writer.write(array)
        assert_same(np.asarray(jax.dlpack.from_dlpack(reader.read(5))), IMAGE)


def test_jax_reads_frames_with_no_copy_and_writes_them(spawn):
    pytest.importorskip("jax", reason="needs JAX")
    spawn(exchange_with_jax).result()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "bool", "complex64"])
def test_torch_types_cross_a_gpu_lane(writer, reader, torch, name):
    tensor = torch.arange(12.0, device="cuda").reshape(3, 4).to(getattr(torch, name)).T
    writer.write({"t": tensor})
    received = torch.from_dlpack(reader.read(5)["t"])
    assert received.dtype == tensor.dtype
    assert received.cpu().tolist() == tensor.cpu().tolist()


class OnlyTheCudaInterface:
    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


@pytest.mark.parametrize("wrap", [lambda array: array, OnlyTheCudaInterface])
@pytest.mark.parametrize("route", ["auto", "staged"])
def test_gpu_arrays_of_any_strides_can_be_written(device, wrap, route, monkeypatch):
    import cupy

    monkeypatch.setenv("FRAMELANE_GPU_ROUTE", route)
    with fl.Writer("cam", device=device) as writer, fl.Reader("cam") as reader:
        for rearrange in (
            lambda a: a,
            lambda a: a[5:, 8:24],
            lambda a: a[::-1, ::2, ::-1],
            lambda a: a.transpose(2, 0, 1),
            lambda a: a[3, 4, 1, ...],
            lambda a: a[:0],
            lambda a: a.view("uint8")[1:, 1:, 1:],
        ):
            writer.write(wrap(rearrange(cupy.asarray(IMAGE))))
            assert_same(reader.read(5).array, rearrange(IMAGE))


def test_one_frame_may_mix_host_and_gpu_arrays(device, torch):
    with fl.Writer("cam", device=device) as writer, fl.Reader("cam") as reader:
        pinned = torch.from_numpy(IMAGE).pin_memory()
        writer.write({"host": IMAGE, "pinned": pinned, "gpu": pinned.cuda()})
        pinned.zero_()
        for array in reader.read(5).copy().values():
            assert_same(array, IMAGE)


@pytest.mark.parametrize("wanted", ["cpu", "cuda:0"])
@pytest.mark.parametrize("route", ["auto", "staged"])
def test_a_reader_gets_frames_on_its_device(device, wanted, route, monkeypatch, caplog):
    monkeypatch.setenv("FRAMELANE_GPU_ROUTE", route)
    with fl.Writer("cam", device=device) as writer, fl.Reader("cam", device=wanted) as reader:
        for seq in range(1, 30):
            arrays = {"image": pattern(seq, (seq * 20, 640, 3)), "none": np.empty(0)}
            writer.write(arrays, meta=seq)
            frame = reader.read(5)
            assert (frame.device, frame.seq, frame.meta) == (wanted, seq, seq)
            assert_same(frame["image"], arrays["image"])
        is_copy = writer.device != wanted or (route, wanted) == ("staged", "cuda:0")
        assert reader.stats().held == (0 if is_copy else 1)
    assert caplog.records == []  # Pinning would have warned had it failed.


def test_a_moved_frame_outlasts_the_kernels_that_read_it(torch):
    side = torch.cuda.Stream()
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader, torch.cuda.stream(side):
        results = torch.zeros((4, *IMAGE.shape), dtype=torch.int16, device="cuda")
        occupy(side)
        for i, result in enumerate(results):
            writer.write(IMAGE + i)
            result.copy_(torch.from_dlpack(reader.read(5).to("cuda")))
        assert_same(results.cpu().numpy(), np.stack([IMAGE + i for i in range(4)]))


def test_numpy_gets_a_gpu_frame_only_by_asking_for_a_copy(writer, reader):
    writer.write(IMAGE)
    frame = reader.read(5)
    with pytest.raises(TypeError, match="copy"):
        np.asarray(frame)
    assert_same(np.from_dlpack(frame, device="cpu"), IMAGE)


def read_seeing(parent, visible):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    try:
        with fl.Reader("cam", mode="latest") as reader:
            return reader.read(30).copy()
    except fl.DeviceError as error:
        return str(error)


def test_a_gpu_is_found_by_its_uuid_or_not_at_all(writer, spawn, torch):
    writer.write(IMAGE)
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    assert_same(spawn(read_seeing, uuid).result(), IMAGE)
    assert "CUDA_VISIBLE_DEVICES" in spawn(read_seeing, "").result()
    with pytest.raises(fl.DeviceError, match="no cuda:99"):
        fl.Writer("other", device="cuda:99")


def write_and_donate(parent, is_named):
    import cupy
    import jax

    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    stream = cupy.cuda.Stream(non_blocking=True) if is_named else None
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        x = step(jax.numpy.zeros(1 << 22))
        for value in range(1, 10):
            address = x.unsafe_buffer_pointer()
            occupy(stream or cupy.cuda.Stream.null, 20)
            writer.write(x, stream=stream)
            x = step(x)
            assert x.unsafe_buffer_pointer() == address
            assert np.unique(reader.read(5).array).tolist() == [value]


@pytest.mark.parametrize("is_named", [False, True])
def test_jax_may_donate_an_array_as_soon_as_it_is_written(spawn, is_named):
    pytest.importorskip("jax", reason="needs JAX")
    spawn(write_and_donate, is_named).result()


def test_every_kind_of_stream_can_be_named(writer, reader, torch):
    import cupy
    from cuda.bindings import runtime

    tensor = torch.from_numpy(IMAGE).cuda()
    of_torch = torch.Stream("cuda"), torch.accelerator.current_stream()
    for stream in (*of_torch, cupy.cuda.Stream.ptds, runtime.cudaStreamCreate()[1]):
        writer.write(tensor, stream=stream)
        assert_same(reader.read(5, stream=stream).array, IMAGE)
    with pytest.raises(TypeError, match="CUDA stream"):
        writer.write(tensor, stream=torch.Stream("cpu"))


def test_a_gpu_that_is_too_old_for_nvrtc_is_called_so():
    with pytest.raises(fl.DeviceError, match=r"cuda:0 \(compute capability 3.0\) is too old"):
        Kernel("nothing", "").compile(30, "cuda:0")
