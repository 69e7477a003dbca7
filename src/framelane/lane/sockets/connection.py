"""A reader's tie to one writer: the socket, the shared pages and the blocks."""

import contextlib
import os

from framelane import _native
from framelane.errors import AccessDenied, LimitExceeded, ProtocolError
from framelane.lane.frame import Frame
from framelane.lane.tie import Tie
from framelane.link.channel import Channel, error_for
from framelane.link.messages import (
    AddBlock,
    DropBlocks,
    GotBlocks,
    Join,
    Message,
    Refusal,
    Sample,
    Welcome,
)
from framelane.link.reactor import Reactor, get_reactor
from framelane.link.tap import open_tap
from framelane.memory import host, transfer
from framelane.memory.block import Block
from framelane.memory.cuda.driver import Gpu, gpu_by_uuid
from framelane.memory.descriptor import Descriptor
from framelane.memory.device import device_name
from framelane.memory.limits import naming_limits

# A server or a client has blocks only for its calls, and must not use up the other's descriptors.
_MAX_TETHERED_BLOCKS = 2048


class Connection(Tie):
    """Messages are handled on the link thread, and blocks are mapped by the thread that reads."""

    def __init__(
        self,
        inbox: _native.Inbox,
        channel: Channel,
        join: Join,
        answer: Message,
        files: list[Descriptor],
        *,
        is_tethered: bool,
    ) -> None:
        if not isinstance(answer, Welcome) or len(files) != 3:
            raise ProtocolError("the peer did not answer as a writer does")
        control, page, bell = files
        if not (
            host.is_safe_to_map(control, _native.CONTROL_SIZE)
            and host.is_safe_to_map(page, _native.PAGE_SIZE)
        ):
            raise ProtocolError("the writer's shared memory is too small, or not sealed")
        fds = control.fileno(), page.fileno(), bell.fileno()
        is_fifo, on_host = join.mode == "fifo", answer.gpu_uuid is None
        try:
            os.set_blocking(bell.fileno(), False)
            with naming_limits(_native.CONTROL_SIZE):
                super().__init__(inbox, *fds, is_fifo, join.max_held, answer.start, on_host)
        except (OSError, ValueError) as error:
            raise ProtocolError(f"the writer's shared memory is unusable: {error}") from None
        self.channel = channel
        self.start = answer.start
        self._gpu_uuid = answer.gpu_uuid
        self._gpu: Gpu | None = None
        # A block that is mapped needs its descriptor no longer, and is None here.
        self._blocks: dict[int, tuple[AddBlock, Descriptor] | None] = {}
        self._blocks_received = 0
        self._is_tethered = is_tethered
        self._is_fifo = is_fifo

    @property
    def lost_nothing(self) -> bool:
        return self.closed_cleanly and not (self._is_fifo and self.has_frame)

    def explain_end(self) -> str:
        pid, end = self.channel.peer.pid, self.explain_failure() or "died or failed"
        return f"(pid {pid}) {end}" if pid else end

    def receive_all(self) -> bool:
        """Whether anything came. Raises HungUp at the writer's end, or an Error on a breach."""
        before, heard = self._blocks_received, False
        # Bounded, so that one chatty peer cannot keep the link thread from the others.
        for _ in range(_native.MAX_DEPTH):
            if (received := self.channel.receive()) is None:
                break
            self._handle(*received)
            heard = True
        if self._blocks_received > before:
            self.channel.send(GotBlocks(self._blocks_received))
        return heard

    def has_block(self, block_id: int) -> bool:
        return block_id in self._blocks

    def prepare(self, moves: bool, target: Gpu | None) -> None:
        """Find the writer's GPU. With `moves`, frames are wanted on `target`."""
        if self.device is None:
            self._gpu = None if self._gpu_uuid is None else gpu_by_uuid(self._gpu_uuid)
            restaged = target is not None and transfer.staging_is_forced()
            self.moves_frames = moves and (target is not self._gpu or restaged)
            self.device = device_name(self._gpu)

    def map_block(self, block_id: int) -> None:
        """After `prepare`."""
        if (unmapped := self._blocks.get(block_id)) is None:
            return
        message, file = unmapped
        gpu = None if message.on_host else self._gpu
        try:
            region = Block(file, message.size, gpu, writable=False).region()
        except (OSError, ValueError) as error:
            raise ProtocolError(f"the writer sent a block that cannot be mapped: {error}") from None
        self.add_block(block_id, region, region.address, message.size)
        if block_id in self._blocks:
            self._blocks[block_id] = None

    def deliver(self, frame: Frame, target: Gpu | None) -> Frame:
        return frame._moved_to(target)

    def let_go(self, reactor: Reactor) -> None:
        """Frames that are held keep their blocks."""
        self.detach()  # Before the socket is closed.
        self._blocks.clear()
        reactor.hang_up(self.channel)

    def _handle(self, message: Message, files: list[Descriptor]) -> None:
        match message:
            case AddBlock() if len(files) == 1 and message.id not in self._blocks:
                if self._is_tethered and len(self._blocks) >= _MAX_TETHERED_BLOCKS:
                    raise ProtocolError("the writer sent more blocks than its calls can need")
                if message.on_host and not host.is_safe_to_map(files[0], message.size):
                    raise ProtocolError("the writer sent a block that is too small, or not sealed")
                if not message.on_host and self._gpu_uuid is None:
                    raise ProtocolError("the writer sent GPU memory on a host lane")
                self._blocks[message.id] = message, files[0]
                self._blocks_received += 1
            case DropBlocks():
                for block_id in message.ids:
                    self._blocks.pop(block_id, None)
                    self.drop_block(block_id)
            case Sample() if not self._is_tethered:
                with contextlib.suppress(AccessDenied, LimitExceeded):  # No reason to stop reading.
                    open_tap(get_reactor(), self.channel, message, files)
            case Refusal():
                raise error_for(message)
            case _:
                raise ProtocolError("the writer sent a message out of turn")
