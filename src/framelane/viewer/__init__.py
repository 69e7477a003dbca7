"""A web page that shows lanes live, and snapshots of them."""

from importlib.util import find_spec

from framelane.errors import Error

if not (find_spec("aiohttp") and find_spec("av")):
    raise Error('viewing needs the media extra: pip install "framelane[media]"')
