"""Processes that share nothing but the lane folder."""

import os

import numpy as np
import pytest
from support.peers import SHAPE, checked_seq, hold_frames, in_thread, is_blocked, write_next
from support.processes import wait_to_be_killed
from support.programs import Program

import framelane as fl

pytestmark = pytest.mark.root

KINDS = ("pid", "ipc", "mnt", "net")
# The lane folder is moved to /mnt, and neither its old place nor /dev/shm is shared.
MOUNTS = """
mount --bind "$FRAMELANE_DIR" /mnt && mount -t tmpfs none "$FRAMELANE_DIR" &&
mount -t tmpfs none /dev/shm && FRAMELANE_DIR=/mnt exec "$@"
"""
CONTAINER = [
    *("unshare", "--pid", "--ipc", "--mount", "--net", "--propagation", "private"),
    *("--fork", "--kill-child", "--mount-proc", "sh", "-c", MOUNTS, "sh"),
]


def namespaces():
    return {os.readlink(f"/proc/self/ns/{kind}") for kind in KINDS}


def change_a_published_frame(parent, device):
    """With the protection waived, that is the plainest proof that nothing was copied."""
    parent.send(namespaces())
    writer = fl.Writer("cam", device=device)
    writer.wait_for_readers(timeout=20)
    with writer.loan(SHAPE, "uint8", protect=False) as draft:
        if device == "cpu":
            older_view = draft.array[:]
        else:
            import cupy

            older_view = cupy.from_dlpack(draft)
        older_view[...] = 1
    parent.receive()
    older_view[...] = 2
    parent.send(int(older_view[0, 0, 0]))
    wait_to_be_killed()


def watch_one_frame(parent):
    parent.send(namespaces())
    with fl.Reader("cam") as reader:
        frame = reader.read(20)
        parent.send(np.unique(frame.copy()).tolist())
        parent.receive()
        parent.send(np.unique(frame.copy()).tolist())
        with pytest.raises(fl.PeerDied):
            reader.read(10)


def test_two_containers_share_frames_with_no_copy_and_notice_a_death(device):
    with (
        Program(change_a_published_frame, device, wrapper=CONTAINER) as writer,
        Program(watch_one_frame, wrapper=CONTAINER) as reader,
    ):
        assert len(namespaces() | writer.receive() | reader.receive()) == 3 * len(KINDS)
        assert reader.receive() == [1]
        writer.send()
        writer.receive()
        reader.send()
        assert reader.receive() == [2]
        writer.kill()
        assert reader.outcome() == (0, "")


def test_a_reader_killed_in_a_container_frees_the_writer(device):
    with (
        fl.Writer("cam", device=device) as writer,
        Program(hold_frames, 1, wrapper=CONTAINER) as victim,
    ):
        victim.receive()
        for _ in range(6):
            write_next(writer)
        written = in_thread(write_next, writer)
        assert is_blocked(written)
        with fl.Reader("cam") as other:
            victim.kill()
            assert written.result(10) == checked_seq(other.read(10)) == 7
