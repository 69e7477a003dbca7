"""Where to listen, and who may call. It imports no optional package."""

import hmac
import ipaddress
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from framelane.serving.kserve.status import Refusal, Status


class Endpoint(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, port = text.rpartition(":")
        if not (port.isascii() and port.isdigit() and int(port) < 65536) or "/" in host:
            raise ValueError(f'"{text}" is not HOST:PORT')
        return cls("127.0.0.1" if host in ("", "localhost") else host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Tls(NamedTuple):
    certificate: Path
    key: Path

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key, password="")  # It must not prompt.
        return context


@dataclass(frozen=True)
class Access:
    tls: Tls | None
    token: bytes | None = field(repr=False)
    insecure: bool

    def allows(self, endpoint: Endpoint) -> bool:
        return is_loopback(endpoint.host) or self.insecure or bool(self.tls and self.token)

    def check_token(self, authorization: str) -> None:
        if self.token is None:
            return
        scheme, _, given = authorization.encode(errors="replace").partition(b" ")
        if not hmac.compare_digest(given.strip(), self.token) or scheme.lower() != b"bearer":
            raise Refusal('send the header "authorization: Bearer TOKEN"', Status.UNAUTHENTICATED)
