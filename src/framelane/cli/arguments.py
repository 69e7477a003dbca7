"""The arguments that several commands take, and their checks. It imports nothing heavy."""

import math
import re
from collections.abc import Callable
from typing import Annotated

import typer

from framelane.lane.address import Address, parse_address, parse_socket_address

_LONGEST_INTERVAL_S = 3600

Addresses = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[ADDRESS]...",
        help="Names, socket paths, ivshmem: or fmvk:. Default: all in the lane folder.",
    ),
]
Device = Annotated[str, typer.Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.")]
Frames = Annotated[
    int | None, typer.Option("--frames", metavar="N", min=1, help="Stop after N frames.")
]
Loop = Annotated[bool, typer.Option("--loop", help="Start again at the end.")]
WaitForReaders = Annotated[
    int,
    typer.Option(
        "--wait-for-readers", metavar="N", min=0, max=256, help="Begin once N have joined."
    ),
]


def check_lane(lane: str, hint: str = "LANE") -> Address:
    return _check_address(parse_address, lane, hint)


def check_addresses(addresses: list[str] | None) -> list[Address]:
    return [check_lane(address, "ADDRESS") for address in addresses or []]


def check_socket_address(address: str, hint: str) -> Address:
    return _check_address(parse_socket_address, address, hint)


def _check_address(parse: Callable[[str], Address], address: str, hint: str) -> Address:
    """Refuses a malformed address as a usage error, before any work is done."""
    try:
        return parse(address)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=hint) from None


def check_device(device: str) -> None:
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", device):
        raise typer.BadParameter(f'"{device}" is not cpu, cuda or cuda:N', param_hint="--device")


def check_time(seconds: float | None, hint: str, longest: float = math.inf) -> None:
    if seconds is not None and not 0 < seconds < math.inf:
        raise typer.BadParameter(f"{seconds:g} is not a time above 0", param_hint=hint)
    if seconds is not None and seconds > longest:
        raise typer.BadParameter(f"give at most {longest:g} seconds", param_hint=hint)


def check_interval(seconds: float, shortest: float) -> None:
    if not shortest <= seconds <= _LONGEST_INTERVAL_S:
        limits = f"give from {shortest:g} to {_LONGEST_INTERVAL_S} seconds"
        raise typer.BadParameter(limits, param_hint="--interval")
