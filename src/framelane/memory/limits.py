"""Errors that name the limit that was hit, for the system calls that Python makes."""

import contextlib
from collections.abc import Iterator

from framelane import _native
from framelane.errors import LimitExceeded


@contextlib.contextmanager
def naming_limits() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(shortage := _native.system_error(error.errno or 0), LimitExceeded):
            raise shortage from None
        raise
