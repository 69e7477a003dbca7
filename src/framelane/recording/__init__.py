"""Recording lanes to MCAP or MP4, and playing them again. docs/recording.md defines the format."""

import importlib.util

from framelane.errors import Error


class RecordingError(Error):
    """A recording cannot be written or read. The message names the cause."""


def require_media() -> None:
    if not all(map(importlib.util.find_spec, ("av", "mcap", "rosbags"))):
        raise Error('recordings need the media extra: pip install "framelane[media]"')
