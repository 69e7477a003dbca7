"""Writer: the publishing end of a lane. write() and loan() are in native/python/writer.cpp."""

import functools
import operator
import os
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self, SupportsIndex

import msgspec
from numpy.typing import NDArray

from framelane import _native
from framelane.errors import Closed, Error, LimitExceeded, Timeout
from framelane.lane import endings
from framelane.lane.contents import Contents
from framelane.lane.draft import Draft
from framelane.lane.frame import Frame
from framelane.lane.garbage import collect_until
from framelane.lane.kinds import publication_type
from framelane.lane.meta import encode_meta
from framelane.lane.publication import MAX_READERS
from framelane.lane.stats import WriterStats
from framelane.lane.waiting import keep_trying
from framelane.link.access import resolve_group
from framelane.link.channel import Tether
from framelane.link.vm.address import VmAddress, parse_lane_address
from framelane.memory import transfer
from framelane.memory.cuda.driver import api
from framelane.memory.cuda.errors import CudaError
from framelane.memory.device import resolve_device
from framelane.memory.dtypes import element_type
from framelane.memory.layout import Layout, Shape, as_name, layout_for
from framelane.memory.source import GpuSource, describe


class Writer(_native.WriterBase):
    """Publishes frames under `address`, a name, a socket's path, "ivshmem:..." or "fmvk:...".

    Args:
        device: where the frames lie: "cpu", "cuda" or "cuda:N".
        max_bytes: a cap on the frames in the pool. When it is full the writer waits for a slot,
            whoever holds it. It must allow two frames.
        group: the name or id of a Unix group whose members may read too.

    Leaving the `with` block by an error or a failing sys.exit gives readers PeerDied, with the
    cause. Ctrl-C is a clean end.

    Raises:
        NameInUse: a live writer has this address.
        AccessDenied: the lane folder belongs to someone else.
        DeviceError: `device` is a GPU that is missing.
    """

    def __init__(
        self,
        address: str | os.PathLike[str],
        *,
        device: str = "cpu",
        max_bytes: int | None = None,
        group: str | int | None = None,
    ) -> None:
        self._address = parse_lane_address(address)
        if max_bytes is not None and (max_bytes := operator.index(max_bytes)) < 1:
            raise ValueError(f"max_bytes must be 1 or more, or None, not {max_bytes}")
        kind = publication_type(self._address, device, group)
        gid, gpu = resolve_group(group), resolve_device(device)
        lane = self._lane = kind(self._address, gpu, max_bytes)
        endings.watch()
        try:
            label = None if isinstance(self._address, Tether) else self._address.name
            context, on_drop = (
                gpu.context if gpu else 0,
                functools.partial(endings.end_dropped, lane),
            )
            self._bind(lane.core, lane.draft_type, lane.device, context, label, on_drop)
            self._drafts_only = lane.draft_type is not Draft
            lane.open(gid)
        except BaseException:
            lane.close("it could not open")
            raise

    async def awrite(
        self,
        data: Any,
        *,
        meta: Any = None,
        timestamp_ns: SupportsIndex | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> int:
        """Like `write`, but it awaits room. When cancelled, it has published nothing."""
        return await keep_trying(
            self._lane.core,
            lambda: self.write(
                data, meta=meta, timestamp_ns=timestamp_ns, timeout=0, stream=stream
            ),
            timeout,
            self._timed_out,
        )

    async def aloan(
        self,
        shape: Shape | Mapping[str, tuple[Shape, Any]],
        dtype: Any = None,
        *,
        timeout: float | None = None,
        stream: Any = None,
        protect: bool = True,
    ) -> Draft:
        """Like `loan`, but it awaits room."""
        return await keep_trying(
            self._lane.core,
            lambda: self.loan(shape, dtype, timeout=0, stream=stream, protect=protect),
            timeout,
            self._timed_out,
        )

    def wait_for_readers(self, count: int = 1, timeout: float | None = None) -> None:
        """Wait until `count` readers are attached, so that they miss no frame.

        Raises:
            Timeout: fewer were attached in time.
            LimitExceeded: this process lacks the descriptors or memory to let them in.
        """
        if not 0 <= operator.index(count) <= MAX_READERS:
            raise ValueError(f"count must be 0 to {MAX_READERS}, not {count}")
        lane = self._lane
        attached = False

        def settled() -> bool:
            nonlocal attached
            attached = lane.has_readers(count)
            return attached or lane.shortage is not None

        in_time = lane.core.wait_until(settled, timeout)
        if not lane.core.is_open:
            raise self._ended()
        if not in_time:
            raise Timeout(
                f"lane {self._address} has {len(lane.readers())} of {count} readers after "
                f"{timeout} s. Check that they use the same name and FRAMELANE_DIR."
            )
        if not attached:
            raise LimitExceeded(f"lane {self._address} cannot let a reader in: {lane.shortage}")

    def stats(self) -> WriterStats:
        """What has been published so far, and how each reader is keeping up."""
        if self._lane.reactor.inherited:
            raise self._ended()
        return self._lane.stats()

    def close(self) -> None:
        """End the stream. Readers get the frames that are queued, and then EndOfStream."""
        self._lane.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._lane.close(endings.failure_of(error))

    def __repr__(self) -> str:
        return f"<Writer {self._address} on {self.device}{', closed' * self._lane.closed}>"

    def __reduce__(self) -> str:
        raise TypeError("a Writer cannot be pickled. Pass its address, and open it over there.")

    # The native write() and loan() call these off their fast path.

    _encode_meta = staticmethod(encode_meta)

    def _layout_for(self, shape: Any, dtype: Any) -> Layout:
        return self._lane.check(layout_for(shape, dtype))

    def _layout_like(self, array: NDArray[Any]) -> Layout | None:
        element = element_type(array.dtype)
        return layout_for(array.shape, element.name) if array.dtype.isnative else None

    def _write_any(
        self,
        data: Any,
        encoded_meta: bytes | None,
        timestamp_ns: SupportsIndex | None,
        timeout: float | None,
        stream: Any,
    ) -> int:
        is_monotonic = False
        if isinstance(data, Frame):
            if encoded_meta is None and data.meta is not None and self._lane.carries_meta:
                encoded_meta = encode_meta(data.meta)
            if timestamp_ns is None:
                timestamp_ns, is_monotonic = data.timestamp_ns, data._is_monotonic
        if isinstance(data, Contents):
            data = dict(data) if data._layout.is_dict else data._only_array()
        if isinstance(data, Mapping):
            named = {as_name(name): describe(array, stream) for name, array in data.items()}
            sources = list(named.values())
            shapes = {name: (source.shape, source.element.name) for name, source in named.items()}
            draft = self.loan(shapes, timeout=timeout, protect=False)
        else:
            sources = [describe(data, stream)]
            draft = self.loan(
                sources[0].shape, sources[0].element.name, timeout=timeout, protect=False
            )
        with draft:
            draft._copied = True
            draft.meta = None if encoded_meta is None else msgspec.Raw(encoded_meta)
            draft.timestamp_ns, draft._is_monotonic = timestamp_ns, is_monotonic
            for offset, source in zip(draft._layout.offsets, sources, strict=True):
                transfer.fill(draft._held(), offset, source)
            seq = draft.publish()
        # The others are safe already, and JAX could not donate an array that we keep.
        if kept := [s for s in sources if isinstance(s, GpuSource) and s.guard == "stream"]:
            self._lane.keep_until_copied(seq - self._skipped, kept)
        return seq

    def _grow(self, layout: Layout, for_copy: bool) -> bool:
        return self._lane.pool.grow(layout, for_copy)

    def _grow_notes(self, size: int) -> None:
        self._lane.pool.grow_notes(size)

    def _make_room(self) -> None:
        if not collect_until(lambda: self._lane.core.totals().open_drafts < _native.MAX_DRAFTS):
            raise LimitExceeded(
                f"lane {self._address} has {_native.MAX_DRAFTS} open drafts. "
                "Publish or discard some."
            )

    def _cuda_error(self, status: int) -> Error:
        return CudaError(api().CUresult(status))

    def _ended(self) -> Error:
        if self._lane.reactor.inherited:
            return Closed(
                f"the writer of lane {self._address} belongs to the process that this one forked "
                "from. Open a Writer after forking."
            )
        if self._lane.closed:
            return Closed(f"the writer of lane {self._address} is closed")
        return self._lane.failure()

    def _timed_out(self, timeout: float | None) -> Error:
        lane = self._lane
        readers, unfinished = lane.reader_stats(), lane.core.totals().unfinished
        full = [r for r in readers if r.mode == "fifo" and r.unread + unfinished >= r.depth]
        if behind := [r for r in full if r.unread]:
            cause = "; ".join(
                f'reader "{r.name}" (pid {r.pid}) has {r.unread} unread frames and has been '
                f"behind for {r.behind_s:.2f} s"
                for r in behind[:5]
            )
            cause += '. Speed it up, raise its depth, or give it mode="latest".'
        elif full or unfinished >= _native.MAX_UNFINISHED:
            cause = f"the GPU has yet to finish {unfinished} earlier frames."
        elif lane.pool.max_bytes is not None:
            holders = "".join(
                f'reader "{r.name}" (pid {r.pid}) holds {r.held} and has {r.unread} unread; '
                for r in [r for r in readers if r.held or r.unread][:5]
            )
            cause = (
                f"every slot within max_bytes={lane.pool.max_bytes} is in use. {holders}drafts "
                "and their views hold slots too. Release some, or raise max_bytes."
            )
        elif isinstance(self._address, VmAddress):
            cause = (
                "unread frames, held frames and drafts fill the region. Release some, or give the "
                "ivshmem device a larger size."
            )
        else:
            cause = "a FIFO reader was behind until just now. Try again."
        return Timeout(f"lane {self._address} had no room within {timeout} s: {cause}")
