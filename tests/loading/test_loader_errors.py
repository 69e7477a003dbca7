"""Whatever goes wrong in a worker is an error from `next()`, and never a hang."""

import ctypes
import faulthandler
import itertools
import os
import resource
import signal
import sys
import threading
import time

import pytest
from loaders import (
    LARGE,
    START_METHODS,
    DataLoader,
    Items,
    block_for_ever,
    children,
    filled,
    filled_with_pid,
    many_workers,
    number_in,
    numbers_in,
    running_processes,
    torch,
    unchanged,
)
from support.processes import eventually, wait_to_be_killed

pytestmark = many_workers


class BadLabelError(Exception):
    pass


class NeedsTwoError(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path}, line {line}")


def raise_it(error):
    raise error


def third_item(action, *args):
    """A dataset of eight, in which item 3 is what `action(*args)` returns."""
    return Items(8, lambda index: action(*args) if index == 3 else filled(index))


def outcomes(batches):
    """The number in each batch, or the type of the error in its place."""
    batches, seen = iter(batches), []
    while len(seen) < 20:
        try:
            seen.append(number_in(next(batches)))
        except StopIteration:
            break
        except Exception as error:
            seen.append(type(error))
    return seen


@pytest.mark.parametrize("kind", [ValueError, KeyError, BadLabelError])
def test_an_error_arrives_in_its_place_with_its_type_and_traceback(kind):
    batches = iter(DataLoader(third_item(raise_it, kind("no such class")), num_workers=2))
    assert numbers_in(itertools.islice(batches, 3)) == [0, 1, 2]
    with pytest.raises(kind, match=r"(?s)worker process 1.*in raise_it.*no such class"):
        next(batches)
    assert numbers_in(batches) == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("error", "rest"),
    [
        (NeedsTwoError("a.csv", 7), [RuntimeError, 4, 5, 6, 7]),
        (ValueError(threading.Lock()), [ValueError, 4, 5, 6, 7]),
        (StopIteration(), []),
    ],
    ids=["other constructor", "unpicklable argument", "StopIteration"],
)
def test_an_awkward_error_arrives_as_from_torch(error, rest):
    loader = DataLoader(third_item(raise_it, error), num_workers=2, timeout=60)
    assert outcomes(loader) == [0, 1, 2, *rest]


def test_an_error_of_an_unpicklable_class_still_tells_its_message():
    class LocalError(Exception):
        pass

    loader = DataLoader(
        third_item(raise_it, LocalError("row 3 is torn")), num_workers=1, timeout=60
    )
    with pytest.raises(Exception, match="row 3 is torn"):
        list(loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_loading_goes_on_after_many_errors_in_collate_fn(workers):
    def collate(samples):
        batch = torch.utils.data.default_collate(samples)
        return batch if number_in(batch) % 100 == 0 else raise_it(BadLabelError())

    batches = iter(DataLoader(Items(401, filled), num_workers=workers, collate_fn=collate))
    for index in range(401):
        if index % 100 == 0:
            assert number_in(next(batches)) == index
        else:
            with pytest.raises(BadLabelError):
                next(batches)


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda index: filled(index, LARGE + index), RuntimeError, "equal size|not resizable"),
        (lambda index: filled(index, [LARGE, 1][index]), RuntimeError, "equal size"),
        (lambda index: [filled(index)] * (index + 1), RuntimeError, "equal size"),
        (lambda index: (filled(index), None), TypeError, "NoneType"),
    ],
    ids=["shapes", "shapes that broadcast", "lengths", "None"],
)
def test_samples_that_cannot_be_collated_are_refused(make, kind, words):
    with pytest.raises(kind, match=words):
        list(DataLoader(Items(2, make), 2, num_workers=1))


def test_an_error_in_worker_init_fn_arrives():
    def prepare(worker):
        raise BadLabelError(f"no database for {worker}")

    with pytest.raises(BadLabelError, match="no database for 0"):
        next(iter(DataLoader(Items(8, filled), num_workers=2, worker_init_fn=prepare)))


@pytest.mark.parametrize("good", [0, 2, 6])
def test_an_error_in_the_sampler_arrives_and_leaves_no_worker(good):
    def sampler():
        yield from range(good)
        raise BadLabelError

    before = children()
    with pytest.raises(BadLabelError):
        list(DataLoader(Items(8, filled), sampler=sampler(), num_workers=2))
    eventually(lambda: children() <= before)


def test_persistent_workers_serve_the_next_epoch_after_an_error():
    dataset = third_item(raise_it, BadLabelError())
    loader = DataLoader(dataset, num_workers=2, persistent_workers=True)
    for _ in range(2):
        with pytest.raises(BadLabelError):
            list(loader)
    assert outcomes(loader) == [0, 1, 2, BadLabelError, 4, 5, 6, 7]


class FailsToUnpickle:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (threading.Lock, "pickle"),
        (lambda: lambda: None, "pickle|local object"),
        (FailsToUnpickle, "not a number"),
    ],
    ids=["lock", "lambda", "fails to unpickle"],
)
def test_a_batch_that_pickle_cannot_carry_is_an_error_in_its_place(make, words):
    dataset = third_item(lambda: [filled(3), make()])
    batches = iter(DataLoader(dataset, None, num_workers=2, collate_fn=unchanged, timeout=20))
    assert [number_in(next(batches)) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(Exception, match=words):
        next(batches)
    assert numbers_in([batches]) == [4, 5, 6, 7]


def test_an_index_that_cannot_be_pickled_is_an_error():
    with pytest.raises(TypeError, match="pickle"):
        list(DataLoader(range(2), sampler=[0, threading.Lock()], num_workers=1, timeout=20))


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_a_dataset_that_cannot_be_sent_to_a_spawned_worker_is_an_error():
    with pytest.raises(TypeError, match="pickle"):
        list(DataLoader([threading.Lock()], num_workers=1, multiprocessing_context="spawn"))


def test_a_timeout_is_an_error_after_which_the_batch_can_still_come(tmp_path):
    def late(index):
        eventually((tmp_path / "go").exists, 60)
        return filled(index)

    batches = iter(DataLoader(Items(2, late), num_workers=1, timeout=0.1))
    with pytest.raises(RuntimeError, match=r"timed out after 0\.1 seconds"):
        next(batches)
    (tmp_path / "go").touch()
    numbers = []
    eventually(lambda: numbers.extend(set(outcomes(batches)) - {RuntimeError}) or len(numbers) > 1)
    assert sorted(numbers) == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("hang", [wait_to_be_killed, block_for_ever])
def test_a_worker_that_timed_out_goes_with_its_iterator(hang):
    before = children()
    with pytest.raises(RuntimeError, match="timed out"):
        list(DataLoader(third_item(hang), num_workers=1, timeout=0.5))
    eventually(lambda: children() <= before)


def test_freeing_a_batch_in_a_worker_runs_no_python_that_could_swallow_ctrl_c():
    def collate(samples):
        batch, events = torch.utils.data.default_collate(samples), []
        sys.setprofile(lambda frame, event, _: events.append(event))
        del batch
        sys.setprofile(None)
        return events

    (events,) = DataLoader(Items(1, filled), num_workers=1, collate_fn=collate)
    assert "call" not in events


def crash(action, *args):
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    action(*args)


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ((ctypes.string_at, 0), "SIGSEGV"),
        ((os.abort,), "SIGABRT"),
        ((signal.raise_signal, signal.SIGKILL), "SIGKILL"),
        ((os._exit, 37), r"\b37\b"),
        ((os._exit, 0), ""),
        ((sys.exit, 0), ""),
    ],
    ids=["segfault", "abort", "kill", "_exit(37)", "_exit(0)", "exit(0)"],
)
def test_a_worker_that_ends_early_is_an_error_that_names_it(action, words):
    before = children()
    with pytest.raises(RuntimeError, match=rf"worker 1\b.*{words}"):
        list(DataLoader(third_item(crash, *action), num_workers=2))
    eventually(lambda: children() <= before)


@pytest.mark.parametrize("in_order", [True, False])
def test_a_killed_worker_is_an_error_from_next_and_its_batches_stay(in_order):
    loader = DataLoader(Items(10**6, filled_with_pid), None, num_workers=3, in_order=in_order)
    batches = iter(loader)
    batch, pid = next(batches)
    index = number_in(batch)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: pid not in running_processes())  # No signal handler may raise in here.
    with pytest.raises(RuntimeError, match=rf"worker {index % 3}\b.*\b{pid}\b.*SIGKILL"):
        all(itertools.islice(batches, 20_000))
    assert number_in(batch) == index
    assert number_in(next(iter(loader))[0]) < 6


def test_a_worker_killed_between_epochs_is_an_error():
    loader = DataLoader(Items(4, filled_with_pid), None, num_workers=2, persistent_workers=True)
    pid = list(loader)[1][1]
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: pid not in running_processes())
    with pytest.raises(RuntimeError, match=rf"worker 1\b.*\b{pid}\b.*SIGKILL"):
        list(loader)


def die(worker):
    signal.raise_signal(signal.SIGKILL)


class KillsWhoeverUnpicklesIt(list):
    def __reduce__(self):
        return die, (0,)


@pytest.mark.parametrize("method", START_METHODS)
def test_a_worker_killed_before_its_first_batch_is_an_error(method):
    """A forked worker dies in `worker_init_fn`, and the others before they run any loader code."""
    dataset = KillsWhoeverUnpicklesIt(range(4))
    loader = DataLoader(dataset, num_workers=1, worker_init_fn=die, multiprocessing_context=method)
    with pytest.raises(RuntimeError, match=r"worker 0\b.*SIGKILL"):
        list(loader)


def test_a_worker_killed_while_the_sampler_starts_is_an_error_from_next():
    before = children()

    def sampler():
        (pid,) = children() - before
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: children() <= before)
        yield 0

    batches = iter(DataLoader(Items(1, filled), sampler=sampler(), num_workers=1))
    with pytest.raises(RuntimeError, match=r"worker 0\b.*SIGKILL"):
        next(batches)


def test_a_death_is_noticed_though_other_workers_keep_the_loop_fed():
    options = {"num_workers": 3, "in_order": False, "device": "meta", "prefetch_factor": 4}
    batches = iter(DataLoader(Items(10**6, filled_with_pid), None, **options))
    _, pid = next(batches)
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(RuntimeError, match=rf"pid {pid}.*SIGKILL"):  # noqa: PT012
        for _ in itertools.islice(batches, 100):
            time.sleep(0.02)
