"""Makes a child process die with its parent, however that ends."""

import fcntl
import os
import select
import signal
import socket
import weakref

_parents_ends: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_parents_ends() -> None:
    for end in list(_parents_ends):
        end.close()


os.register_at_fork(after_in_child=_close_parents_ends)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """The parent's end and the child's. No fork keeps the first, which would hide a death."""
    ours, theirs = socket.socketpair()
    _parents_ends.add(ours)
    ours.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
    return ours, theirs


def die_with(parent: socket.socket) -> None:
    """Once it hangs up or sends anything. The kernel does it, so holding the GIL is no escape."""
    fcntl.fcntl(parent, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(parent, fcntl.F_SETFL, os.O_ASYNC)
    if has_hung_up(parent):
        os.kill(os.getpid(), signal.SIGKILL)
    parent.detach()  # It stays armed through the interpreter's exit.


def has_hung_up(peer: socket.socket) -> bool:
    poll = select.poll()
    poll.register(peer, select.POLLRDHUP)
    return bool(poll.poll(0))


def describe_exit(status: int) -> str:
    """`status` is as in `subprocess`."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
    cause = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
    return f"was killed by {name}{cause}"
