import functools
import os
import subprocess
import sys
import tempfile

import pytest
from support.processes import DEADLINE_S, Child

# By default JAX takes three quarters of the GPU, which the tests' children need too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@functools.cache
def why_no_gpu():
    """Asked in a child, so that tests can still fork this process."""
    probe = "import framelane as fl; fl.Memory.create(1, device='cuda'); import cupy, torch"
    result = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    return result.stderr.strip().splitlines()[-1] if result.returncode else None


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips",
        choices=["all", "except-gpu"],
        help="fail the tests that would be skipped, on a machine that should run them",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(f"needs an NVIDIA GPU, CuPy and torch: {why_no_gpu()}")
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    rule = item.config.getoption("--no-skips")
    excused = rule is None or (rule == "except-gpu" and item.get_closest_marker("gpu"))
    if report.skipped and not excused:
        report.outcome = "failed"
        report.longrepr = f"skipped despite --no-skips: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def lane_folder(monkeypatch):
    """Every test has its own, so that lanes never meet."""
    with tempfile.TemporaryDirectory(prefix="framelane-test-") as folder:
        monkeypatch.setenv("FRAMELANE_DIR", folder)
        yield folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on each back end."""
    return request.param


@pytest.fixture
def spawn():
    """`spawn(function, *args)` runs `function(parent, *args)` in a child, until the test ends."""
    children = []

    def start(function, *args, **kwargs):
        children.append(Child(function, *args, **kwargs))
        return children[-1]

    yield start
    for child in children:
        child.close()


@pytest.fixture
def patient_listing(monkeypatch):
    """In this process, `fl.lanes()` does not take a slow answer for a pause."""
    monkeypatch.setattr("framelane.lane.discovery.PATIENCE_S", DEADLINE_S)


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs torch")
