"""OpenCL runs only in children, since its threads would not survive a fork of this process."""

import gc
import os
import sys
import threading
import time
from types import NoneType

import numpy as np
import pytest
from support.arrays import assert_same, pattern
from support.processes import eventually
from support.resources import mapped_bytes
from support.seals import anonymous_file, forbid_shrinking

import framelane as fl
from framelane.memory.opencl.zones import LARGEST_ZONE, Uploader

POCL = "Portable Computing Language"
POCL_CAP = 256 << 20


def compute(batch, metas):
    import pyopencl.array

    match metas[0]:
        case "double":
            return batch + batch
        case "views":
            return {"turned": batch.transpose((0, 2, 1)), "sparse": batch[:, ::-2, 1:]}
        case "queue":
            assert isinstance(batch, pyopencl.array.Array)
            return np.full(len(batch), batch.queue.int_ptr)
        case "spoil":
            pyopencl.enqueue_copy(batch.queue, batch.data, np.zeros(batch.shape, batch.dtype))
    return batch


def serve(parent, platform, workers):
    """Sends the device's cap, and then the sizes of the live zones whenever it is asked."""
    found = [d for d in fl.devices() if d.name.startswith("opencl") and platform in d.model]
    parent.send(found and found[0].max_allocation_bytes)
    options = {"max_batch": 8, "workers": workers, "with_meta": True}
    with fl.Server("cl", compute, device=found[0].name, **options):
        (uploader,) = (x for x in gc.get_objects() if type(x) is Uploader)
        while True:
            parent.receive()
            blocks = list(uploader._zones.values())
            parent.send(sorted((z.size, z.int_ptr) for zones in blocks for z in zones.values()))
            del blocks


class Served:
    def __init__(self, spawn, platform, workers=2):
        self.child = spawn(serve, platform, workers)
        self.cap = self.child.receive()
        if not self.cap:
            pytest.skip(f"needs pyopencl and the OpenCL platform {platform}")
        self.client = fl.Client("cl")

    def call(self, data, what=None):
        try:
            return self.client.call(data, meta=what, timeout=30)
        except fl.RemoteError as error:
            if "unknown target CPU" in str(error):
                pytest.skip("PyPI's PoCL cannot compile for this CPU. Install pocl-opencl-icd.")
            raise

    def zones(self):
        self.child.send()
        return self.child.receive()


def sparse_memory(size, offset=0):
    """Only the pages that are touched take memory."""
    fd = anonymous_file("framelane-sparse")
    try:
        os.ftruncate(fd, offset + size)
        forbid_shrinking(fd)
        return fl.Memory.from_fd(fd, size, offset=offset, writable=True)
    finally:
        os.close(fd)


def a_kernel_sees_each_new_request_in_a_reused_slot(served):
    for seed in range(20):
        image = pattern(seed, (256, 256, 3))
        assert_same(served.call(image, "double"), image + image)


def any_shape_and_type_arrives_whole(served):
    arrays = {
        "image": pattern(1),
        "scalar": np.array(2.5),
        "empty": np.empty((0, 3), "int16"),
        "half": pattern(2, (5,), "float16"),
    }
    reply = served.call(arrays)
    assert list(reply) == list(arrays)
    for name, array in arrays.items():
        assert_same(reply[name], array)


def results_may_have_any_strides(served):
    matrix = pattern(3, (7, 5), "int32")
    reply = served.call(matrix, "views")
    assert_same(reply["turned"], matrix.T)
    assert_same(reply["sparse"], matrix[::-2, 1:])


def batches_on_two_workers_keep_their_rows_apart(served):
    with fl.Memory.create(100 * 4096) as memory:
        rows = memory.array((100, 4096), "uint8")
        rows[...] = pattern(4, rows.shape)
        replies = [served.client.submit(row, copy=False) for row in rows]
        assert_same(np.stack([reply.result(30) for reply in replies]), rows)


def memory_is_read_afresh_and_never_written(served):
    with fl.Memory.create(1 << 20) as memory:
        array = memory.array((512, 512), "uint8", offset=1001)
        for seed in range(5):
            array[...] = expected = pattern(seed, array.shape)
            assert_same(served.call(array), expected)
            assert_same(served.call(array[::-3, 5:]), expected[::-3, 5:])
            assert not served.call(array, "spoil").any()
            assert_same(array, expected)


def a_large_block_is_wrapped_once_in_zones_that_go_with_it(served):
    zone, lead, tail = min(served.cap, LARGEST_ZONE), 100, 3 << 20

    def large_zones():
        return [entry for entry in served.zones() if entry[0] >= tail]

    with sparse_memory(zone + tail, offset=lead) as memory:
        across = memory.array((1 << 20,), "uint8", offset=zone - 300_001)
        seen = []
        for seed in range(4):
            across[...] = pattern(seed, across.shape)
            assert_same(served.call(across), across)
            seen.append(large_zones())
        assert [size for size, _ in seen[0]] == [lead + tail, zone]
        assert seen == [seen[0]] * 4
        del across
    eventually(lambda: not large_zones())
    eventually(lambda: mapped_bytes(served.child.pid) < zone)


def an_input_above_the_cap_fails_alone(served):
    with sparse_memory(served.cap + 1) as memory:
        before = served.client.submit(pattern(1))
        huge = served.client.submit(memory.array((memory.size,), "uint8"), copy=False)
        after = served.client.submit(pattern(2))
        with pytest.raises(fl.RemoteError, match=f"{memory.size} bytes is larger .* {served.cap}"):
            huge.result(30)
    assert_same(before.result(30), pattern(1))
    assert_same(after.result(30), pattern(2))


def each_worker_has_a_queue_of_its_own(served):
    queues = set()

    def both_answered():
        # Different shapes, which cannot share a batch.
        replies = [served.client.submit(np.zeros(n + 1), meta="queue") for n in range(16)]
        queues.update(int(reply.result(30)) for reply in replies)
        return len(queues) == 2

    eventually(both_answered)


def a_client_that_leaves_takes_its_zones_along(served):
    served.call(pattern(1))
    assert served.zones()
    served.client.close()
    eventually(lambda: not served.zones())


CHECKS = [
    a_kernel_sees_each_new_request_in_a_reused_slot,
    any_shape_and_type_arrives_whole,
    results_may_have_any_strides,
    batches_on_two_workers_keep_their_rows_apart,
    memory_is_read_afresh_and_never_written,
    a_large_block_is_wrapped_once_in_zones_that_go_with_it,
    an_input_above_the_cap_fails_alone,
    each_worker_has_a_queue_of_its_own,
    a_client_that_leaves_takes_its_zones_along,
]


@pytest.mark.parametrize("check", CHECKS)
def test_on_pocl(check, spawn, monkeypatch):
    monkeypatch.setenv("POCL_MEMORY_LIMIT", "1")
    served = Served(spawn, POCL)
    with served.client:
        assert served.cap == POCL_CAP
        check(served)


@pytest.mark.gpu
def test_on_nvidia_where_a_missing_map_would_show(spawn, monkeypatch, tmp_path):
    (tmp_path / "nvidia.icd").write_text("libnvidia-opencl.so.1\n")
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    served = Served(spawn, "NVIDIA")
    with served.client:
        for check in CHECKS:
            check(served)


def serve_lists_from_one_buffer(parent):
    """Every batch is full, so the next one is uploaded while this one is computed."""
    import pyopencl

    kept = []

    def into_buffer(batch, metas):
        if not kept:
            kept.append(pyopencl.array.empty(batch.queue, (2, 3), batch.dtype))
        pyopencl.enqueue_copy(batch.queue, kept[0].data, batch.data, byte_count=batch.nbytes)
        rows = kept[0][: len(batch)]
        return [rows, rows] if metas[0] else [rows[n] for n in range(len(batch))]

    name = next(d.name for d in fl.devices() if POCL in d.model)
    options = {"max_batch": 2, "max_wait_us": 600e6, "with_meta": True}
    with fl.Server("cl", into_buffer, device=name, **options), fl.Client("cl") as client:
        replies = [client.submit(np.full(3, value), meta=value >= 40) for value in range(42)]
        assert [reply.result(30).tolist() for reply in replies[:40]] == [[v] * 3 for v in range(40)]
        for reply in replies[40:]:
            assert "list of 2 for a batch of 1" in str(reply.exception(30))


def test_a_reused_buffer_and_a_list_of_outputs_mix_no_requests(spawn):
    pytest.importorskip("pyopencl")
    spawn(serve_lists_from_one_buffer).result()


def close_with_a_large_batch_on_its_way(parent):
    """The second call closes the server just after the third one's upload has begun."""
    names = [d.name for d in fl.devices() if POCL in d.model]
    if not names:
        return None
    all_sent = threading.Event()

    def close_when_told(array, meta):
        assert all_sent.wait(30)
        if meta == "close":
            server.close()
        return np.zeros(1)

    with (
        fl.Server("cl", close_when_told, device=names[0], with_meta=True) as server,
        fl.Client("cl") as client,
        sparse_memory(200 << 20) as memory,
    ):
        calls = [
            client.submit(np.zeros(1)),
            client.submit(np.zeros(1), meta="close"),
            client.submit(memory.array(200 << 20, "uint8"), copy=False),
        ]
        all_sent.set()
        errors = [type(call.exception(30)) for call in calls]
    time.sleep(0.5)  # A copy that was left running would now read unmapped memory.
    return errors


def test_stopping_waits_for_the_upload_of_a_batch_that_will_never_run(spawn):
    errors = spawn(close_with_a_large_batch_on_its_way).result()
    if errors is None:
        pytest.skip(f"needs pyopencl and the OpenCL platform {POCL}")
    assert errors == [NoneType, NoneType, fl.ServerStopped]


def refusal(parent, hidden, options):
    sys.modules.update(dict.fromkeys(hidden))
    with pytest.raises((fl.DeviceError, ValueError)) as caught:
        fl.Server("cl", abs, **options)
    return f"{caught.typename}: {caught.value}"


@pytest.mark.parametrize(
    ("hidden", "options", "expected"),
    [
        (["pyopencl"], {"device": "opencl"}, r'pip install "framelane[opencl]"'),
        ([], {"device": "opencl:99"}, "DeviceError: there is no opencl:99"),
        ([], {"device": "opencl", "arrays": "torch"}, "ValueError: on opencl, arrays is pyopencl"),
        ([], {"device": "opencl:x"}, 'ValueError: a device is "cpu", "cuda[:N]" or "opencl[:N]"'),
    ],
)
def test_a_server_that_cannot_start_says_why(spawn, hidden, options, expected):
    assert expected in spawn(refusal, hidden, options).result()
