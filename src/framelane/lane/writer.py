"""Writer: the publishing end of a lane. write() and loan() are in native/python."""

import functools
import operator
import os
import weakref
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self, SupportsIndex

import msgspec
import numpy as np

from framelane import _native
from framelane.lane import endings, generators
from framelane.lane.address import Address, encode_text, parse_address, program_name, resolve_group
from framelane.lane.fmvk import FmvkDraft, FmvkOutput
from framelane.lane.frame import Contents, Draft, Frame
from framelane.lane.meta import encode_meta
from framelane.lane.stats import WriterStats, writer_stats
from framelane.lane.values import Flattened, is_container, join_notes
from framelane.lane.waiting import keep_trying
from framelane.memory import transfer
from framelane.memory.device import ordinal_of, resolve_device
from framelane.memory.layout import Layout, Shape, layout_for
from framelane.memory.source import GpuSource, describe, for_native_copy


@_native.specialize
class Writer(_native.WriterBase):
    """Publishes frames under `address`, a name, a socket's path, "ivshmem:..." or "fmvk:...".

    Args:
        device: where the frames lie: "cpu", "cuda" or "cuda:N".
        max_bytes: a cap on the frames in the pool. When it is full the writer waits for a slot,
            whoever holds it. It must allow two frames.
        group: the name or id of a Unix group whose members may read too.
        connect: whether to send to the reader that has `collect` at `address`, whichever starts
            first. While there is none, writing waits.
        name: with `connect`, that reader's `frame.writer`. By default, the program's name and pid.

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
        connect: bool = False,
        name: str | None = None,
    ) -> None:
        place = parse_address(address)
        if name is not None and not connect:
            raise ValueError("only a writer with connect=True has a name beside its address")
        sender = None
        if connect:
            _native.require_socket(place)
            name = f"{program_name()[:50]}-{os.getpid()}" if name is None else name
            sender = encode_text(name, "a writer's name")
        if max_bytes is not None and (max_bytes := operator.index(max_bytes)) < 1:
            raise ValueError(f"max_bytes must be 1 or more, or None, not {max_bytes}")
        cap = min(max_bytes or 0, 1 << 62)
        if place.kind != "socket":
            _native.require_options_for_region(place, device != "cpu", group is not None)
        gid, ordinal = resolve_group(group), ordinal_of(resolve_device(device))
        endings.watch()
        if place.kind == "fmvk":
            output = FmvkOutput(place)
            self._adopt(place, output.open_core(cap), output)
        else:
            self._adopt(place, _native.WriterCore.open(place, ordinal, cap, gid, sender), name=name)

    def _adopt(
        self,
        address: Address,
        core: _native.WriterCore,
        fmvk: FmvkOutput | None = None,
        name: str | None = None,
    ) -> None:
        label = None if core.is_private else (address.name, name or "")
        self._bind(core, FmvkDraft if fmvk else Draft, label, endings.end_dropped)
        self._address = address
        self._fmvk = fmvk
        self._drafts_only = fmvk is not None
        self._watch: generators.Watch | None = None
        self._sources: dict[int, object] = {}  # GPU arrays that queued copies read, by seq.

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
            self._core,
            lambda: self.write(
                data, meta=meta, timestamp_ns=timestamp_ns, timeout=0, stream=stream
            ),
            timeout,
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
            self._core,
            lambda: self.loan(shape, dtype, timeout=0, stream=stream, protect=protect),
            timeout,
        )

    def wait_for_readers(self, count: int = 1, timeout: float | None = None) -> None:
        """Wait until `count` readers are attached, so that they miss no frame.

        Raises:
            Timeout: fewer were attached in time.
            LimitExceeded: this process lacks the descriptors or memory to let them in.
        """
        if not 0 <= operator.index(count) <= _native.MAX_READERS:
            raise ValueError(f"count must be 0 to {_native.MAX_READERS}, not {count}")
        # The readers of FMVK leave no trace, so there is nothing to wait for.
        self._core.wait_for_readers(0 if self._fmvk else count, timeout)

    def stats(self) -> WriterStats:
        """What has been published so far, and how each reader is keeping up."""
        return writer_stats(self._core.status())

    def close(self) -> None:
        """End the stream. Readers get the frames that are queued, and then EndOfStream."""
        self._close(None)

    def __enter__(self) -> Self:
        self._watch = generators.Watch(self)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._has_left_with = True  # First, since at exit even the builtins may be gone.
        if not self._core.is_closed and generators.is_interruption(error):
            watch = self._watch or generators.Watch(self)  # A subclass may have its own __enter__.
            endings.end_interrupted(self._core, watch.cause(error))
        self._close(endings.failure_of(error))

    def __repr__(self) -> str:
        return f"<Writer {self._address} on {self.device}{', closed' * self._core.is_closed}>"

    def __reduce__(self) -> str:
        raise TypeError("a Writer cannot be pickled. Pass its address, and open it over there.")

    def _close(self, failure: str | None) -> None:
        """Readers get the frames that the GPU is still finishing, then the end or `failure`."""
        try:
            self._core.wait_for_gpu(None)
        finally:
            self._core.close(failure)
        self._sources.clear()
        if self._watch is not None:
            self._watch.stop()
        _native.flush_log()

    def _keep_until_copied(self, seq: int, sources: object) -> None:
        if not self._sources:
            _native.call_later(1, functools.partial(_drop_sources_later, weakref.ref(self)))
        self._sources[seq] = sources
        self._drop_copied_sources(keep=seq)

    def _drop_copied_sources(self, keep: int = 0) -> None:
        committed = self._core.committed
        for seq in list(self._sources):
            if seq <= committed and seq != keep:
                self._sources.pop(seq, None)

    # The native write() and loan() call these off their fast path.

    _encode_meta = staticmethod(encode_meta)

    def _layout_for(self, shape: Any, dtype: Any) -> Layout:
        layout = shape if isinstance(shape, Layout) else layout_for(shape, dtype)
        return self._fmvk.check(layout) if self._fmvk else layout

    def _write_any(
        self,
        data: Any,
        encoded_meta: bytes | None,
        timestamp_ns: SupportsIndex | None,
        timeout: float | None,
        stream: Any,
    ) -> int:
        notes = encoded_meta
        if self.device == "cpu" and (capsule := for_native_copy(data)) is not data:
            seq = self._write_dense([capsule], None, False, notes, timestamp_ns, timeout)
            if seq:
                return seq
        is_monotonic = False
        if isinstance(data, Frame):
            if notes is None and data.meta is not None and not self._fmvk:
                notes = encode_meta(data.meta)
            if timestamp_ns is None:
                timestamp_ns, is_monotonic = data.timestamp_ns, data._is_monotonic
            data = data.value
        elif isinstance(data, Contents):
            data = dict(data) if data._layout.is_dict else data._only_array()
        if type(data) is not np.ndarray and is_container(data):
            flat = Flattened(data)
            notes, is_nested = join_notes(flat.outline, notes), flat.outline is not None
            # The native copy cannot say that a given timestamp is on our clock.
            if self.device == "cpu" and not is_monotonic:
                arrays = [a if type(a) is np.ndarray else for_native_copy(a) for a in flat.arrays]
                seq = self._write_dense(arrays, flat.names, is_nested, notes, timestamp_ns, timeout)
                if seq:
                    return seq
            sources, layout = flat.describe(stream)
            draft = self.loan(layout, timeout=timeout, protect=False)
        else:
            sources = [only := describe(data, stream)]
            draft = self.loan(only.shape, only.element.name, timeout=timeout, protect=False)
        with draft:
            draft._copied = True
            draft.meta = None if notes is None else msgspec.Raw(notes)
            draft.timestamp_ns, draft._is_monotonic = timestamp_ns, is_monotonic
            for offset, source in zip(draft._layout.offsets, sources, strict=True):
                transfer.fill(draft._held(), offset, source)
            seq = draft.publish()
        # The others are safe already, and JAX could not donate an array that we keep.
        if kept := [s for s in sources if isinstance(s, GpuSource) and s.guard == "stream"]:
            self._keep_until_copied(seq - self._skipped, kept)
        return seq


def _drop_sources_later(reference: weakref.ref[Writer]) -> None:
    """For a writer that has fallen idle."""
    if (writer := reference()) is not None:
        writer._drop_copied_sources()
        if writer._sources and writer._core.is_open:
            _native.call_later(1, functools.partial(_drop_sources_later, reference))
