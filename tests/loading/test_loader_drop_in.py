"""What programs that were written for torch's loader rely on."""

import collections
import subprocess
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
from loaders import DataLoader, Items, filled, torch, unchanged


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
