"""The port and the token, and how an open page learns the next token after a restart.

Each run has a token of its own, so the one in a page's URL is worthless to whoever takes the port
afterwards. A page also holds a key, which it never sends. With it, it works out the token of a
later run from that run's public salt. The key holds for one port, so a greeting that is relayed
from a viewer on another port is of no use. `static/connection.js` is the other side.
"""

import errno
import hmac
import os
import secrets
import socket
import sys
from pathlib import Path

from framelane._text import printable
from framelane.errors import Error

LOOPBACK = "127.0.0.1"
_SECRET_BYTES = 32
_USUAL_PORTS = range(20000, 30000)  # Below those that Linux hands out, and no browser bars any.
_PORTS_TRIED = 100
_TOKEN_LENGTH = 32


class Access:
    def __init__(self, secret: bytes, port: int) -> None:
        self.key = _sign(secret, f"key {port}")
        self._salt = secrets.token_hex(16)
        self.token = _sign(self.key.encode(), f"token {self._salt}")[:_TOKEN_LENGTH]

    def greeting(self, challenge: str) -> dict[str, str]:
        """For anyone to see. The proof tells a page that this is its user's viewer."""
        proof = _sign(self.key.encode(), f"proof {self._salt} {challenge}")
        return {"salt": self._salt, "proof": proof}


def listen(port: int | None) -> tuple[socket.socket, Access]:
    """None takes the first free port from the user's usual one on, and 0 takes any."""
    secret = secrets.token_bytes(_SECRET_BYTES) if port == 0 else _lasting_secret()
    usual = _USUAL_PORTS[int(_sign(secret, "port"), 16) % len(_USUAL_PORTS)]
    for tried in range(usual, usual + _PORTS_TRIED) if port is None else [port]:
        try:
            listener = socket.create_server((LOOPBACK, tried))
        except OSError as error:
            code = error.errno or 0
            if code != errno.EADDRINUSE:
                break
        else:
            return listener, Access(secret, listener.getsockname()[1])
    raise Error(f"cannot listen on port {tried}: {os.strerror(code)}. Choose another with --port.")


def _sign(key: bytes, text: str) -> str:
    return hmac.new(key, text.encode(errors="replace"), "sha256").hexdigest()


def _lasting_secret() -> bytes:
    folder = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    path = Path(folder, "framelane", "viewer-secret")
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & 0o077:
                raise PermissionError(errno.EACCES, "Other users have access to it, so remove it")
            os.lockf(file.fileno(), os.F_LOCK, 0)  # Two viewers may start at once.
            file.write(secrets.token_bytes(_SECRET_BYTES - len(file.read(_SECRET_BYTES))))
            file.seek(0)
            return file.read(_SECRET_BYTES)
    except OSError as error:
        notice = f"An open page will not outlast a restart. {path}: {error.strerror}."
        print(printable(notice), file=sys.stderr)
        return secrets.token_bytes(_SECRET_BYTES)
