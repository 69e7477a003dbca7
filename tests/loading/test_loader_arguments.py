"""Each argument of torch's loader means the same here, however the loader is iterated."""

import concurrent.futures
import copy
import inspect
import itertools
import multiprocessing
import os
import pickle

import pytest
from loaders import (
    LARGE,
    DataLoader,
    Items,
    TorchLoader,
    both_sizes,
    children,
    filled,
    filled_with_pid,
    many_workers,
    number_in,
    numbers_in,
    torch,
)
from support.processes import eventually

pytestmark = many_workers
data = torch.utils.data


class Endless(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return map(filled, itertools.count(info.id, info.num_workers))


def test_it_is_a_torch_loader_whose_device_is_given_by_keyword():
    loader = DataLoader[int](range(7), 2, False, None, None, 1)
    assert isinstance(loader, TorchLoader)
    assert (len(loader), loader.batch_size, loader.num_workers) == (4, 2, 1)
    device = inspect.signature(DataLoader).parameters["device"]
    assert device.kind is device.KEYWORD_ONLY


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"batch_size": 0},
        {"batch_size": None, "drop_last": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": 2, "batch_sampler": [[0]]},
        {"prefetch_factor": 2},
        {"num_workers": 1, "prefetch_factor": -1},
        {"persistent_workers": True},
        {"multiprocessing_context": "fork"},
        {"num_workers": 1, "multiprocessing_context": "threads"},
        {"num_workers": 1, "multiprocessing_context": 3},
        {"dataset": Endless(), "shuffle": True},
    ],
    ids=",".join,
)
def test_arguments_that_torch_refuses_are_refused_in_its_words(options):
    errors = []
    for loader_class in (DataLoader, TorchLoader):
        with pytest.raises((ValueError, TypeError)) as caught:
            loader_class(**{"dataset": range(4)} | options)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_making_a_loader_starts_nothing_and_it_can_be_copied():
    before = children()
    loader = DataLoader(Items(4, filled), 2, num_workers=1)
    assert children() <= before
    assert numbers_in(loader) == [0, 1, 2, 3]
    for twin in (copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert numbers_in(twin) == [0, 1, 2, 3]


def test_the_number_of_workers_can_be_changed_between_epochs():
    loader = DataLoader(Items(6, filled_with_pid), None, num_workers=1)
    for workers in (1, 3, 0, 2):
        loader.num_workers = workers
        pids = {pid for _, pid in loader}
        assert len(pids - {os.getpid()}) == workers


def test_a_context_object_can_be_given_or_taken_from_another_loader():
    context = multiprocessing.get_context("fork")
    for _ in range(2):
        loader = DataLoader(Items(4, filled), num_workers=1, multiprocessing_context=context)
        assert numbers_in(loader) == [0, 1, 2, 3]
        context = loader.multiprocessing_context
        assert context.get_start_method() == "fork"


def test_workers_know_who_they_are_and_take_turns():
    def prepare(worker):
        data.get_worker_info().dataset.args = (f"prepared by {worker}",)

    def describe(index, note):
        info = data.get_worker_info()
        return [info.id, info.num_workers, info.seed - torch.initial_seed(), note]

    loader = DataLoader(Items(6, describe, ""), None, num_workers=3, worker_init_fn=prepare)
    assert list(loader) == [[worker, 3, 0, f"prepared by {worker}"] for worker in range(3)] * 2
    assert data.get_worker_info() is None


@pytest.mark.parametrize("workers", [0, 2])
def test_an_empty_dataset_gives_no_batch(workers):
    assert list(DataLoader([], num_workers=workers)) == []


@pytest.mark.parametrize("prefetch", [1, 3, 300])
def test_workers_fetch_as_far_ahead_as_prefetch_factor_says(prefetch, tmp_path):
    def note(index):
        (tmp_path / str(index)).touch()
        return filled(index)

    batches = iter(DataLoader(Items(700, note), num_workers=2, prefetch_factor=prefetch))
    eventually(lambda: len(os.listdir(tmp_path)) >= 2 * prefetch, 60)
    assert len(os.listdir(tmp_path)) == 2 * prefetch
    assert numbers_in(batches) == list(range(700))


def test_out_of_order_batches_pass_a_slow_one(tmp_path):
    def slow_at_first(index):
        eventually(lambda: index > 0 or (tmp_path / "go").exists(), 60)
        return filled(index)

    batches = iter(DataLoader(Items(20, slow_at_first), num_workers=2, in_order=False))
    early = numbers_in(itertools.islice(batches, 10))
    (tmp_path / "go").touch()
    assert 0 not in early
    assert sorted(early + numbers_in(batches)) == list(range(20))


def test_persistent_workers_keep_their_process_and_state():
    calls = itertools.count()
    dataset = Items(4, lambda index: (os.getpid(), next(calls)))
    loader = DataLoader(dataset, None, num_workers=2, persistent_workers=True)
    pids, counts = zip(*loader, *loader, strict=True)
    assert pids == pids[:2] * 4
    assert counts == (0, 0, 1, 1, 2, 2, 3, 3)


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("dataset", [Items(40, filled), Endless()], ids=["map", "iterable"])
def test_an_abandoned_epoch_leaves_no_batch_to_the_next(dataset, in_order):
    loader = DataLoader(dataset, num_workers=1, persistent_workers=True, in_order=in_order)
    for steps in [0, 1, 3, 0, 0, 39, 40] * 5:
        assert numbers_in(itertools.islice(loader, steps)) == list(range(steps))


def test_an_ended_iterator_stays_ended():
    batches = iter(DataLoader(Items(3, filled), num_workers=2))
    assert (len(batches), iter(batches)) == (3, batches)
    assert numbers_in(batches) == [0, 1, 2]
    assert numbers_in(batches) == []


@both_sizes
def test_two_iterators_of_one_loader_are_independent(size):
    loader = DataLoader(Items(20, filled, size), num_workers=2)
    first = iter(loader)
    held = next(first)
    second = iter(loader)
    assert numbers_in([next(second), next(first), next(second)]) == [0, 1, 1]
    del first
    assert numbers_in(second) == list(range(2, 20))
    assert number_in(held) == 0


@pytest.mark.parametrize("inner_class", [DataLoader, TorchLoader])
def test_a_loader_may_run_inside_the_loop_of_another(inner_class):
    inner, seen = inner_class(Items(3, filled), num_workers=1), []
    for batch in DataLoader(Items(4, filled), num_workers=2):
        assert numbers_in(inner) == [0, 1, 2]
        seen.append(number_in(batch))
    assert seen == [0, 1, 2, 3]


@pytest.mark.parametrize("inner_class", [DataLoader, TorchLoader])
def test_a_dataset_may_use_a_loader_of_its_own(inner_class):
    dataset = Items(3, lambda index: list(inner_class(Items(8, filled), 2))[index])
    assert numbers_in(DataLoader(dataset, None, num_workers=2)) == list(range(6))


def workers_outlive_the_thread_that_started_them(parent):
    loader = DataLoader(Items(40, filled), num_workers=2, timeout=60)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        batches = pool.submit(iter, loader).result()
        assert numbers_in(pool.submit(next, batches).result() for _ in range(4)) == [0, 1, 2, 3]
    assert numbers_in(batches) == list(range(4, 40))


def threads_may_each_run_a_loader(parent):
    loaders = [DataLoader(Items(30, filled), num_workers=1, timeout=60) for _ in range(6)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(numbers_in, loaders)) == [list(range(30))] * 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "check", [workers_outlive_the_thread_that_started_them, threads_may_each_run_a_loader]
)
def test_threads(spawn, check):
    """In a new process: once PyAV has scaled a frame, any fork from another thread hangs."""
    spawn(check).result(90)


class Sums(data.Dataset):
    def __getitems__(self, indices):
        return [sum(indices)]


@pytest.mark.parametrize("steps", [0, 1, 6])
def test_index_lists_may_be_far_larger_than_a_pipe(steps):
    lists = [list(range(start, start + 200_000)) for start in range(6)]
    before = children()
    batches = iter(DataLoader(Sums(), batch_sampler=lists, num_workers=2))
    assert [int(next(batches)) for _ in range(steps)] == [sum(part) for part in lists[:steps]]
    del batches
    eventually(lambda: children() <= before)


def test_an_index_may_be_any_value():
    keys = ["name", (1, 2), None, torch.arange(3), torch.arange(LARGE)]

    class Echo(data.Dataset):
        def __getitem__(self, key):
            return repr(key)

    assert list(DataLoader(Echo(), None, sampler=keys, num_workers=2)) == list(map(repr, keys))


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("workers", [0, 1])
def test_pin_memory_works_with_or_without_a_gpu(workers):
    loader = DataLoader(Items(4, filled), num_workers=workers, pin_memory=True)
    assert loader.pin_memory
    assert numbers_in(loader) == [0, 1, 2, 3]


@pytest.mark.parametrize("steps", [0, 1])
def test_workers_that_are_stopped_at_once_end_by_themselves(steps):
    """Otherwise the trainer waits 5 s, and then kills them."""
    for _ in range(6):
        batches = iter(DataLoader(Items(steps, filled), num_workers=2))
        workers = batches._workers
        assert len(list(batches)) == steps
        assert [worker.exitcode for worker in workers] == [0, 0]
