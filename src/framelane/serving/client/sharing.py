"""A client's arrays that lie in a Memory, which go to the server by reference."""

import functools
import itertools
import weakref
from typing import Any

import msgspec

from framelane._native import Channel
from framelane.lane.internal import Contents, encode_meta
from framelane.lane.values import Flattened, is_container
from framelane.memory.block import Block, block_holding
from framelane.memory.cuda.copies import StridedArray
from framelane.memory.cuda.errors import check
from framelane.memory.layout import ArraySpec, layout_of
from framelane.memory.source import GpuSource, Source, describe
from framelane.serving import wire
from framelane.serving.control_thread import ControlThread
from framelane.serving.wire import MAX_SHARED_BLOCKS, DropBlock, Envelope, Reference, ShareBlock

_RETRY_S = 0.05


class Sharing:
    """Sends each block to one server once, and tells it when the block is freed."""

    def __init__(self, control: ControlThread, channel: Channel) -> None:
        self._control = control
        self._channel = channel
        self._ids: weakref.WeakKeyDictionary[Block, int] = weakref.WeakKeyDictionary()
        self._finalizers: dict[int, weakref.finalize[[], Block]] = {}
        self._numbers = itertools.count(1)
        self._closed = False

    def pack(self, data: Any, meta: Any) -> tuple[Any, msgspec.Raw, list[Block]] | None:
        """The arrays to copy, the envelope, and the blocks to keep. None if all must be copied."""
        if isinstance(data, Contents):
            return None
        if is_container(data):
            flat = Flattened(data)
            (sources, layout), outline = flat.describe(None), flat.outline
        else:
            sources, outline = [only := describe(data, None)], None
            layout = layout_of((ArraySpec(None, only.element.name, only.shape),))
        found = [self._refer_to(source) for source in sources]
        if not any(found):
            return None
        copied = {str(i): source for i, source in enumerate(sources) if found[i] is None}
        references = tuple(pair[0] if pair else None for pair in found)
        envelope = Envelope(layout.specs, references, msgspec.Raw(encode_meta(meta)), outline)
        return (
            copied,
            msgspec.Raw(msgspec.msgpack.encode(envelope)),
            [pair[1] for pair in found if pair],
        )

    def close(self) -> None:
        self._closed = True
        while self._finalizers:
            self._finalizers.popitem()[1].detach()

    def _refer_to(self, source: Source) -> tuple[Reference, Block] | None:
        if isinstance(source, GpuSource):
            array = source.array
        elif source.array.dtype.isnative:
            view = source.array
            array = StridedArray(view.ctypes.data, view.itemsize, view.shape, view.strides)
        else:
            return None
        block = block_holding(*array.extent()) if array.nbytes else None
        if block is None or array.nbytes > block.size:  # The server expands no broadcast.
            return None
        block_id = self._ids.get(block)
        if block_id is None:
            block_id = self._control.call(functools.partial(self._share, block))
        if not block_id:
            return None
        if isinstance(source, GpuSource):  # The server's streams cannot wait for ours.
            with source.gpu as cuda:
                check(cuda.cuStreamSynchronize(source.stream.handle))
        return Reference(block_id, array.address - block.region().address, array.strides), block

    def _share(self, block: Block) -> int:
        """0 when the block's arrays must be copied."""
        if block in self._ids:
            return self._ids[block]
        # A file that can shrink would let this process crash the server.
        if block.gpu is None and not block.file.is_safe_to_map(block.offset + block.size):
            return self._ids.setdefault(block, 0)
        if self._closed or len(self._finalizers) >= MAX_SHARED_BLOCKS:
            return 0
        block_id = next(self._numbers)
        uuid = None if block.gpu is None else block.gpu.uuid
        message = ShareBlock(block_id, block.size, block.offset, uuid)
        if not wire.send(self._channel, message, [block.file.fileno()]):
            return 0
        drop = functools.partial(self._drop, block_id)
        self._finalizers[block_id] = weakref.finalize(block, lambda: self._control.post(drop))
        self._finalizers[block_id].atexit = False
        return self._ids.setdefault(block, block_id)

    def _drop(self, block_id: int) -> None:
        if self._closed or wire.send(self._channel, DropBlock(block_id)):
            self._finalizers.pop(block_id, None)
        else:
            self._control.after(_RETRY_S, functools.partial(self._drop, block_id))
