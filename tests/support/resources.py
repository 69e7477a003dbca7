"""What a process holds, as the kernel sees it."""

import contextlib
import os
import resource
from pathlib import Path


def descriptors(pid="self"):
    """What each open descriptor refers to."""
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    return targets


def mapped_bytes(pid="self"):
    """The size of all framelane's host memory that the process has mapped."""
    total = 0
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if "memfd:framelane-" in line:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            total += end - start
    return total


def private_bytes(pid="self"):
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith("RssAnon:"):
            return int(line.split()[1]) * 1024
    raise AssertionError("the kernel does not report RssAnon")


def allow_all_descriptors():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
