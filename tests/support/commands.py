"""The `framelane` command, as a process of its own or in this one."""

import contextlib
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from framelane.cli.app import run_command
from support.processes import DEADLINE_S


def command(*arguments):
    return [sys.executable, "-m", "framelane", *map(str, arguments)]


@contextlib.contextmanager
def running(*arguments, wrapper=(), **options):
    """The process, which is killed when the block ends.

    Set limits with `wrapper=["prlimit", ...]`. A `preexec_fn` can hang on FFmpeg's threads.
    """
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*wrapper, *command(*arguments)], **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def run(*arguments, wrapper=()):
    line = [*wrapper, *command(*arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=DEADLINE_S)


def run_here(*arguments):
    """The command's status. Run in this process, it saves the start of an interpreter."""
    argv = ["framelane", *map(str, arguments)]
    with mock.patch("sys.argv", argv):
        return run_command()


def refusal(capsys, *arguments, status=1):
    """The one line with which the command fails."""
    capsys.readouterr()
    assert run_here(*arguments) == status
    output, errors = capsys.readouterr()
    (line,) = (line for line in errors.splitlines() if not line.startswith("Waiting"))
    assert output == ""
    return line


def need(*programs):
    for program in programs:
        if shutil.which(program) is None:
            pytest.skip(f"needs {program}")
