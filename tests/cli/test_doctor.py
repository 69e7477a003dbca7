import contextlib
import os
import re
import signal
import tomllib
from pathlib import Path

import pytest
from support.commands import run, running
from support.processes import DEADLINE_S, eventually

import framelane as fl
from framelane.cli.doctor import system
from framelane.cli.doctor.checks import CHECKS
from framelane.cli.doctor.supervisor import running_checks

pytestmark = pytest.mark.slow


def rows(output, verdict, title):
    """The text of each such finding, with its advice."""
    return re.findall(rf"^{verdict} +{title}  +(.*(?:\n .*)*)", output, re.MULTILINE)


def test_a_sound_machine_passes_and_nothing_is_left(lane_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    result = run("doctor")
    assert (result.returncode, result.stderr) == (0, "")
    assert all(rows(result.stdout, r"\w+", title) for title in CHECKS)
    assert "intact" in rows(result.stdout, "ok", "Lanes")[0]
    assert lane_folder in rows(result.stdout, "ok", "Lane folder")[0]
    for capability in fl.profile.capabilities():
        (row,) = rows(result.stdout, "ok" if capability.available else "absent", "Profiling")
        assert capability.method in row
        assert (capability.reason or "") in row
    assert os.listdir(lane_folder) == os.listdir(tmp_path) == []


def test_tight_limits_and_a_bad_folder_come_with_their_remedies(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FRAMELANE_DIR", str(tmp_path / "file" / "lanes"))
    result = run("doctor", wrapper=["prlimit", "--nofile=64:128", f"--fsize={700 << 10}"])
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "Lanes, Lane folder" in line
    assert "ulimit -f" in rows(result.stdout, "FAILED", "Lanes")[0]
    assert "FRAMELANE_DIR" in rows(result.stdout, "FAILED", "Lane folder")[0]
    assert "ulimit -f" in rows(result.stdout, "warning", "Memory")[0]
    assert "ulimit -n" in rows(result.stdout, "warning", "Descriptors")[0]


@pytest.fixture
def stuck_opencl(tmp_path, monkeypatch):
    """The real loader, which waits for ever on a driver's file that is a pipe."""
    pytest.importorskip("pyopencl", reason="needs pyopencl")
    os.mkfifo(tmp_path / "stuck.icd")
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))


def command_line(pid):
    """Empty once the process has ended."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1]
    return []


def checks_of(pid):
    """The running processes that it started, by title."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    lines = {child: command_line(child) for child in children}
    return {line[4]: int(child) for child, line in lines.items() if "-P" in line and len(line) == 6}


def test_a_driver_that_hangs_or_crashes_is_a_finding(stuck_opencl, monkeypatch):
    monkeypatch.setattr("framelane.cli.doctor.supervisor.CHECKS", {"OpenCL": CHECKS["OpenCL"]})
    with running_checks(timeout=1) as checks:
        (hung,) = checks["OpenCL"]()
    eventually(lambda: "OpenCL" not in checks_of(os.getpid()), 5)  # Before its own alarm.
    with running_checks(timeout=DEADLINE_S) as checks:
        os.kill(eventually(lambda: checks_of(os.getpid()).get("OpenCL")), signal.SIGKILL)
        (crashed,) = checks["OpenCL"]()
    assert (hung.verdict, "hung" in hung.summary) == ("FAILED", True)
    assert (crashed.verdict, "Killed" in crashed.summary) == ("FAILED", True)
    assert "clinfo" in crashed.advice


def test_stopping_it_ends_its_checks(stuck_opencl):
    with running("doctor", "--timeout", DEADLINE_S) as doctor:
        assert any(line.startswith(b"ok") for line in doctor.stdout)
        # The kernel may leave out a child while others are being reaped.
        checks = eventually(lambda: "OpenCL" in (found := checks_of(doctor.pid)) and found)
        doctor.terminate()
        _, errors = doctor.communicate(timeout=DEADLINE_S)
    assert (doctor.returncode, errors.strip()) == (130, b"")
    eventually(lambda: not any(map(command_line, checks.values())))


def test_every_extra_is_checked():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert system._EXTRAS.keys() == extras.keys() - {"all"}
    for name, (modules, _) in system._EXTRAS.items():
        assert len(modules) >= len(extras[name]), f"a package of {name} is not checked"


@pytest.mark.gpu
def test_a_frame_crosses_the_gpu():
    assert "intact" in rows(run("doctor").stdout, "ok", "CUDA")[0]
