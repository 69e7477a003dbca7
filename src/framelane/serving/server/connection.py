"""One client, as the server sees it: its two lanes, and the blocks that it has shared."""

import contextlib
import functools
import math
import traceback
from collections.abc import Callable
from typing import Any

from framelane._native import Channel, Descriptor, Lease, Region
from framelane._text import storable
from framelane.errors import Closed, EndOfStream, Error, PeerDied, ProtocolError, Timeout
from framelane.lane.address import Address
from framelane.lane.internal import PrivateReader, PrivateWriter
from framelane.memory.block import Block
from framelane.memory.cuda.driver import gpu_by_uuid
from framelane.serving import wire
from framelane.serving.control_thread import ControlThread, log
from framelane.serving.server.request import Request
from framelane.serving.wire import (
    FLAG,
    MAX_IN_FLIGHT,
    MAX_SHARED_BLOCKS,
    Accepted,
    DropBlock,
    Failure,
    Message,
    ShareBlock,
    Stopping,
)

_MAX_TEXT = 1 << 15


class ClientConnection:
    """Opens and ends on the control thread. Workers take its requests and send its replies."""

    def __init__(
        self,
        control: ControlThread,
        address: Address,
        channel: Channel,
        on_end: Callable[["ClientConnection"], None],
    ) -> None:
        self.is_gone = True  # Until it is whole.
        self.replied_ns = 0  # When it was last answered, if it has not called since.
        self.turnaround_ns = math.inf  # How soon after a reply it last called again.
        self._control = control
        self._address = address
        self._channel = channel
        self._on_end = on_end
        # A block is mapped by the first worker that needs it, which closes its descriptor.
        self._blocks: dict[int, tuple[ShareBlock, Descriptor] | Region] = {}
        self._regions: set[Region] = set()
        with contextlib.ExitStack() as on_failure:
            # Made here, since whoever makes a socket could later make it block.
            (requests, their_requests), (replies, their_replies) = (
                Channel.create_pair() for _ in range(2)
            )
            # Answered requests are held a little longer, and copy=False lets a function keep some.
            self.requests = on_failure.enter_context(
                PrivateReader(
                    address,
                    requests,
                    self._post_review,
                    depth=MAX_IN_FLIGHT,
                    max_held=4 * MAX_IN_FLIGHT,
                )
            )
            self._replies = on_failure.enter_context(
                PrivateWriter(address, replies, self._post_review)
            )
            if not wire.send(
                channel, Accepted(), [their_requests.fileno(), their_replies.fileno()]
            ):
                raise BlockingIOError
            on_failure.pop_all()
        self.is_gone = False
        control.watch(channel.fileno(), self._hear)

    @property
    def unread(self) -> int:
        return min(self.requests.stats().unread, MAX_IN_FLIGHT)

    @property
    def pool_bytes(self) -> int:
        return self._replies.stats().pool_bytes

    def region_of(self, lease: Lease) -> Region:
        """The same object while its block is in use, so that a back end can cache by it."""
        if (region := lease.region) not in self._regions:
            self._regions = {region, *(old for old in self._regions if not old.is_only_here)}
        return region

    def take_requests(self) -> list[Request]:
        requests: list[Request] = []
        try:
            while len(requests) < MAX_IN_FLIGHT and self.requests.is_ready():
                requests.append(Request(self, self.requests.read(0)))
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
            if not self._replies.is_closed:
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
            self._control.call(self._hear)
        entry = self._blocks.get(block_id)
        if entry is None:
            raise ProtocolError("a request refers to a block that the client has not shared")
        if isinstance(entry, Region):
            return entry
        message, file = entry
        gpu = None if message.gpu_uuid is None else gpu_by_uuid(message.gpu_uuid)
        block = Block(file, message.size, gpu, offset=message.offset, writable=False)
        region = block.region()
        self._control.call(functools.partial(self._keep_mapped, block_id, region))
        return region

    def dismiss(self, cause: Error | None) -> None:
        """From any thread."""
        self._control.call(functools.partial(self._dismiss, cause))

    def _post_review(self) -> None:
        self._control.post(self._review)

    # The rest is for the control thread only.

    def announce_stop(self) -> None:
        wire.send(self._channel, Stopping())

    def close(self, *, failed: bool) -> None:
        if self.is_gone:
            return
        self.is_gone = True
        self._on_end(self)
        self._replies.close_at_once("the server dropped this client" if failed else None)
        self.requests.close()
        self._control.hang_up(self._channel)
        self._blocks.clear()
        self._regions = set()

    def _dismiss(self, cause: Error | None) -> None:
        if cause is not None and not self.is_gone:
            pid = self._channel.pid
            log.warning("server %s dropped client pid %d: %s", self._address, pid, str(cause))
            wire.refuse(self._channel, ProtocolError(f"it dropped this client: {cause}"))
        self.close(failed=True)

    def _keep_mapped(self, block_id: int, region: Region) -> None:
        if block_id in self._blocks:
            self._blocks[block_id] = region

    def _review(self) -> None:
        """One of the lanes has been joined, or has broken."""
        if not self.is_gone and ((ending := self.requests.ending()) or self._replies.is_closed):
            self._dismiss(ending if isinstance(ending, ProtocolError) else None)

    def _hear(self) -> None:
        try:
            for _ in range(2 * MAX_SHARED_BLOCKS):
                if self.is_gone or (received := wire.receive(self._channel)) is None:
                    break
                self._handle(*received)
        except EOFError:
            self._dismiss(None)
        except Error as error:
            self._dismiss(error)

    def _handle(self, message: Message | None, files: list[Descriptor]) -> None:
        match message:
            case ShareBlock() if len(files) == 1 and len(self._blocks) < MAX_SHARED_BLOCKS:
                end = message.offset + message.size
                if message.gpu_uuid is None and not files[0].is_safe_to_map(end):
                    raise ProtocolError("the client shared a block that is short, or not sealed")
                self._blocks[message.id] = message, files[0]
            case DropBlock():
                self._blocks.pop(message.id, None)
            case _:
                raise ProtocolError("the client sent a message out of turn")
