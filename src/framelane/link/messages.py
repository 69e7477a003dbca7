"""What goes over a socket. Frames and calls never do."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from framelane import _native

MAX_REASON_LENGTH = 500

BlockId = Annotated[int, Meta(ge=1, lt=1 << 32)]
Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Size = Annotated[int, Meta(ge=1, le=1 << 62)]
GpuUuid = Annotated[str, Meta(pattern=r"\AGPU-[0-9a-f-]{36}\Z")]


class _Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Join(_Message, frozen=True):
    """A reader's first message, with the epoll that it sleeps on."""

    name: Annotated[str, Meta(min_length=1, max_length=64)]
    pid: Count
    mode: Literal["fifo", "latest"]
    depth: Annotated[int, Meta(ge=1, le=_native.MAX_DEPTH)]
    max_held: Annotated[int, Meta(ge=2, le=_native.MAX_HELD)]
    latency_us: Count


class Welcome(_Message, frozen=True):
    """The answer to Join, with the control block, the reader's page and the writer's bell."""

    start: Count
    gpu_uuid: GpuUuid | None


class Refusal(_Message, frozen=True):
    error: Literal["AccessDenied", "LimitExceeded", "ProtocolError"]
    reason: Annotated[str, Meta(max_length=MAX_REASON_LENGTH)]


class AddBlock(_Message, frozen=True):
    """Comes with the block's descriptor."""

    id: BlockId
    size: Size
    on_host: bool


class DropBlocks(_Message, frozen=True):
    ids: list[BlockId]


class GotBlocks(_Message, frozen=True):
    total: Count


class Inquiry(_Message, frozen=True):
    """Asks for a Status in place of joining."""


class Status(_Message, frozen=True):
    stats: msgspec.Raw


class ServerStatus(_Message, frozen=True):
    """A server's answer to Inquiry."""

    stats: msgspec.Raw


class Sample(_Message, frozen=True):
    """A profiler's Inquiry, with a socket for the samples. A writer passes it on to its readers."""

    interval_us: float | None
    gpu: bool = False


class Connect(_Message, frozen=True):
    """A client's first message."""


class Accepted(_Message, frozen=True):
    """The answer to Connect, with a socket for the lane of requests and one for that of replies."""


class ShareBlock(_Message, frozen=True):
    """Comes with the descriptor of a client's Memory."""

    id: BlockId
    size: Size
    offset: Count
    gpu_uuid: GpuUuid | None


class Stopping(_Message, frozen=True):
    """The server takes no more calls. It still answers those that are running."""


_OnLanes = Join | Welcome | AddBlock | GotBlocks | Inquiry | Status
_OnServers = Connect | Accepted | ServerStatus | ShareBlock | Stopping
Message = _OnLanes | _OnServers | Refusal | DropBlocks | Sample
