"""Lists the live servers of the lane folder."""

import dataclasses

from framelane.lane.discovery import inquire_once
from framelane.serving.stats import ServerStats


def servers() -> list[ServerStats]:
    """The servers in the lane folder that this user may call, by name.

    Asking takes no client's place. Paused processes delay the answer by half a second in all.
    They cannot say what they are, and only `lanes()` lists them.
    """
    found = [
        dataclasses.replace(stats, name=answer.name(stats.name), pid=answer.pid or stats.pid)
        for answer in inquire_once()
        if (stats := answer.decode(ServerStats)) is not None
    ]
    return sorted(found, key=lambda server: server.name)
