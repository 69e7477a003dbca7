"""One command for many lanes and patterns, on loopback."""

import signal

import pytest
from bridges import PATIENCE_S, Bridges, assert_a_frame_crosses, free_endpoint, write_until_blocked
from support.peers import SHAPE, checked_seq, have_written, start_writer, write_next
from support.processes import eventually

import framelane as fl

pytestmark = pytest.mark.slow


class TwoFolders(Bridges):
    """The importer has a lane folder of its own, as on another machine."""

    def __init__(self, far):
        super().__init__(free_endpoint())
        self.far = far

    def exporting(self, *lanes):
        return self.start("export", *lanes, "--listen", self.endpoint)

    def importing(self, *lanes):
        wrapper = ("env", f"FRAMELANE_DIR={self.far}")
        return self.start("import", *lanes, "--connect", self.endpoint, wrapper=wrapper)

    def reader(self, name, **options):
        return self.enter_context(fl.Reader(self.far / f"{name}.sock", **options))

    def ends(self, name):
        writer, reader = self.enter_context(fl.Writer(name)), self.reader(name)
        writer.wait_for_readers(timeout=PATIENCE_S)
        return writer, reader

    def imported(self):
        return sorted(file.stem for file in self.far.glob("*.sock"))


@pytest.fixture
def bridges(tmp_path):
    (tmp_path / "far").mkdir(mode=0o700)
    with TwoFolders(tmp_path / "far") as bridges:
        yield bridges


def test_only_lanes_that_both_sides_want_cross_also_if_they_come_later(bridges):
    with (
        fl.Writer("robot.early"),
        fl.Writer("unexported.arm"),
        fl.Writer("door.unwanted"),
        fl.Reader("robot.collector", collect=True, wait=False),
    ):
        exporter = bridges.exporting("cam", "robot.*", "door.*")
        importer = bridges.importing("cam", "robot.*", "*.arm")
        exporter.await_output('Found "door.unwanted"')
        for name in ("cam", "robot.late é", "door.arm"):
            assert_a_frame_crosses(*bridges.ends(name))
        assert bridges.imported() == ["cam", "door.arm", "robot.early", "robot.late é"]
        for bridge in (importer, exporter):
            bridge.process.send_signal(signal.SIGTERM)
            assert bridge.outcome() == (0, "")
        assert bridges.imported() == []


def test_a_blocked_or_dead_lane_leaves_the_others_alone(bridges, spawn):
    bridges.exporting("*")
    bridges.importing("*")
    slow, slow_reader = bridges.ends("slow")
    ahead = write_until_blocked(slow, SHAPE)
    doomed, doomed_reader = start_writer(spawn), bridges.reader("cam")
    lively = bridges.ends("lively")
    have_written(doomed)
    doomed.kill()
    assert checked_seq(doomed_reader.read(PATIENCE_S)) == 1
    with pytest.raises(fl.PeerDied):
        doomed_reader.read(PATIENCE_S)
    for _ in range(200):
        assert_a_frame_crosses(*lively)
    slow.close()  # Its socket goes while frames are on their way.
    bridges.ends("later")
    assert [checked_seq(frame) for frame in slow_reader] == list(range(1, ahead + 1))


def test_a_matched_lane_goes_and_comes_with_its_source_and_its_exporter(bridges):
    exporter = bridges.exporting("*")
    bridges.importing("*")
    with fl.Writer("unread"):
        eventually(lambda: bridges.imported() == ["unread"], PATIENCE_S)
    reader = bridges.reader("cam", reconnect=True, wait=False)
    for kills in (False, True, False):
        with fl.Writer("cam") as writer:
            writer.wait_for_readers(timeout=PATIENCE_S)
            write_next(writer)
            assert checked_seq(reader.read(PATIENCE_S)) == 1
            if kills:
                exporter.kill()
                exporter = bridges.exporting("*")
        eventually(lambda: bridges.imported() == [], PATIENCE_S)


def test_a_lane_that_is_in_use_here_is_left_to_its_writer(bridges):
    with fl.Writer(bridges.far / "cam.sock") as local, fl.Writer("cam"):
        bridges.exporting("*")
        bridges.importing("*").await_output("cam: Left out")
        assert_a_frame_crosses(*bridges.ends("other"))
        assert_a_frame_crosses(local, bridges.reader("cam"))
