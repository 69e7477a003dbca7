"""A real writer with a sound reader, which no faulty reader may disturb."""

import contextlib
import logging
import os
import re

from peers.messages import (
    PROTOCOL_ERROR,
)
from support.arrays import assert_same, pattern
from support.processes import eventually

import framelane as fl


class SoundLane(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.log_lines = []
        log = logging.getLogger("framelane")
        log.addFilter(self._note)
        self.callback(log.removeFilter, self._note)
        self.writer = self.enter_context(fl.Writer("cam"))
        self.reader = self.enter_context(fl.Reader("cam", name="sound"))
        self.carry()

    def carry(self, frames=5):
        for _ in range(frames):
            image = pattern(self.writer.stats().frames, (8, 8))
            self.writer.write(image, timeout=5)
            assert_same(self.reader.read(5).array, image)

    def reader_names(self):
        return [reader.name for reader in self.writer.stats().readers]

    def assert_drops(self, faulty, reason="", others=()):
        """It is told why, the log says so once, and frames still flow."""
        refusal = faulty.await_hang_up()
        assert refusal.kind == PROTOCOL_ERROR
        assert reason in refusal.reason
        (line,) = eventually(lambda: self.log_lines)
        assert re.match(f"WARNING .*dropped .*pid {os.getpid()}", line)
        assert self.reader_names() == ["sound", *others]
        self.carry()

    def _note(self, record):
        """Keeps the text only. pytest would keep the record, and all that it refers to."""
        self.log_lines.append(f"{record.levelname} {record.getMessage()}")
        return False
