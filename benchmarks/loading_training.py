"""Whole training runs for the loading benchmark, timed from a fresh process to the last epoch."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from benchmarks.loading_contenders import Job, arrays, framelane_loader, torch_loader

CLASSES = 10
LOADERS = {"torch": torch_loader, "framelane": framelane_loader}


@dataclass
class Training:
    """A convnet on decoded 3x224x224 images: one layer on patches, then `depth` 3x3 layers."""

    dtype: torch.dtype
    batch_size: int
    patch: int
    width: int
    depth: int
    epochs: int
    steps: int

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return (
            f"{self.depth + 1}-layer convnet of width {self.width}, {self.epochs} epochs of "
            f"{self.steps} batches of {self.batch_size} {dtype} images"
        )

    def job(self, workers: int, device: str) -> Job:
        dataset = arrays(1000, (3, 224, 224), self.dtype, self.steps * self.batch_size)
        return Job(dataset, self.batch_size, workers, device)

    def model(self) -> nn.Module:
        layers = [nn.Conv2d(3, self.width, self.patch, self.patch), nn.ReLU()]
        for _ in range(self.depth):
            convolution = nn.Conv2d(self.width, self.width, 3, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(self.width), nn.ReLU()]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(self.width, CLASSES)]
        return nn.Sequential(*layers, *head)


# The light model waits for its loader, and the heavy one does not.
TRAININGS = {
    "cuda": {
        "train-light": Training(torch.uint8, 256, patch=8, width=64, depth=2, epochs=4, steps=96),
        "train-heavy": Training(torch.uint8, 256, patch=8, width=512, depth=6, epochs=2, steps=36),
    },
    "cpu": {
        "train-light": Training(torch.float32, 64, patch=16, width=16, depth=1, epochs=4, steps=32),
        "train-heavy": Training(torch.uint8, 16, patch=8, width=128, depth=3, epochs=2, steps=8),
    },
}


def train(report: Callable[[Any], None], training: Training, job: Job, contender: str) -> None:
    """Reports the seconds that each epoch took, with start-up in the first, and the last loss."""
    start, epochs, cuda = time.perf_counter(), [], job.device == "cuda"
    torch.manual_seed(0)
    layout = torch.channels_last if cuda else torch.contiguous_format
    dtype = torch.bfloat16 if cuda else torch.float32
    model = training.model().to(job.device, memory_format=layout)
    loader = LOADERS[contender](job, shuffle=True)
    for _ in range(training.epochs):
        for batch in loader:
            images, indices = (tensor.to(job.device, non_blocking=True) for tensor in batch)
            images = images.to(dtype, memory_format=layout).div_(255)
            with torch.autocast(job.device, torch.bfloat16, enabled=cuda):
                loss = nn.functional.cross_entropy(model(images), indices % CLASSES)
            loss.backward()
            # Plain SGD: torch.optim would add seconds of imports to both runs.
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.sub_(parameter.grad, alpha=0.05)
                    parameter.grad = None
        last = loss.item()  # Waits for the GPU.
        epochs.append(time.perf_counter() - start - sum(epochs))
    report((epochs, last))
