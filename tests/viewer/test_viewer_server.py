import asyncio
import http.client
import io
import json
import os
import signal
import socket
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import av
import numpy as np
from PIL import Image
from support.arrays import pattern
from support.commands import refusal, running
from support.processes import DEADLINE_S, eventually
from viewers import BLUE, RED, flat, viewing, write_forever

import framelane as fl
from framelane.viewer.access import Access
from framelane.viewer.records import FULL_DETAIL
from framelane.viewer.server import serving

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}


def get(port, path, read=False, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE_S)
    try:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.read().decode() if read else response
    finally:
        connection.close()


def test_every_route_needs_the_token_and_a_local_host_and_origin():
    with viewing() as url:
        port, root = urlsplit(url).port, urlsplit(url).path
        for route in ["", "viewer.js", "key.js", "viewer.css", "icon.svg", "news"]:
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


def test_a_stuck_page_gets_one_answer_and_loses_its_reader(spawn, monkeypatch, patient_listing):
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
    with serving() as url:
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


def test_a_file_name_that_is_no_utf8_does_not_break_the_page(lane_folder):
    async def first_statuses(url):
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{url}news") as page:
            await page.send_json({})
            return (await page.receive_json(timeout=DEADLINE_S))["lanes"]

    with fl.Writer("cam"), fl.Writer("plain") as renamed, serving() as url:
        renamed.write(flat(RED))
        os.rename(f"{lane_folder}/plain.sock", os.fsencode(lane_folder) + b"/caf\xe9.sock")
        states = {lane["name"]: lane["state"] for lane in asyncio.run(first_statuses(url))}
    assert states == {"cam": "waiting", r"caf\udce9": "live"}


def test_a_port_in_use_gets_one_line(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in refusal(capsys, "view", "--port", port)


def test_two_viewers_run_at_once_and_each_run_has_its_own_token(secret_file):
    with serving(port=None) as first, serving(port=None) as second:
        assert get(urlsplit(second).port, urlsplit(second).path).status == 200
        assert get(urlsplit(second).port, urlsplit(first).path).status == 403
    with serving(port=None) as again:
        assert urlsplit(again).port == urlsplit(first).port
        assert get(urlsplit(again).port, urlsplit(first).path).status == 403
    assert secret_file.stat().st_mode & 0o777 == 0o600
    assert Access(b"secret", 1).key != Access(b"secret", 2).key


def test_a_secret_that_others_can_read_is_not_used(secret_file, capsys):
    secret_file.parent.mkdir()
    secret_file.write_bytes(b"known" * 9)
    secret_file.chmod(0o644)
    with serving(port=None) as url:
        key = get(urlsplit(url).port, urlsplit(url).path + "key.js", read=True)
    assert key.startswith("export")
    assert Access(secret_file.read_bytes()[:32], urlsplit(url).port).key not in key
    assert "Other users have access" in capsys.readouterr().err


def test_a_browser_that_leaves_while_it_connects_prints_nothing():
    with running("view", text=True) as viewer:
        url = urlsplit(viewer.stdout.readline().strip())
        assert get(url.port, url.path).status == 200
        viewer.send_signal(signal.SIGSTOP)  # So that each has left before it is answered.
        for path in [f"{url.path}news", "/hello?1", url.path]:
            connection = http.client.HTTPConnection("127.0.0.1", url.port)
            connection.request("GET", path, headers=UPGRADE)
            connection.close()
        viewer.send_signal(signal.SIGCONT)
        assert get(url.port, url.path).status == 200
        viewer.terminate()
        assert viewer.communicate(timeout=DEADLINE_S)[1].splitlines()[1:] == []


def test_a_page_is_sent_the_pictures_and_values_of_lanes_on_any_device(device):
    async def fetch(url, lanes):
        statuses, frames = {}, {}
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{url}news") as page:
            while len(frames) < len(lanes):
                await page.send_json(dict.fromkeys(lanes, FULL_DETAIL))
                images = []
                while (message := await page.receive()).type is aiohttp.WSMsgType.BINARY:
                    images.append(np.asarray(Image.open(io.BytesIO(message.data)), int))
                update = json.loads(message.data)
                statuses |= {lane["name"]: lane for lane in update["lanes"] or ()}
                assert not any(lane["problem"] for lane in statuses.values()), statuses
                for frame in update["frames"]:
                    own = [images.pop(0) for array in frame["arrays"] if array["size"]]
                    frames[frame["lane"]] = frame, own
        return statuses, frames

    rgb, boxes = pattern(1, (100, 120, 3)), np.array([[12, 20, 60, 80]], np.float32)
    halves = np.hstack([flat(RED, 720, 640), flat(BLUE, 720, 640)])
    nv12 = av.VideoFrame.from_ndarray(halves, "rgb24").to_ndarray(format="nv12")
    with (
        fl.Writer("rgb", device=device) as colour,
        fl.Writer("nv12", device=device) as yuv,
        fl.Writer("imu", device=device) as imu,
        viewing() as url,
    ):
        colour.write({"image": rgb, "boxes": boxes}, meta={"labels": ["cat"]})
        yuv.write(nv12, meta={"pix_fmt": "nv12"})
        imu.write(np.array([0.5, -9.75, np.nan], np.float32))
        asking = asyncio.wait_for(fetch(url, ["rgb", "nv12", "imu"]), DEADLINE_S)
        statuses, frames = asyncio.run(asking)
    assert {lane["stats"]["device"].partition(":")[0] for lane in statuses.values()} == {device}
    note, (image,) = frames["rgb"]
    np.testing.assert_array_equal(image, rgb)
    assert [list(box.values()) for box in note["arrays"][0]["boxes"]] == [
        [0.1, 0.2, 0.5, 0.8, "cat", None]
    ]
    (image,) = frames["nv12"][1]
    assert image.shape == halves.shape
    np.testing.assert_allclose(image[::50, [100, 1200]], halves[::50, [100, 1200]], atol=6)
    note, images = frames["imu"]
    assert (note["arrays"][0]["values"], images) == (["0.5", "-9.75", "nan"], [])
    assert note["plots"][0]["values"] == [0.5, -9.75, None]
