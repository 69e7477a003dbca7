"""Lanes and servers as Prometheus metrics."""

import importlib.util

from framelane.errors import Error

if importlib.util.find_spec("prometheus_client") is None:
    raise Error('metrics need the metrics extra: pip install "framelane[metrics]"')
