"""One client, as the server sees it: its two lanes, and the blocks that it has shared."""

import contextlib
import functools
import math
import socket
import traceback
from collections.abc import Callable
from typing import Any

from framelane._text import storable
from framelane.errors import Closed, EndOfStream, Error, PeerDied, ProtocolError, Timeout
from framelane.lane.reader import Reader
from framelane.lane.writer import Writer
from framelane.link.address import Address
from framelane.link.channel import Channel, HungUp, Tether
from framelane.link.messages import Accepted, DropBlocks, Message, ShareBlock, Stopping
from framelane.link.reactor import Reactor, log
from framelane.memory import host
from framelane.memory.block import Block
from framelane.memory.cuda.driver import gpu_by_uuid
from framelane.memory.descriptor import Descriptor
from framelane.memory.limits import naming_limits
from framelane.memory.region import Region
from framelane.server.request import Request
from framelane.server.sharing import MAX_SHARED_BLOCKS
from framelane.server.wire import FLAG, MAX_IN_FLIGHT, Failure

_MAX_TEXT = 1 << 15


class Caller:
    """Opens and ends on the link thread. Workers take its requests and send its replies."""

    def __init__(
        self,
        reactor: Reactor,
        address: Address,
        channel: Channel,
        on_end: Callable[["Caller"], None],
    ) -> None:
        self.is_gone = True  # Until it is whole.
        self.replied_ns = 0  # When it was last answered, if it has not called since.
        self.turnaround_ns = math.inf  # How soon after a reply it last called again.
        self._reactor = reactor
        self._address = address
        self._channel = channel
        self._on_end = on_end
        # A block is mapped by the first worker that needs it, which closes its descriptor.
        self._blocks: dict[int, tuple[ShareBlock, Descriptor] | Region] = {}
        with contextlib.ExitStack() as sent, contextlib.ExitStack() as on_failure:
            tethers, theirs = [], []
            for _ in range(2):
                # Made here, since whoever makes a socket could later make it block.
                with naming_limits():
                    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                theirs.append(sent.enter_context(far).fileno())
                tethers.append(
                    Tether.of(address, on_failure.enter_context(Channel(near)), self._review)
                )
            # Answered requests are held a little longer, and copy=False lets a function keep some.
            self._requests = on_failure.enter_context(
                Reader(tethers[0], depth=MAX_IN_FLIGHT, max_held=4 * MAX_IN_FLIGHT, wait=False)
            )
            self._replies = on_failure.enter_context(Writer(tethers[1]))
            if not channel.send(Accepted(), theirs):
                raise BlockingIOError
            on_failure.pop_all()
        self.inbox = self._requests._lane.inbox
        self.is_gone = False
        reactor.watch(channel.fileno(), self._hear)

    @property
    def unread(self) -> int:
        claimed = sum(connection.unread for connection in list(self._requests._lane.connections))
        return min(claimed, MAX_IN_FLIGHT)

    @property
    def pool_bytes(self) -> int:
        return self._replies._lane.pool.nbytes

    def take_requests(self) -> list[Request]:
        requests: list[Request] = []
        try:
            while self.inbox.has_frame and len(requests) < MAX_IN_FLIGHT:
                requests.append(Request(self, self._requests.read(0)))
        except (Closed, EndOfStream, PeerDied):
            self.dismiss(None)
        except Timeout:
            self.dismiss(ProtocolError("a request lies in a block that was never sent"))
        except Error as error:
            self.dismiss(error)
        if requests and self.replied_ns:
            self.turnaround_ns, self.replied_ns = requests[0].sent_ns - self.replied_ns, 0
        return requests

    def reply(self, tag: int, result: Any, failure: Failure | None = None) -> None:
        """Raises what `write` raises for a result that cannot be sent."""
        try:
            self._replies.write(result, meta=failure, timestamp_ns=tag, timeout=0)
        except Timeout:
            self.dismiss(ProtocolError(f"the client has over {MAX_IN_FLIGHT} calls in flight"))
        except Closed:
            if not self._replies._lane.closed:
                raise

    def fail(self, tag: int, error: BaseException | None) -> None:
        """None stands for a call that the server will not run, because it is stopping."""
        if error is None:
            failure = Failure("ServerStopped", "")
        else:
            summary = "".join(traceback.format_exception_only(error)).strip()
            details = "".join(traceback.format_exception(error))
            failure = Failure(
                "RemoteError", storable(summary[:_MAX_TEXT]), storable(details[-_MAX_TEXT:])
            )
        try:
            self.reply(tag | FLAG, {}, failure)
        except Error as cause:  # Hanging up is the only answer left.
            self.dismiss(cause)

    def shared_region(self, block_id: int) -> Region:
        if block_id not in self._blocks:
            self._reactor.call(self._hear)
        entry = self._blocks.get(block_id)
        if entry is None:
            raise ProtocolError("a request refers to a block that the client has not shared")
        if isinstance(entry, Region):
            return entry
        message, file = entry
        gpu = None if message.gpu_uuid is None else gpu_by_uuid(message.gpu_uuid)
        block = Block(file, message.size, gpu, offset=message.offset, writable=False, edits="fatal")
        region = block.region()
        self._reactor.call(functools.partial(self._keep_mapped, block_id, region))
        return region

    def dismiss(self, cause: Error | None) -> None:
        """From any thread."""
        self._reactor.call(functools.partial(self._dismiss, cause))

    # The rest is for the link thread only.

    def announce_stop(self) -> None:
        self._channel.send(Stopping())

    def close(self, *, failed: bool) -> None:
        if self.is_gone:
            return
        self.is_gone = True
        self._on_end(self)
        self._replies._lane.shut("the server dropped this client" if failed else None)
        self._requests.close()
        self._reactor.hang_up(self._channel)
        self._blocks.clear()

    def _dismiss(self, cause: Error | None) -> None:
        if cause is not None and not self.is_gone:
            pid = self._channel.peer.pid
            log.warning("server %s dropped client pid %d: %s", self._address, pid, str(cause))
            self._channel.refuse(ProtocolError(f"it dropped this client: {cause}"))
        self.close(failed=True)

    def _keep_mapped(self, block_id: int, region: Region) -> None:
        if block_id in self._blocks:
            self._blocks[block_id] = region

    def _review(self) -> None:
        """One of the lanes has been joined, or has broken."""
        if not self.is_gone and (self._requests._lane.ending or self._replies._lane.closed):
            ending = self._requests._lane.ending
            self._dismiss(ending if isinstance(ending, ProtocolError) else None)

    def _hear(self) -> None:
        try:
            for _ in range(2 * MAX_SHARED_BLOCKS):
                if self.is_gone or (received := self._channel.receive()) is None:
                    break
                self._handle(*received)
        except HungUp:
            self._dismiss(None)
        except Error as error:
            self._dismiss(error)

    def _handle(self, message: Message, files: list[Descriptor]) -> None:
        match message:
            case ShareBlock() if len(files) == 1 and len(self._blocks) < MAX_SHARED_BLOCKS:
                end = message.offset + message.size
                if message.gpu_uuid is None and not host.is_safe_to_map(files[0], end):
                    raise ProtocolError("the client shared a block that is short, or not sealed")
                self._blocks[message.id] = message, files[0]
            case DropBlocks():
                for block_id in message.ids:
                    self._blocks.pop(block_id, None)
            case _:
                raise ProtocolError("the client sent a message out of turn")
