"""Pins shared host memory, so that a GPU copies straight from or into it."""

import logging

from framelane import _native
from framelane.memory.cuda.driver import Gpu
from framelane.memory.cuda.reaper import release_after


def pin(
    gpu: Gpu, owner: object, mapping: _native.Mapping, size: int, *, writable: bool
) -> int | None:
    """Pin `mapping`'s pages for every GPU until `owner` is gone. Returns their pinned address.

    That is another than the one which users see. Their `non_blocking` copies would otherwise
    return before they are done, and a fork would lose the pages. If it fails, copies are slower.
    """
    try:
        pinned = _native.Mapping(mapping)
    except OSError as error:
        cause = error.strerror
    else:
        with gpu as cuda:
            flags = cuda.CU_MEMHOSTREGISTER_PORTABLE
            flags |= 0 if writable else cuda.CU_MEMHOSTREGISTER_READ_ONLY
            (status,) = cuda.cuMemHostRegister(pinned.address, size, flags)
        if not status:
            # The closure also keeps the pages mapped until they are unpinned.
            release_after(owner, gpu, lambda cuda: cuda.cuMemHostUnregister(pinned.address))
            return pinned.address
        cause = status.name
    logging.getLogger("framelane").warning(
        "could not pin %d bytes (%s), so copies with the GPU are slower", size, cause
    )
    return None
