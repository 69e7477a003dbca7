"""`fl.open_recording`. Naming it imports no optional package."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from framelane.recording import require_media

if TYPE_CHECKING:
    from framelane.recording.recording import Recording


def open_recording(
    path: str | os.PathLike[str],
    *,
    lanes: Iterable[str] | None = None,
    start: float = 0,
    seconds: float | None = None,
) -> "Recording":
    """Open a recording, or a ROS 2 bag, to iterate over `(lane, frame)` in time order.

    Args:
        lanes: names or patterns. By default, all.
        start: how many seconds of the recording to skip. They are not read.
        seconds: how many to give from there.

    Raises:
        Error: the file is no recording, or lacks one of `lanes`. Iterating raises it at damage.
    """
    require_media()
    from framelane.recording.recording import Recording

    return Recording(Path(path), lanes, start, seconds)
