"""However a trainer ends, nothing of it stays, and it needs little of the system."""

import contextlib
import os
import resource
import signal
import warnings
from pathlib import Path

import pytest
from loaders import (
    LARGE,
    DataLoader,
    Items,
    block_for_ever,
    filled,
    number_in,
    numbers_in,
    running_processes,
)
from support.processes import DEADLINE_S, eventually, wait_to_be_killed
from support.programs import Program

pytestmark = pytest.mark.slow  # Each trainer imports torch.


@contextlib.contextmanager
def trainer_in_a_session(function, *args):
    """The trainer, its pid, and a function that lists the processes of its session."""
    with Program(function, *args, wrapper=["setsid"]) as trainer:
        pid = trainer.receive()

        def processes():
            return [each for each, (_, session) in running_processes().items() if session == pid]

        try:
            assert len(processes()) > 1
            yield trainer, pid, processes
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)


def blocks_at_one(index, folder):
    if index == 1:
        Path(folder, str(os.getpid())).touch()
        block_for_ever()
    return filled(index)


def hold_loaders(parent, method, stuck_folder):
    """Two loaders, since the workers of the second inherit the descriptors of the first."""
    dataset = Items(99, blocks_at_one, stuck_folder) if stuck_folder else Items(99, filled)
    options = {"num_workers": 2 if method == "fork" else 1, "multiprocessing_context": method}
    iterators = [iter(DataLoader(dataset, **options)) for _ in range(2)]
    _kept = [next(batches) for batches in iterators]
    eventually(lambda: not stuck_folder or len(os.listdir(stuck_folder)) == 2, DEADLINE_S)
    parent.send(os.getpid())
    wait_to_be_killed()


@pytest.mark.parametrize(
    ("method", "stuck"), [("fork", False), ("fork", True), ("spawn", True), ("forkserver", True)]
)
def test_a_killed_trainer_leaves_nothing(method, stuck, tmp_path, lane_folder):
    with trainer_in_a_session(hold_loaders, method, stuck and tmp_path) as (trainer, _, processes):
        trainer.kill()
        eventually(lambda: not processes(), 20)
        assert os.listdir(lane_folder) == []
        assert "Traceback" not in trainer.outcome()[1]


def start_and_wait(parent):
    _batches = iter(DataLoader(Items(99, filled), num_workers=1, multiprocessing_context="spawn"))
    parent.send(os.getpid())
    wait_to_be_killed()


def test_a_trainer_killed_while_its_worker_starts_leaves_nothing(lane_folder):
    with trainer_in_a_session(start_and_wait) as (trainer, _, processes):
        trainer.kill()
        eventually(lambda: not processes(), DEADLINE_S)
        assert os.listdir(lane_folder) == []


def sleeps_at_one(index):
    if index == 1:
        wait_to_be_killed()
    return filled(index)


def train_until_interrupted(parent, make, persistent):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    loader = DataLoader(Items(10**9, make), num_workers=2, persistent_workers=persistent)
    for step, _ in enumerate(loader):
        if step == (0 if make is sleeps_at_one else 10):
            parent.send(os.getpid())


@pytest.mark.parametrize(
    ("make", "persistent", "send"),
    [(filled, False, os.killpg), (filled, True, os.killpg), (sleeps_at_one, False, os.kill)],
    ids=["busy", "persistent", "waiting, and only the trainer is told"],
)
def test_ctrl_c_is_one_keyboard_interrupt_and_leaves_nothing(make, persistent, send, lane_folder):
    with trainer_in_a_session(train_until_interrupted, make, persistent) as session:
        trainer, pid, processes = session
        send(pid, signal.SIGINT)
        status, errors = trainer.outcome()
        assert status == -signal.SIGINT
        assert errors.count("Traceback") == 1
        assert errors.endswith("KeyboardInterrupt\n")
        eventually(lambda: not processes())
        assert os.listdir(lane_folder) == []


def go_on_after_ctrl_c(parent):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    loader = DataLoader(Items(20, filled), num_workers=2, persistent_workers=True)
    with contextlib.suppress(KeyboardInterrupt):
        for step, _ in enumerate(loader):
            if step == 5:
                parent.send(os.getpid())
                wait_to_be_killed()
    assert numbers_in(loader) == list(range(20))


def test_a_trainer_that_catches_ctrl_c_can_go_on_with_persistent_workers():
    with trainer_in_a_session(go_on_after_ctrl_c) as (trainer, pid, _):
        os.killpg(pid, signal.SIGINT)
        assert trainer.outcome() == (0, "")


def interrupt_epochs_anywhere(parent):
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    dataset = Items(50, lambda index: [filled(index) for _ in range(4)])
    loader = DataLoader(dataset, num_workers=2, persistent_workers=True, timeout=DEADLINE_S)
    interruptions = 0
    while interruptions < 60:
        batches = iter(loader)
        try:
            signal.setitimer(signal.ITIMER_PROF, 0.001)
            for _ in batches:
                pass
            signal.setitimer(signal.ITIMER_PROF, 0)
        except KeyboardInterrupt:
            interruptions += 1
        assert [number_in(batch[3]) for batch in loader] == list(range(50))


def test_an_epoch_after_an_interrupted_one_is_whole():
    with Program(interrupt_epochs_anywhere) as trainer:
        assert trainer.outcome(100)[0] == 0


def exit_in_mid_epoch(parent):
    loaders = [
        DataLoader(Items(99, filled), num_workers=1, persistent_workers=persistent)
        for persistent in (False, True)
    ]
    iterators = [iter(loader) for loader in loaders]
    batches = [next(each) for each in iterators]
    parent.send(os.getpid())
    parent.receive()
    return loaders, iterators, batches


def test_a_trainer_that_exits_in_mid_epoch_is_silent_and_leaves_nothing(lane_folder):
    with trainer_in_a_session(exit_in_mid_epoch) as (trainer, _, processes):
        trainer.send()
        assert trainer.outcome() == (0, "")
        eventually(lambda: not processes())
        assert os.listdir(lane_folder) == []


def image_and_masks(index):
    return filled(index, 20 * LARGE), [filled(index) for _ in range(5)]


def train_with_little(parent):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    shm = os.statvfs("/dev/shm")
    assert shm.f_blocks * shm.f_frsize == 1 << 20
    loaders = [
        DataLoader(Items(384, image_and_masks), num_workers=32, persistent_workers=persistent)
        for persistent in (True, False)
    ]
    for loader in loaders * 2:
        masks = []
        for index, (image, more) in enumerate(loader):
            assert number_in(image) == index
            masks += more
        assert numbers_in(masks) == sorted(list(range(384)) * 5)
    assert os.listdir("/dev/shm") == []


@pytest.mark.root
def test_many_workers_run_with_a_small_dev_shm_and_1024_descriptors():
    mount = 'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"'
    wrapper = ["unshare", "--mount", "--propagation", "private", "sh", "-c", mount, "sh"]
    # Without these rights, root is held to the limit on descriptors in flight like any user.
    wrapper += ["setpriv", "--bounding-set", "-sys_resource,-sys_admin"]
    with Program(train_with_little, wrapper=wrapper) as trainer:
        assert trainer.outcome(100) == (0, "")
