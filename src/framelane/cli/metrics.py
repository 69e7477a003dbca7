"""`framelane metrics`."""

from typing import Annotated

import typer

from framelane.cli.arguments import Addresses, check_addresses, check_time
from framelane.cli.running import until_stopped


def metrics(
    port: Annotated[
        int, typer.Option("--port", metavar="N", min=0, max=65535, help="0 takes any free port.")
    ],
    addresses: Addresses = None,
    host: Annotated[
        str,
        typer.Option(
            "--host", metavar="HOST", help="Where to listen. Whoever can connect may read."
        ),
    ] = "127.0.0.1",
    keep: Annotated[
        float,
        typer.Option("--keep", metavar="SECONDS", help="How long to list what died or closed."),
    ] = 3600,
) -> None:
    """Serve the figures of lanes and servers to Prometheus.

    \b
    Examples:
      framelane metrics --port 9464
      framelane metrics --port 9464 cam /run/cams/a.sock
    """
    check_time(keep, "--keep")
    if not host:
        raise typer.BadParameter("it is empty", param_hint="--host")
    parsed = check_addresses(addresses)
    with until_stopped():
        from framelane.metrics.exporter import export

        export(parsed, host, port, keep_s=keep, on_listening=typer.echo)
