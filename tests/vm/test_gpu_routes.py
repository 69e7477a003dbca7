"""GPU arrays on their way into a shared region, and out of it."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from support.regions import MIB, BackingFile

import framelane as fl

pytestmark = pytest.mark.gpu

SHAPE = (1080, 1920, 4)


@pytest.fixture
def region():
    """The pages of a file on a disk cannot be pinned."""
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="framelane-test-") as folder:
        yield BackingFile(Path(folder) / "bar", 32 * MIB)


def send_from_the_gpu(parent, address, can_pin):
    """Returns how many of its three frames went through the staging buffer."""
    import cupy
    from support.gpu import occupy

    from framelane._native import Region
    from framelane.memory.cuda import copies

    staged, real_buffer = [], copies.staging_buffer
    copies.staging_buffer = lambda gpu, size: staged.append(size) or real_buffer(gpu, size)
    if not can_pin:
        Region.pinned_address = lambda *arguments: 0
    pixels = np.random.default_rng(0).integers(0, 200, SHAPE, np.uint8)
    on_gpu, stream = cupy.asarray(pixels), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with fl.Writer(address) as writer, fl.Reader(address, wait=False) as reader, stream:
        writer.wait_for_readers(timeout=20)
        for step, columns in enumerate([slice(None), slice(None), slice(None, None, 2)], 1):
            occupy(stream, 50)  # A copy that ignored the stream's order would miss the addition.
            on_gpu += 1
            writer.write(on_gpu[:, columns])
            np.testing.assert_array_equal(reader.read(20).array, pixels[:, columns] + step)
    return len(staged)


@pytest.mark.parametrize("scheme", ["ivshmem", "fmvk"])
def test_a_gpu_array_goes_by_dma_where_memory_can_be_pinned(region, spawn, scheme):
    assert spawn(send_from_the_gpu, f"{scheme}:{region.path}", True).result() == 0


def test_a_gpu_array_is_staged_where_the_region_cannot_be_pinned(region, spawn):
    assert spawn(send_from_the_gpu, region.ivshmem, False).result() == 3


def test_staging_can_be_forced(region, spawn, monkeypatch):
    monkeypatch.setenv("FRAMELANE_GPU_ROUTE", "staged")
    assert spawn(send_from_the_gpu, region.ivshmem, True).result() == 3


def read_onto_the_gpu(parent, address):
    pixels = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
    with fl.Writer(address) as writer, fl.Reader(address, device="cuda", wait=False) as reader:
        writer.wait_for_readers(timeout=20)
        writer.write(pixels)
        frame = reader.read(20)
    np.testing.assert_array_equal(frame.copy(), pixels)
    return frame.device, frame.valid()


@pytest.mark.parametrize("scheme", ["ivshmem", "fmvk"])
def test_a_reader_gets_its_copies_on_the_gpu(region, spawn, scheme):
    assert spawn(read_onto_the_gpu, f"{scheme}:{region.path}").result() == ("cuda:0", True)
