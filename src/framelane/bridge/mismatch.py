"""Tells the user when a listener's key is not ours. Zenoh would only try again, in silence."""

import contextlib
import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence

import zenoh

from framelane.bridge.endpoint import Endpoint
from framelane.bridge.key import Key

_LOOK_EVERY_S = 1.0
_PATIENCE_S = 3.0


def find_mismatch(endpoint: Endpoint, key: Key | None) -> str | None:
    """Looks at the listener's certificate. None if it fits, or if that cannot be told."""
    if endpoint.protocol != ("tcp" if key is None else "tls"):
        return None
    try:
        certificate = _certificate_at(endpoint)
    except (OSError, ValueError):  # Nobody listens there yet.
        return None
    if certificate == (None if key is None else key.certificate):
        return None
    listener = f"The listener at {endpoint.address}"
    if key is None:
        return f"{listener} needs a key. Give --key with a copy of its key file."
    if certificate is None:
        return f"{listener} does not answer with TLS. Start it with the same --key."
    return f"{listener} has another key. Give both sides copies of one key file."


@contextlib.contextmanager
def reporting_mismatches(
    session: zenoh.Session,
    endpoints: Sequence[Endpoint],
    key: Key | None,
    report: Callable[[str], None],
) -> Iterator[None]:
    """Looks whenever a connection is missing, and reports each finding once."""
    ended = threading.Event()
    using_session = threading.Lock()

    def watch() -> None:
        reported: dict[Endpoint, str | None] = {}
        while not ended.wait(_LOOK_EVERY_S):
            with using_session:
                if ended.is_set() or session.is_closed():
                    return
                is_connected = len(session.info.links()) >= len(endpoints)
            for endpoint in endpoints:
                mismatch = None if is_connected else find_mismatch(endpoint, key)
                if mismatch not in (None, reported.get(endpoint)) and not ended.is_set():
                    report(str(mismatch))
                reported[endpoint] = mismatch

    # Never joined, since looking up a name can take long.
    threading.Thread(target=watch, name="bridge key check", daemon=True).start()
    try:
        yield
    finally:
        with using_session:
            ended.set()


def _certificate_at(endpoint: Endpoint) -> bytes | None:
    """None if the listener has no TLS. Nothing is sent but a handshake, so nothing is verified."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with socket.create_connection(endpoint.host_and_port(), _PATIENCE_S) as connection:
        try:
            with context.wrap_socket(connection) as tls:
                return tls.getpeercert(binary_form=True)
        except OSError:
            return None
