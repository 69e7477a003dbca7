"""Pinned batches and uploaded ones stay right, however late the GPU gets to them."""

import threading

import pytest
from batch_kinds import STRUCTURES, TENSORS, packed
from loaders import (
    LARGE,
    SMALL,
    DataLoader,
    Items,
    TorchLoader,
    assert_same,
    filled,
    number_in,
    numbers_in,
    torch,
    unchanged,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::UserWarning")]
MIB = 1 << 20
COUNT = 32
CYCLES = 30_000_000  # About 15 ms, in which the workers could refill every slot.


def image_and_label(index, image_size=MIB // 4, label_size=SMALL):
    return filled(index, image_size), filled(index, label_size)


def warm_loader(**options):
    """Pinning or allocating a new block may wait for the GPU, which would hide a race."""
    options = {"num_workers": 2, "persistent_workers": True} | options
    loader = DataLoader(Items(COUNT, image_and_label), **options)
    for batch in loader:
        for tensor in batch:
            tensor.cuda().add_(0).clone()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    return loader


def assert_in_order(batches):
    assert [numbers_in(batch) for batch in batches] == [[index] * 2 for index in range(COUNT)]


def test_batches_are_pinned_with_no_thread():
    threads = set(threading.enumerate())
    loader = DataLoader(Items(COUNT, image_and_label), num_workers=2, pin_memory=True)
    for index, (image, label) in enumerate(loader):
        assert (image.is_pinned(), label.is_pinned()) == (True, True)
        assert numbers_in([image, label]) == [index, index]
        assert set(threading.enumerate()) <= threads
    del loader
    assert image.is_pinned()
    assert number_in(image.cuda()) == COUNT - 1


def test_every_batch_of_a_long_list_is_pinned():
    batches = list(DataLoader(Items(1100, filled), num_workers=1, pin_memory=True))
    assert all(batch.is_pinned() for batch in batches)
    assert numbers_in(batches) == list(range(1100))


class PinsItself:
    def __init__(self, samples):
        self.images, self.asked = torch.stack(samples), False

    def pin_memory(self):
        self.images, self.asked = self.images.pin_memory(), True
        return self


@pytest.mark.parametrize("workers", [0, 1])
def test_a_custom_batch_is_asked_to_pin_itself(workers):
    options = {"num_workers": workers, "collate_fn": PinsItself, "pin_memory": True}
    (batch,) = DataLoader(Items(2, filled), 2, **options)
    assert batch.asked
    assert batch.images.is_pinned()
    assert numbers_in([batch.images]) == [0, 1]


def test_a_late_upload_of_a_dropped_pinned_batch_is_right():
    loader, side, uploads = warm_loader(pin_memory=True), torch.cuda.Stream(), []
    for batch in loader:
        with torch.cuda.stream(side):
            torch.cuda._sleep(CYCLES)
            uploads.append([tensor.to("cuda", non_blocking=True) for tensor in batch])
        del batch
    del loader
    side.synchronize()
    assert_in_order(uploads)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("cycles", [0, CYCLES], ids=["at once", "late"])
def test_an_uploaded_batch_is_right_on_a_side_stream_after_it_is_dropped(workers, cycles):
    loader = warm_loader(device="cuda", num_workers=workers, persistent_workers=workers > 0)
    side, copies = torch.cuda.Stream(), []
    for batch in loader:
        with torch.cuda.stream(side):
            torch.cuda._sleep(cycles)
            copies.append([tensor.clone() for tensor in batch])
        del batch
    del loader
    side.synchronize()
    assert all(tensor.is_cuda for batch in copies for tensor in batch)
    assert_in_order(copies)


def test_uploaded_batches_can_be_edited_and_kept():
    loader = warm_loader(device="cuda")
    kept = [[tensor.add_(5) for tensor in batch] for batch in loader]
    assert_in_order(loader)
    del loader
    assert_in_order([[tensor - 5 for tensor in batch] for batch in kept])


@pytest.mark.parametrize("workers", [0, 1])
def test_every_tensor_of_any_batch_is_uploaded(workers):
    kinds = [(name, size) for name in TENSORS | STRUCTURES for size in (SMALL, LARGE)]
    dataset = Items(len(kinds), lambda at: (TENSORS | STRUCTURES)[kinds[at][0]](kinds[at][1]))
    loader = DataLoader(dataset, None, num_workers=workers, collate_fn=unchanged, device="cuda")
    wrong = {}
    for kind, batch, expected in zip(kinds, loader, dataset, strict=True):
        try:
            assert_same(batch, expected, "cuda")
        except AssertionError as error:
            wrong[kind] = error
    assert wrong == {}


@pytest.mark.parametrize("workers", [0, 1])
def test_an_uploaded_packed_sequence_feeds_an_rnn(workers):
    """torch needs its `batch_sizes` on the host."""
    options = {"num_workers": workers, "collate_fn": unchanged, "device": "cuda"}
    (batch,) = DataLoader([packed(SMALL)], None, **options)
    assert (batch.data.is_cuda, batch.batch_sizes.is_cuda) == (True, False)
    assert torch.nn.GRU(4, 2).cuda()(batch)[1].shape == (1, 2, 2)


def test_uploaded_batches_are_torchs_from_the_same_seed():
    def run(loader_class, **options):
        torch.manual_seed(3)
        dataset = Items(22, lambda index: {"x": torch.rand(LARGE), "y": index, "name": str(index)})
        return list(loader_class(dataset, 4, shuffle=True, num_workers=2, **options))

    assert_same(run(DataLoader, device="cuda"), run(TorchLoader), "cuda")


@pytest.mark.parametrize("label_size", [SMALL, 25_000], ids=["96 B", "100 KB"])
def test_gpu_memory_is_bounded_while_labels_are_kept(label_size):
    warm_loader(device="cuda")
    torch.cuda.empty_cache()
    before, most, labels = torch.cuda.memory_reserved(), 0, []
    dataset = Items(128, image_and_label, 4 * MIB, label_size)
    for image, label in DataLoader(dataset, num_workers=2, device="cuda"):
        assert number_in(image) == len(labels)
        labels.append(label)
        most = max(most, torch.cuda.memory_reserved())
    assert most - before < 512 * MIB  # The images come to 2 GiB.
    assert numbers_in(labels) == list(range(128))


def test_no_stream_of_torchs_reuses_a_dropped_batch():
    batches, streams = iter(warm_loader(device="cuda")), [torch.cuda.Stream() for _ in range(64)]
    image = next(batches)[0]
    address = image.data_ptr()
    del image
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            tensors = [torch.empty(MIB, dtype=torch.uint8, device="cuda") for _ in range(8)]
        assert address not in [tensor.data_ptr() for tensor in tensors]
