"""Every interleaving of the protocol within small bounds, and proof that each step is needed."""

import re
import shutil

import pytest
from support.commands import need
from toolchain import HERE, succeed

MODELS = {
    "fifo": ("slots.pml", "FRAMES=3 RING=2 POOL=3 MARKS=2 DEPTH=2"),
    "fifo, two slots": ("slots.pml", "FRAMES=4 RING=2 POOL=2 MARKS=2 DEPTH=1"),
    "latest, two slots": ("slots.pml", "FRAMES=3 RING=3 POOL=2 MARKS=2 DEPTH=0"),
    "latest, lapped": ("slots.pml", "FRAMES=3 RING=2 POOL=3 MARKS=1 DEPTH=0"),
    "recent": ("slots.pml", "FRAMES=4 RING=4 POOL=3 MARKS=1 DEPTH=0 WINDOW=2"),
    "share, failing": ("shares.pml", "FRAMES=1 POOL=1 DEPTH=1 GIVE_BACKS=3 DEATHS=2"),
    "share, idle writer": ("shares.pml", "FRAMES=2 POOL=2 DEPTH=1 GIVE_BACKS=0 DEATHS=1"),
    "share, one slot": ("shares.pml", "FRAMES=2 POOL=1 DEPTH=1 GIVE_BACKS=1 DEATHS=1"),
    "share, closing": ("shares.pml", "FRAMES=1 POOL=1 DEPTH=1 GIVE_BACKS=1 DEATHS=2 CLOSING"),
    "share, closing with work": (
        "shares.pml",
        "FRAMES=2 POOL=2 DEPTH=1 GIVE_BACKS=0 DEATHS=1 CLOSING",
    ),
    "sleep": ("wakeups.pml", "FRAMES=4 DEPTH=2"),
    "sleep, two threads": ("wakeups.pml", "FRAMES=2 DEPTH=1 GUEST"),
    "seat, evicted": ("seats.pml", "WRITERS=1 GRANTS=2 TOKENS=2 FRAMES=3 FIFO=1"),
    "seat, evicted, latest": ("seats.pml", "WRITERS=1 GRANTS=2 TOKENS=2 FRAMES=3 FIFO=0"),
    "seat, taken over": ("seats.pml", "WRITERS=2 GRANTS=2 TOKENS=1 FRAMES=3 FIFO=1"),
    "seat, taken over, latest": ("seats.pml", "WRITERS=2 GRANTS=2 TOKENS=1 FRAMES=3 FIFO=0"),
    "seat, contested": ("seats.pml", "WRITERS=1 GRANTS=2 TOKENS=2 FRAMES=2 FIFO=1 WITH_RIVAL"),
    "seat, late grant": (
        "seats.pml",
        "WRITERS=1 GRANTS=1 TOKENS=1 FRAMES=3 FIFO=0 WITH_LATE_GRANT",
    ),
}

STUCK = "invalid end state"
MISSING_STEPS = [
    ("latest, two slots", "NO_HORIZON_CHECK", "overwritten"),
    ("latest, two slots", "NO_HORIZON_FENCE", "overwritten"),
    ("latest, two slots", "NO_MARK_FENCE", "overwritten"),
    ("latest, two slots", "NO_HEAD_RELEASE", "torn_record|unfinished"),
    ("latest, lapped", "NO_LAP_CHECK", "torn_record"),
    ("latest, lapped", "NO_LAP_MARGIN", "torn_record"),
    ("latest, lapped", "NO_COMMIT_FENCE", "torn_record"),
    ("fifo", "NO_CURSOR_BEFORE_MARKS", "overwritten"),
    ("fifo", "NO_CURSOR_RELEASE", "overwritten"),
    ("fifo", "NO_ENTRY_RELEASE", "torn_record|unfinished"),
    ("fifo", "NO_RETIRING", "overwritten"),
    ("fifo", "NO_END_BEFORE_QUEUE", "missed_frame"),
    ("fifo", "NO_REMOVAL", STUCK),
    ("recent", "NO_KEEPING_THE_WINDOW", "overwritten"),
    ("recent", "NO_HORIZON_CHECK", "overwritten"),
    ("recent", "NO_EXACT_HORIZON", "overwritten"),
    ("share, failing", "NO_ATTEMPT_LIMIT", "wrong_attempt"),
    ("share, failing", "NO_LAST_CURSOR", "wrong_attempt"),
    ("share, failing", "NO_LAST_OUTCOMES", "done_twice|wrong_attempt"),
    ("share, failing", "NO_DEALING_AGAIN", "lost"),
    ("share, failing", "NO_LOG_RELEASE", "nonsense_log"),
    ("share, failing", "NO_REPORT_OF_GIVING_BACK", "stuck"),
    ("share, idle writer", "NO_ASKING_FOR_REPORTS", "stuck"),
    ("share, idle writer", "NO_LOOK_AFTER_ASKING", "stuck"),
    ("share, one slot", "NO_MARK_CHECK", "overwritten"),
    ("share, one slot", "NO_RETIRING", "overwritten"),
    ("share, closing", "NO_REPORT_FENCE", "stuck"),
    ("share, closing", "NO_REPORTS_AFTER_CLOSING", "stuck"),
    ("share, closing", "NO_STAYING_FOR_OTHERS", "lost"),
    ("sleep", "NO_ARM_FENCE", STUCK),
    ("sleep", "NO_COMMIT_FENCE", STUCK),
    ("sleep", "NO_ADVANCE_FENCE", STUCK),
    ("sleep", "NO_CHECK_AFTER_ARM", STUCK),
    ("sleep", "NO_NEW_NAP_NUMBER", STUCK),
    ("sleep", "NO_NUDGE_RING", STUCK),
    ("sleep, two threads", "NO_PASSING_ON", STUCK),
    ("seat, contested", "NO_COMPARE_AND_SWAP", "shared_seat"),
    ("seat, evicted", "NO_REQUEST_RELEASE", "overwritten"),
    ("seat, evicted", "NO_REQUEST_CHECK", "overwritten"),
    ("seat, evicted", "NO_GRANT_RELEASE", "other_writer"),
    ("seat, evicted", "NO_TOKEN_CHECK", "wrong_grant"),
    ("seat, late grant", "NO_FIELD_CHECK", "wrong_grant"),
    ("seat, late grant", "NO_OWNER_CHECK", "other_writer"),
    ("seat, evicted", "NO_NEW_NUMBER", "uncleared_page|overwritten"),
    ("seat, evicted", "NO_CLEARING", "uncleared_page"),
    ("seat, evicted", "NO_READY_RELEASE", "uncleared_page"),
    ("seat, evicted", "NO_READY_CHECK", "uncleared_page"),
    ("seat, evicted", "NO_VALIDATION", "overwritten"),
    ("seat, evicted", "NO_VALIDATION_FENCE", "overwritten"),
    ("seat, evicted", "NO_EVICTION_REVOKE", "overwritten"),
    ("seat, evicted", "NO_EVICTION_FENCE", "overwritten"),
    ("seat, taken over", "NO_TAKEOVER_REVOKE", "other_writer"),
    ("seat, taken over", "NO_TAKEOVER_FENCE", "other_writer"),
    ("seat, taken over", "NO_CONTROL_RESET", "other_writer"),
]


def search(folder, model, *switches):
    """Return the verifier's report."""
    need("spin", "gcc")
    file, bounds = MODELS[model]
    for source in HERE.glob("*.pml"):
        shutil.copy(source, folder)
    succeed(["spin", *(f"-D{name}" for name in [*bounds.split(), *switches]), "-a", file], folder)
    # Partial order reduction is unsound with `provided`.
    succeed(["gcc", "-w", "-DSAFETY", "-DNOREDUCE", "-DMEMLIM=1024", "pan.c", "-o", "pan"], folder)
    # With -b, reaching the depth limit is an error.
    return succeed(["./pan", "-b", "-n", "-m10000", "-w21"], folder)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_no_interleaving_or_death_breaks_the_protocol(model, tmp_path):
    report = search(tmp_path, model)
    assert "errors: 0" in report, report
    assert "Full statespace search" in report, report
    assert not re.search("not completed|too small|out of memory|MEMLIM", report), report
    assert int(re.search(r"(\d+) states, stored", report)[1]) > 10_000, report


@pytest.mark.slow
@pytest.mark.parametrize(("model", "switch", "violation"), MISSING_STEPS)
def test_the_search_exposes_a_missing_step(model, switch, violation, tmp_path):
    report = search(tmp_path, model, switch)
    assert re.search(f"^pan:1: .*({violation})", report, re.MULTILINE), report


@pytest.mark.slow
@pytest.mark.parametrize("model", [model for model in MODELS if model.startswith("seat")])
def test_the_search_reaches_the_last_frame_under_the_last_grant(model, tmp_path):
    report = search(tmp_path, model, "SHOW_A_READ")
    assert re.search("^pan:1: .*was_read", report, re.MULTILINE), report


@pytest.mark.slow
def test_the_search_reaches_a_frame_that_is_given_up(tmp_path):
    report = search(tmp_path, "share, failing", "SHOW_GIVING_UP")
    assert re.search("^pan:1: .*was_given_up", report, re.MULTILINE), report
