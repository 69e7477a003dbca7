"""The web server, which answers only this machine, and only those who have its token."""

import asyncio
import contextlib
import hmac
import os
import re
import socket
import threading
from collections.abc import Iterator
from importlib import resources

from aiohttp import web
from aiohttp.typedefs import Handler

from framelane.lane.address import Address
from framelane.viewer.access import LOOPBACK, Access, listen
from framelane.viewer.feed import Feed

# With any port, since a tunnel may change it.
_LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?")
_FILES = {
    "": ("index.html", "text/html"),
    "connection.js": ("connection.js", "text/javascript"),
    "dom.js": ("dom.js", "text/javascript"),
    "plot.js": ("plot.js", "text/javascript"),
    "icon.svg": ("icon.svg", "image/svg+xml"),
    "tile.js": ("tile.js", "text/javascript"),
    "viewer.css": ("viewer.css", "text/css"),
    "viewer.js": ("viewer.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_MAX_REQUEST_BYTES = 256 << 10
_GREETING_PATH = "/hello"  # The only one that needs no token.
_GOODBYE_S = 2.0
_NICENESS = 10
_SHUTDOWN_S = 0.1


@contextlib.contextmanager
def serving(*lanes: Address | str, port: int | None = 0) -> Iterator[str]:
    """Serve addresses and patterns, or all lanes, from a thread of low priority. Yields the URL.

    With `port=None` it takes the user's usual port, and with 0 any free one.
    """
    listener, access = listen(port)
    stop, loop = asyncio.Event(), asyncio.new_event_loop()

    def run() -> None:
        os.nice(_NICENESS)  # On Linux this holds for one thread, and for those that it starts.
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(_serve(listener, access, Feed(lanes), stop))

    with listener:
        url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/{access.token}/"
        thread = threading.Thread(target=run, name="framelane-viewer", daemon=True)
        thread.start()
        try:
            yield url
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()


async def _serve(listener: socket.socket, access: Access, feed: Feed, stop: asyncio.Event) -> None:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        _admit(request, access.token)
        try:
            return await handler(request)
        except ConnectionError:  # The browser has left, and aiohttp would print a traceback.
            return web.Response()

    async def greet(request: web.Request) -> web.StreamResponse:
        page = web.WebSocketResponse(compress=False, max_msg_size=1, timeout=_GOODBYE_S)
        await page.prepare(request)
        await page.send_json(access.greeting(request.rel_url.raw_query_string))
        return page

    async def send_key(request: web.Request) -> web.Response:
        return web.Response(text=f'export default "{access.key}";', content_type="text/javascript")

    async def send_news(request: web.Request) -> web.StreamResponse:
        page = web.WebSocketResponse(compress=False, max_msg_size=_MAX_REQUEST_BYTES)
        await page.prepare(request)
        await feed.serve(page)
        if request.transport is not None:
            request.transport.abort()  # A polite close would wait for a page that is stuck.
        return page

    app = web.Application(middlewares=[guard])
    app.router.add_get(_GREETING_PATH, greet)
    app.router.add_get("/{token}/key.js", send_key)
    app.router.add_get("/{token}/news", send_news)
    app.router.add_get("/{token}/{name:[^/]*}", _send_file)
    app.router.add_get("/{token}", _add_slash)
    app.on_response_prepare.append(_add_headers)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_S)
    await runner.setup()
    with contextlib.closing(feed):
        await web.SockSite(runner, listener).start()
        await stop.wait()
        await runner.cleanup()


def _admit(request: web.Request, token: str) -> None:
    """The token is in the path and not in a cookie, which every port of this host would get."""
    host = request.headers.get("Host", "")
    if not _LOCAL_HOST.fullmatch(host):
        raise web.HTTPForbidden(text="The viewer answers only as 127.0.0.1 or localhost.\n")
    if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
        raise web.HTTPForbidden(text="The viewer answers only its own page.\n")
    if request.rel_url.raw_path == _GREETING_PATH:
        return
    offered = request.raw_path.removeprefix("/").partition("/")[0]
    if not (offered.isascii() and hmac.compare_digest(offered, token)):
        raise web.HTTPForbidden(
            text="Open the whole URL that framelane printed when it last started.\n"
        )


async def _send_file(request: web.Request) -> web.Response:
    if (file := _FILES.get(request.match_info["name"])) is None:
        raise web.HTTPNotFound
    name, content_type = file
    body = resources.files(__package__).joinpath("static", name).read_bytes()
    return web.Response(body=body, content_type=content_type, charset="utf-8")


async def _add_slash(request: web.Request) -> web.Response:
    raise web.HTTPFound(f"{request.path}/")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
