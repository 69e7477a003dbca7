"""What the page says of lanes and of the viewer, as they stall, stop and start again."""

import re
import signal
import socket
import time
from urllib.parse import urlsplit

import pytest
from support.commands import running
from support.processes import DEADLINE_S, eventually, wait_to_be_killed
from viewers import BLUE, RED, await_colour, await_state, flat, tile, viewing, write_forever

import framelane as fl
from framelane.lane.internal import set_outage
from framelane.viewer.server import serving
from framelane.viewer.tile import Pace


def pass_on(parent):
    with fl.Writer("boxes") as writer, fl.Reader("cam", name="worker", depth=1) as reader:
        writer.wait_for_readers(1)
        for frame in reader:
            writer.write({"seq": frame.seq})


def keep_up(parent):
    with fl.Reader("cam", name="worker") as reader:
        parent.send()
        for _ in reader:
            pass


def write_once(parent):
    with fl.Writer("cam") as writer:
        writer.write(flat(RED))
        wait_to_be_killed()


@pytest.mark.parametrize("rate", [0.05, 0.2, 1, 30])
def test_a_rate_is_steady_at_any_pace_and_is_0_after_the_last_frame(rate):
    pace, rates = Pace(), []
    for look in range(600):
        at = look * 0.53
        pace.add(int(min(at, 200) * rate), at)
        rates.append(pace.rate())
    assert rates[100:370] == pytest.approx([rate] * 270, rel=0.12)
    assert rates[-1] == 0


@pytest.mark.slow
def test_a_frame_in_five_seconds_is_a_fifth_a_second(page):
    with fl.Writer("slow") as writer, viewing() as url:
        page.goto(url)
        await_state(page, "slow", "waiting")
        for _ in range(3):
            writer.write(flat(RED))
            time.sleep(4 if writer.stats().frames == 3 else 5)
        page.locator("[data-state=live] .rate", has_text="0.2").wait_for()


@pytest.mark.slow
def test_the_cause_of_a_stall_comes_first_and_goes_with_it(page, spawn):
    spawn(write_forever, "cam", RED)
    for quick in [spawn(keep_up), spawn(keep_up)]:
        quick.receive()
    spawn(pass_on)
    with viewing("cam") as url:
        with fl.Reader("boxes", name="logger", depth=1):
            page.goto(url)
            await_state(page, "cam", "blocked")
            (pid,) = [lane.pid for lane in fl.lanes() if lane.name == "boxes"]
            cause, passed_on = page.locator("#stalls li").all_inner_texts()
            assert re.fullmatch(
                r'Reader "logger" \(pid \d+\) stalls "boxes" \d+% of the time.', cause
            )
            assert passed_on.startswith(f'Reader "worker" (pid {pid}) stalls "cam"')
            rows = page.locator(".readers tbody tr").all_inner_texts()
            assert ["stalls" in row for row in rows] == [True, False, False]
            assert f"pid {pid}" in rows[0]
        await_state(page, "cam", "live")
        eventually(lambda: "stalls" not in page.locator("body").inner_text(), DEADLINE_S)


@pytest.mark.slow
def test_outages_shares_and_collectors_are_shown(page):
    with (
        fl.Writer("cam") as cam,
        fl.Reader("cam", share="detect"),
        fl.Reader("sink", collect=True, name="logger", depth=1),
        fl.Writer("sink", connect=True) as sender,
        viewing() as url,
    ):
        sender.write(b"frame")
        set_outage(cam, "no route")
        page.goto(url)
        await_state(page, "cam", "down")
        page.locator("#stalls li", has_text=re.compile('"cam" has been down.*no route')).wait_for()
        page.locator("#stalls li", has_text='Collector "logger"').wait_for()
        tile(page, "cam").locator(".shares tr", has_text="share of 1").wait_for()
        tile(page, "sink").locator(".senders tr", has_text="lag 1/1").wait_for()


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[], ["cam"]])
def test_a_restarted_writer_with_no_frame_yet_is_waiting(page, spawn, arguments):
    writer = spawn(write_once)
    with viewing(*arguments) as url:
        page.goto(url)
        await_colour(page.locator("canvas"), RED)
        writer.kill()
        await_state(page, "cam", "died")
        with fl.Writer("cam") as successor:
            await_state(page, "cam", "waiting")
            successor.write(flat(BLUE))
            await_colour(page.locator("canvas"), BLUE)


@pytest.mark.slow
def test_a_page_outlasts_a_viewer_that_is_suspended_and_then_killed(page, spawn):
    spawn(write_forever, "cam", RED)
    with running("view", text=True) as viewer:
        page.goto(viewer.stdout.readline().strip())
        await_state(page, "cam", "live")
        viewer.send_signal(signal.SIGSTOP)
        page.get_by_text("not answering").wait_for()
        assert "live" not in page.locator("body").inner_text()
        viewer.send_signal(signal.SIGCONT)
        await_state(page, "cam", "live")
    page.get_by_text("Disconnected").wait_for()
    with viewing() as url:
        await_state(page, "cam", "live")
        assert page.url == url
        page.reload()
        await_colour(page.locator("canvas"), RED)


@pytest.mark.slow
def test_whoever_takes_the_port_meanwhile_gets_nothing_and_is_not_believed(page, secret_file):
    with fl.Writer("cam"):
        with serving(port=None) as url:
            page.goto(url)
            await_state(page, "cam", "waiting")
        port = urlsplit(url).port
        with socket.create_server(("127.0.0.1", port)) as stranger:
            stranger.settimeout(DEADLINE_S)
            with stranger.accept()[0] as connection:
                request = connection.recv(4096).decode()
        assert re.match(r"GET /hello\?[-0-9a-f]{36} ", request)
        assert not re.search("[0-9a-f]{32}", request)  # As a token or a key would be.

        own = secret_file.read_bytes()
        secret_file.write_bytes(bytes(32))
        with serving(port=port):  # As another user's.
            page.get_by_text("Another program has this port").wait_for()
        secret_file.write_bytes(own)
        with serving(port=None):
            await_state(page, "cam", "waiting")
