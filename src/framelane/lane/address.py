"""Addresses and groups, as users give them. native/transport/address.h has the rules."""

import os
import sys
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from framelane import _native

SUFFIX = ".sock"
REGION_SCHEMES = ("ivshmem:", "fmvk:")


@dataclass(frozen=True)
class Address:
    name: str  # As the user gave it.
    path: Path  # Of a socket, a backing file, or a PCI device's memory.
    kind: Literal["socket", "ivshmem", "fmvk"] = "socket"

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __str__(self) -> str:
        return f'"{self.name}"'


def lane_folder() -> Path:
    return Path(os.fsdecode(_native.lane_folder()))


def encode_text(text: object, what: str) -> bytes:
    """The core refuses the bytes of a lone surrogate, and says why."""
    if not isinstance(text, str):
        raise TypeError(f"{what} is a string, not {type(text).__name__}")
    return text.encode(errors="surrogatepass")


def parse_address(address: str | os.PathLike[str]) -> Address:
    """Raises DeviceError when the address names a PCI device that is not there."""
    if isinstance(address, Address):
        return address
    is_path = isinstance(address, os.PathLike)
    name = text = os.fspath(address) if is_path else address
    if isinstance(name, str) and not is_path and "/" not in name:
        text = unicodedata.normalize("NFC", name)  # One form of each accent, so equal names meet.
    path, kind = _native.parse_address(encode_text(text, "a lane's name"), is_path)
    return Address(str(name), Path(os.fsdecode(path)), kind)


def parse_socket_address(address: str | os.PathLike[str]) -> Address:
    if isinstance(address, str) and address.startswith(REGION_SCHEMES):
        raise ValueError(f'this takes a name with no ":", or the path of a socket, not {address!r}')
    return parse_address(address)


def resolve_group(group: str | int | None) -> int | None:
    if group is None:
        return None
    if isinstance(group, int) and not isinstance(group, bool):
        if not 0 <= group < 0xFFFF_FFFF:
            raise ValueError(f"{group} is not a group id")
        return group
    if not isinstance(group, str):
        raise TypeError(f"group is the name or id of a Unix group, not {type(group).__name__}")
    return _native.group_named(os.fsencode(group))


def program_name() -> str:
    name = Path(sys.argv[0]).stem[: _native.MAX_NAME_LENGTH] if sys.argv else ""
    return name if name not in ("", "-", "-c") and name.isprintable() else "python"
