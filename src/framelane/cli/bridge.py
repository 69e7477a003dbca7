"""The arguments of `framelane bridge export`, `import` and `keygen`."""

import contextlib
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from framelane._text import printable
from framelane.cli.arguments import check_socket_address
from framelane.cli.running import interruptible
from framelane.lane.patterns import is_pattern

if TYPE_CHECKING:
    import zenoh

bridge = typer.Typer(rich_markup_mode=None)

_Lanes = Annotated[
    list[str],
    typer.Argument(
        metavar="LANE...", help="Names or socket paths on this machine, or patterns like 'robot.*'."
    ),
]
_Listen = Annotated[
    list[str] | None,
    typer.Option("--listen", metavar="ENDPOINT", help="Accept connections here. May be repeated."),
]
_Connect = Annotated[
    list[str] | None,
    typer.Option("--connect", metavar="ENDPOINT", help="Connect to here. May be repeated."),
]
_Config = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="A Zenoh configuration, as for routers."),
]
_Key = Annotated[
    Path | None,
    typer.Option("--key", metavar="FILE", help="Encrypt, and admit only peers with this key file."),
]
_Insecure = Annotated[
    bool,
    typer.Option("--insecure", help="Allow the network with no authentication or encryption."),
]
_Name = Annotated[
    str | None,
    typer.Option("--name", metavar="NAME", help="A single lane's name on the network."),
]


@bridge.callback(invoke_without_command=True)
def overview(context: typer.Context) -> None:
    """Carry lanes to another machine, over Zenoh.

    \b
    Example, on the camera's machine and on another that has a copy of the key file:
      framelane bridge keygen cam.key
      framelane bridge export cam --key cam.key --listen tcp/10.0.0.5:7447
      framelane bridge import cam --key cam.key --connect tcp/10.0.0.5:7447
    """
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


@bridge.command("keygen")
def make_key(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="It must not exist yet.")],
) -> None:
    """Make a key file for --key.

    Whoever has a copy can read the lanes that are exported with it, and pose as their exporter.

    \b
    Example:
      framelane bridge keygen cam.key
    """
    from framelane.bridge.key import make_key_file

    make_key_file(file)
    _report(f"Made {file}. Copy it to the other machines, keep it secret, and give it as --key.")


@bridge.command("export")
def export_lane(
    lanes: _Lanes,
    listen: _Listen = None,
    connect: _Connect = None,
    key: _Key = None,
    insecure: _Insecure = False,
    config: _Config = None,
    name: _Name = None,
) -> None:
    """Offer lanes of this machine to importers.

    An endpoint beyond loopback needs --key, or certificates of your own. With --insecure, whoever
    reaches it can read the lanes and make their writers wait.

    \b
    Examples:
      framelane bridge export cam --key cam.key --listen tcp/10.0.0.5:7447
      framelane bridge export cam 'robot.*' --key cam.key --listen tcp/10.0.0.5:7447
    """
    named, patterns = _sort_lanes(lanes, name)
    with _session(listen, connect, config, key, insecure) as session:
        from framelane.bridge.exporter import Exporter

        Exporter(session, named, patterns, _report).run()


@bridge.command("import")
def import_lane(
    lanes: _Lanes,
    connect: _Connect = None,
    listen: _Listen = None,
    key: _Key = None,
    insecure: _Insecure = False,
    config: _Config = None,
    name: _Name = None,
    latest: Annotated[
        bool, typer.Option("--latest", help="Skip frames rather than make the source wait.")
    ] = False,
    group: Annotated[
        str | None,
        typer.Option("--group", metavar="GROUP", help="A Unix group whose members may read too."),
    ] = None,
) -> None:
    """Make exported lanes appear on this machine.

    Every frame arrives, and the source waits for the readers here, unless --latest is given.

    \b
    Examples:
      framelane bridge import cam --key cam.key --connect tcp/10.0.0.5:7447
      framelane bridge import cam 'robot.*' --key cam.key --connect tcp/10.0.0.5:7447
      framelane bridge import door --name cam --latest --key cam.key --connect tcp/10.0.0.5:7447
    """
    mode: Literal["lossless", "latest"] = "latest" if latest else "lossless"
    admitted = int(group) if group and group.isdecimal() else group
    named, patterns = _sort_lanes(lanes, name)
    with _session(listen, connect, config, key, insecure) as session:
        from framelane.bridge.importer import Importer

        Importer(session, named, patterns, mode, admitted, _report).run()


def _sort_lanes(lanes: list[str], name: str | None) -> tuple[dict[str, str], list[str]]:
    """The addresses by their names on the network, and the patterns."""
    for lane in lanes:
        check_socket_address(lane, "LANE")
    patterns = [unicodedata.normalize("NFC", lane) for lane in lanes if is_pattern(lane)]
    if name and (patterns or len(lanes) > 1):
        raise typer.BadParameter("it takes one lane, and no pattern", param_hint="--name")
    named = (lane for lane in lanes if not is_pattern(lane))
    return {unicodedata.normalize("NFC", name or lane): lane for lane in named}, patterns


@contextlib.contextmanager
def _session(
    listen: list[str] | None,
    connect: list[str] | None,
    config: Path | None,
    key_file: Path | None,
    insecure: bool,
) -> Iterator["zenoh.Session"]:
    """Checks the arguments, and turns Ctrl-C and SIGTERM into a clean end of the block."""
    if not (listen or connect or config):
        raise typer.BadParameter("give --listen, --connect or --config")
    if key_file is not None and insecure:
        raise typer.BadParameter("give --key or --insecure, not both")

    # Imported here, because Zenoh is optional.
    from framelane.bridge.key import Key
    from framelane.bridge.session import configure, open_session

    try:
        key = None if key_file is None else Key(key_file)
        settings = configure(listen or [], connect or [], config, key, insecure=insecure)
        with interruptible(), open_session(settings, key, _report) as session:
            yield session
    except KeyboardInterrupt:
        _report("Stopped.")


def _report(line: str) -> None:
    with contextlib.suppress(OSError):  # A closed terminal or pipe is no reason to stop.
        typer.echo(printable(line))
