"""Counts the system calls of a child's main thread."""

import ctypes
import itertools
import os
import signal

_ATTACH, _DETACH, _RUN_TO_SYSCALL = 16, 17, 24
_ANY_CHILD_KIND = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _ptrace(request, pid):
    assert _libc.ptrace(request, pid, None, None) == 0, os.strerror(ctypes.get_errno())


def _next_stop(pid):
    status = os.waitpid(pid, _ANY_CHILD_KIND)[1]
    assert os.WIFSTOPPED(status), "the child ended before it called stop_counting()"
    return os.WSTOPSIG(status)


def count_system_calls(child, start, kill_at=None):
    """From `start()` until the child calls `stop_counting()`. None if it was killed on the way."""
    _ptrace(_ATTACH, child.pid)
    _next_stop(child.pid)
    start()
    for stops in itertools.count():  # One on the way into each call, and one on the way out.
        if stops // 2 == kill_at:
            os.kill(child.pid, signal.SIGKILL)
            os.waitpid(child.pid, _ANY_CHILD_KIND)
            break
        _ptrace(_RUN_TO_SYSCALL, child.pid)
        if _next_stop(child.pid) == signal.SIGWINCH:
            _ptrace(_DETACH, child.pid)
            return stops // 2
    return None


def stop_counting():
    signal.raise_signal(signal.SIGWINCH)  # Ignored when nobody counts.
