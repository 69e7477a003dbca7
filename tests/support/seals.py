"""Anonymous files, by the kernel's numbers: a Python built against an old libc has no names."""

import ctypes
import fcntl

ADD_SEALS, GET_SEALS = 1033, 1034
SEAL_SHRINK, SEAL_GROW = 2, 4
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2


def anonymous_file(name):
    fd = ctypes.CDLL(None).memfd_create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING)
    assert fd >= 0
    return fd


def forbid_shrinking(file):
    fcntl.fcntl(file, ADD_SEALS, SEAL_SHRINK)
