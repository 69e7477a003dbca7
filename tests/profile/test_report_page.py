import pytest
from report_chunks import HOSTILE, MS, batches, chunk, reads, report, samples, save, writes
from support.browser import open_page

from framelane.profile.records import PcCount, Stall

SHOWN = r'</script><img src=x onerror="alert(1)">\x1b]0;x\x07\u202e\n[bold]'


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    frames = writes(1, every=40, wait=10)
    stacks = {"main detect score": (60, 0), "main detect": (20, 0), "main nap": (0, 20)}
    chunks = [
        chunk(1, published=frames, stalls=[Stall("cam", HOSTILE, 2, 900 * MS)]),
        chunk(2, process=HOSTILE, taken=reads(2, HOSTILE, frames, work=30), **samples(2, stacks)),
        chunk(3, batches=batches(3, every=100, queue=2, compute=8)),
        chunk(4, pcs=[PcCount(HOSTILE, 0, "", "k.cu", 9, "long_scoreboard", 5)]),
    ]
    save(chunks, folder / "trace.json")
    assert report(folder / "trace.json", "--html", folder / "report.html").returncode == 0
    with open_page() as page:
        page.goto((folder / "report.html").as_uri())
        yield page


def width(locator):
    return locator.bounding_box()["width"]


def test_the_page_is_self_contained_and_names_stay_text(page):
    assert page.inner_text("h1").startswith(f"reader {SHOWN} holds each frame 30 ms and stalls cam")
    for section in "#latency", "#flames", "#gpu":
        assert SHOWN in page.text_content(section)
    assert page.locator("img").count() == 0
    assert page.requested == [page.url]


def test_the_stages_are_drawn_to_scale(page):
    for longer, shorter, ratio in (".work", ".wait", 3), (".compute", ".queue", 4):
        widths = [width(page.locator(f".bar {stage}")) for stage in (longer, shorter)]
        assert widths[0] / widths[1] == pytest.approx(ratio, rel=0.02)


def test_the_flame_graph_zooms_searches_and_shows_blocked_time(page):
    def box(name):
        return page.locator("#flames").get_by_role("button", name=name, exact=True)

    def share(name):
        return round(width(box(name)) / width(page.locator("#flames")), 2)

    assert share("score") == 0.75
    assert box("nap").count() == 0
    box("score").click()
    assert share("score") == 1
    box("all processes").click()
    assert share("score") == 0.75
    page.select_option("#samples", "all")
    assert (share("score"), share("nap")) == (0.6, 0.2)
    page.click("#search")
    page.keyboard.type("DETECT")
    assert page.locator("#flames .match").all_inner_texts() == ["detect"]
    assert page.inner_text("#status") == "Found in 800 ms, 80.0% of all"


def test_a_deep_sliver_stays_folded_until_it_is_sought(page, tmp_path):
    sliver = " ".join(["main", *(f"import{depth}" for depth in range(50))])
    save([chunk(1, **samples(1, {"main": (99, 0), sliver: (1, 0)}))], tmp_path / "a.json")
    assert report(tmp_path / "a.json", "--html", tmp_path / "a.html").returncode == 0
    with open_page(page.context.browser) as other:
        other.goto((tmp_path / "a.html").as_uri())
        assert other.locator("#flames button").last.text_content() == "import0"
        other.fill("#search", "import49")
        assert other.locator("#flames .match").count() == 1


@pytest.mark.parametrize("idle_processes", [0, 9])
def test_what_the_headline_blames_for_blocking_stands_out(page, tmp_path, idle_processes):
    frames = writes(1, every=40, wait=10)
    stacks = {"main upload send@/lib/python3.12/socket.py": (0, 90), "main decode": (10, 0)}
    chunks = [
        chunk(1, published=frames, stalls=[Stall("cam", "slow", 2, 900 * MS)]),
        chunk(2, taken=reads(2, "slow", frames, work=30), **samples(2, stacks)),
        *(chunk(pid, **samples(pid, stacks)) for pid in range(3, 3 + idle_processes)),
    ]
    save(chunks, tmp_path / "a.json")
    assert report(tmp_path / "a.json", "--html", tmp_path / "a.html").returncode == 0
    with open_page(page.context.browser) as other:
        other.goto((tmp_path / "a.html").as_uri())
        blamed = other.locator("#flames .blamed")

        def share():
            return round(width(blamed.first) / width(other.locator("#flames")), 2)

        assert "upload (pipeline.py:7), blocked in send" in other.inner_text(".detail")
        assert (blamed.all_inner_texts(), share()) == (["upload", "send"], 0.9)
        blamed.last.click()
        assert share() == 1
        other.keyboard.press("Escape")
        assert share() == round(0.9 / (1 + idle_processes), 2)
        assert other.locator("#flames :focus").inner_text() == "send"
