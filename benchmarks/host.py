"""Host lanes beside iceoryx2, ZeroMQ and multiprocessing: python -m benchmarks.host"""

from functools import partial

from benchmarks import shapes, values
from benchmarks.harness import ALWAYS, Case, describe_machine, main
from benchmarks.host_contenders import (
    BURST,
    Bursts,
    Futex,
    Iceoryx2,
    Lane,
    LaneToItself,
    Queue,
    QueueCalls,
    ServerCalls,
    SharedWords,
    SharedWordsInNewViews,
    Work,
    ZeroMq,
)
from benchmarks.waiting import CASES as WAITING_CASES

SIZES = {"64 B": 64, "1080p": 1920 * 1080 * 3, "4K": 3840 * 2160 * 4}


def polling(label: str) -> Case:
    frame = SIZES[label], "hand-off"
    return Case(
        f"Hand-off, polling, {label}",
        {
            "framelane": partial(Lane, *frame, spin_us=ALWAYS),
            "framelane, default settings": partial(Lane, *frame),
            "iceoryx2, tuned": partial(Iceoryx2, *frame, events=False),
            "floor: framelane within one thread": partial(LaneToItself, *frame),
            "floor: two shared words": SharedWords,
            "floor: those, and a new view on each side": SharedWordsInNewViews,
        },
    )


def sleeping(label: str) -> Case:
    frame = SIZES[label], "hand-off"
    return Case(
        f"Hand-off, sleeping, {label}",
        {
            "framelane": partial(Lane, *frame, spin_us=0),
            "iceoryx2 with events, tuned": partial(Iceoryx2, *frame, events=True),
            "floor: a bare futex": Futex,
        },
    )


def copying(title: str, label: str, work: Work) -> Case:
    frame = SIZES[label], work
    return Case(
        f"{title}, {label}",
        {
            "framelane, default settings": partial(Lane, *frame),
            "iceoryx2, tuned, polling": partial(Iceoryx2, *frame, events=False),
            "pyzmq": partial(ZeroMq, *frame),
            "multiprocessing.Queue": partial(Queue, *frame),
        },
    )


def streaming() -> Case:
    contenders = {
        "framelane": partial(Lane, 64, "write", depth=BURST),
        "iceoryx2, tuned, polling": partial(Iceoryx2, 64, "hand-off", events=False, depth=BURST),
        "pyzmq": partial(ZeroMq, 64, "write"),
        "multiprocessing.Queue": partial(Queue, 64, "write"),
    }
    bursts = {name: partial(Bursts, make) for name, make in contenders.items()}
    return Case("A stream of 64 B messages, each", bursts)


CASES = [
    *map(polling, SIZES),
    sleeping("1080p"),
    streaming(),
    *shapes.CASES,
    *WAITING_CASES,
    copying("write() of an existing array", "4K", "write"),
    copying("write(), and the reader reads every byte", "1080p", "read all"),
    *values.CASES,
    Case(
        "An empty call, round trip",
        {
            "framelane, default settings": partial(ServerCalls, 8, "write"),
            "a pair of multiprocessing.Queues": partial(QueueCalls, 8, "write"),
        },
    ),
]

if __name__ == "__main__":
    main(CASES, describe_machine(["numpy", "iceoryx2", "pyzmq"]), rounds=5)
