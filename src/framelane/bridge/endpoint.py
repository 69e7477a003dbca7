"""A Zenoh endpoint, and whether it is safe to use."""

import ipaddress
import re
import socket
from collections.abc import Mapping
from typing import Literal, NamedTuple, Self

from framelane.errors import Error

Role = Literal["listen", "connect"]

# Zenoh would retry a misspelt endpoint for ever, and say nothing.
_NETWORK = re.compile(r"(tcp|tls|quic|udp|ws)/([^?#]+:\d{1,5})([?#].*)?")
_OTHER = re.compile(r"(unixsock-stream|unixpipe|vsock|serial)/([^?#]+)([?#].*)?")
_WITH_TLS = {"tcp": "tls", "tls": "tls", "udp": "quic", "quic": "quic"}
_TLS_OPTION = re.compile(r"enable_mtls|verify_name_on_connect|certificate|private_key")


class Endpoint(NamedTuple):
    protocol: str
    address: str
    suffix: str  # "?metadata#options", where both are optional.

    @classmethod
    def parse(cls, text: str) -> Self:
        if (match := _NETWORK.fullmatch(text) or _OTHER.fullmatch(text)) is None:
            raise Error(f'"{text}" is not an endpoint. One looks like tcp/10.0.0.5:7447.')
        return cls(*match.groups(""))

    def __str__(self) -> str:
        return f"{self.protocol}/{self.address}{self.suffix}"

    def host_and_port(self) -> tuple[str, int]:
        host, _, port = self.address.rpartition(":")
        return host.removeprefix("[").removesuffix("]"), int(port)

    def is_local(self) -> bool:
        """Of all names only localhost can be, since Zenoh looks a name up anew for each try."""
        if not _NETWORK.fullmatch(str(self)):
            return self.protocol in ("unixsock-stream", "unixpipe")
        host, _ = self.host_and_port()
        try:
            hosts = [host]
            if host.lower() == "localhost":
                hosts = [str(found[4][0]) for found in socket.getaddrinfo(host, None)]
            return all(ipaddress.ip_address(each).is_loopback for each in hosts)
        except (ValueError, socket.gaierror):
            return False

    def has_mutual_tls(self, role: Role, tls: Mapping[str, object]) -> bool:
        """`tls` is the configuration's section, which the endpoint's own options override."""
        options = [item.partition("=") for item in self.suffix.partition("#")[2].split(";")]

        def is_on(name: str, default: bool) -> bool:
            if values := {value for option, _, value in options if option == name}:
                return values == {"true"}
            return default if tls[name] is None else tls[name] is True

        # Without the check of names, Zenoh accepts a listener with any web site's certificate.
        knows_peer = role == "listen" or is_on("verify_name_on_connect", True)
        return self.protocol in ("tls", "quic") and is_on("enable_mtls", False) and knows_peer

    def for_key(self) -> Self:
        """The same port, with TLS."""
        if self.protocol not in _WITH_TLS:
            raise Error(f"--key cannot protect {self.protocol}/ endpoints. Use a tcp/ endpoint.")
        if _TLS_OPTION.search(self.suffix):
            raise Error(f'--key sets up TLS itself. Remove the TLS options of "{self.address}".')
        return self._replace(protocol=_WITH_TLS[self.protocol])
