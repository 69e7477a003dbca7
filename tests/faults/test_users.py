"""Only the same user connects, unless `group` admits others."""

import os
from pathlib import Path

import pytest
from support.peers import checked_seq, write_next

import framelane as fl

pytestmark = pytest.mark.root

OWNER, GUEST, CAMERAS = 61001, 61002, 61003


def become(user, groups):
    os.setgroups(groups)
    os.setgid(user)
    os.setuid(user)


def write_as(parent, user, group, restarts=1):
    become(user, [CAMERAS])
    for _ in range(restarts):
        with fl.Writer("cam", group=group) as writer:
            parent.send()
            writer.wait_for_readers(timeout=30)
            write_next(writer)


def read_as(parent, user, groups, count=1):
    become(user, groups)
    with fl.Reader("cam", wait=False, reconnect=True) as reader:
        parent.send()
        return [checked_seq(reader.read(10)) for _ in range(count)]


def be_denied_as(parent, user, groups, end):
    become(user, groups)
    with pytest.raises(fl.AccessDenied) as denial:
        end("cam")
    assert fl.lanes() == []
    return str(denial.value)


@pytest.fixture
def folder(lane_folder, monkeypatch):
    """A lane folder that is still to be made, in a place like /tmp."""
    Path(lane_folder).chmod(0o1777)
    monkeypatch.setenv("FRAMELANE_DIR", f"{lane_folder}/lanes")
    return Path(lane_folder, "lanes")


@pytest.mark.parametrize(("group", "guests_groups"), [(None, [CAMERAS]), (CAMERAS, [])])
def test_another_user_is_denied(spawn, folder, group, guests_groups):
    spawn(write_as, OWNER, group).receive()
    assert "group=" in spawn(be_denied_as, GUEST, guests_groups, fl.Reader).result()


def test_loose_permissions_admit_nobody(spawn, folder):
    with fl.Writer("cam") as writer:
        folder.chmod(0o777)
        (folder / "cam.sock").chmod(0o777)
        os.chown(folder / "cam.sock", -1, CAMERAS)  # So the reader tries, and the writer refuses.
        assert "not admitted" in spawn(be_denied_as, GUEST, [CAMERAS], fl.Reader).result()
        assert writer.stats().readers == ()


@pytest.mark.parametrize("end", [fl.Reader, fl.Writer])
@pytest.mark.parametrize("user", [GUEST, 0])
def test_a_lane_folder_of_someone_else_is_refused(spawn, folder, end, user):
    folder.mkdir()
    folder.chmod(0o777)
    os.chown(folder, OWNER, OWNER)
    assert f"belongs to user {OWNER}" in spawn(be_denied_as, user, [], end).result()
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(("user", "groups"), [(GUEST, [CAMERAS]), (CAMERAS, []), (OWNER, [])])
def test_a_member_of_the_group_may_start_first_and_follow_restarts(spawn, folder, user, groups):
    reader = spawn(read_as, user, groups, 20)
    reader.receive()
    spawn(write_as, OWNER, CAMERAS, 20)
    assert reader.result() == [1] * 20


def test_a_member_may_be_in_any_number_of_groups(spawn, folder):
    reader = spawn(read_as, GUEST, list(range(CAMERAS - 2000, CAMERAS + 1)))
    reader.receive()
    spawn(write_as, OWNER, CAMERAS)
    assert reader.result() == [1]


def write_without_waiting_as(parent, user, group):
    become(user, [CAMERAS])
    fl.Writer("cam", group=group).close()
    parent.send()
    parent.receive()
    with fl.Writer("cam", group=group) as writer:
        write_next(writer)


def test_a_waiting_member_gets_the_first_frame(spawn, folder):
    writer = spawn(write_without_waiting_as, OWNER, CAMERAS)
    writer.receive()
    reader = spawn(read_as, GUEST, [CAMERAS])
    reader.receive()
    reader.pause()
    writer.send()
    writer.result()
    reader.resume()
    assert reader.result() == [1]


def test_a_group_may_be_given_by_name(folder):
    with fl.Writer("cam", group="root"):
        socket = (folder / "cam.sock").stat()
    assert (socket.st_gid, socket.st_mode & 0o777) == (0, 0o660)
    with pytest.raises(ValueError, match="no Unix group"):
        fl.Writer("cam", group="no such group")
