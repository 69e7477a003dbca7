"""Shortens the time for which a busy thread keeps the GIL from ours, while any of them needs it."""

import os
import sys
import threading

_HALF_MICROSECOND = 0.5e-6  # Python rounds the interval down.

_lock = threading.RLock()
_limits: dict[object, float] = {}
_usual_s = _applied_s = sys.getswitchinterval()


def limit(owner: object, seconds: float) -> None:
    with _lock:
        _limits[owner] = seconds
        _apply()


def lift_limit(owner: object) -> None:
    with _lock:
        _limits.pop(owner, None)
        _apply()


def _apply() -> None:
    global _usual_s, _applied_s
    if abs(sys.getswitchinterval() - _applied_s) >= _HALF_MICROSECOND:
        _usual_s = sys.getswitchinterval()  # The program has set it meanwhile.
    _applied_s = min([_usual_s, *_limits.values()])
    sys.setswitchinterval(_applied_s + _HALF_MICROSECOND)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
