"""Patterns such as "robot.*", which stand for the lanes of the lane folder whose names match."""

import fnmatch
import os
import unicodedata
from collections.abc import Iterable

from framelane.lane.address import REGION_SCHEMES, SUFFIX, lane_folder


def is_pattern(text: str) -> bool:
    """Whether it has a `*`, `?` or `[`. A path or another kind of address is never a pattern."""
    is_name = "/" not in text and not text.startswith(REGION_SCHEMES)
    return is_name and any(sign in text for sign in "*?[")


def matching(patterns: Iterable[str]) -> list[str]:
    """The names in the lane folder that match any of `patterns` now, sorted.

    It only lists the folder, so a name may be a server's, a collector's or a dead writer's. A name
    too long for a file is stored as a hash, and matches nothing.
    """
    wanted = [unicodedata.normalize("NFC", pattern) for pattern in patterns]
    try:
        files = os.listdir(lane_folder())
    except FileNotFoundError:
        return []
    names = (file.removesuffix(SUFFIX) for file in files if file.endswith(SUFFIX))
    return sorted(
        name
        for name in names
        if not name.startswith(":") and any(fnmatch.fnmatchcase(name, each) for each in wanted)
    )
