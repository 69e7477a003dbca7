"""The real headers and core under sanitizers and forced interleavings, and mutants of them."""

import pytest
from toolchain import BASE, DEADLINE_S, LANE, SANITIZERS, THREAD, Mutation, Program

pytestmark = pytest.mark.timeout(3 * DEADLINE_S)  # A fixture compiles several units.

SLOTS = "protocol/slots.h"
WRITER = "lane/writer.cpp"
WRITER_STATE = "lane/writer_state.cpp"

READ_MARKS = "reader->watch.for_each_mark([&](uint64_t seq) { marks_.push_back(seq); });\n"
READ_CURSOR = """if (reader->member || !refresh(*reader)) continue;
    below = std::min(below, reader->watch.oldest_wanted(head));
    """
MISSING_STEPS = {
    "horizon check": (Mutation(SLOTS, "!reclaimed && ", ""), "overwritten frame"),
    "lap check": (Mutation(SLOTS, "!lapped && ", ""), "torn record"),
    "cursor before marks": (
        Mutation(WRITER, READ_CURSOR + READ_MARKS, READ_MARKS + READ_CURSOR),
        "overwritten frame",
    ),
    "retiring": (Mutation(WRITER_STATE, "retire_marked(*reader);", ""), "overwritten frame"),
}


def relaxing(access):
    return Mutation(
        SLOTS, access, access.replace("release", "relaxed").replace("acquire", "relaxed")
    )


MISSING_ORDERINGS = {
    "entry release": relaxing("store_release(entry[0]"),
    "entry acquire": relaxing("load_acquire(control_->ring"),
    "head release": relaxing("store_release(control_->head"),
    "head acquire": relaxing("load_acquire(control_->head"),
    "unmark release": relaxing("store_release(page_->marks[mark], 0"),
    "mark acquire": relaxing("load_acquire(page_->marks"),
}


@pytest.fixture(scope="module", params=SANITIZERS)
def stress(request, tmp_path_factory):
    sources, link_flags = ["stress.cpp"], ["-Wl,--allow-multiple-definition"]
    if request.param == "thread":
        sources.append("one_mapping.cpp")
        link_flags.append("-Wl,--wrap=mmap,--wrap=munmap")
    return Program(tmp_path_factory, [sources, BASE, LANE], SANITIZERS[request.param], link_flags)


@pytest.fixture(scope="module")
def preemption(tmp_path_factory):
    # First, so that the linker takes the intercepted copy of each inline function.
    return Program(tmp_path_factory, [["preemption.h", *LANE, "preemption.cpp"], BASE], ["-O0"])


@pytest.fixture(scope="module")
def handover(tmp_path_factory):
    return Program(tmp_path_factory, [["handover.cpp"]], THREAD)


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["growing", "capped"])
def test_frames_stay_whole_while_readers_come_go_and_scribble(stress, pool):
    stress.check(pool)


@pytest.mark.slow
def test_publishing_wakes_a_thread_that_waits_for_a_slot(stress):
    stress.check("drafts")


@pytest.mark.slow
def test_frames_stay_whole_wherever_a_side_is_preempted(preemption):
    preemption.check()


@pytest.mark.slow
@pytest.mark.parametrize("step", MISSING_STEPS)
def test_preemption_exposes_a_missing_step(preemption, step, tmp_path):
    mutation, symptom = MISSING_STEPS[step]
    assert f"FAILED: {symptom}" in preemption.run_mutated(mutation, tmp_path).stdout


def test_a_slot_changes_hands_without_a_race(handover):
    handover.check()


@pytest.mark.parametrize("ordering", MISSING_ORDERINGS)
def test_thread_sanitizer_exposes_a_missing_ordering(handover, ordering, tmp_path):
    result = handover.run_mutated(MISSING_ORDERINGS[ordering], tmp_path)
    assert "ThreadSanitizer: data race" in result.stdout
