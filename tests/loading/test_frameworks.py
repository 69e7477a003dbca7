"""Training with framelane's loader gives exactly what training with torch's gives."""

import importlib.util
import multiprocessing
import os
import random
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs torch")

from framelane.torch import DataLoader  # noqa: E402

CLASSES = 4
EPOCHS = 2
BATCHES = 6
SETTINGS = {"batch_size": 8, "num_workers": 2}
# What framelane's loader is given. Each is tried in the same child, since imports take seconds.
OPTIONS = {"cpu": [{}], "cuda": [{"pin_memory": True}, {"device": "cuda"}]}


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def offline_and_repeatable(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def needs(package):
    """Imports nothing: the frameworks change global state, so they stay in children."""
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


class Augmented(torch.utils.data.Dataset):
    """Cropped, flipped and noisy images, drawn from all three generators that torch seeds."""

    def __init__(self):
        count, generator = BATCHES * SETTINGS["batch_size"], torch.Generator().manual_seed(1)
        self.images = torch.rand(count, 3, 72, 72, generator=generator)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        top, left = np.random.randint(9, size=2)
        image = self.images[index, :, top : top + 64, left : left + 64]
        if random.random() < 0.5:
            image = image.flip(2)
        return image + torch.randn(image.shape) / 10, index % CLASSES


def set_up_child():
    multiprocessing.set_start_method("fork", force=True)  # Workers then import nothing.
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True, warn_only=True)


def small_model():
    nn = torch.nn
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(256, CLASSES))


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def where(tensor):
    """The name of the mapping that a host tensor lies in, or "cuda"."""
    if tensor.is_cuda:
        return "cuda"
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "lane" if "memfd:framelane-" in line else " ".join(line.split()[5:])
    raise AssertionError("the tensor is not mapped")


def fit_with_lightning(parent, device, distributed, folder):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self, make_loader):
            super().__init__()
            self.model, self.make_loader = small_model(), make_loader
            self.places, self.validation_losses = set(), []

        def val_dataloader(self):
            # Lightning rebuilds a hook's loader from its arguments, and others from attributes.
            return self.make_loader()

        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.places.add(where(batch[0]))
            return batch

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def validation_step(self, batch):
            self.validation_losses.append(self.training_step(batch).item())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    def fit(kind, options):
        lightning.seed_everything(0, workers=True, verbose=False)
        module = Module(lambda: kind(Augmented(), persistent_workers=True, **SETTINGS, **options))
        before, loader = weights(module), kind(Augmented(), shuffle=True, **SETTINGS, **options)
        trainer = lightning.Trainer(
            accelerator=device,
            devices=1,
            strategy=DDPStrategy(process_group_backend="gloo") if distributed else "auto",
            plugins=[LightningEnvironment()],  # Looking for a cluster would start MPI.
            max_epochs=EPOCHS,
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, loader)
        for used in (trainer.train_dataloader, trainer.val_dataloaders):
            assert type(used) is kind
            assert isinstance(used.sampler, torch.utils.data.DistributedSampler) == distributed
        assert weights(module) != before
        assert len(module.validation_losses) >= EPOCHS * BATCHES
        return (weights(module), module.validation_losses), module.places

    set_up_child()
    if distributed:
        # A group that meets in a file: Lightning's own would listen on every interface.
        os.environ["MASTER_PORT"] = "0"
        meeting = f"file://{folder}/group"
        torch.distributed.init_process_group("gloo", meeting, rank=0, world_size=1)
    expected, _ = fit(torch.utils.data.DataLoader, {})
    for options in OPTIONS[device]:
        result, places = fit(DataLoader, options)
        assert result == expected, options
        assert places == {options.get("device", "lane")}, (options, places)


@needs("lightning")
@pytest.mark.parametrize("distributed", [False, True], ids=["as_given", "rebuilt_for_ddp"])
def test_lightning_reaches_the_same_weights(spawn, device, distributed, tmp_path):
    spawn(fit_with_lightning, device, distributed, tmp_path).result()


def train(model, optimizer, loader, device, backward=torch.Tensor.backward):
    losses = []
    for _ in range(EPOCHS):
        for batch in loader:
            images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
            output = model(images.sub_(0.5))
            loss = torch.nn.functional.cross_entropy(getattr(output, "logits", output), labels)
            optimizer.zero_grad()
            backward(loss)
            optimizer.step()
            losses.append(loss.detach())  # Not read yet, so the host runs ahead of a GPU.
    losses = torch.stack(losses).tolist()
    assert len(set(losses)) == EPOCHS * BATCHES
    return losses, weights(model)


def train_with_accelerate(parent, device):
    from accelerate import Accelerator

    def fit(kind, options):
        torch.manual_seed(0)
        model, loader = small_model(), kind(Augmented(), shuffle=True, **SETTINGS, **options)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        return train(*accelerator.prepare(model, optimizer, loader), device, accelerator.backward)

    set_up_child()
    accelerator = Accelerator(cpu=device == "cpu")
    assert accelerator.device.type == device
    expected = fit(torch.utils.data.DataLoader, {})
    for options in OPTIONS[device]:
        assert fit(DataLoader, options) == expected, options
    for options in OPTIONS[device]:
        loader = DataLoader(Augmented(), **SETTINGS, **options)
        prepared = accelerator.prepare_data_loader(loader, device_placement=False)
        places = {where(images) for images, _ in prepared}
        assert places in ({"lane"}, {options.get("device", "lane")}), (options, places)


@needs("accelerate")
def test_accelerate_reaches_the_same_weights_and_keeps_the_lanes(spawn, device):
    spawn(train_with_accelerate, device).result()


def train_a_resnet(parent, device):
    from transformers import ResNetConfig, ResNetForImageClassification

    def fit(kind, options):
        torch.manual_seed(0)
        model = ResNetForImageClassification(config).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        loader = kind(Augmented(), shuffle=True, **SETTINGS, **options)
        return train(model, optimizer, loader, device)

    set_up_child()
    # ResNet-18, at a quarter of its width.
    config = ResNetConfig(
        layer_type="basic",
        depths=[2, 2, 2, 2],
        embedding_size=16,
        hidden_sizes=[16, 32, 64, 128],
        num_labels=CLASSES,
    )
    expected_losses, expected_weights = fit(torch.utils.data.DataLoader, {})
    for options in OPTIONS[device]:
        losses, trained = fit(DataLoader, options)
        assert losses == expected_losses, (options, losses, expected_losses)
        assert trained == expected_weights, options


@needs("transformers")
def test_a_resnet_reaches_the_same_losses_with_random_augmentation(spawn, device):
    spawn(train_a_resnet, device).result()
