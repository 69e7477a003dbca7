import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import typer
from support.commands import refusal, run, run_here

import framelane as fl
from framelane.cli.app import app

COMMANDS = list(typer.main.get_command(app).commands)


def test_the_installed_command_tells_its_version():
    command = [Path(sysconfig.get_path("scripts"), "framelane"), "--version"]
    assert subprocess.check_output(command, text=True) == f"framelane {fl.__version__}\n"


def test_help_loads_nothing_heavy_and_cuts_no_summary():
    command = [sys.executable, "-X", "importtime", "-m", "framelane", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "..." not in result.stdout.partition("Commands:")[2]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"av", "cuda", "numpy", "rich.console", "torch"}


def test_a_command_works_with_its_standard_streams_closed():
    def closing(streams):
        return ["sh", "-c", f'exec "$@" {streams}', "sh"]

    publish = "pub", "cam", "julia", "--size", "8x8", "--frames", 1
    assert run(*publish, wrapper=closing("<&- >&- 2>&-")).returncode == 0
    failed = run("ls", "missing", wrapper=closing("2>&-"))
    assert (failed.returncode, failed.stdout) == (1, "")


@pytest.mark.parametrize("line", ["", "--help", *(f"{name} --help" for name in COMMANDS)])
def test_help_has_an_example(line, capsys):
    assert run_here(*line.split()) == 0
    example = capsys.readouterr().out.partition("Example")[2]
    assert f"framelane {line.removesuffix('--help')}".strip() in example


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("dance", "dance"),
        ("demo --seconds soon", "--seconds"),
        ("demo --seconds 0", "--seconds"),
        ("demo --seconds nan", "--seconds"),
        ("demo --device gpu\x1b[2J", r'"gpu\x1b[2J" is not cpu, cuda'),
        ("cat a/b", "LANE"),
        ("view a/b", "LANE"),
        ("view --snapshot out.png", "name the lane"),
        ("view cam --snapshot out.gif", "neither .png nor .jpg"),
        ("view cam --snapshot out.png --timeout nan", "--timeout"),
        ("record cam a.avi", ".mp4"),
        ("record cam a.mcap --seconds nan", "--seconds"),
        ("record a/b a.mcap", "LANE"),
        *((f"play a.mcap --speed {speed}", "--speed") for speed in (-1, 1e-320, 1e-12, "inf")),
        ("ls a/b", "ADDRESS"),
        ("ls --interval nan", "--interval"),
        ("top --interval 0", "--interval"),
        ("doctor --timeout 1e9", "at most 3600"),
    ],
)
def test_a_wrong_argument_gets_one_line(line, named, capsys):
    assert named in refusal(capsys, *line.split(), status=2)
