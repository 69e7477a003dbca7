import functools
import subprocess

import pytest
from c_programs import ROOT, build_c, build_cuda, installed
from libframelane import Library
from support.regions import BackingFile


@pytest.fixture
def lib():
    with Library(installed("lib/libframelane.so.0")) as library:
        yield library


@pytest.fixture
def region(tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMELANE_SILENCE_S", "30")  # Nobody is evicted by a busy machine.
    return BackingFile(tmp_path / "vm1").ivshmem


@pytest.fixture(params=["socket", "ivshmem"])
def address(request):
    return "cam" if request.param == "socket" else request.getfixturevalue("region")


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """`built("examples/c/reader.c")` is the path of that program."""
    folder = tmp_path_factory.mktemp("programs")

    @functools.cache
    def build(source):
        return (build_cuda if source.endswith(".cu") else build_c)(ROOT / source, folder)

    return build


@pytest.fixture
def start(built):
    """`start(source, *arguments)` runs that program, until the test ends."""
    processes = []

    def run(source, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([built(source), *arguments], **pipes))
        return processes[-1]

    yield run
    for process in processes:
        with process:
            process.kill()
