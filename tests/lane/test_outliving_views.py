"""No write through a draft reaches a reader once it is published."""

import ctypes

import numpy as np
import pytest
from support.arrays import fill, overwrite, values_in
from support.regions import MIB, BackingFile

import framelane as fl
from framelane import _native

SIZE = 1 << 18
SIZES = [SIZE, 16]  # Small frames share a block.


host_only = pytest.mark.parametrize("device", ["cpu"])


@host_only
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "take",
    [
        lambda draft: draft.array[2:],
        lambda draft: draft.array.reshape(2, -1).T,
        lambda draft: np.asarray(draft)[:],
        lambda draft: np.frombuffer(memoryview(draft.array), "uint8"),
        lambda draft: np.from_dlpack(draft),
        lambda draft: np.from_dlpack(draft.array),
        lambda draft: np.lib.stride_tricks.as_strided(draft.array),
    ],
)
def test_a_write_through_a_kept_numpy_view_reaches_no_reader(writer, reader, size, take):
    with writer.loan(size, "uint8") as draft:
        array = draft.array  # It must not hide the other view.
        array[:] = 1
        view = take(draft)
    frame = reader.read(5)
    assert (view == 1).all()
    ctypes.memset(view.ctypes.data, 9, 4)
    assert 9 in view
    assert values_in(frame) == [1]
    stats = writer.stats()
    assert (stats.drafts_copied, stats.bytes_copied) == (1, size)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("through", ["draft", "array", "interface"])
def test_a_write_through_a_kept_tensor_reaches_no_reader(writer, reader, torch, size, through):
    interface = torch.from_numpy if writer.device == "cpu" else torch.as_tensor
    for value in range(1, 6):
        with writer.loan(size, "uint8") as draft:
            take = interface if through == "interface" else torch.from_dlpack
            tensor = take(draft if through == "draft" else draft.array).fill_(value)
        assert tensor.device.type == writer.device[:4]
        tensor.fill_(9)
        assert values_in(reader.read(5)) == [value]
        assert tensor.unique().tolist() == [9]
    assert writer.stats().drafts_copied == 5


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("through", ["draft", "array", "interface"])
def test_nor_does_one_through_a_tensor_that_is_taken_later(writer, reader, torch, through):
    interface = torch.from_numpy if writer.device == "cpu" else torch.as_tensor
    for value in range(1, 6):
        with writer.loan(SIZE, "uint8") as draft:
            array = draft.array
            fill(array, np.full(SIZE, value, "uint8"))
        take = interface if through == "interface" else torch.from_dlpack
        tensor = take(draft if through == "draft" else array)
        assert tensor.unique().tolist() == [value]
        assert tensor.fill_(9).unique().tolist() == [9]
        assert values_in(reader.read(5)) == [value]
    assert writer.stats().drafts_copied == 0


@host_only
def test_named_arrays_are_protected_too(writer, reader):
    with writer.loan({"y": (SIZE, "uint8"), "uv": (8, "uint8")}) as draft:
        y, uv = draft["y"], draft["uv"]
        y[:], uv[:] = 1, 2
    overwrite(y)
    overwrite(uv)
    assert writer.stats().drafts_copied == 0
    with writer.loan({"y": (SIZE, "uint8"), "uv": (8, "uint8")}) as draft:
        draft["y"][:], draft["uv"][:] = 1, 2
        part = draft["uv"][4:]
    part[:] = 9
    assert writer.stats().drafts_copied == 1
    for _ in range(2):
        frame = reader.read(5)
        assert (set(frame["y"]), set(frame["uv"])) == ({1}, {2})


class Camera:
    def shoot(self, writer):
        with writer.loan(SIZE, "uint8") as draft:
            self.picture = draft.array
            self.picture[:] = 1


@host_only
def test_an_array_that_only_variables_keep_is_not_copied(writer, reader):
    camera, kept, names = Camera(), [], {"writer": writer}
    camera.shoot(writer)
    with writer.loan(SIZE, "uint8") as draft:
        kept.append(array := draft.array)
        array[:] = 1
    exec("with writer.loan(4, 'uint8') as draft:\n array = draft.array\n array[:] = 1", names)
    for picture in (camera.picture, array, names["array"]):
        assert (picture == 1).all()
        overwrite(picture)
        assert values_in(reader.read(5)) == [1]
    # Without a GIL, another thread could slice the global at any moment.
    assert writer.stats().drafts_copied == (1 if _native.IS_FREE_THREADED else 0)


@host_only
def test_two_arguments_for_one_array_do_not_hide_a_slice(writer, reader):
    def publish(draft, source, target):
        draft.publish()

    draft = writer.loan(SIZE, "uint8")
    array = draft.array
    array[:], part = 1, array[2:]
    publish(draft, array, array)
    part[:] = 9
    assert values_in(reader.read(5)) == [1]


def test_views_that_died_and_a_waiver_cost_no_copy(writer, reader, torch):
    with writer.loan(SIZE, "uint8") as draft:
        torch.from_dlpack(draft)[:].fill_(1)
    with writer.loan(SIZE, "uint8", protect=False) as draft:
        tensor = torch.from_dlpack(draft).fill_(2)
    assert [values_in(reader.read(5)) for _ in range(2)] == [[1], tensor.unique().tolist()]
    assert writer.stats().drafts_copied == writer.stats().bytes_copied == 0


@pytest.mark.parametrize("size", [2 * MIB, 256])
def test_a_kept_tensor_stops_no_loan_under_the_smallest_cap(device, torch, size):
    with fl.Writer("cam", device=device, max_bytes=2 * size) as writer, fl.Reader("cam") as reader:
        for value in range(1, 30):
            with writer.loan(size, "uint8", timeout=5) as draft:
                tensor = torch.from_dlpack(draft).fill_(value)
            tensor.fill_(0)
            assert values_in(reader.read(5)) == [value]
            assert writer.stats().slots <= 6


def test_copies_do_not_let_a_stalled_lane_outgrow_its_cap():
    with fl.Writer("cam", max_bytes=3 * SIZE) as writer, fl.Reader("cam", depth=100):

        def publish_for_ever():
            while True:
                with writer.loan(SIZE, "uint8", timeout=0) as draft:
                    view = draft.array[:]
                del draft, view

        with pytest.raises(fl.Timeout):
            publish_for_ever()
        assert writer.stats().frames == 3


def publish_with_kept_slices(writer, reader, size):
    for value in range(1, 10):
        with writer.loan(size, "uint8", timeout=5) as draft:
            view = draft.array[:]
            view[:] = value
        view[:] = 0
        assert values_in(reader.read(5)) == [value]


def test_a_vm_lane_needs_room_for_the_copy_and_says_so(tmp_path):
    address = BackingFile(tmp_path / "bar", 8 * MIB).ivshmem
    with fl.Writer(address) as writer, fl.Reader(address) as reader:
        publish_with_kept_slices(writer, reader, 1800 << 10)
    with (
        fl.Writer(address) as writer,
        fl.Reader(address) as reader,
        pytest.raises(fl.LimitExceeded, match=r"outlived publishing.*16 MiB"),
    ):
        publish_with_kept_slices(writer, reader, 2500 << 10)
