"""Recording a lane to MCAP or MP4, and playing it again. docs/recording.md defines the format."""

import importlib.util

from framelane.errors import Error

if not all(map(importlib.util.find_spec, ("av", "mcap"))):
    raise Error('recordings need the media extra: pip install "framelane[media]"')


class RecordingError(Error):
    """A recording cannot be written or read. The message names the cause."""
