"""Builds programs as a user of the wheel does."""

import functools
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from support.commands import command, need
from support.processes import DEADLINE_S

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]


def succeed(*words, timeout=DEADLINE_S, **options):
    """What the command printed."""
    done = subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


@functools.cache
def flags():
    return shlex.split(succeed(*command("config", "--cflags", "--libs")))


def installed(file):
    (headers,) = (flag[2:] for flag in flags() if flag.startswith("-I"))
    return Path(headers).parent / file


def build_c(source, folder):
    need("cc")
    program = folder / source.stem
    succeed("cc", "-std=c99", *STRICT, "-pthread", source, "-o", program, *flags())
    return program


def build_cuda(source, folder):
    """With the nvcc on the PATH, or else that of NVIDIA's wheels."""
    need("g++")
    wheels = Path(sysconfig.get_path("platlib"), "nvidia", "cu13")
    if shutil.which("nvcc"):
        nvcc = ["nvcc"]
    elif (wheels / "bin" / "nvcc").exists():
        nvcc = [wheels / "bin" / "nvcc", f"-L{wheels / 'lib'}"]  # By itself it looks in lib64.
    else:
        pytest.skip("needs nvcc")
    program = folder / source.stem
    succeed(*nvcc, source, "-o", program, *flags())
    return program
