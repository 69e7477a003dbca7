"""That a finding leads to its cause when the cause is rare, long or inside a library."""

import pytest
from report_chunks import MS, at, batches, chunk, findings, reads, rows, samples, writes

from framelane.profile.records import Batch, Stall, Taken

LIBRARY = "/usr/lib/python3.12"
FRAMELANE = "/src/framelane/server"
WORKER = f"Worker._run@{FRAMELANE}/worker.py"


def taken_at(*moments_ms, step=1):
    """By a reader that never waits."""
    return [
        Taken("cam", "eye", 5, 1 + number * step, 2, at(ms), at(ms), at(ms))
        for number, ms in enumerate(moments_ms)
    ]


def stall(second, ms=1000, name="eye"):
    return chunk(1, second, stalls=[Stall("cam", name, 2, ms * MS)])


def test_a_frame_that_outlasts_a_chunk_is_explained_by_all_of_its_time():
    first, second = taken_at(500, 4500, step=100)
    after, before = samples(2, {"main tidy": (0, 100)}), samples(2, {"main generate": (0, 100)})
    [finding] = findings(
        chunk(2, 0, taken=[first], **after),
        *(chunk(2, second, **before) for second in (1, 2, 3)),
        chunk(2, 4, taken=[second], **after),
    )
    assert finding.endswith("; 60% of its time is in generate (pipeline.py:7), blocked")


def test_a_long_call_is_a_finding_and_is_explained_by_all_of_its_time():
    call = Batch("llm", 1, (at(0),), at(0), at(0), at(2500), at(2500))
    assert findings(
        *(chunk(1, second, **samples(1, {"model generate": (0, 100)})) for second in (0, 1)),
        chunk(1, 2, batches=[call], **samples(1, {"model tidy": (0, 100)})),
    ) == [
        "server llm queues each call 0.0 us, computes for 2.5 s and is busy 100% of the time; "
        "67% of its time is in generate (pipeline.py:7), blocked"
    ]


def test_one_short_call_is_no_finding():
    alone = chunk(1, batches=batches(1, every=1000, queue=0.1, compute=9))
    assert findings(alone) == ["Nothing is wrong: no server falls behind."]


def test_a_rare_long_hold_is_not_blamed_on_the_work_that_every_frame_gets():
    usual = samples(2, {"main light": (0, 100)})
    frames = taken_at(*range(0, 3001, 25), 4000)
    [finding] = findings(
        stall(3),
        chunk(2, 0, taken=frames, **usual),
        *(chunk(2, second, **usual) for second in (1, 2)),
        chunk(2, 3, **samples(2, {"main upload": (0, 100)})),
    )
    assert finding.startswith("reader eye holds some frames for up to 1.0 s and stalls cam")
    assert finding.endswith("around then, 100% of its time is in upload (pipeline.py:7), blocked")


def test_a_hold_too_short_for_the_samples_to_show_names_no_function():
    frames = taken_at(*range(0, 701, 25), 1000)
    stacks = samples(2, {"main light": (0, 70), "main upload": (0, 30)})
    writer = chunk(1, published=writes(1, every=25), stalls=[Stall("cam", "eye", 2, 195 * MS)])
    assert findings(writer, chunk(2, taken=frames, **stacks)) == [
        "reader eye holds some frames for up to 300 ms and stalls cam 20% of the time"
    ]


def test_a_reader_that_gets_stuck_holds_its_last_frame_for_as_long_as_it_stalls():
    stuck = samples(2, {"main deadlock": (0, 100)})
    chunks = [
        chunk(1, published=writes(1, every=10)),
        chunk(2, taken=taken_at(998, 999)),
        *(part for second in (1, 2, 3) for part in (stall(second), chunk(2, second, **stuck))),
    ]
    assert findings(*chunks) == [
        "reader eye holds some frames for up to 3.0 s and stalls cam 75% of the time; "
        "around then, 100% of its time is in deadlock (pipeline.py:7), blocked"
    ]


def test_the_second_that_a_killed_reader_never_sent_is_no_hold():
    [finding] = findings(stall(0), stall(1), chunk(2, taken=taken_at(*range(0, 1000, 25))))
    assert finding.startswith("reader eye holds each frame 25 ms")


def test_a_few_samples_make_no_function_hot():
    brief = chunk(1, **samples(1, {"main load": (2, 0), "main": (0, 1)}) | {"ticks": 3})
    assert findings(brief) == ["Nothing is wrong: no Python function is hot."]


@pytest.mark.parametrize(
    ("other_thread", "ending"),
    [
        ("framelane", "profiled; 100% of its time is in deadlock (pipeline.py:7), blocked"),
        ("Thread-1", "profiled"),
    ],
)
def test_a_reader_that_was_stuck_already_is_sought_in_its_only_thread(other_thread, ending):
    threads = {2: "MainThread", 3: other_thread}
    reader = chunk(2, threads=threads, **samples(2, {"main deadlock": (0, 100)}))
    assert findings(stall(0), reader) == [
        f"reader eye stalls cam 100% of the time, and read nothing while p2 (2) was {ending}"
    ]


def test_a_server_that_hangs_after_a_healthy_start():
    hung = samples(1, {f"{WORKER} model wedge": (0, 100)})
    assert findings(
        chunk(1, batches=batches(1, every=10, queue=0.1, compute=1)),
        *(chunk(1, second, **hung) for second in (1, 2)),
    ) == [
        "server embed has not finished a call after 2.0 s; "
        "100% of its time is in wedge (pipeline.py:7), blocked"
    ]


def test_two_readers_of_one_name_in_one_process_are_told_apart():
    frames = writes(1, every=31.25, wait=15)
    chunks = [
        chunk(1, published=frames, stalls=[Stall("cam", "app", 2, 472 * MS)]),
        chunk(
            2,
            taken=reads(2, "app", frames, work=1) + reads(3, "app", frames, work=31),
            threads={2: "quick", 3: "slow"},
        ),
    ]
    assert findings(*chunks) == [
        "reader app on slow holds each frame 31 ms and stalls cam 48% of the time"
    ]
    assert [row.split()[3:5] for row in rows("Readers", *chunks)] == [
        ["quick", "32"],
        ["slow", "32"],
    ]


def test_threads_that_share_a_reader_are_one_reader():
    frames = writes(1, every=10)
    taken = reads(2, "pool", frames[::2], work=1) + reads(3, "pool", frames[1::2], work=1)
    [row] = rows("Readers", chunk(2, taken=taken))
    assert row.startswith("cam pool 100 0%")


def test_a_busy_reader_that_drops_a_minority_of_frames():
    frames = [frame for frame in writes(1, every=10) if frame.seq % 3]
    [finding] = findings(chunk(2, taken=reads(2, "preview", frames, work=14)))
    assert finding == "reader preview holds each frame 14 ms and drops 33% of the frames of cam"


@pytest.mark.parametrize(
    ("stack", "ending"),
    [
        (
            f"main upload post@{LIBRARY}/site-packages/api.py recv@{LIBRARY}/socket.py",
            "in upload (pipeline.py:7), blocked in recv (socket.py:7)",
        ),
        (
            f"main detect Client.call@{FRAMELANE}/client.py _receive@{FRAMELANE}/calls.py",
            "in detect (pipeline.py:7), blocked in Client.call (client.py:7)",
        ),
        (
            "main train __next__@/src/framelane/torch/loader.py _get@/src/framelane/torch/pool.py",
            "in train (pipeline.py:7), blocked in __next__ (loader.py:7)",
        ),
        (f"main run@{LIBRARY}/asyncio/runners.py select@{LIBRARY}/selectors.py", "spent awaiting"),
        (f"main run@{LIBRARY}/asyncio/runners.py nap", "in nap (pipeline.py:7), blocked"),
        (
            f"main@{LIBRARY}/site-packages/app.py nap@{LIBRARY}/site-packages/app.py",
            "in nap (app.py:7), blocked",
        ),
    ],
    ids=["library", "client", "loader", "await", "blocking-coroutine", "installed-program"],
)
def test_time_in_a_library_is_named_by_the_programs_own_function(stack, ending):
    reader = chunk(2, taken=taken_at(*range(0, 1000, 25)), **samples(2, {stack: (0, 100)}))
    [finding] = findings(stall(0), reader)
    assert finding.endswith(f"; 100% of its time is {ending}")
