"""What programs that were written for torch's loader rely on."""

import collections
import subprocess
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from loaders import (
    LARGE,
    SMALL,
    DataLoader,
    Items,
    TorchLoader,
    assert_same,
    filled,
    numbers_in,
    torch,
    unchanged,
)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_subclass_keeps_a_device_of_its_own(is_first):
    class OnDevice(DataLoader):
        def __init__(self):
            self.device = "meta" if is_first else None
            super().__init__(Items(1, filled))
            self.device = self.device or "meta"

    loader = OnDevice()
    assert (loader.device, next(iter(loader)).device.type) == ("meta", "cpu")


def test_with_no_workers_a_moved_batch_keeps_its_functions_and_its_graph():
    weight = torch.ones(3, requires_grad=True)
    dataset = [collections.defaultdict(lambda: 7, x=weight * 2)]
    (batch,) = DataLoader(dataset, None, collate_fn=unchanged, device="meta")
    assert (batch["x"].is_meta, batch["x"].grad_fn is not None, batch["other"]) == (True, True, 7)


class Locked:
    def __init__(self, number):
        self.number, self.lock = number, threading.Lock()


def test_reducers_of_multiprocessing_are_heeded():
    ForkingPickler.register(Locked, lambda locked: (Locked, (locked.number,)))
    loader = DataLoader(Items(2, Locked), None, num_workers=1)
    assert [batch.number for batch in loader] == [0, 1]


def test_a_storage_crosses():
    storage = torch.arange(5, dtype=torch.uint8).untyped_storage()
    (batch,) = DataLoader([storage], None, num_workers=1, collate_fn=unchanged)
    assert batch.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_the_trainer_exits_although_a_stuck_worker_takes_no_more_indices():
    program = """if True:
        import time
        from framelane.torch import DataLoader

        class Stuck:
            def __getitem__(self, index): time.sleep(1000)

        orders = [list(range(300_000))] * 4
        batches = iter(DataLoader(Stuck(), batch_sampler=orders, num_workers=1, timeout=0.5))
        next(batches)
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert b"timed out" in result.stderr


def test_it_may_take_the_place_of_torchs_class(monkeypatch):
    monkeypatch.setattr(torch.utils.data, "DataLoader", DataLoader)
    assert numbers_in(torch.utils.data.DataLoader(Items(3, filled), num_workers=1)) == [0, 1, 2]


def test_a_subclass_may_wrap_the_iterator_of_persistent_workers():
    class Wrapper:
        def __init__(self, inner):
            self.inner, self._reset = inner, inner._reset

        def __next__(self):
            return next(self.inner)

    class Wrapping(DataLoader):
        def _get_iterator(self):
            return Wrapper(super()._get_iterator())

    loader = Wrapping(Items(3, filled), num_workers=1, persistent_workers=True)
    assert [numbers_in(loader) for _ in range(2)] == [[0, 1, 2]] * 2


def test_a_fork_of_the_trainer_gets_persistent_workers_of_its_own():
    script = """if True:
        import os
        from framelane.torch import DataLoader
        loader = DataLoader(range(3), None, num_workers=1, persistent_workers=True)
        list(loader)
        if pid := os.fork():
            os.waitpid(pid, 0)
        print(list(loader), flush=True)
        os._exit(0)
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=100)
    assert result.stdout == b"[0, 1, 2]\n" * 2, result.stderr


def test_arrays_of_another_byte_order_arrive_as_from_torch():
    dataset = [np.arange(size, dtype=">f4") for size in (SMALL, LARGE)]
    options = {"batch_size": None, "num_workers": 1, "collate_fn": unchanged}
    assert_same(list(DataLoader(dataset, **options)), list(TorchLoader(dataset, **options)))
