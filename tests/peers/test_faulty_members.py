"""A member that breaks the protocol is dropped, and the rest of its share does its work."""

import pytest
from peers.faulty import CURSOR, OUTCOME_COUNT, OUTCOMES, FaultyReader, store
from peers.messages import Progress
from support.arrays import assert_same, pattern

import framelane as fl

U64 = (1 << 64) - 1
# The count, the log, and the frames that are then left of the two that it has taken.
NONSENSE = {
    "a frame that was never dealt": (1, [2 * 3], [1, 2]),
    "the largest number": (1, [U64], [1, 2]),
    "a count with no outcomes": (U64, [], [1, 2]),
    "one frame done twice": (2, [2 * 1, 2 * 1], [2]),
    "one frame done and given back": (2, [2 * 2, 2 * 2 + 1], [1]),
}


def finish(member, lane):
    """Closes the lane, and returns the seq and attempt of each frame that was left."""
    lane.writer.close()
    return [(frame.seq, frame.attempt) for frame in member]


@pytest.mark.parametrize("kind", NONSENSE)
def test_a_member_with_a_nonsense_log_is_dropped_and_another_gets_its_frames(lane, kind):
    count, outcomes, left = NONSENSE[kind]
    before = lane.writer.stats().frames
    with FaultyReader() as faulty:
        faulty.join(share=b"detect")
        lane.carry(2)
        with fl.Reader("cam", share="detect", name="other") as other:
            store(faulty.page, CURSOR, 2)
            for index, outcome in enumerate(outcomes):
                store(faulty.page, OUTCOMES + 8 * index, outcome)
            store(faulty.page, OUTCOME_COUNT, count)
            faulty.send(Progress())
            for number in left:
                with other.read(5) as frame:
                    assert (frame.seq, frame.attempt) == (before + number, 2)
                    assert_same(frame.array, pattern(frame.seq - 1, (8, 8)))
            with pytest.raises(fl.Timeout):
                other.read(0)
            lane.assert_drops(faulty, "impossible", others=["other"])
            assert len(finish(other, lane)) == 5


def test_a_member_whose_cursor_passes_what_it_was_dealt_is_dropped(lane):
    with FaultyReader() as faulty:
        faulty.join(share=b"detect")
        lane.carry(1)
        store(faulty.page, CURSOR, 2)  # The lane has had more frames than that.
        faulty.send(Progress())
        lane.assert_drops(faulty, "impossible")
    with fl.Reader("cam", share="detect") as other:
        assert finish(other, lane) == [(seq, 1) for seq in range(6, 12)]
