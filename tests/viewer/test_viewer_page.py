import contextlib

import av
import numpy as np
import pytest
from support.processes import DEADLINE_S, eventually
from viewers import (
    BLUE,
    GREEN,
    RED,
    await_colour,
    await_state,
    flat,
    on_screen,
    tile,
    viewing,
    write_forever,
)

import framelane as fl
from framelane.viewer.server import serving

pytestmark = pytest.mark.slow

TIMES = "\u00d7"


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
    with serving() as url:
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


def test_names_and_patterns_choose_the_lanes_also_those_that_come_later(page):
    with fl.Writer("robot.arm"), fl.Writer("other"), viewing("robot.*", "cam", "robot.arm") as url:
        page.goto(url)
        await_state(page, "robot.arm", "waiting")
        with fl.Writer("robot.eye") as later:
            later.write(flat(RED))
            await_colour(page.locator("canvas"), RED)
            assert page.locator("article h2").all_inner_texts() == ["cam", "robot.arm", "robot.eye"]


def test_depth_and_classes_can_be_told_apart_on_the_screen(page):
    steps = np.tile(np.repeat(np.arange(4), 80), (180, 1))
    with fl.Writer("depth") as depth, fl.Writer("mask") as mask, viewing() as url:
        depth.write((3000 + 700 * steps).astype(np.uint16), meta={"pix_fmt": "gray16le"})
        mask.write(steps.astype(np.uint8))
        page.goto(url)
        for name in ["depth", "mask"]:
            shot = on_screen(tile(page, name).locator("canvas"))
            colours = shot[50, shot.shape[1] // 8 :: shot.shape[1] // 4]
            assert np.abs(np.diff(colours, axis=0)).max(1).min() > 60


def test_an_enlarged_picture_keeps_every_line(page):
    picture = flat((0, 0, 0), 1080, 1920)
    picture[:, 51::101] = 255, 0, 0

    def lines(shot, brightness):
        return np.count_nonzero(np.diff(shot[len(shot) // 2, :, 0] > brightness)) // 2

    with fl.Writer("cam") as writer, fl.Writer("other"), viewing() as url:
        writer.write(picture)
        page.goto(url)
        page.get_by_label("Enlarge cam").click()
        canvas = page.locator("canvas")
        eventually(lambda: lines(on_screen(canvas), 20) == 19, DEADLINE_S)
        tile(page, "cam").get_by_text("Actual size").click()
        assert canvas.bounding_box()["width"] == 1920
        assert lines(on_screen(tile(page, "cam").locator(".screen"))[:, :600], 220) == 6


def test_boxes_lie_on_their_pixels_with_labels_as_text(page):
    with fl.Writer("cam") as writer, viewing() as url:
        boxes = [[100, 200, 300, 600, 0.9, "<b>cat</b>"], [1, 2], "none"]
        writer.write(flat(RED, 800, 400), meta={"boxes": boxes})
        page.goto(url)
        box, picture = page.locator(".box").bounding_box(), page.locator("canvas").bounding_box()
        place = box["x"] - picture["x"], box["y"] - picture["y"], box["width"], box["height"]
        assert np.array(place) * 400 / picture["width"] == pytest.approx([100, 200, 200, 400], 0.01)
        assert page.locator(".box").inner_text() == "<b>cat</b> 0.90"
        page.get_by_text("2 boxes not drawn").wait_for()
        writer.write(flat(RED, 800, 400))
        page.locator(".box").wait_for(state="detached")


def test_small_arrays_and_numbers_are_listed_and_plotted(page):
    with fl.Writer("imu") as writer, viewing() as url:
        page.goto(url)
        for step in range(3):
            writer.write({"accel": np.array([step, -9.75, np.nan]), "heat": 40 + step})
            page.get_by_text(f"3 float64 · {step}, -9.75, nan").wait_for()
        assert page.locator(".legend").last.inner_text().split() == ["heat", "42"]
        lines = [line.get_attribute("d") for line in page.locator(".plot path").all()]
        assert [line.count(",") for line in lines] == [3, 3, 0, 3]
        assert lines[3].startswith("M0,1000")
        assert lines[3].endswith("L1000,0")
        moments = page.evaluate("""async () => {
            const plot = new (await import("./plot.js")).Plot();
            for (let n = 0; n < 400; n++) plot.add({name: "", values: [n], texts: [], count: 1});
            return plot.element.querySelector("path").getAttribute("d").split(",").length - 1;
        }""")
        assert moments == 300


def test_cut_rows_are_counted(page):
    with fl.Writer("cam") as writer, fl.Writer("other"), viewing() as url:
        writer.write(flat(RED), meta=dict.fromkeys(range(30), 0))
        with contextlib.ExitStack() as stack:
            for _ in range(6):
                stack.enter_context(fl.Reader("cam", mode="latest"))
            page.goto(url)
            more = tile(page, "cam").locator("tfoot td:visible")
            eventually(lambda: more.all_inner_texts() == ["2 more", "26 more"], DEADLINE_S)
            page.get_by_label("Enlarge cam").click()
            assert more.all_inner_texts() == ["6 more"]


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (360, "dark")])
def test_the_focus_shows_and_esc_keeps_the_place(page, width, scheme):
    page.set_viewport_size({"width": width, "height": 700})
    page.emulate_media(color_scheme=scheme)
    with contextlib.ExitStack() as stack:
        for index in range(12):
            stack.enter_context(fl.Writer(f"cam{index}"))
        page.goto(stack.enter_context(viewing()))
        await_state(page, "cam11", "waiting")
        screen = tile(page, "cam9").locator(".screen")
        plain = on_screen(screen)
        for _ in range(10):
            page.keyboard.press("Tab")
        assert np.abs(on_screen(screen) - plain)[len(plain) // 2, 1].max() > 100
        place = page.evaluate("scrollY")
        assert place > 300
        page.keyboard.press("Enter")
        assert not tile(page, "cam0").is_visible()
        page.keyboard.press("Escape")
        assert page.evaluate("[scrollY, document.activeElement.ariaLabel]") == [
            place,
            "Enlarge cam9",
        ]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
