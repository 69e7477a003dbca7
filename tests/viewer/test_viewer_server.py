import asyncio
import http.client
import json
import socket
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
from support.commands import refusal
from support.processes import DEADLINE_S, eventually
from viewers import flat, viewing, write_forever

import framelane as fl
from framelane.viewer.server import serving

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}


def get(port, path, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE_S)
    try:
        connection.request("GET", path, headers=headers)
        return connection.getresponse()
    finally:
        connection.close()


def test_every_route_needs_the_token_and_a_local_host_and_origin():
    with viewing() as url:
        port, root = urlsplit(url).port, urlsplit(url).path
        for route in ["", "viewer.js", "tile.js", "viewer.css", "icon.svg", "news"]:
            extra, status = (UPGRADE, 101) if route == "news" else ({}, 200)
            assert get(port, root + route, **extra).status == status
            for wrong in ["/", f"{root[:-2]}/", f"{root[:-1]}x/", "/%C3%A9/"]:
                assert get(port, wrong + route, **extra).status == 403
            for headers in [
                {"Host": f"localhost.example:{port}"},
                {"Origin": "http://127.0.0.1"},
                {"Origin": "null"},
            ]:
                assert get(port, root + route, **extra, **headers).status == 403
        tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
        page = get(port, root, **tunnel)
        assert page.status == 200
        assert page.headers["Content-Security-Policy"].startswith("default-src 'none'")
        assert get(port, root[:-1]).headers["Location"] == root
        assert get(port, f"{root}..%2Fserver.py").status == 404

        sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        listening = [s[1] for s in sockets if s[3] == "0A" and s[1].endswith(f":{port:04X}")]
        assert listening == [f"0100007F:{port:04X}"]


def test_a_stuck_page_gets_one_answer_and_loses_its_reader(spawn, monkeypatch):
    monkeypatch.setattr("framelane.viewer.feed._PATIENCE_S", 2)

    async def stall(url):
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{url}news") as page:
            images = 0
            while images == 0:
                await page.send_json({"cam": [320, 180]})
                while (message := await page.receive(DEADLINE_S)).type is aiohttp.WSMsgType.BINARY:
                    images += 1
            assert (images, json.loads(message.data)["frames"][0]["lane"]) == (1, "cam")
            assert [reader.held for reader in fl.lanes()[0].stats.readers] == [0]
            assert (await page.receive(DEADLINE_S)).type.name in ("CLOSED", "ERROR")

    spawn(write_forever, "cam", (1, 2, 3))
    with serving(None) as url:
        asyncio.run(stall(url))
        eventually(lambda: fl.lanes()[0].stats.readers == ())


def test_nothing_is_read_without_a_page_or_for_a_malformed_request():
    async def ask(url, request):
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{url}news") as page:
            await page.send_str(request)
            assert (await page.receive(DEADLINE_S)).type.name in ("CLOSED", "ERROR")

    with fl.Writer("cam") as writer, viewing("cam") as url:
        writer.write(flat((1, 2, 3)))
        for request in ["", "[]", '{"cam": [0, 9]}', '{"cam": [9, 1000000]}']:
            asyncio.run(ask(url, request))
        assert writer.stats().readers == ()


def test_a_port_in_use_gets_one_line(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in refusal(capsys, "view", "--port", port)
