"""The datasets of the loading benchmark, and each loader at its best settings."""

import importlib.util
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import resource_tracker
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import collate, default_collate_fn_map

import framelane.torch

ENDLESS = 1 << 30
PREFETCH = 2  # Batches for each worker, which is torch's default.

_kept_until_exit: list[Any] = []


class Ready(torch.utils.data.Dataset):
    """Samples that cost nothing to make, each labelled with its index."""

    def __init__(self, samples: list[Any], length: int = ENDLESS) -> None:
        self.samples, self.length = samples, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.samples[index % len(self.samples)], index


def arrays(count: int, shape: tuple[int, ...], dtype: torch.dtype, length: int = ENDLESS) -> Ready:
    noise = torch.randint(200, shape, dtype=torch.uint8).to(dtype)
    return Ready([noise + number % 50 for number in range(count)], length)


def dicts() -> Ready:
    kinds = [((128,), torch.int64), ((32,), torch.float32), ((4, 4), torch.uint8)] * 16
    return Ready(
        [
            {str(k): torch.randint(200, shape, dtype=kind) for k, (shape, kind) in enumerate(kinds)}
            for _ in range(33)
        ]
    )


class Jpegs(Ready):
    """Pictures of ImageNet's usual size, which are decoded and resized."""

    def __init__(self) -> None:
        cv2.setNumThreads(0)
        random, files = np.random.default_rng(0), []
        for _ in range(17):
            image = cv2.resize(random.integers(0, 230, (24, 32, 3), np.uint8), (500, 375))
            image += random.integers(0, 25, image.shape, np.uint8)
            files.append(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 90])[1])
        super().__init__(files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        file, label = super().__getitem__(index)
        image = cv2.resize(cv2.imdecode(file, cv2.IMREAD_COLOR), (224, 224))
        return torch.from_numpy(np.ascontiguousarray(image.transpose(2, 0, 1))), label


def leaves(batch: Any) -> list[torch.Tensor]:
    """Every tensor of a batch, with the labels last."""
    data, labels = batch
    return [*data.values(), labels] if isinstance(data, dict) else [data, labels]


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    data, labels = batch
    if isinstance(data, dict):
        return {key: function(value) for key, value in data.items()}, function(labels)
    return function(data), function(labels)


@dataclass
class Job:
    dataset: Ready
    batch_size: int
    workers: int
    device: str

    def samples(self, number: int) -> list[Any]:
        first = number * self.batch_size
        return [self.dataset[index] for index in range(first, first + self.batch_size)]

    def batch(self, number: int) -> Any:
        return default_collate(self.samples(number))

    def batch_bytes(self) -> int:
        return self.batch_size * sum(
            leaf.nbytes for leaf in leaves(default_collate([self.dataset[0]]))
        )

    def loader(self, kind: type, **options: Any) -> Iterable[Any]:
        return kind(
            self.dataset,
            batch_size=self.batch_size,
            num_workers=self.workers,
            prefetch_factor=PREFETCH,
            persistent_workers=True,
            **options,
        )


def torch_loader(job: Job, **options: Any) -> Iterable[Any]:
    return job.loader(torch.utils.data.DataLoader, pin_memory=job.device == "cuda", **options)


def torch_named_files(job: Job) -> Iterable[Any]:
    """Saves a connection to the worker for each tensor."""
    torch.multiprocessing.set_sharing_strategy("file_system")
    return torch_loader(job)


def torch_no_workers(job: Job) -> Iterable[Any]:
    """Moves nothing between processes, but loads only while the loop waits."""
    torch.set_num_threads(job.workers)
    return torch.utils.data.DataLoader(job.dataset, job.batch_size, pin_memory=job.device == "cuda")


def framelane_loader(job: Job, **options: Any) -> Iterable[Any]:
    if job.device == "cuda":
        options["device"] = "cuda"
    return job.loader(framelane.torch.DataLoader, **options)


def framelane_pinned(job: Job) -> Iterable[Any]:
    return job.loader(framelane.torch.DataLoader, pin_memory=True)


def _spdl_pipeline(job: Job, source: Iterable[Any], stage: Callable[[Any], Any]) -> Iterator[Any]:
    """Runs `stage` on threads, and then uploads on one more, as SPDL's manual advises."""
    from spdl.io import transfer_tensor_h2d
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(source).pipe(stage, concurrency=job.workers)
    if job.device == "cuda":
        torch.cuda.init()  # Before the threads race to do it.
        builder.pipe(transfer_tensor_h2d, executor=ThreadPoolExecutor(1))
    pipeline = builder.add_sink(3).build(num_threads=job.workers + 1)
    with pipeline.auto_stop():
        yield from pipeline.get_iterator(timeout=30)


def spdl_threads(job: Job) -> Iterable[Any]:
    """One process, so Python code in a dataset takes turns. It collates into pinned memory."""

    def stack(tensors: list[torch.Tensor], collate_fn_map: Any) -> torch.Tensor:
        shape, dtype = (len(tensors), *tensors[0].shape), tensors[0].dtype
        out = torch.empty(shape, dtype=dtype, pin_memory=job.device == "cuda")
        return torch.stack(tensors, out=out)

    def load(number: int) -> Any:
        rules = {**default_collate_fn_map, torch.Tensor: stack}
        return collate(job.samples(number), collate_fn_map=rules)

    return _spdl_pipeline(job, itertools.count(), load)


def spdl_pool(job: Job) -> Iterable[Any]:
    """Each worker is a process with a shared-memory pool, whose batches are read in place."""
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    def load(worker: int) -> Iterator[Any]:
        # Small arrays are pickled, which is much quicker for NumPy's than for torch's.
        for number in itertools.count(worker, job.workers):
            yield map_leaves(torch.Tensor.numpy, job.batch(number))

    # SPDL removes its files itself, and Python's tracker then prints a traceback for each.
    resource_tracker.register = resource_tracker.unregister = lambda *_: None
    size = job.batch_bytes() + (1 << 16)  # With room for alignment.
    workers = [
        iterate_in_subprocess(
            partial(load, worker),
            mp_context="fork",
            arena=SharedMemorySegmentPool(size, PREFETCH + 1),
        )
        for worker in range(job.workers)
    ]
    _kept_until_exit.append(workers)  # A pool must outlive its batches.
    turns = itertools.cycle([iter(worker) for worker in workers])
    batches = (map_leaves(torch.from_numpy, next(worker)) for worker in turns)
    if job.device == "cuda":
        return _spdl_pipeline(job, batches, partial(map_leaves, torch.Tensor.pin_memory))
    return batches


def contenders(device: str) -> dict[str, Callable[[Job], Iterable[Any]]]:
    found: dict[str, Callable[[Job], Iterable[Any]]] = {
        "torch": torch_loader,
        "torch-unordered": partial(torch_loader, in_order=False),
        "torch-file_system": torch_named_files,
        "torch-no-workers": torch_no_workers,
        "framelane": framelane_loader,
    }
    if device == "cuda":
        found["framelane-pin_memory"] = framelane_pinned
    if importlib.util.find_spec("spdl"):
        found |= {"spdl-threads": spdl_threads, "spdl-pool": spdl_pool}
    return found
