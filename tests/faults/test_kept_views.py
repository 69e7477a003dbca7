"""Views stay true, and no reader can change what the others see."""

import ctypes
import mmap
import os

import numpy as np
import pytest
from support.arrays import assert_same
from support.peers import checked_seq, have_written, image, start_writer, write_next
from support.processes import eventually
from support.programs import Program

import framelane as fl


def take_views(frame, torch):
    """An array, a slice and a tensor, each with a way to read it."""
    if frame.device == "cpu":
        array, part = frame.array, frame.array[10:20]
    else:
        import cupy

        array, part = frame.array, cupy.from_dlpack(frame)[10:20]
    tensor = torch.from_dlpack(frame)
    return [array.copy, lambda: np.array(part.tolist()), lambda: tensor.cpu().numpy()]


class Witness:
    """Looks at its view as late as it can: when the interpreter takes it apart."""

    def __init__(self, read):
        self.read = read

    def __del__(self, write=os.write):
        write(2, b"true " if set(self.read().flat) == {1} else b"changed ")


def keep_views_into_exit(parent):
    import torch  # Now, so that the writer does not wait for it.

    with fl.Reader("cam") as reader:
        parent.send()
        views = []
        for kind in range(3):  # Each is the only thing that holds its frame.
            with reader.read(20) as frame:
                views.append(take_views(frame, torch)[kind])
        for _ in range(20):
            reader.read(20)
        parent.send([np.unique(read()).tolist() for read in views])
    parent.receive()
    parent.send([np.unique(read()).tolist() for read in views])
    return views, Witness(views[0]) if frame.device == "cpu" else None


def test_views_keep_their_content_after_release_after_close_and_into_exit(device, torch):
    with fl.Writer("cam", device=device) as writer, Program(keep_views_into_exit) as program:
        program.receive()
        for _ in range(23):
            write_next(writer)
        assert program.receive() == [[1], [2], [3]]
        eventually(lambda: not writer.stats().readers)
        for _ in range(20):
            write_next(writer)
        writer.close()
        program.send()
        assert program.receive() == [[1], [2], [3]]
        status, errors = program.outcome()
        assert status == 0
        assert errors.endswith("true ") if device == "cpu" else "Traceback" not in errors


def test_a_view_outlives_its_writer_and_the_next_one(spawn, device):
    first = start_writer(spawn, device)
    with fl.Reader("cam", reconnect=True) as reader:
        have_written(first, 2)
        reader.read(10)
        array = reader.read(10).array
        first.kill()
        second = start_writer(spawn, device)
        for _ in range(10):
            have_written(second)
            reader.read(10)
        second.kill()
    assert_same(array, image(2))


def test_numpy_opencv_and_the_kernel_refuse_to_edit_a_frame(spawn):
    import cv2

    child = start_writer(spawn)
    with fl.Reader("cam") as editor, fl.Reader("cam") as other:
        have_written(child)
        frame = editor.read(10)
        for array in (frame.array, np.asarray(frame), frame.array[::2]):
            with pytest.raises(ValueError, match="read-only"):
                array += 1
            with pytest.raises(ValueError, match="WRITEABLE"):
                array.flags.writeable = True
        with pytest.raises(cv2.error, match="readonly"):
            cv2.rectangle(frame.array, (0, 0), (9, 9), (255, 255, 255))
        page = ctypes.c_void_p(frame.array.ctypes.data)
        assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, mmap.PROT_WRITE) == -1
        assert checked_seq(other.read(10)) == 1


def edit_with_torch(parent, then):
    import torch

    with fl.Reader("cam") as reader:
        parent.send()
        frame = reader.read(20)
        with pytest.raises(RuntimeError, match="CUDA error"):
            torch.from_dlpack(frame).add_(1).cpu()
        if then == "copy":
            with pytest.raises(fl.DeviceError, match="likely cause is an in-place write"):
                frame.copy()
        elif then == "read":
            frame.release()
            eventually(lambda: fl.lanes()[0].stats.readers[1].held == 0)
            with pytest.raises(fl.DeviceError, match="likely cause is an in-place write"):
                reader.read(20)


@pytest.mark.gpu
@pytest.mark.parametrize("then", ["copy", "read", "leave"])
def test_editing_a_gpu_frame_faults_only_the_offender_which_is_told_why(then):
    with (
        fl.Writer("cam", device="cuda") as writer,
        fl.Reader("cam") as other,
        Program(edit_with_torch, then) as offender,
    ):
        offender.receive()
        write_next(writer)
        write_next(writer)
        errors = offender.outcome()[1]
        assert errors.count("likely cause is an in-place write") == 1
        assert "Traceback" not in errors
        assert [checked_seq(other.read(10)) for _ in range(2)] == [1, 2]
        for _ in range(10):
            assert write_next(writer) == checked_seq(other.read(10))
