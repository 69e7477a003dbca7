"""`gpu=True` and `--gpu`. Where the method cannot run, its excuse shows that it was tried."""

import mmap
import sys
import threading

import pytest
from profiled import burn, chunks_of, run_profiler, samples
from report_chunks import report

import framelane as fl
from framelane.profile import Profile
from framelane.profile.report import load

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def machine_that_cannot_sample():
    if fl.profile.capabilities()[-1].available:
        pytest.skip("this machine has a GPU to sample, as test_cupti_on_gpu.py does")


def tried_by_pid(chunks):
    return {chunk.pid: "gpu" in chunk.unavailable for chunk in chunks}


def test_the_gpu_is_tried_only_while_some_profile_wants_it():
    with Profile(1000) as outer:
        burn(0.05)
        with Profile(gpu=True) as inner:
            with Profile():
                burn(0.05)
            burn(0.05)
        burn(0.05)
    tried, untried = set(), []
    for chunk in chunks_of(outer):
        (tried.add if "gpu" in chunk.unavailable else untried.append)(chunk.start_ns)
    assert tried == {chunk.start_ns for chunk in chunks_of(inner)}
    assert min(untried) < min(tried) <= max(tried) < max(untried)
    assert samples(chunks_of(outer))["burn"] > samples(chunks_of(inner))["burn"] > 0


@pytest.mark.parametrize("flags", [(), ("--no-gpu",), ("--gpu",)])
def test_a_command_and_its_children_follow_the_flag(tmp_path, flags):
    family = "import os, sys; os.fork() and os.wait() and os.system(sys.executable + ' -c pass')"
    done = run_profiler(*flags, "-o", tmp_path / "trace.json", "--", sys.executable, "-c", family)
    assert done.returncode == 0, done.stderr
    assert list(tried_by_pid(load(tmp_path / "trace.json")).values()) == ["--gpu" in flags] * 3


def test_a_process_that_has_mapped_the_device_is_told_how_to_sample_it(tmp_path, monkeypatch):
    """An ordinary file takes the device's place. test_cupti_on_gpu.py has the real one."""
    (device := tmp_path / "nvidia0").write_bytes(b"x")
    monkeypatch.setattr("framelane.profile.gpu._DEVICE_FILES", bytes(device))
    with Profile() as profile:
        assert "--gpu" not in profile.summary()
        with device.open("r+b") as file, mmap.mmap(file.fileno(), 1):
            assert "--gpu, or Profile(gpu=True)" in profile.summary()
    profile.save(tmp_path / "trace.json")
    assert "--gpu" in report(tmp_path / "trace.json", "--html", tmp_path / "a.html").stdout
    assert "--gpu" in (tmp_path / "a.html").read_text()


def stay_on_the_lane(parent, kind):
    with kind("cam"):
        parent.send()
        threading.Event().wait()


@pytest.mark.parametrize("flags", [(), ("--no-gpu",), ("--gpu",)])
def test_a_writer_and_its_reader_follow_the_flag(spawn, tmp_path, flags):
    writer, reader = spawn(stay_on_the_lane, fl.Writer), spawn(stay_on_the_lane, fl.Reader)
    writer.receive()
    reader.receive()
    done = run_profiler(*flags, "--lane", "cam", "--seconds", 1, "-o", tmp_path / "trace.json")
    assert done.returncode == 0, done.stderr
    tried = tried_by_pid(load(tmp_path / "trace.json"))
    assert tried == dict.fromkeys([writer.pid, reader.pid], "--gpu" in flags)
