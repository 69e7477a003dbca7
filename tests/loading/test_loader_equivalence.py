"""From the same seed, the loader gives what torch's gives."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from loaders import (
    LARGE,
    SMALL,
    START_METHODS,
    DataLoader,
    Items,
    Pair,
    Record,
    TorchLoader,
    assert_same,
    many_workers,
    torch,
    unchanged,
)
from properties.seeded import seeded

pytestmark = many_workers
data = torch.utils.data


def noise(size):
    return torch.rand(size) + np.random.rand() + random.random()


LEAVES = {
    "floats": lambda index, size: noise(size),
    "bytes": lambda index, size: torch.randint(256, (4, size), dtype=torch.uint8),
    "bfloat16": lambda index, size: noise(2 * size).bfloat16(),
    "permuted": lambda index, size: noise(size).reshape(2, -1, 3).permute(2, 0, 1),
    "stepped": lambda index, size: noise(2 * size)[::2],
    "empty": lambda index, size: torch.empty(0, 4),
    "scalar": lambda index, size: torch.rand(()),
    "array": lambda index, size: np.random.rand(size).astype("float32"),
    "fortran": lambda index, size: np.random.rand(2, size).T,
    "numpy scalar": lambda index, size: np.int16(index),
    "int": lambda index, size: index,
    "bool": lambda index, size: index % 2 == 0,
    "float": lambda index, size: random.random(),
    "text": lambda index, size: f"item {index} {random.random()}",
}
CONTAINERS = {
    "tuple": tuple,
    "list": list,
    "dict": lambda parts: {f"key {-at}": part for at, part in enumerate(parts)},
    "namedtuple": lambda parts: Pair(parts[0], parts[1:]),
}
LAYOUTS = st.recursive(
    st.tuples(st.sampled_from(list(LEAVES)), st.sampled_from([LARGE, SMALL])),
    lambda parts: st.tuples(
        st.sampled_from(list(CONTAINERS)), st.lists(parts, min_size=1, max_size=3)
    ),
    max_leaves=5,
)


def sample(index, layout):
    kind, detail = layout
    if kind in LEAVES:
        return LEAVES[kind](index, detail)
    return CONTAINERS[kind]([sample(index, part) for part in detail])


class FetchedTogether(Items):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class UnevenShards(data.IterableDataset):
    """The first worker gets most items, and the second gets none."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        info = data.get_worker_info()
        for index in range(len(self.items)):
            if info is None or info.id == (2 if info.num_workers > 2 and index % 4 == 0 else 0):
                yield self.items[index]


def iterable_pipe(items):
    pipe = data.datapipes.iter.IterableWrapper(range(len(items)))
    return pipe.shuffle().sharding_filter().map(items.__getitem__)


MAPS = {
    "map": unchanged,
    "fetched together": lambda items: FetchedTogether(len(items), items.make, *items.args),
    "subset": lambda items: data.Subset(items + items, range(1, 2 * len(items), 2)),
    "map pipe": lambda items: data.datapipes.map.SequenceWrapper(items),
}
ITERABLES = {"uneven shards": UnevenShards, "iterable pipe": iterable_pipe}
ORDERS = {
    "shuffle": lambda count: {"shuffle": True},
    "sequential": lambda count: {},
    "weighted": lambda count: {"sampler": data.WeightedRandomSampler(range(1, count + 1), 7)},
    "distributed": lambda count: {"sampler": data.DistributedSampler(range(count), 2, 1)},
    "batch sampler": lambda count: {
        "batch_sampler": [np.random.randint(count, size=length) for length in (1, 4, 2, 3)],
        "batch_size": 1,
        "drop_last": False,
    },
}


def collate_with_noise(samples):
    return Record(data.default_collate([samples, samples]), noise(LARGE))


def reseed(worker):
    np.random.seed(data.get_worker_info().seed % 2**32)
    random.seed(worker)


@st.composite
def cases(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    options = {
        "num_workers": one_of(2, 1, 3, 0),
        "batch_size": one_of(3, 1, 4, None),
        "collate_fn": one_of(None, None, data.default_collate, unchanged, collate_with_noise),
        "worker_init_fn": one_of(None, reseed),
    }
    if options["batch_size"]:
        options["drop_last"] = one_of(False, True)
    elif options["collate_fn"] is data.default_collate:
        options["collate_fn"] = None
    if options["num_workers"]:
        options["prefetch_factor"] = one_of(None, 1, 5)
        options["persistent_workers"] = one_of(False, True)
        options["timeout"] = one_of(0, 60)
    kind = one_of(*MAPS, *ITERABLES, "uneven shards")
    return {
        "kind": kind,
        "order": one_of(*ORDERS) if kind in MAPS else "sequential",
        "count": one_of(13, 1, 2, 8),
        "layout": draw(LAYOUTS),
        "own_generator": one_of(False, True),
        "options": options,
    }


def train(loader_class, seed, kind, order, count, layout, own_generator, options):
    """Every batch of two epochs, and the random state that the trainer sees along the way."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    generator = torch.Generator().manual_seed(seed + 1)
    loader = loader_class(
        (MAPS | ITERABLES)[kind](Items(count, sample, layout)),
        generator=generator if own_generator else None,
        **options | ORDERS[order](count),
    )
    seen = [len(loader)] if kind in MAPS else []
    for epoch in range(2):
        if order == "distributed":
            loader.sampler.set_epoch(epoch)
        seen.append([(batch, noise(1)) for batch in loader])
    return [*seen, torch.get_rng_state(), generator.get_state(), noise(1)]


@pytest.mark.parametrize("examples", [25, pytest.param(120, marks=pytest.mark.slow)])
def test_any_dataset_and_arguments_give_torchs_batches(examples):
    @seeded(examples)
    @given(cases(), st.integers(0, 2**31))
    def check(case, seed):
        assert_same(train(DataLoader, seed, **case), train(TorchLoader, seed, **case))

    check()


@pytest.mark.parametrize("method", START_METHODS)
def test_every_start_method_gives_torchs_batches(method):
    layout = ("dict", [(leaf, size) for leaf in LEAVES for size in (SMALL, LARGE)])

    def run(loader_class, context):
        options = {"num_workers": 2, "batch_size": 3, "persistent_workers": True}
        options |= {"multiprocessing_context": context, "worker_init_fn": reseed}
        return train(loader_class, 5, "map", "shuffle", 13, layout, False, options)

    assert_same(run(DataLoader, method), run(TorchLoader, "fork"))
