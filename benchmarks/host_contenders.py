"""framelane and its peers on the host, each used in its fastest way."""

import ctypes
import mmap
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import framelane as fl
from benchmarks.harness import FORK, STOP, Contender

# "hand-off" stores and checks 8 bytes of a loaned frame. "write" sends an existing array.
# "read all" also has the receiver read every byte.
Work = Literal["hand-off", "write", "read all"]
BURST = 256


class HostContender(Contender):
    def __init__(self, size: int, work: Work) -> None:
        self.size = size
        self.shape = (size // 8,)
        self.copies = work != "hand-off"
        self.reads_all = work == "read all"

    def open(self, side: int) -> None:
        self.side = side
        # All are negative, so that the largest element is the number that was sent.
        self.source: NDArray[np.int64] = -np.random.default_rng(side).integers(1, 2**62, self.shape)


class Lane(HostContender):
    def __init__(self, size: int, work: Work, **reader_options: Any) -> None:
        super().__init__(size, work)
        self.reader_options = reader_options

    def open(self, side: int) -> None:
        super().open(side)
        self.writer = fl.Writer(f"from {side}")
        self.reader = fl.Reader(f"from {1 - side}", **self.reader_options)
        self.writer.wait_for_readers()

    def send(self, value: int) -> None:
        if self.copies:
            self.source[0] = value
            self.writer.write(self.source)
        else:
            draft = self.writer.loan(self.shape, "int64")
            draft.array[0] = value
            draft.publish()

    def receive(self) -> int:
        array = self.reader.read().array
        return array.max() if self.reads_all else array[0]


class LaneToItself(Lane):
    """A floor: the same calls in one thread, where no cache line has to change cores."""

    def lead(self, seconds: float) -> list[float]:
        self.writer, self.reader = fl.Writer("own"), fl.Reader("own")
        return [2 * half for half in super().lead(seconds)]

    def follow(self) -> None:
        """It has no part."""


class Iceoryx2(HostContender):
    """Tuned: a fixed-size payload, raw pointers, and NumPy views cached by address."""

    def __init__(self, size: int, work: Work, *, events: bool, depth: int = 2) -> None:
        super().__init__(size, work)
        self.depth = depth
        self.events = events
        self.prefix = f"framelane_bench_{os.getpid()}_"

    def open(self, side: int) -> None:
        import iceoryx2

        super().open(side)
        iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
        config = iceoryx2.config.default()
        config.global_cfg.root_path = iceoryx2.Path.new(os.environ["FRAMELANE_DIR"])
        config.global_cfg.prefix = iceoryx2.FileName.new(self.prefix)
        self.node = iceoryx2.NodeBuilder.new().config(config).create(iceoryx2.ServiceType.Ipc)
        fields = [("words", ctypes.c_int64 * self.shape[0])]
        payload = type("Payload", (ctypes.Structure,), {"_fields_": fields})

        def service(sender: int) -> Any:
            return self.node.service_builder(iceoryx2.ServiceName.new(f"from{sender}"))

        def topic(sender: int) -> Any:
            builder = (
                service(sender).publish_subscribe(payload).subscriber_max_buffer_size(self.depth)
            )
            return builder.max_publishers(1).max_subscribers(1).open_or_create()

        self.publisher = topic(side).publisher_builder().create()
        self.subscriber = topic(1 - side).subscriber_builder().create()
        if self.events:
            self.notifier = service(side).event().open_or_create().notifier_builder().create()
            self.listener = service(1 - side).event().open_or_create().listener_builder().create()
        self.views: dict[int, NDArray[np.int64]] = {}

    def new_view(self, address: int) -> NDArray[np.int64]:
        self.views[address] = np.frombuffer(
            (ctypes.c_char * self.size).from_address(address), np.int64
        )
        return self.views[address]

    def send(self, value: int) -> None:
        sample = self.publisher.loan_uninit()
        array = self.views.get(sample.payload_ptr)
        if array is None:
            array = self.new_view(sample.payload_ptr)
        if self.copies:
            np.copyto(array, self.source)
        array[0] = value
        sample.assume_init().send()
        if self.events:
            self.notifier.notify()

    def receive(self) -> int:
        while (sample := self.subscriber.receive()) is None:
            if self.events:
                self.listener.blocking_wait()
        array = self.views.get(sample.payload_ptr)
        if array is None:
            array = self.new_view(sample.payload_ptr)
        return array.max() if self.reads_all else array[0]

    def close(self) -> None:
        self.publisher = self.subscriber = self.notifier = self.listener = self.node = None
        for leftover in Path("/dev/shm").glob(f"{self.prefix}*"):
            leftover.unlink(missing_ok=True)


class SharedWords(Contender):
    """A floor: a value and then a flag, stored in shared memory that Python polls."""

    def __init__(self) -> None:
        self.page = mmap.mmap(-1, mmap.PAGESIZE)

    def open(self, side: int) -> None:
        flags, values = memoryview(self.page).cast("q"), np.frombuffer(self.page, np.int64)
        self.own_flag, self.other_flag = flags[32 * side :], flags[32 * (1 - side) :]
        self.own, self.other = values[32 * side + 16 :], values[32 * (1 - side) + 16 :]
        self.sent = self.seen = 0

    def send(self, value: int) -> None:
        self.own[0] = value
        self.own_flag[0] = self.sent = self.sent + 1

    def receive(self) -> int:
        flag, seen = self.other_flag, self.seen
        while flag[0] == seen:
            pass
        self.seen = seen + 1
        return self.other[0]


class SharedWordsInNewViews(SharedWords):
    """A floor for any library that knows when a frame's views die: each side makes a new one."""

    def send(self, value: int) -> None:
        self.own.view()[0] = value
        self.own_flag[0] = self.sent = self.sent + 1

    def receive(self) -> int:
        flag, seen = self.other_flag, self.seen
        while flag[0] == seen:
            pass
        self.seen = seen + 1
        return self.other.view()[0]


class Futex(Contender):
    """A floor: one shared word and a futex, with no frame at all."""

    CALL = {"x86_64": 202, "aarch64": 98}[platform.machine()]
    WAIT, WAKE = 0, 1

    def __init__(self) -> None:
        self.page = mmap.mmap(-1, mmap.PAGESIZE)

    def open(self, side: int) -> None:
        self.own, self.other = (
            ctypes.c_int32.from_buffer(self.page, 128 * index) for index in (side, 1 - side)
        )
        self.own_address, self.other_address = ctypes.byref(self.own), ctypes.byref(self.other)
        self.last = 0
        self.syscall = ctypes.CDLL(None).syscall

    def send(self, value: int) -> None:
        self.own.value = value
        self.syscall(self.CALL, self.own_address, self.WAKE, 1)

    def receive(self) -> int:
        while self.other.value == self.last:
            self.syscall(self.CALL, self.other_address, self.WAIT, self.last, None)
        self.last = self.other.value
        return self.last


class Queue(HostContender):
    def __init__(self, size: int, work: Work) -> None:
        super().__init__(size, work)
        self.queues = FORK.Queue(), FORK.Queue()

    def send(self, value: int) -> None:
        self.source[0] = value  # The echo proves that the last put() is done with it.
        self.queues[self.side].put(self.source)

    def receive(self) -> int:
        array = self.queues[1 - self.side].get()
        return array.max() if self.reads_all else array[0]


class RoundTrips(HostContender):
    """A time is a whole round trip."""

    def lead(self, seconds: float) -> list[float]:
        return [2 * one_way for one_way in super().lead(seconds)]


class ServerCalls(RoundTrips):
    def open(self, side: int) -> None:
        super().open(side)
        self.end: Any = fl.Server("echo", lambda array: array) if side else fl.Client("echo")

    def send(self, value: int) -> None:
        self.source[0] = value
        self.reply = self.end.call(self.source)

    def receive(self) -> int:
        return self.reply[0]

    def follow(self) -> None:
        """The server's own thread answers."""


class QueueCalls(RoundTrips, Queue):
    pass


class Bursts(Contender):
    """Sends one way as fast as it can, and is answered once a burst. A time is one message's."""

    def __init__(self, make: Callable[[], Contender]) -> None:
        self.inner = make()
        self.open, self.close = self.inner.open, self.inner.close

    def send(self, value: int) -> None:
        send = self.inner.send
        for _ in range(1 if value == STOP else BURST):
            send(value)

    def receive(self) -> int:
        return self.inner.receive()

    def lead(self, seconds: float) -> list[float]:
        return [2 * one_way / BURST for one_way in super().lead(seconds)]

    def follow(self) -> None:
        receive = self.inner.receive
        while (value := int(receive())) != STOP:
            for _ in range(BURST - 1):
                assert receive() == value
            self.inner.send(value)


class ZeroMq(HostContender):
    def open(self, side: int) -> None:
        import zmq

        super().open(side)
        self.copies_anyway = self.size < zmq.COPY_THRESHOLD  # Which is faster there.
        self.socket = zmq.Context().socket(zmq.PAIR)
        self.socket.sndbuf = self.socket.rcvbuf = 4 << 20
        join = self.socket.connect if side else self.socket.bind
        join(f"ipc://{os.environ['FRAMELANE_DIR']}/zmq")

    def send(self, value: int) -> None:
        self.source[0] = value
        self.socket.send(self.source, copy=self.copies_anyway)

    def receive(self) -> int:
        array = np.frombuffer(self.socket.recv(copy=self.copies_anyway), np.int64)
        return array.max() if self.reads_all else array[0]
