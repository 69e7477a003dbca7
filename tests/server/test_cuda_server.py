"""What only a server on an NVIDIA GPU does."""

import contextlib
import queue
import resource
import time
from pathlib import Path

import numpy as np
import pytest
from servers import FAIL, PATIENCE_S, Served, assert_doubles, firsts_of, number
from support.arrays import assert_same, fill, pattern
from support.gpu import occupy, used_bytes
from support.peers import in_thread
from support.processes import eventually, wait_to_be_killed
from support.programs import Program

import framelane as fl
from framelane import _native

pytestmark = pytest.mark.gpu


def serve_each_kind_of_array(parent):
    import cupy
    import torch

    kinds = {"torch": torch.Tensor, "cupy": cupy.ndarray, "dlpack": fl.View}

    def slowly_add_one(x, kind):
        assert isinstance(x, kinds[kind])
        stream = cupy.cuda.get_current_stream()
        assert stream.ptr == torch.cuda.current_stream().cuda_stream != 0
        array = cupy.from_dlpack(x) if kind == "dlpack" else x
        occupy(stream, 20)  # A reply that did not wait for the stream would lack the sum.
        array += 1
        return array

    with contextlib.ExitStack() as stack:
        for kind in kinds:
            options = {"device": "cuda", "arrays": kind, "with_meta": True, "workers": 2}
            stack.enter_context(fl.Server(kind, slowly_add_one, **options))
        parent.send(list(kinds))
        wait_to_be_killed()


def test_each_kind_of_array_comes_with_the_workers_stream_current(spawn):
    for kind in spawn(serve_each_kind_of_array).receive():
        with fl.Client(kind) as client:
            images = [pattern(seed, (224, 224, 3)) for seed in range(4)]
            futures = [client.submit(image, meta=kind) for image in images]
            for image, future in zip(images, futures, strict=True):
                assert_same(future.result(PATIENCE_S), image + 1)


def call_with_gpu_memory(parent):
    import cupy

    values = np.arange(64 * 32).reshape(64, 32)
    with fl.Client("model") as client, fl.Memory.create(1 << 20, device="cuda") as memory:
        view = memory.array(values.shape, "int64", offset=512)
        fill(view, np.zeros_like(values))
        future = client.submit(view, copy=False)
        fill(view, values)  # A copy would have missed this.
        cupy.cuda.Device().synchronize()
        parent.send()
        assert_same(future.result(PATIENCE_S), values * 2)
        assert_same(client.call(cupy.from_dlpack(view).T[::2]), values.T[::2] * 2)
        assert_same(client.call(cupy.asarray(values)), values * 2)
        assert_same(view, values)


def serve_on_given_streams(parent):
    import cupy
    import torch

    def slowly_add_one(x, handle):
        stream = cupy.cuda.get_current_stream()
        assert stream.ptr == torch.cuda.current_stream().cuda_stream == handle
        occupy(stream, 20)
        return x + 1

    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        options = {"device": "cuda", "with_meta": True, "stream": stream}
        with fl.Server("detect", slowly_add_one, **options), fl.Client("detect") as client:
            for value in range(3):
                reply = client.call(number(value), meta=stream.cuda_stream, timeout=PATIENCE_S)
                assert_same(reply, number(value) + 1)


def test_a_given_stream_is_the_workers(spawn):
    spawn(serve_on_given_streams).result()


def test_gpu_memory_goes_by_reference(spawn):
    server = Served(spawn, device="cuda")
    with fl.Client("model") as client:
        server.hold(client)
        child = spawn(call_with_gpu_memory)
        child.receive()
        server.open_gate()
        child.result()


def call_and_read_own_maps(parent):
    with fl.Client("model") as client:
        assert_doubles(client)
    parent.send(Path("/proc/self/maps").read_text())


def connect_256_and_idle(parent):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    clients = [fl.Client("model") for _ in range(256)]
    for value, client in enumerate(clients):
        assert (client.call(number(value, 8192), timeout=PATIENCE_S) == 2 * value).all()
    parent.send()
    wait_to_be_killed()


def gpu_bytes(_server):
    return used_bytes()


def test_clients_load_no_cuda_and_take_no_gpu_memory(spawn):
    server = Served(spawn, device="cuda", max_batch=8)
    with Program(call_and_read_own_maps) as program:
        assert "libcuda" not in program.receive()
    with fl.Client("model") as client:
        assert client.call(number(1, 8192))[0] == 2
    before = server.ask(gpu_bytes)
    spawn(connect_256_and_idle).receive()
    eventually(lambda: server.stats().clients == 256)
    assert server.ask(gpu_bytes) - before < 32 << 20  # Pinned pages need page tables there.


def serve_until_a_kernel_faults(parent):
    import cupy

    crash = cupy.RawKernel('extern "C" __global__ void crash(int* to) { *to = 1; }', "crash")

    def crash_on_request(x):
        if int(x[0]) == FAIL:
            parent.receive()
            crash((1,), (1,), (cupy.uint64(8),))
        return x

    with fl.Server("model", crash_on_request, device="cuda", arrays="cupy") as server:
        parent.send()
        with pytest.raises(fl.DeviceError, match="restarting"):
            server.serve_forever()
    parent.send()


def test_a_faulting_kernel_stops_the_server_and_leaves_no_caller_waiting(spawn):
    child = spawn(serve_until_a_kernel_faults)
    child.receive()
    with fl.Client("model") as client, fl.Client("model") as other:
        assert firsts_of([client.submit(number(1))]) == [1]
        guilty = client.submit(number(FAIL))
        queued = [client.submit(number(value)) for value in range(4)]
        child.send()
        assert isinstance(guilty.exception(PATIENCE_S), fl.RemoteError)
        child.receive()
        for call in [*queued, in_thread(other.call, number(1))]:
            assert isinstance(call.exception(PATIENCE_S), fl.ServerStopped | fl.PeerDied)


def test_client_memory_is_pinned_once_and_the_next_batch_is_uploaded_ahead(torch):
    """The third request's content is overwritten while the second is being computed."""
    memory = fl.Memory.create(1 << 20)
    shared, started, proceed = memory.array(1 << 20, "uint8"), queue.Queue(), queue.Queue()

    def first_byte(x):
        torch.cuda.synchronize()
        started.put(None)
        proceed.get(timeout=PATIENCE_S)
        return x[0]

    with fl.Server("detect", first_byte, device="cuda") as server, fl.Client("detect") as client:
        shared[:] = 1
        futures = [client.submit(shared, copy=False)]
        started.get(timeout=PATIENCE_S)
        [caller] = server._state._clients
        [region] = caller._blocks.values()
        futures += [client.submit(shared, copy=False) for _ in range(2)]
        proceed.put(None)
        started.get(timeout=PATIENCE_S)
        shared[:] = 2
        proceed.put(None)
        proceed.put(None)
        assert [future.result(PATIENCE_S) for future in futures] == [1, 1, 1]
        assert region.is_pinned
        assert list(caller._blocks.values()) == [region]


def test_requests_are_uploaded_while_their_batch_fills(torch, monkeypatch):
    """Batches change in size and shape, so that some of the early copies are in vain."""
    shared = fl.Memory.create(1 << 20).array(1 << 16, "int32")
    options = {"device": "cuda", "max_batch": 3, "max_wait_us": 500e3}
    with contextlib.ExitStack() as stack:
        stack.enter_context(fl.Server("detect", lambda x: {k: x[k] + 1 for k in x}, **options))
        clients = [stack.enter_context(fl.Client("detect")) for _ in range(3)]

        def call_in_turn(arrays, between=lambda: None):
            futures = []
            for client, array in zip(clients, arrays, strict=False):
                if futures:  # Not after the last, whose upload only begins with the batch.
                    time.sleep(0.03)
                    between()
                futures.append(
                    client.submit({"small": array[:3].copy(), "whole": array}, copy=False)
                )
            return [future.result(PATIENCE_S) for future in futures]

        rounds = [[9, 9, 9], [9, 9, 9], [9, 9], [9, 9], [9, 9, 9], [9, 5, 9], *[[1 << 16] * 3] * 2]
        for turn, sizes in enumerate(rounds):
            arrays = [np.full(n, 10 * turn + row, "int32") for row, n in enumerate(sizes)]
            for array, reply in zip(arrays, call_in_turn(arrays), strict=True):
                assert_same(reply["small"], array[:3] + 1)
                assert_same(reply["whole"], array + 1)

        def queue_uploads(targets, addresses, sizes, *rest):
            status = real_queue_uploads(targets, addresses, sizes, *rest)
            if shared.nbytes in sizes:
                uploads.put(len(sizes))
            return status

        def edit_once_uploaded():
            assert uploads.get(timeout=PATIENCE_S) == 1
            torch.cuda.synchronize()
            np.add(shared, 1, out=shared)

        uploads, real_queue_uploads = queue.Queue(), _native.queue_uploads
        monkeypatch.setattr(_native, "queue_uploads", queue_uploads)
        shared[:] = 0
        replies = call_in_turn([shared] * 3, edit_once_uploaded)
        assert [reply["whole"][-1] for reply in replies] == [1, 2, 3]


def serve_with_one_buffer(parent, stream):
    """Its launch is quick and its kernel slow, and every batch's result lies in one buffer."""
    import cupy
    from support.gpu import occupy

    buffer, launched_early = cupy.zeros((2, 4), "int64"), []

    def function(batch):
        stream = cupy.cuda.get_current_stream()
        launched_early.append(not stream.done)
        occupy(stream, 20)
        if len(batch) != 2:
            return batch * 2
        return cupy.multiply(batch, 2, out=buffer)

    options = {"device": "cuda", "arrays": "cupy", "max_batch": 2, "stream": stream}
    with fl.Server("model", function, **options) as server:
        parent.send()
        parent.receive()
        return sum(launched_early), server.stats()


@pytest.mark.parametrize("stream", [None, 0])
def test_a_batch_is_launched_before_the_last_is_answered(spawn, stream):
    child = spawn(serve_with_one_buffer, stream)
    child.receive()
    with fl.Client("model") as client:
        futures = [client.submit(number(value)) for value in range(100)]
        cancelled = [future.cancel() for future in futures[60::7]]
        kept = [(value, future) for value, future in enumerate(futures) if not future.cancelled()]
        assert firsts_of([future for _, future in kept]) == [2 * value for value, _ in kept]
    child.send()
    launched_early, stats = child.result()
    assert launched_early > 20
    assert (stats.calls, stats.cancelled) == (len(kept), sum(cancelled))


def test_each_process_has_the_gpu():
    from functions import slowly_double

    options = {"device": "cuda", "arrays": "cupy", "max_batch": 4, "processes": 2}
    with fl.Server("model", slowly_double, **options) as server, fl.Client("model") as client:
        replies = client.map((number(value) for value in range(50)), timeout=60)
        assert [reply[0] for reply in replies] == list(range(0, 100, 2))
        assert server.stats().devices == ("cuda:0",)


def test_a_worker_on_the_default_stream_takes_arrays_from_anywhere(spawn):
    Served(spawn, device="cuda", stream=0, max_batch=3, max_wait_us=5e6)
    with fl.Memory.create(64) as host, fl.Client("model") as client:
        (strided := host.array(8, "int64")[::2])[:] = 2
        for _ in range(5):
            futures = [client.submit(data, copy=False) for data in (number(1), strided, number(3))]
            assert firsts_of(futures) == [2, 4, 6]
