"""Carries lanes to other machines over Zenoh. docs/network.md says what holds on the way."""

import importlib.util

from framelane.errors import Error

if not all(map(importlib.util.find_spec, ("zenoh", "cryptography"))):
    raise Error('the bridge needs the zenoh extra: pip install "framelane[zenoh]"')
