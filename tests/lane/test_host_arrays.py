"""Host frames as other libraries see them, and the kinds of data that write() takes."""

import array
import ctypes
import importlib.util
import pickle

import ml_dtypes
import numpy as np
import pytest
from support.arrays import assert_same, pattern
from support.resources import private_bytes

import framelane as fl


@pytest.fixture
def device():
    return "cpu"


def test_a_reader_sees_the_very_memory_of_the_draft(writer, reader):
    with writer.loan(4, "int32", protect=False) as draft:
        older_slice = draft.array[:]
        older_slice[:] = 1
    frame = reader.read(5)
    older_slice[0] = 7  # A broken promise, and the proof that nothing was copied.
    assert frame.array.tolist() == [7, 1, 1, 1]


def test_the_arrays_of_a_draft_turn_read_only_on_publishing(writer):
    with writer.loan(4, "int32") as single, writer.loan({"a": (4, "int32")}) as named:
        arrays = [single.array, named["a"]]
        single.array += 1
        named["a"] += 1
        with pytest.raises(TypeError, match="Fill it"):
            named["a"] = np.zeros(4, "int32")
        assert all(array.flags.writeable for array in arrays)
    assert not any(array.flags.writeable for array in [*arrays, single.array, named["a"]])


def test_the_slot_of_a_draft_is_not_reused_while_its_view_lives(writer):
    with writer.loan(1 << 20, "uint8") as draft:
        view = draft.array[:10]
        view[:] = 9
    del draft
    for _ in range(10):
        writer.write(np.zeros(1 << 20, np.uint8))
    assert view.tolist() == [9] * 10


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"abc", np.array([97, 98, 99], np.uint8)),
        (array.array("h", [1, -2]), np.array([1, -2], np.int16)),
        (memoryview(bytes(range(6)))[::2], np.array([0, 2, 4], np.uint8)),
        (np.float16(1.5), np.array(1.5, np.float16)),
        (np.eye(2).view(np.recarray), np.eye(2)),
    ],
)
def test_buffers_and_scalars_are_arrays_too(writer, reader, data, expected):
    writer.write(data)
    assert_same(reader.read(5).array, expected)


@pytest.mark.parametrize("size", [(1 << 20) - 1, 1 << 20, (2 << 20) + 63, (9 << 20) + 1])
@pytest.mark.parametrize("misalignment", [0, 1, 33])
def test_wide_copies_are_exact(writer, reader, size, misalignment):
    data = pattern(size, size + misalignment)[misalignment:]
    writer.write(data)
    assert_same(reader.read(5).array, data)


def test_meta_takes_json_bytes_and_numpy_scalars(writer, reader):
    plain = {"text": "café 🎥", "list": [1, None, True, -2.5], "raw": b"\0\xff", 3: {}}
    scalars = [np.float32(0.5), np.float64(2), np.uint64(2**64 - 1), np.bool_(True), np.str_("s")]
    writer.write(b"", meta={**plain, "scalars": scalars})
    with reader.read(5) as frame:
        pass
    assert frame.meta == {**plain, "scalars": [0.5, 2.0, 2**64 - 1, True, "s"]}


def test_numpy_takes_a_frame_through_dlpack_read_only(writer, reader):
    writer.write(pattern(1))
    frame = reader.read(5)
    for view in (np.from_dlpack(frame), np.asarray(frame)):
        assert np.shares_memory(view, frame.array)
        assert not view.flags.writeable


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs NumPy 2.1")
def test_numpy_takes_a_copy_through_dlpack(writer, reader):
    writer.write(pattern(1))
    frame = reader.read(5)
    copy = np.from_dlpack(frame, copy=True)
    assert not np.shares_memory(copy, frame.array)
    assert_same(copy, pattern(1))


def capsule_word(capsule, offset):
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return ctypes.c_uint64.from_address(address + offset).value


def test_an_empty_array_goes_through_dlpack_with_no_address(writer, reader, torch):
    writer.write(np.zeros((3, 0), "int16"))
    frame = reader.read(5)
    assert capsule_word(frame.__dlpack__(max_version=(1, 0)), offset=32) == 0
    assert np.from_dlpack(frame).shape == torch.from_dlpack(frame).shape == (3, 0)


def test_a_capsule_says_whether_it_is_read_only_or_a_copy(writer, reader):
    writer.write(pattern(1))
    frame = reader.read(5)
    capsules = [frame.__dlpack__(max_version=(1, 0), copy=copy) for copy in (None, True)]
    assert [capsule_word(capsule, offset=24) for capsule in capsules] == [1, 2]


def test_a_capsule_that_nobody_takes_gives_its_slot_back(writer, reader):
    writer.write(pattern(1))
    frame = reader.read(5)
    capsules = [frame.__dlpack__(), frame.__dlpack__(max_version=(1, 0))]
    del frame
    assert reader.stats().held == 1
    capsules.clear()
    assert reader.stats().held == 0


def test_torch_fills_a_draft_and_reads_a_frame_with_no_copy(writer, reader, torch):
    with writer.loan((2, 3), torch.float32) as draft:
        torch.from_dlpack(draft).copy_(torch.arange(6.0).reshape(2, 3))
    frame = reader.read(5)
    tensor = torch.from_dlpack(frame)
    assert tensor.data_ptr() == frame.array.ctypes.data
    assert tensor.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_tensors_of_every_kind_can_be_written(writer, reader, torch):
    grid = torch.arange(12.0).reshape(3, 4)
    spun = torch.tensor([1 + 2j, 3 - 4j]).conj()
    for tensor in (grid.T[::2], grid.clone().requires_grad_(), grid > 4, grid[:0], spun, spun.imag):
        writer.write(tensor)
        assert reader.read(5).array.tolist() == tensor.tolist()


def test_a_tensor_with_no_memory_is_zeros_or_refused(writer, reader, torch):
    x = torch.ones(6, requires_grad=True)
    (slope,) = torch.autograd.grad(x.abs().sum(), x, create_graph=True)
    (zeros,) = torch.autograd.grad(slope.sum(), x)
    for tensor in (zeros, zeros[2:]):
        writer.write(tensor)
        assert reader.read(5).array.tolist() == [0] * len(tensor)
    with pytest.raises((TypeError, RuntimeError, BufferError)):
        torch.func.functionalize(lambda tensor: writer.write(tensor + 1))(torch.ones(6))


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_types_that_numpy_lacks_go_through_dlpack(writer, reader, torch, name):
    tensor = torch.arange(8.0).reshape(2, 4).to(getattr(torch, name)).T
    writer.write(tensor)
    writer.write({"w": tensor})
    single, named = reader.read(5), reader.read(5)

    assert single.dtype == name
    for received in (torch.from_dlpack(single), torch.from_dlpack(named["w"])):
        assert received.dtype == tensor.dtype
        assert received.float().tolist() == tensor.float().tolist()


def test_types_that_numpy_lacks_go_through_ml_dtypes(writer, reader):
    values = np.arange(6).astype(ml_dtypes.bfloat16)
    for data in (values, values[::2]):
        writer.write(data)
        frame = reader.read(5)
        assert_same(np.asarray(frame), data)
        assert_same(frame.copy(), data)


def test_a_view_keeps_its_address_and_content_after_its_frame_has_gone(writer, reader):
    with writer.loan(2, "bfloat16") as draft:
        ctypes.memmove(draft.array.data_ptr(), b"kept", 4)
    with reader.read(5) as frame:
        view = frame.array
    for _ in range(20):
        writer.write(np.zeros(2, ml_dtypes.bfloat16))
        reader.read(5).release()

    assert isinstance(view, fl.View)
    assert (view.shape, view.dtype, view.device) == ((2,), "bfloat16", "cpu")
    assert ctypes.string_at(view.data_ptr(), 4) == b"kept"
    with pytest.raises(fl.Closed, match="released"):
        _ = frame.array


def take_named_array_into_jax(parent):
    import jax

    with fl.Writer("own") as writer, fl.Reader("own") as reader:
        writer.write({"first": pattern(1), "second": pattern(2)})
        array = reader.read(5)["second"]
        taken = jax.dlpack.from_dlpack(array)
        assert taken.unsafe_buffer_pointer() == array.ctypes.data
        assert_same(np.asarray(taken), pattern(2))


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_jax_takes_a_named_array_with_no_copy(spawn):
    spawn(take_named_array_into_jax).result()


def test_a_named_array_acts_as_any_read_only_array_but_gives_legacy_capsules(writer, reader):
    writer.write({"image": pattern(1)})
    array = reader.read(5)["image"]
    for part in (array, array[3:, ::2]):
        assert not part.flags.writeable
        assert '"dltensor"' in repr(part.__dlpack__())
        assert_same(np.from_dlpack(part), np.asarray(part))
    made = array + 1, array.sum(0), array.copy(), pickle.loads(pickle.dumps(array))
    assert {type(result) for result in made} == {np.ndarray}
    assert type(array.max()) is np.uint8
    assert repr(array) == repr(pattern(1))


def test_nothing_pickles_by_accident(writer, reader):
    writer.write(b"x")
    draft = writer.loan(1, "bfloat16")
    for thing in (writer, reader, reader.read(5), draft, draft.array, fl.Memory.create(1)):
        with pytest.raises(TypeError, match="pickle"):
            pickle.dumps(thing)


def measure_private_growth(parent):
    sizes = []
    with fl.Reader("cam") as reader:
        for frame in reader:
            assert frame.array.max() == frame.seq % 256  # Reads every byte.
            if frame.seq in (10, 400):
                sizes.append(private_bytes())
    return sizes[1] - sizes[0]


def test_a_reader_adds_no_private_memory_with_frame_size_or_count(writer, spawn):
    child = spawn(measure_private_growth)
    writer.wait_for_readers(timeout=30)
    for seq in range(1, 401):
        with writer.loan((8, 8, 3) if seq <= 10 else (1080, 1920, 3), "uint8", timeout=30) as draft:
            draft.array[:] = seq % 256
    writer.close()
    assert child.result() < 256 << 10
