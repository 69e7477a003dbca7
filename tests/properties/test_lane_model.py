"""A lane agrees with a simple model, whatever its writer and readers do in whatever order."""

import contextlib
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from properties.seeded import seeded
from support.arrays import pattern
from support.processes import eventually

import framelane as fl

# Some share a block, some fit in another's slot, and some need a block each.
SIZES = [0, 100, 5000, 50_000, 70_000, 100_000]
ANY = st.integers(0, 11)  # Picks from a list of up to 4 evenly.


@dataclass(eq=False)
class Member:
    """A reader, and what the model knows of it."""

    reader: fl.Reader
    fifo: bool
    depth: int
    max_held: int
    cursor: int


@dataclass(eq=False)
class Hold:
    member: Member
    seq: int
    view: np.ndarray = field(repr=False)


class LaneModel(RuleBasedStateMachine):
    def __init__(self, max_bytes):
        super().__init__()
        self.max_bytes = max_bytes
        self.writer = fl.Writer("cam", max_bytes=max_bytes)
        self.size = SIZES[-1]
        self.made = 0
        self.published = [None]  # The content of each seq.
        self.drafts = []
        self.members = []
        self.holds = []

    @property
    def head(self):
        return len(self.published) - 1

    def new_content(self):
        self.made += 1
        return pattern(self.made, (self.size,))

    def bytes_in_use(self):
        """The most that the slots can take which the writer must not touch."""
        oldest = min([m.cursor + 1 for m in self.members if m.fifo] + [max(self.head, 1)])
        held = {hold.seq for hold in self.holds if hold.member in self.members}
        return (len(held | set(range(oldest, self.head + 1))) + len(self.drafts)) * max(SIZES)

    def attempt(self, claim):
        """None when the writer has to wait, which it may do only for the reasons promised."""
        if any(m.fifo and self.head - m.cursor >= m.depth for m in self.members):
            with pytest.raises(fl.Timeout, match="unread frames"):
                claim()
            return None
        try:
            return claim()
        except fl.Timeout:
            assert self.max_bytes is not None
            assert self.bytes_in_use() + self.size > self.max_bytes
            return None

    @initialize(fifo=st.booleans())
    def begin_with_a_reader(self, fifo):
        self.join(fifo, 3, 3)

    @rule(size=st.sampled_from(SIZES))
    def resize(self, size):
        self.size = size

    @rule(count=st.integers(1, 4))
    def write(self, count):
        for _ in range(count):
            self.write_one(self.new_content())

    def write_one(self, content):
        seq = self.attempt(lambda: self.writer.write(content, meta=self.head + 1, timeout=0))
        if seq is not None:
            self.published.append(content)
            assert seq == self.head

    @precondition(lambda self: len(self.drafts) < 3)
    @rule()
    def loan(self):
        if (
            draft := self.attempt(lambda: self.writer.loan(self.size, "u1", timeout=0))
        ) is not None:
            draft.array[:] = content = self.new_content()
            self.drafts.append((draft, content))

    @precondition(lambda self: self.drafts)
    @rule(which=ANY)
    def publish(self, which):
        draft, content = self.drafts.pop(which % len(self.drafts))
        self.published.append(content)
        draft.meta = self.head
        assert draft.publish() == self.head

    @precondition(lambda self: self.drafts)
    @rule(which=ANY)
    def discard(self, which):
        self.drafts.pop(which % len(self.drafts))[0].discard()

    @precondition(lambda self: len(self.members) < 4)
    @rule(fifo=st.booleans(), depth=st.integers(1, 4), max_held=st.integers(2, 4))
    def join(self, fifo, depth, max_held):
        mode = "fifo" if fifo else "latest"
        reader = fl.Reader("cam", mode=mode, depth=depth, max_held=max_held, connect_timeout=10)
        cursor = self.head if fifo else max(self.head - 1, 0)
        self.members.append(Member(reader, fifo, depth, max_held, cursor))
        self.await_readers()

    @precondition(lambda self: self.members)
    @rule(which=ANY)
    def leave(self, which):
        self.members.pop(which % len(self.members)).reader.close()
        self.await_readers()

    def await_readers(self):
        eventually(lambda: len(self.writer.stats().readers) == len(self.members))

    @precondition(lambda self: self.members)
    @rule(which=ANY, holds=st.lists(st.booleans(), min_size=1, max_size=3))
    def read(self, which, holds):
        for hold in holds:
            self.read_one(self.members[which % len(self.members)], hold)

    def read_one(self, member, hold):
        if member.cursor == self.head:
            with pytest.raises(fl.Timeout):
                member.reader.read(0)
        elif self.held_by(member) == member.max_held:
            with pytest.raises(fl.LimitExceeded):
                member.reader.read(0)
        else:
            seq = member.cursor + 1 if member.fifo else self.head
            with member.reader.read(10) as frame:
                assert (frame.seq, frame.meta, frame.dropped) == (seq, seq, seq - member.cursor - 1)
                assert np.array_equal(frame.array, self.published[seq])
                if hold:
                    self.holds.append(Hold(member, seq, frame.array[::-1]))
            member.cursor = seq

    def held_by(self, member):
        return sum(hold.member is member for hold in self.holds)

    @precondition(lambda self: self.holds)
    @rule(which=ANY)
    def release(self, which):
        del self.holds[which % len(self.holds)]

    @invariant()
    def views_and_drafts_keep_their_content(self):
        for hold in self.holds:
            assert np.array_equal(hold.view[::-1], self.published[hold.seq])
        for draft, content in self.drafts:
            assert np.array_equal(draft.array, content)

    @invariant()
    def both_ends_count_as_the_model_does(self):
        expected = [(self.head - m.cursor, self.held_by(m)) for m in self.members]
        stats = self.writer.stats()
        assert stats.frames == self.head
        for readers in stats.readers, [member.reader.stats() for member in self.members]:
            assert [(reader.unread, reader.held) for reader in readers] == expected

    def teardown(self):
        """Closing loses no queued frame, and changes no view."""
        self.drafts.clear()
        self.writer.close()
        with contextlib.ExitStack() as stack:
            for member in self.members:
                stack.enter_context(member.reader)
            self.views_and_drafts_keep_their_content()
            self.holds.clear()
            for member in self.members:
                while member.cursor < self.head:
                    self.read_one(member, hold=False)
                with pytest.raises(fl.EndOfStream):
                    member.reader.read(10)


@pytest.mark.parametrize("frames_in_pool", [None, 2, 5])
def test_a_lane_agrees_with_its_model(frames_in_pool):
    max_bytes = frames_in_pool and frames_in_pool * max(SIZES)
    run_state_machine_as_test(
        lambda: LaneModel(max_bytes), settings=seeded(25, stateful_step_count=60)
    )
