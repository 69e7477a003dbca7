"""`framelane ls`."""

import json
import time
from typing import Annotated

import typer

from framelane.cli.arguments import Addresses, check_addresses, check_interval
from framelane.errors import Error


def ls(
    addresses: Addresses = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON object, in bytes and seconds.")
    ] = False,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to measure rates. 0 measures none.")
    ] = 1,
) -> None:
    """List lanes, readers and servers, and who stalls a writer.

    \b
    Examples:
      framelane ls
      framelane ls --json cam /run/cams/a.sock ivshmem:/dev/shm/vm1
    """
    check_interval(interval, shortest=0)

    import msgspec

    from framelane.cli.monitor.tables import print_overview
    from framelane.cli.terminal import open_console
    from framelane.monitor.watcher import watching

    with watching(check_addresses(addresses)) as watcher:
        overview = watcher.look()
        if interval and (overview.lanes or overview.servers):
            time.sleep(interval)
            overview = watcher.look()
    if as_json:
        typer.echo(json.dumps(msgspec.to_builtins(overview), indent=2))
    failed = [each for each in overview.unreachable if addresses and each.state != "not answering"]
    if not as_json and (not addresses or len(failed) < len(set(addresses))):
        print_overview(open_console(), overview)
    if failed:
        raise Error(f'"{failed[0].name}": {failed[0].reason}')
