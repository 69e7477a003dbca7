"""Builds the C++ checks, from the real sources or from a copy with one deliberate mistake."""

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.commands import need

HERE = Path(__file__).resolve().parent
NATIVE = HERE.parents[1] / "native"
DEADLINE_S = 300  # Only against hangs: a busy machine compiles slowly.

COMMON = ["-std=c++17", "-pthread", '-DFRAMELANE_VERSION="0"']
# ThreadSanitizer ignores fences, and warns of that. The models check them.
THREAD = ["-fsanitize=thread", "-Wno-tsan", "-g1"]
ADDRESS = [
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
    "-D_GLIBCXX_ASSERTIONS",
    "-g1",
]
SANITIZERS = {"thread": THREAD, "address": ADDRESS}


def sources_in(*folders):
    return [
        str(source.relative_to(NATIVE))
        for folder in folders
        for source in sorted(NATIVE.glob(f"{folder}/*.cpp"))
    ]


# A unit is a list of sources that are compiled as one, because that is much quicker.
BASE = sources_in("protocol", "os", "cuda")
LANE = sources_in("lane")
CORE = [BASE, LANE, sources_in("transport")]
C_API = sources_in("c")


def run(command, folder, extra_s=0):
    """Return the finished process, with all of its output in `stdout`."""
    return subprocess.run(
        command,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=DEADLINE_S + extra_s,
    )


def succeed(command, folder):
    result = run(command, folder)
    assert result.returncode == 0, result.stdout
    return result.stdout


def write_unit(path, sources):
    path.write_text("".join(f'#include "{source}"\n' for source in sources))
    return path


def launcher_for(flags, folder):
    """The words that go before a program built with `flags`. Skips where none can run."""
    need("g++")
    (folder / "probe.cpp").write_text("int main() {}\n")
    if run(["g++", *flags, "probe.cpp", "-o", "probe"], folder).returncode != 0:
        pytest.skip(f"needs a g++ that links with {flags[0]}")
    # Sanitizers crash at random on kernels that scatter mappings more widely than they expect.
    for launcher in (["setarch", platform.machine(), "-R"], ["env"]):
        if shutil.which(launcher[0]) and run([*launcher, "./probe"], folder).returncode == 0:
            return launcher
    pytest.skip(f"needs a kernel on which programs built with {flags[0]} run")


@dataclass(frozen=True)
class Mutation:
    file: str
    old: str
    new: str

    def write_to(self, folder):
        text = (NATIVE / self.file).read_text()
        assert text.count(self.old) == 1, f"{self.file} has changed. Update {self}."
        (folder / self.file).parent.mkdir()
        (folder / self.file).write_text(text.replace(self.old, self.new))


class Program:
    """Each unit is compiled once for each set of flags, for all tests and workers of a run."""

    def __init__(self, tmp_path_factory, units, flags, link_flags=()):
        self._folder = tmp_path_factory.mktemp("program")
        self._flags = [*flags, *COMMON]
        self._link_flags = link_flags
        self._launcher = launcher_for(flags, self._folder)
        root = tmp_path_factory.getbasetemp()
        self._cache = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "objects"
        self._cache.mkdir(exist_ok=True)
        self._objects = [self._compile_once(sources) for sources in units]
        self._link(self._objects, self._folder)

    def run(self, *arguments, extra_s=0):
        return run([*self._launcher, "./program", *arguments], self._folder, extra_s)

    def check(self, *arguments, extra_s=0):
        """Return the output of a run that has to succeed."""
        result = self.run(*arguments, extra_s=extra_s)
        assert result.returncode == 0, result.stdout
        return result.stdout

    def run_mutated(self, mutation, folder):
        mutation.write_to(folder)
        objects = [
            self._compile(built.with_suffix(".cpp"), folder)
            if f"/{mutation.file}" in built.with_suffix(".d").read_text()
            else built
            for built in self._objects
        ]
        self._link(objects, folder)
        return run([*self._launcher, "./program"], folder)

    def _compile_once(self, sources):
        name = hashlib.sha256(repr((sources, self._flags)).encode()).hexdigest()[:16]
        built = self._cache / f"{name}.o"
        with built.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not built.exists():
                self._compile(write_unit(built.with_suffix(".cpp"), sources), self._cache)
        return built

    def _compile(self, unit, folder):
        """Files in `folder` take the place of the real ones."""
        includes = [f"-I{path}" for path in (folder, NATIVE, HERE)]
        succeed(["g++", *self._flags, *includes, "-MMD", "-c", unit], folder)
        return folder / f"{unit.stem}.o"

    def _link(self, objects, folder):
        succeed(["g++", *self._flags, *objects, *self._link_flags, "-ldl", "-o", "program"], folder)
