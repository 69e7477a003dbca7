"""A reader's tie to one writer. `sockets` and `vm` each have a kind."""

from abc import abstractmethod

from framelane import _native
from framelane._text import printable
from framelane.lane.frame import Frame
from framelane.link.reactor import Reactor
from framelane.memory.cuda.driver import Gpu


class Tie(_native.Attachment):
    """What a Reader asks of its writer, with or without a socket."""

    start: int  # The seq before the first frame.

    @property
    def is_live(self) -> bool:
        return not self.has_ended

    @property
    def dropped(self) -> int:
        return self.cursor - self.start - self.received + self.skipped_since

    @property
    def unread(self) -> int:
        return max(self.head - self.cursor, 0)

    @property
    def lag_ns(self) -> int:
        return self.behind_ns

    def explain_failure(self) -> str | None:
        """For `explain_end`, where the writer has left a cause."""
        cause = printable(self.cause.decode(errors="replace")).rstrip(".")
        return f"failed: {cause}" if cause else None

    @property
    @abstractmethod
    def lost_nothing(self) -> bool:
        """Whether the writer closed, and this reader got all that it was due."""

    @abstractmethod
    def explain_end(self) -> str:
        """What the writer did, to follow its name in a sentence."""

    @abstractmethod
    def has_block(self, block_id: int) -> bool: ...

    @abstractmethod
    def prepare(self, moves: bool, target: Gpu | None) -> None: ...

    @abstractmethod
    def map_block(self, block_id: int) -> None: ...

    @abstractmethod
    def deliver(self, frame: Frame, target: Gpu | None) -> Frame:
        """What read() returns in place of `frame`, once `moves_frames` is set."""

    @abstractmethod
    def let_go(self, reactor: Reactor) -> None: ...
