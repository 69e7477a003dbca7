"""Builds the benchmarks' C programs against the installed library."""

import shlex
import subprocess
import sys
from pathlib import Path


def build_c(source: str, folder: Path) -> Path:
    config = [sys.executable, "-m", "framelane", "config", "--cflags", "--libs"]
    flags = shlex.split(subprocess.check_output(config, text=True))
    path, program = Path(__file__).with_name(source), folder / Path(source).stem
    subprocess.run(["cc", "-std=c99", "-O2", path, "-o", program, *flags, "-ldl"], check=True)
    return program
