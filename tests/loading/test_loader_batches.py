"""A batch may hold anything, and what arrives is the trainer's own."""

import concurrent.futures
import copy
import io
import os
import pickle

import numpy as np
import pytest
from batch_kinds import KINDS, STRUCTURES, Mask, ramp
from loaders import (
    LARGE,
    SMALL,
    DataLoader,
    Items,
    TorchLoader,
    assert_same,
    both_sizes,
    filled,
    number_in,
    numbers_in,
    torch,
    unchanged,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Sparse, nested and quantized.
default_collate = torch.utils.data.default_collate


def uncollated(dataset, **options):
    options = {"num_workers": 1, "timeout": 60} | options
    return DataLoader(dataset, batch_size=None, collate_fn=unchanged, **options)


def collated(size, collate_fn=None, count=24, loader_class=DataLoader, **options):
    dataset = Items(count, filled, size)
    return loader_class(dataset, 2, num_workers=1, collate_fn=collate_fn, timeout=60, **options)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind == "jagged")) for kind in KINDS]
)
def test_a_batch_arrives_as_it_was_made(kind):
    dataset = Items(4, lambda index: KINDS[kind]([SMALL, LARGE][index % 2]))
    assert_same(list(uncollated(dataset)), list(dataset))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("target", ["cpu", "meta"])
def test_device_moves_the_tensors_of_any_structure(workers, target):
    dataset = Items(2, lambda index: [make([SMALL, LARGE][index]) for make in STRUCTURES.values()])
    options = {"num_workers": workers, "timeout": 60 * workers}
    assert_same(list(uncollated(dataset, device=target, **options)), list(dataset), target)


@both_sizes
def test_a_tensor_keeps_its_attributes(size):
    def tagged(index):
        tensor = ramp(size).as_subclass(Mask)
        tensor.canvas = (index, 7)
        return tensor

    assert [mask.canvas for mask in uncollated(Items(2, tagged))] == [(0, 7), (1, 7)]


@both_sizes
def test_one_tensor_in_two_places_stays_one_and_a_batch_may_contain_itself(size):
    def looped(index):
        batch = dict.fromkeys(["input", "target"], filled(index, size))
        batch["batch"] = batch
        return batch

    (batch,) = uncollated(Items(1, looped))
    assert batch["input"] is batch["target"]
    assert batch["batch"] is batch


@pytest.mark.parametrize(
    ("count", "size"), [(3000, SMALL), pytest.param(1500, LARGE, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("collate_fn", [unchanged, default_collate])
def test_a_batch_may_hold_thousands_of_tensors(count, size, collate_fn):
    dataset = Items(3, lambda index: [filled(index + at, size) for at in range(count)])
    firsts = []
    for batch in DataLoader(dataset, num_workers=1, collate_fn=collate_fn, timeout=60):
        numbers = numbers_in(batch)
        assert numbers == list(range(numbers[0], numbers[0] + count))
        firsts.append(numbers[0])
    assert firsts == [0, 1, 2]


def test_sizes_around_64_kib_arrive_whole():
    sizes = [(64 << 10) + step for step in (-4096, -1, 0, 1, 4095, 4096)]
    dataset = Items(len(sizes), lambda index: ramp(sizes[index]).to(torch.uint8))
    assert_same(list(DataLoader(dataset, num_workers=1)), [item[None] for item in dataset])


SAMPLES = {
    "mixed dtypes": lambda index: filled(index).to([torch.float32, torch.int32][index % 2]),
    "channels last": lambda index: ramp(LARGE).reshape(2, -1, 2, 3).permute(0, 3, 1, 2),
    "subclass": lambda index: filled(index).as_subclass(Mask),
    "read-only array": lambda index: np.frombuffer(bytes([index]) * 4 * LARGE, "uint8"),
    "user dict": lambda index: KINDS["user dict"](LARGE),
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_unusual_samples_are_collated_as_by_torch(kind):
    dataset = Items(4, SAMPLES[kind])
    assert_same(*(list(loader(dataset, 2, num_workers=1)) for loader in (DataLoader, TorchLoader)))


@pytest.mark.parametrize("kind", ["conjugate", "negated"])
def test_lazily_changed_samples_are_collated_by_value(kind):
    sample = KINDS[kind](LARGE)
    assert_same(list(DataLoader([sample] * 2, 2, num_workers=1)), [torch.stack([sample] * 2)])


class CollatesAhead(torch.utils.data.IterableDataset):
    def __iter__(self):
        pairs = ([filled(index), filled(index + 1)] for index in range(0, 200, 2))
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            yield from pool.map(default_collate, pairs)


def test_a_dataset_may_collate_ahead_in_threads():
    assert numbers_in(uncollated(CollatesAhead())) == list(range(200))


def in_threads(samples):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        return list(pool.map(default_collate, [samples, samples[::-1]] * 4))


COLLATIONS = {
    "edits": lambda samples: default_collate(samples).mul_(3),
    "edits through numpy": lambda samples: np.negative(a := default_collate(samples).numpy(), a),
    "slices": lambda samples: default_collate(samples)[1:, 3:],
    "splits": lambda samples: [batch := default_collate(samples), *batch.unbind(), batch[0, :2]],
    "transposes": lambda samples: default_collate(samples).T,
    "transposes in place": lambda samples: default_collate(samples).t_(),
    "reinterprets": lambda samples: default_collate(samples).view(torch.uint8)[0, 1:],
    "converts": lambda samples: default_collate(samples).double(),
    "discards": lambda samples: [default_collate(samples).sum() for _ in range(40)],
    "collates twice": lambda samples: default_collate([default_collate(samples)] * 2),
    "collates in threads": in_threads,
}


@both_sizes
@pytest.mark.parametrize("kind", COLLATIONS)
def test_a_collate_fn_may_work_on_the_default_result(kind, size):
    expected = collated(size, COLLATIONS[kind], count=12, loader_class=TorchLoader)
    assert_same(list(collated(size, COLLATIONS[kind], count=12)), list(expected))


@both_sizes
def test_a_collate_fn_may_keep_its_results_while_the_trainer_edits_them(size):
    kept = []

    def collate(samples):
        kept.append(default_collate(samples))
        return kept[-1], kept[0], numbers_in(kept)

    for step, (batch, first, numbers) in enumerate(collated(size, collate)):
        assert numbers_in([first, batch]) == [0, 1, 2 * step, 2 * step + 1]
        assert numbers == list(range(2 * step + 2))
        batch.fill_(-1)
        first.fill_(-2)
    assert step == 11


@both_sizes
@pytest.mark.parametrize("keep", [unchanged, torch.Tensor.numpy, torch.Tensor.flatten])
def test_a_collate_fn_may_edit_a_result_that_it_has_sent(size, keep):
    kept = []

    def collate(samples):
        for earlier in kept:
            earlier[...] = -1
        batch = default_collate(samples)
        kept.append(keep(batch))
        return batch

    assert numbers_in(list(collated(size, collate))) == list(range(24))


@both_sizes
def test_a_collate_fn_may_send_a_result_one_batch_late(size):
    waiting = [torch.empty(0, size)]

    def collate(samples):
        waiting.append(default_collate(samples))
        return waiting.pop(0)

    assert numbers_in(collated(size, collate)) == list(range(22))


def test_a_collate_fn_may_cache_over_a_thousand_results():
    cache = {}

    def collate(samples):
        return cache.setdefault(number_in(samples[0]), default_collate(samples))

    loader = collated(LARGE // 2, collate, count=2200, persistent_workers=True)
    for _ in range(2):
        assert numbers_in(loader) == list(range(2200))


@both_sizes
@pytest.mark.parametrize("convert", [unchanged, torch.Tensor.numpy])
def test_a_dataset_may_refill_one_buffer(size, convert):
    buffer = filled(0, size)
    batches = list(uncollated(Items(12, lambda index: convert(buffer.fill_(index)))))
    assert numbers_in([batches]) == list(range(12))


@both_sizes
@pytest.mark.parametrize("convert", [unchanged, torch.Tensor.numpy])
def test_an_edit_in_place_reaches_no_dataset_and_no_other_batch(size, convert):
    rows = convert(torch.stack([filled(index, size) for index in range(12)]))
    loader, edited = uncollated(rows, persistent_workers=True), []
    for _ in range(3):
        for index, row in enumerate(loader):
            assert number_in(row) == index
            row += 100
            edited += [row] * (index % 2)
    assert numbers_in([edited]) == list(range(101, 112, 2)) * 3
    assert numbers_in([rows]) == list(range(12))


@both_sizes
def test_a_batch_can_be_copied_saved_shared_and_differentiated(size):
    dataset = Items(2, lambda index: ramp(size))
    (batch,), expected = DataLoader(dataset, 2, num_workers=1), ramp(size).repeat(2, 1)
    torch.save(batch, file := io.BytesIO())
    assert file.tell() < batch.nbytes + 4096
    assert_same(torch.load(io.BytesIO(file.getvalue())), expected)
    assert_same(pickle.loads(pickle.dumps(batch)), expected)
    assert_same(copy.deepcopy(batch), expected)
    assert batch.numpy().flags.writeable
    assert_same(batch.share_memory_(), expected)
    batch.requires_grad_().square().sum().backward()
    assert_same(batch.grad, 2 * expected)


@pytest.mark.parametrize("loader_class", [DataLoader, TorchLoader])
def test_kept_batches_can_be_the_dataset_of_another_loader(loader_class):
    batches = list(collated(LARGE))
    assert numbers_in(loader_class(batches, None, num_workers=2)) == list(range(24))
    assert numbers_in(batches) == list(range(24))


def collate_in_a_fork(index):
    if (pid := os.fork()) == 0:
        try:
            os._exit(number_in(default_collate([filled(index)] * 2)))
        finally:
            os._exit(99)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_a_fork_of_a_worker_can_collate():
    assert list(DataLoader(Items(2, collate_in_a_fork), None, num_workers=1)) == [0, 1]
