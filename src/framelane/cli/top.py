"""`framelane top`."""

import sys
import time
from typing import Annotated

import typer

from framelane.cli.arguments import Addresses, check_addresses, check_interval
from framelane.cli.running import until_stopped


def top(
    addresses: Addresses = None,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="The time between looks.")] = 1,
) -> None:
    """Watch lanes, readers and servers, and who stalls a writer.

    q quits, and the arrow keys and space scroll. A file or a pipe gets a report for each look.

    \b
    Examples:
      framelane top
      framelane top cam boxes --interval 10 > pipeline.log
    """
    check_interval(interval, shortest=0.1)
    with until_stopped():
        from framelane.cli.monitor.live import show_live
        from framelane.cli.monitor.tables import print_overview
        from framelane.cli.terminal import open_console
        from framelane.monitor.watcher import watching

        console = open_console()
        with watching(check_addresses(addresses)) as watcher:
            if sys.stdout.isatty() and not console.is_dumb_terminal:
                show_live(console, watcher.look, interval)
                return
            watcher.look()
            while True:
                time.sleep(interval)
                console.print(time.strftime("%Y-%m-%d %H:%M:%S"))
                print_overview(console, watcher.look())
                console.print()
