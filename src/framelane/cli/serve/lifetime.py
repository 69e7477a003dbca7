"""From the line that says that a server is up to the line that sums up its work."""

import concurrent.futures
import signal
from collections.abc import Callable

import typer

from framelane._signals import StopHandler
from framelane._text import printable
from framelane.serving.server.server import Server
from framelane.serving.stats import ServerStats


def serve_until_stopped(
    server: Server, announcement: str, drain: Callable[[], None] | None
) -> None:
    """Signals are handled before the announcement, since a script may answer it with one."""

    def close() -> None:
        if drain is not None:
            drain()
        server.close()

    stop = StopHandler(close)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    typer.echo(f"{printable(announcement)} Stop with Ctrl-C.")
    # On another thread, serve_forever leaves these handlers in place.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        serving = pool.submit(server.serve_forever)
        # In slices, since a signal that another thread receives does not end this one's sleep.
        while not concurrent.futures.wait([serving], 0.2).done:
            pass
    typer.echo(_summary(server.stats()))
    serving.result()


def _summary(stats: ServerStats) -> str:
    batches = sum(stats.batch_sizes.values())
    rare = {
        "expired": stats.expired,
        "cancelled": stats.cancelled,
        "refused": stats.refused,
        "restarts": stats.restarts,
    }
    others = "".join(f", {what}: {count}" for what, count in rare.items() if count)
    counts = f"Stopped. Calls: {stats.calls}, failed: {stats.failures}, batches: {batches}{others}."
    if not stats.calls:
        return counts
    times = {"queue": stats.queue_s, "copy": stats.copy_s, "compute": stats.compute_s}
    shares = ", ".join(f"{what} {1e3 * s / stats.calls:.2f} ms" for what, s in times.items())
    return f"{counts} Per call: {shares}."
