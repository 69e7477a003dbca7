import io

import av
import numpy as np
import pytest
from PIL import Image
from support.browser import chromium, open_page
from support.processes import DEADLINE_S, eventually
from viewers import flat, viewing, write_forever

import framelane as fl
from framelane.viewer.server import serving

pytestmark = pytest.mark.slow

RED, GREEN, BLUE = (200, 30, 30), (30, 200, 30), (30, 30, 200)
TIMES = "\u00d7"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with open_page(browser, viewport={"width": 1200, "height": 700}) as page:
        yield page


def tile(page, name):
    return page.locator("article", has=page.get_by_role("heading", name=name, exact=True))


def await_state(page, name, state):
    tile(page, name).and_(page.locator(f"[data-state={state}]")).wait_for()


def await_colour(canvas, colour):
    """As it is on the screen."""

    def shows_it():
        shot = np.asarray(Image.open(io.BytesIO(canvas.screenshot())).convert("RGB"), int)
        return np.allclose(shot[len(shot) // 2, shot.shape[1] // 2], colour, atol=8)

    eventually(shows_it, DEADLINE_S)


def test_the_picture_changes_with_the_lane(page, device):
    nv12 = av.VideoFrame.from_ndarray(flat(BLUE), "rgb24").to_ndarray(format="nv12")
    with viewing() as url:
        page.goto(url)
        page.get_by_text("No lanes yet").wait_for()
        with fl.Writer("cam", device=device) as writer:
            await_state(page, "cam", "waiting")
            assert writer.stats().readers == ()  # It must not end a wait_for_readers().
            for array, meta, colour in [
                (flat(RED), None, RED),
                (flat(GREEN, 33, 47).transpose(2, 0, 1) / 255, None, GREEN),
                (flat(BLUE), {"pix_fmt": "bgr24"}, RED),
                (nv12, {"pix_fmt": "nv12"}, BLUE),
            ]:
                writer.write(array, meta=meta)
                await_colour(page.locator("canvas"), colour)
            assert [reader.mode for reader in writer.stats().readers] == ["latest"]
            eventually(lambda: writer.stats().readers[0].held == 0)
    page.get_by_text("Disconnected").wait_for()
    assert all(request.startswith(url) for request in page.requested)


def test_a_writer_is_shown_live_paused_dead_and_restarted(page, spawn):
    writer = spawn(write_forever, "cam", RED)
    with viewing() as url, fl.Reader("cam", mode="latest", name="detector") as detector:
        detector.read(DEADLINE_S)
        page.goto(url)
        cam = tile(page, "cam")
        cam.locator("canvas").wait_for()
        cam.locator(".rate").filter(has_text="–").wait_for(state="detached")  # noqa: RUF001
        assert float(cam.locator(".rate").inner_text()) > 0
        assert cam.locator(".latency").inner_text().endswith("s")
        assert cam.locator(".readers td").first.inner_text() == "detector"
        writer.pause()
        await_state(page, "cam", "paused")
        writer.resume()
        await_state(page, "cam", "live")
        writer.kill()
        await_state(page, "cam", "died")
        with fl.Writer("cam") as successor:
            successor.write(flat(BLUE))
            await_colour(cam.locator("canvas"), BLUE)
        await_state(page, "cam", "closed")


def test_a_lane_that_has_gone_leaves_the_page(page, monkeypatch):
    monkeypatch.setattr("framelane.viewer.board._LINGER_S", 0.1)
    with serving(None) as url:
        with fl.Writer("cam"):
            page.goto(url)
            await_state(page, "cam", "waiting")
        page.get_by_text("No lanes yet").wait_for()
        assert page.locator("article").count() == 0


def test_a_dict_shows_each_picture_and_a_click_brings_more_pixels(page):
    with fl.Writer("rig") as rig, fl.Writer("scores") as scores, viewing() as url:
        left, right = flat(RED, 1080, 1920), flat(GREEN, 40, 40)
        rig.write({"left": left, "boxes": np.zeros((7, 4), np.float32), "right": right})
        scores.write(np.zeros(1000, np.float16))
        page.goto(url)
        canvases = tile(page, "rig").locator("canvas")
        await_colour(canvases.first, RED)
        await_colour(canvases.last, GREEN)
        assert canvases.count() == 2
        assert f"7{TIMES}4 float32" in tile(page, "rig").inner_text()
        tile(page, "scores").get_by_text("1000 float16").wait_for()
        scores.write({}, meta="nothing found")
        tile(page, "scores").get_by_text("nothing found").wait_for()

        width = int(canvases.first.get_attribute("width"))
        assert width < 500
        page.get_by_label("Enlarge rig").click()
        eventually(lambda: int(canvases.first.get_attribute("width")) > width, DEADLINE_S)
        assert not tile(page, "scores").is_visible()
        page.keyboard.press("Escape")
        assert tile(page, "scores").is_visible()


def test_names_and_meta_are_only_text_and_huge_meta_is_cut(page):
    markup = "<img src=x onerror=\"alert('é')\">&amp;"
    with fl.Writer(markup) as writer, fl.Reader(markup, name=markup), viewing() as url:
        meta = {markup: markup, "text": "x" * 400_000, "list": [[b"\xff"] * 300] * 300}
        writer.write({markup: flat(RED)}, meta=meta | dict.fromkeys(range(1000), float("nan")))
        page.goto(url)
        page.get_by_text("979 more").wait_for()
        text = page.locator("article").text_content()
        assert text.count(markup) == 6  # The lane, the reader, the array twice, a key and a value.
        assert len(text) < 3000
        assert page.locator("main img").count() == 0
        assert all(request.startswith(url) for request in page.requested)
        page.close()
        eventually(lambda: len(writer.stats().readers) == 1, DEADLINE_S)


@pytest.mark.parametrize("scheme", ["", "ivshmem:", "fmvk:"])
def test_one_lane_is_shown_at_any_address(page, spawn, tmp_path, scheme):
    if scheme:
        with (tmp_path / "lane").open("wb") as region:
            region.truncate(8 << 20)
    address = f"{scheme}{tmp_path}/lane"
    with fl.Writer("other"), viewing(address) as url:
        page.goto(url)
        await_state(page, address, "waiting")
        spawn(write_forever, address, (*GREEN, 255))
        await_colour(page.locator("canvas"), GREEN)
        await_state(page, address, "live")
        assert page.locator("article").count() == 1
