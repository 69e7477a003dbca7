"""Memory is the prefetch plus what the user keeps, and all of it is given back."""

import contextlib
import gc
import itertools
import os
import random
import threading
from pathlib import Path

import pytest
from loaders import (
    LARGE,
    SMALL,
    DataLoader,
    Items,
    both_sizes,
    children,
    filled,
    filled_with_pid,
    number_in,
    numbers_in,
    torch,
)
from support.processes import eventually
from support.resources import descriptors, mapped_bytes, private_bytes

MIB = 1 << 20
IMAGE = MIB // 4  # Elements.


def blocks():
    """The mapped size of each block in this process or a child, by inode."""
    found = {}
    for pid in ["self", *children()]:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
                if "memfd:framelane-" in line:
                    addresses, _, offset, _, inode = line.split()[:5]
                    start, end = (int(address, 16) for address in addresses.split("-"))
                    found[inode] = max(found.get(inode, 0), int(offset, 16) + end - start)
    return found


@pytest.fixture
def new_bytes():
    """Gives the shared memory that has been allocated since the test began."""
    before = blocks()
    return lambda: sum(size for inode, size in blocks().items() if inode not in before)


def in_shared_memory(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "memfd:framelane-" in line
    return False


@pytest.mark.parametrize("batch_size", [1, None])
def test_a_large_batch_is_not_copied_by_arriving_or_by_an_edit(batch_size):
    (batch,) = DataLoader(Items(1, filled, 16 * IMAGE), batch_size, num_workers=1)
    before = private_bytes()
    batch += 1
    assert in_shared_memory(batch)
    assert private_bytes() - before < 4 * MIB
    assert number_in(batch) == 1


def test_default_collation_writes_straight_into_shared_memory():
    def collate(samples):
        return in_shared_memory(torch.utils.data.default_collate(samples))

    assert list(DataLoader(Items(4, filled), 2, num_workers=1, collate_fn=collate)) == [True] * 2


@both_sizes
def test_a_list_may_keep_over_a_thousand_batches_of_one_worker(size):
    before = len(descriptors())
    batches = list(DataLoader(Items(1300, filled, size), num_workers=1, timeout=60))
    assert numbers_in(batches) == list(range(1300))
    assert len(descriptors()) - before < 50


def test_batches_are_shared_again_once_a_long_list_is_dropped():
    loader = DataLoader(Items(1100, filled), num_workers=1, persistent_workers=True, timeout=60)
    assert len(list(loader)) == 1100
    assert in_shared_memory(next(itertools.islice(loader, 20, None)))


def test_cycle_repeats_the_first_epoch():
    batches = itertools.cycle(DataLoader(Items(50, filled), num_workers=2, timeout=60))
    assert numbers_in(itertools.islice(batches, 150)) == list(range(50)) * 3


@pytest.mark.parametrize("label_size", [1, 25_000], ids=["4 B", "100 KB"])
@pytest.mark.parametrize("batch_size", [1, None])
def test_kept_labels_keep_no_images(label_size, batch_size, new_bytes):
    dataset = Items(100, lambda index: (filled(index, 2 * IMAGE), filled(index, label_size)))
    loader = DataLoader(dataset, batch_size, num_workers=2, persistent_workers=True)
    private = private_bytes()
    labels = [label for _, label in loader]
    assert new_bytes() < 60 * MIB  # The images come to 200 MiB.
    assert private_bytes() - private < 30 * MIB
    del loader
    assert new_bytes() < 25 * MIB
    assert numbers_in([labels]) == list(range(100))


def test_kept_labels_keep_no_slots_that_images_had(new_bytes):
    """Here the images come first, so their slots are free when the labels need some."""
    dataset = Items(40, lambda index: filled(index, 8 * IMAGE if index % 2 == 0 else 25_000))
    labels = [batch for batch in DataLoader(dataset, num_workers=1) if batch.nbytes < MIB]
    assert new_bytes() < 8 * MIB
    assert numbers_in(labels) == list(range(1, 40, 2))


@pytest.mark.parametrize("prefetch", [1, 4])
def test_memory_is_bounded_by_the_prefetch(prefetch, new_bytes):
    options = {"num_workers": 2, "prefetch_factor": prefetch, "persistent_workers": True}
    loader = DataLoader(Items(60, filled, IMAGE), 2, **options)
    for steps in (30, 3, 0, 30, 1, 30):
        assert sum(1 for _ in itertools.islice(loader, steps)) == steps
        assert 0 < new_bytes() <= 2 * (prefetch + 4) * 2.5 * MIB


def test_workers_do_not_grow():
    dataset = Items(1500, lambda index: (*filled_with_pid(index), filled(index, LARGE // 2)))
    usage = [
        (private_bytes(int(pid)), len(descriptors(int(pid))), private_bytes())
        for step, (_, pid, _) in enumerate(DataLoader(dataset, num_workers=1))
        if step in (200, 1490)
    ]
    worker, files, trainer = (late - early for early, late in zip(*usage, strict=True))
    assert max(worker, trainer) < 8 * MIB
    assert files < 10


def test_varying_shapes_stop_allocating(new_bytes):
    sizes = [random.Random(index).randrange(LARGE, IMAGE) for index in range(900)]
    dataset = Items(len(sizes), lambda index: filled(index, sizes[index]))
    seen = [set(), set(), set()]
    loader = DataLoader(dataset, num_workers=1, persistent_workers=True)
    for index, batch in enumerate(loader):
        assert (batch.numel(), batch[0, -1]) == (sizes[index], index)
        if index % 30 == 29:
            seen[index // 300] |= blocks().keys()
    assert len(seen[2] - seen[1] - seen[0]) <= 3
    assert new_bytes() < 40 * MIB


def test_growing_shapes_give_back_the_smaller_slots(new_bytes):
    dataset = Items(200, lambda index: filled(index, LARGE + index * IMAGE // 50))
    loader = DataLoader(dataset, num_workers=1, persistent_workers=True)
    assert sum(1 for _ in loader) == 200
    assert new_bytes() < 80 * MIB  # The batches come to 420 MiB.


def test_a_batch_outlives_its_loader_and_takes_its_memory_with_it(new_bytes):
    batch = next(iter(DataLoader(Items(20, filled, 4 * IMAGE), num_workers=2)))
    row = batch.numpy()[0, 5:]
    del batch
    row += 7
    assert number_in(row) == 7
    assert new_bytes() < 8 * MIB
    del row
    eventually(lambda: new_bytes() == 0)


def finish(loader):
    for _ in loader:
        pass


def break_out(loader):
    for _ in loader:
        break


def raise_in_the_loop(loader):
    with contextlib.suppress(KeyboardInterrupt):
        for _ in loader:
            raise KeyboardInterrupt


def holdings():
    return {
        "children": children(),
        "descriptors": len(descriptors()),
        "mapped": mapped_bytes(),
        "threads": set(threading.enumerate()),
    }


def grown_since(before):
    """What was on its way out then, such as an earlier test's, may have gone meanwhile."""
    return {kind: held for kind, held in holdings().items() if not held <= before[kind]}


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("persistent", [False, True])
def test_leaving_a_loop_leaves_nothing_without_the_garbage_collector(persistent, lane_folder):
    dataset = Items(12, lambda index: (filled(index), filled(index, SMALL)))
    finish(DataLoader(dataset, num_workers=2))  # What a process sets up once may stay.
    before = holdings()
    for use in (finish, break_out, raise_in_the_loop, iter):
        use(DataLoader(dataset, num_workers=2, persistent_workers=persistent))
        with contextlib.suppress(AssertionError):
            eventually(lambda: not grown_since(before))
        assert grown_since(before) == {}, use.__name__
    assert os.listdir(lane_folder) == []


def test_one_survivor_of_a_list_keeps_only_its_own_memory(new_bytes):
    loader = DataLoader(Items(200, filled, IMAGE), num_workers=1)
    kept = [list(loader)[-1] for _ in range(3)]
    gc.collect()
    assert numbers_in(kept) == [199] * 3
    assert new_bytes() < 4 * MIB


def test_a_copy_of_torchs_collation_writes_into_the_lane():
    collate = torch.utils.data._utils.collate
    functions = dict(collate.default_collate_fn_map)

    def with_copy(samples):
        batch = collate.collate(samples, collate_fn_map=functions)
        return batch, in_shared_memory(batch)

    ((batch, was_in_lane),) = DataLoader(Items(2, filled), 2, num_workers=1, collate_fn=with_copy)
    assert (numbers_in([batch]), was_in_lane) == ([0, 1], True)
