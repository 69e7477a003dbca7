"""A live lane's files stay, and a dead one's go."""

import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
from support.processes import wait_to_be_killed

import framelane as fl


def open_many(parent):
    ends = [fl.Writer(f"job {number}") for number in range(20)]
    ends += [fl.Reader("absent", wait=False), fl.Server("model", abs)]
    parent.send(len(ends))
    wait_to_be_killed()


@pytest.mark.parametrize("sweeper", [fl.lanes, lambda: fl.Writer("other").close()])
def test_the_files_of_dead_processes_are_swept(spawn, lane_folder, sweeper):
    child = spawn(open_many)
    assert 2 * child.receive() == len(os.listdir(lane_folder))
    child.kill()
    sweeper()
    assert os.listdir(lane_folder) == []


def test_a_sweep_spares_paused_processes_and_other_programs(spawn, lane_folder):
    child = spawn(open_many)
    child.receive()
    child.pause()
    Path(lane_folder, "theirs.sock.lock").touch()
    with socket.socket(socket.AF_UNIX) as theirs:
        theirs.bind(f"{lane_folder}/theirs.sock")
    before = sorted(os.listdir(lane_folder))
    fl.lanes()
    assert sorted(os.listdir(lane_folder)) == before


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("systemd-tmpfiles"), reason="needs systemd-tmpfiles")
def test_the_cleaner_of_old_temporary_files_spares_a_live_lane(lane_folder, tmp_path):
    (rule := tmp_path / "age.conf").write_text(f"d {lane_folder} - - - 1s\n")
    with fl.Writer("cam"), fl.Reader("door", wait=False):
        ours = sorted(os.listdir(lane_folder))
        Path(lane_folder, "old").touch()
        time.sleep(2.2)
        subprocess.run(["systemd-tmpfiles", "--clean", rule], check=True)
        assert sorted(os.listdir(lane_folder)) == ours
