"""A Zenoh session that listens and scouts only where it was asked to, and where that is safe."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import zenoh

from framelane.bridge.endpoint import Endpoint, Role
from framelane.bridge.key import Key
from framelane.bridge.mismatch import find_mismatch, reporting_mismatches
from framelane.bridge.wire import MAX_MESSAGE_BYTES
from framelane.errors import Error

# Room for several pieces, so that sending one overlaps with copying the next.
BUFFERS = {"transport/link/rx/buffer_size": 4 << 20, "transport/link/tx/queue/size/data": 16}
# Zenoh's own defaults listen on every interface, scout, and accept messages of a gigabyte.
_UNLESS_CONFIGURED = {
    "listen/endpoints": [],
    "scouting/multicast/enabled": False,
    "scouting/gossip/enabled": False,
    "connect/retry": {"period_init_ms": 100, "period_max_ms": 1000, "period_increase_factor": 2},
    "transport/link/rx/max_message_size": MAX_MESSAGE_BYTES,
    **BUFFERS,
}
_BLOCKED_SEND_US = "transport/link/tx/queue/congestion_control/block/wait_before_close"
# Each of these lets Zenoh use addresses that no endpoint names.
_UNCHECKABLE = ("scouting/multicast/enabled", "scouting/gossip/enabled", "plugins_loading/enabled")
_ROLES: tuple[Role, ...] = ("listen", "connect")
_RUST_LOCATION = re.compile(r" at \S+\.rs:\d+\.?")


def configure(
    listen: Sequence[str],
    connect: Sequence[str],
    file: Path | None,
    key: Key | None = None,
    *,
    insecure: bool = False,
) -> zenoh.Config:
    """Endpoints that are given here replace those of `file`.

    Raises:
        Error: the session would reach beyond this machine without mutual TLS, and not `insecure`.
    """
    with _explaining(f"cannot use {file} as a Zenoh configuration"):
        config = zenoh.Config() if file is None else zenoh.Config.from_file(file)
    defaults = zenoh.Config()
    # Or Zenoh would drop a peer that is paused for 5 s while a reply waits, whatever the lease.
    patience = {_BLOCKED_SEND_US: 1000 * int(config.get_json("transport/link/tx/lease"))}
    for setting, value in (_UNLESS_CONFIGURED | patience).items():
        if _get(config, setting) == _get(defaults, setting):
            config.insert_json5(setting, json.dumps(value))
    # Its segments outlive a killed process.
    config.insert_json5("transport/shared_memory/enabled", "false")
    for role, given in zip(_ROLES, (listen, connect), strict=True):
        endpoints = [Endpoint.parse(text) for text in given] or _endpoints(config, role)
        if key is not None:
            endpoints = [endpoint.for_key() for endpoint in endpoints]
        with _explaining(f"cannot use the endpoints of --{role}"):
            config.insert_json5(f"{role}/endpoints", json.dumps(list(map(str, endpoints))))
    if not insecure:
        _refuse_uncheckable(config, file)
    if key is not None:
        for setting, section in key.settings().items():
            if _get(config, setting) != _get(defaults, setting):
                raise Error(f"--key sets {setting} itself. Remove it from {file}, or omit --key.")
            config.insert_json5(setting, json.dumps(section))
    elif not insecure:
        _refuse_unprotected(config)
    return config


@contextlib.contextmanager
def open_session(
    config: zenoh.Config, key: Key | None = None, report: Callable[[str], None] = print
) -> Iterator[zenoh.Session]:
    """`key` is the one that made `config`. `report` is told of listeners that it does not fit."""
    endpoints = _endpoints(config, "connect")
    try:
        with _explaining("cannot open the Zenoh session"):
            session = zenoh.open(config)
    except Error:  # As when a client cannot connect to its router.
        for endpoint in endpoints:
            if mismatch := find_mismatch(endpoint, key):
                report(mismatch)
        raise
    with session, reporting_mismatches(session, endpoints, key, report):
        yield session


def _get(config: zenoh.Config, setting: str) -> Any:
    return json.loads(config.get_json(setting))


def _endpoints(config: zenoh.Config, role: Role) -> list[Endpoint]:
    """A configuration may list them for each mode, and in groups."""
    listed = _get(config, f"{role}/endpoints")
    if isinstance(listed, dict):
        listed = listed.get(_get(config, "mode") or "peer") or []
    groups = (item["locators"] if isinstance(item, dict) else [item] for item in listed)
    return [Endpoint.parse(text) for group in groups for text in group]


def _refuse_uncheckable(config: zenoh.Config, file: Path | None) -> None:
    for setting in _UNCHECKABLE:
        if _get(config, setting):
            raise Error(
                f"{setting} in {file} can reach other machines without authentication or "
                "encryption. Turn it off and name the endpoints, or give --insecure."
            )


def _refuse_unprotected(config: zenoh.Config) -> None:
    tls = _get(config, "transport/link/tls")
    for role in _ROLES:
        for endpoint in _endpoints(config, role):
            if not (endpoint.has_mutual_tls(role, tls) or endpoint.is_local()):
                raise Error(
                    f"{endpoint.protocol}/{endpoint.address} is not a loopback address, so it "
                    'needs authentication and encryption. Run "framelane bridge keygen FILE" and '
                    "give both sides --key FILE, or give --insecure on a network that you trust."
                )


@contextlib.contextmanager
def _explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except zenoh.ZError as error:
        raise Error(f"{failure}: {_RUST_LOCATION.sub('', str(error))}") from None
