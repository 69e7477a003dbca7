import itertools
import json
import os
import resource
import threading
import tracemalloc
from collections import defaultdict
from pathlib import Path

import pytest
from report_chunks import batches, chunk, reads, report, save, writes

import framelane as fl
from framelane.profile.records import Released
from framelane.profile.report import ends, load, summarize
from framelane.profile.store import Store

VERSION_1 = Path(__file__).with_name("report_version_1.json")


def pipeline():
    """Drafts that overlap, a thread that reads and writes at once, and queues that overlap."""
    frames = writes(1, every=10, wait=1, write=25)
    return [
        chunk(1, published=frames),
        chunk(2, taken=reads(2, "all", frames, work=7), published=writes(2, "b", every=9, epoch=3)),
        chunk(3, taken=reads(3, "some", frames[::4], work=39)),
        chunk(4, batches=batches(4, every=10, queue=25, compute=9)),
    ]


@pytest.fixture
def events(tmp_path):
    save(pipeline(), tmp_path / "trace.json")
    # Every number as a double, as JavaScript reads them.
    return json.loads((tmp_path / "trace.json").read_text(), parse_int=float)["traceEvents"]


def tracks(events):
    slices = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            slices[event["pid"], event["tid"]].append(event)
    return slices


@pytest.mark.parametrize("chunks", [pipeline(), []])
def test_a_saved_profile_loads_as_it_was(tmp_path, chunks):
    save(chunks, tmp_path / "trace.json")
    assert load(tmp_path / "trace.json") == chunks
    assert os.listdir(tmp_path) == ["trace.json"]


def test_version_1_still_opens():
    """This file must never change: it stands for the profiles that users have kept.

    `save` wrote it from real runs, with the paths shortened and two GPU rows made up.
    """
    chunks = load(VERSION_1)
    stored = json.loads(VERSION_1.read_bytes())["framelane"]["chunks"]
    assert len({key for chunk in stored for key in chunk}) == 17  # Every key of version 1.
    assert Released("cam", "detector", 1798227385336115750, 1, 1073558016686) in [
        released for chunk in chunks for released in chunk.released
    ]
    text = " ".join(summarize(chunks).split())
    assert text.startswith("reader detector holds each frame 37 ms and stalls cam 83% of the time")
    for row in (
        "cam 8 29.6 30 ms 89 us python tiny.py (25031)",
        "cam detector 8 0% 32 ms 40 ms 37 ms 0% 83% detect (25083)",
        "embed 8 1.0 286 us 62 us 4.2 ms 361 us",
        "297 ms score (tiny.py:4)",
        "75.0% 30 long_scoreboard 100% LDG in gather+0x40 at k.cu:9",
        "Sampled Python 46 times a second, of 50 asked for",
        "Lost 3 lane events",
        "no NVIDIA driver was found",
    ):
        assert row in text


def test_every_track_is_named_and_its_slices_never_overlap(events):
    named = {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"}
    processes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert processes == {1: "p1", 2: "p2", 3: "p3", 4: "p4"}
    assert tracks(events).keys() == named
    for slices in tracks(events).values():
        slices.sort(key=lambda event: event["ts"])
        assert slices[0]["ts"] >= 0
        assert all(a["ts"] + a["dur"] < b["ts"] for a, b in itertools.pairwise(slices))
    of_server = [e for e in events if e["pid"] == 4 and e["ph"] == "X"]
    assert {(e["name"], round(e["dur"])) for e in of_server} == {
        ("queue", 25_000),
        ("copy in", 200),
        ("compute", 9000),
        ("copy out", 300),
    }


def test_an_arrow_follows_each_frame_to_each_reader(events):
    slices, arrows = tracks(events), defaultdict(dict)
    for end in (event for event in events if event["ph"] in "sf" and event["name"] == "cam"):
        [arrows[end["id"]][end["ph"]]] = [
            s for s in slices[end["pid"], end["tid"]] if s["ts"] < end["ts"] < s["ts"] + s["dur"]
        ]
    for arrow in arrows.values():
        assert (arrow["s"]["pid"], arrow["s"]["name"]) == (1, "write")
        assert arrow["s"]["args"] == arrow["f"]["args"]
        assert arrow["s"]["args"]["epoch"] == "0xffffffffffffffff"
    reached = sorted((arrow["f"]["pid"], arrow["f"]["args"]["seq"]) for arrow in arrows.values())
    assert reached == [(2, seq) for seq in range(1, 101)] + [(3, seq) for seq in range(1, 101, 4)]


def save_with_no_room(parent, path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    with pytest.raises(fl.Error) as caught:
        save(pipeline(), path)
    parent.send(str(caught.value))


def test_a_failed_save_keeps_the_old_file(tmp_path, spawn):
    path = tmp_path / "trace.json"
    path.write_text("old")
    assert spawn(save_with_no_room, path).receive() == f'cannot write "{path}": File too large'
    assert path.read_text() == "old"
    assert os.listdir(tmp_path) == ["trace.json"]


def test_a_profile_can_go_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=save, args=(pipeline(), pipe), daemon=True).start()
    assert load(pipe) == pipeline()
    assert pipe.is_fifo()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (VERSION_1.read_bytes()[:700], "cut short"),
        (VERSION_1.read_bytes().replace(b'"pid":25031', b'"pid":"x"'), "damaged .*pid"),
        (VERSION_1.read_bytes().replace(b'"functions"', b'"other"'), "function that is not listed"),
        (b'{"framelane":{"version":2,"chunks":"new"}}', "version 2.*Upgrade framelane"),
        (b'{"traceEvents":[]}', "not a profile that framelane saved"),
        (b"name,age\nx,1\n", "neither a framelane profile nor"),
        (b"\x89PNG\r\n", "not UTF-8 text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_its_cause(tmp_path, data, cause):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(fl.Error, match=cause):
        load(tmp_path / "file")


def test_the_command_prints_the_summary_or_one_line(tmp_path):
    assert report(VERSION_1).stdout == summarize(load(VERSION_1)) + "\n"
    failed = report(tmp_path)
    assert failed.returncode == 1
    assert failed.stderr == f"framelane: Cannot read {tmp_path}: Is a directory.\n"


def test_the_page_replaces_a_file_only_if_asked_and_keeps_it_private(tmp_path):
    (page := tmp_path / "a.html").write_text("precious")
    page.chmod(0o600)
    refused = report(VERSION_1, "--html", page)
    assert (refused.returncode, refused.stdout, page.read_text()) == (1, "", "precious")
    assert "--overwrite" in refused.stderr
    assert report(VERSION_1, "--html", page, "--overwrite").returncode == 0
    assert page.read_text().startswith("<!doctype html>")
    assert (page.stat().st_mode & 0o777, os.listdir(tmp_path)) == (0o600, ["a.html"])


def test_the_page_can_go_to_standard_output():
    assert "<!doctype html>" in report(VERSION_1, "--html", "/dev/stdout").stdout


def test_a_program_may_save_its_profile_again(tmp_path):
    with fl.profile.Profile() as profile:
        profile.save(path := tmp_path / "trace.json")
        early = load(path)
    profile.save(path)
    assert len(load(path)) > len(early)


def test_the_page_never_replaces_the_profile(tmp_path):
    save([], path := tmp_path / "trace.json")
    assert "would overwrite" in report(path, "--html", path, "--overwrite").stderr
    assert load(path) == []


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: json.dumps(json.loads(data), indent=1).encode(),
        lambda data: json.dumps(json.loads(data), sort_keys=True).encode(),
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
    ],
    ids=["indented", "one line", "windows"],
)
def test_a_profile_that_another_program_saved_again_is_the_same(tmp_path, resave):
    save(pipeline(), path := tmp_path / "trace.json")
    path.write_bytes(resave(path.read_bytes()))
    assert load(path) == pipeline()


def test_a_profile_that_is_cut_after_any_line_is_refused(tmp_path):
    save(pipeline(), path := tmp_path / "trace.json")
    lines = path.read_bytes().splitlines(keepends=True)
    for count in range(1, len(lines)):
        path.write_bytes(b"".join(lines[:count]))
        with pytest.raises(fl.Error, match="cut short"):
            load(path)


def test_frames_are_put_in_order_across_chunks_that_overlap():
    frames = writes(1, every=0.25)
    parts = frames[2000:3000], frames[:2000:2][::-1], frames[3000:], frames[1:2000:2]
    [writer] = ends.writers([chunk(1, published=part) for part in parts])
    assert (list(writer.events), writer.events[-1]) == (frames, frames[-1])


@pytest.mark.slow
def test_saving_and_reporting_keep_no_object_for_each_frame(tmp_path):
    def peak_bytes(seconds):
        store = Store()
        for second in range(seconds):
            frames = writes(1, every=0.5, first=1000 * second, epoch=second)
            store.add(chunk(1, second, published=frames))
            store.add(chunk(2, second, taken=reads(2, "all", frames, work=0.1)))
        tracemalloc.start()
        try:
            save(store.chunks(), tmp_path / "trace.json")
            summarize(load(tmp_path / "trace.json"))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # As objects, a frame's write and read alone take over 600 bytes.
    assert (peak_bytes(9) - peak_bytes(3)) / (6 * 2000) < 250
