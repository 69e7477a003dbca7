"""What goes in and comes out of a call, from threads, futures and asyncio."""

import asyncio
import concurrent.futures
import gc
import queue
import resource
import sys
import time

import numpy as np
import pytest
from servers import PATIENCE_S, Served, assert_doubles, echo, firsts_of, number
from support.arrays import assert_same, pattern
from support.peers import in_thread, is_blocked
from support.processes import eventually
from support.programs import Program

import framelane as fl
from framelane.serving import wire

WINDOW = 128


def test_arrays_and_dicts_come_back_whole_and_private(spawn, device):
    Served(spawn, echo, device=device)
    arrays = [
        pattern(1),
        pattern(2, (600, 800), "float32"),
        pattern(3, (9, 7), "int16").T[::2],
        pattern(4, (), "float64"),
        pattern(5, (0, 3)),
        pattern(6, (5,), "bool"),
    ]
    with fl.Client("model") as client:
        results = [client.call(array, timeout=PATIENCE_S) for array in arrays]
        named = client.call({str(i): array for i, array in enumerate(arrays)}, timeout=PATIENCE_S)
    for array, result, by_name in zip(arrays, results, named.values(), strict=True):
        assert_same(result, array)
        assert_same(by_name, array)
        assert result.flags.writeable


def compare_with_torch(parent, device):
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = torch.nn.ReLU(inplace=True), torch.nn.Linear(8, 5), torch.nn.ReLU(inplace=True)
    model = torch.nn.Sequential(*layers).to(device)
    inputs = torch.randn(20, 8)
    expected = model(inputs.to(device, copy=True)).detach().cpu().numpy()
    for max_batch in (None, 8):
        with fl.Server("model", model, device=device, max_batch=max_batch):
            parent.send((inputs.numpy(), expected))
            parent.receive()

    halves = inputs.to(torch.bfloat16)
    options = {"device": device, "arrays": "torch", "max_batch": 4, "max_wait_us": 60e6}
    with (
        fl.Server("halves", lambda x: {"same": x.mul_(2), "wide": x.float()}, **options),
        fl.Client("halves") as client,
    ):
        calls = [in_thread(client.call_frame, row) for row in halves[:4]]
        for row, call in zip(halves, calls, strict=False):
            reply = call.result(PATIENCE_S)
            assert torch.equal(torch.from_dlpack(reply["same"]), row * 2)
            assert reply["wide"].tolist() == (row * 2).tolist()


@pytest.mark.usefixtures("torch")
def test_a_torch_module_gives_its_own_results_and_bfloat16_survives(spawn, device):
    child = spawn(compare_with_torch, device)
    for _ in range(2):
        inputs, expected = child.receive()
        with fl.Client("model") as client, fl.Memory.create(inputs.nbytes) as memory:
            shared = memory.array(inputs.shape, inputs.dtype)
            shared[...] = inputs
            for rows in (inputs, shared):
                futures = [client.submit(row, copy=False) for row in rows]
                results = [future.result(PATIENCE_S) for future in futures]
                np.testing.assert_allclose(results, expected, atol=1e-5)
            assert_same(shared, inputs)
        child.send()
    child.result()


def call_and_list_modules(parent):
    with fl.Client("model") as client:
        assert_doubles(client)
    parent.send(list(sys.modules))


def test_a_client_imports_no_framework(spawn):
    Served(spawn)
    with Program(call_and_list_modules) as program:
        assert not {"torch", "cupy", "cuda"} & set(program.receive())


def test_threads_futures_and_tasks_share_a_client_beyond_its_window(spawn):
    Served(spawn, max_batch=16, workers=2)
    values = range(3 * WINDOW)

    def by_calling():
        return [int(client.call(number(v), timeout=PATIENCE_S)[0]) for v in values]

    def by_submitting():
        return firsts_of([client.submit(number(v), timeout=PATIENCE_S) for v in values])

    async def by_awaiting():
        results = await asyncio.gather(*(client.acall(number(v)) for v in values))
        return [int(result[0]) for result in results]

    with fl.Client("model") as client:
        ways = [by_calling] * 4 + [by_submitting] * 2 + [lambda: asyncio.run(by_awaiting())]
        for run in [in_thread(way) for way in ways]:
            assert run.result(PATIENCE_S) == [2 * v for v in values]


def test_a_full_window_makes_the_next_call_wait(spawn, caplog):
    server = Served(spawn)
    with fl.Client("model") as client:
        futures = [server.hold(client)] + [client.submit(number(v)) for v in range(1, WINDOW)]
        with pytest.raises(fl.Timeout, match="128 calls"):
            client.submit(number(0), timeout=0.02)
        with pytest.raises(fl.Timeout, match="128 calls"):
            asyncio.run(client.acall(number(0), timeout=0.02))
        waiting = in_thread(client.call, number(500))
        assert is_blocked(waiting)
        assert server.stats().queued == WINDOW - 1
        server.open_gate()
        assert firsts_of([*futures[1:], waiting]) == [*range(2, 2 * WINDOW, 2), 1000]
    assert not caplog.records


def test_a_callback_may_fill_the_window_and_call(spawn):
    server = Served(spawn)
    outcomes = queue.SimpleQueue()

    def call_more(_):
        futures = [client.submit(number(v), timeout=PATIENCE_S) for v in range(2 * WINDOW)]
        assert_doubles(client)
        outcomes.put(futures)

    with fl.Client("model") as client:
        server.hold(client).add_done_callback(call_more)
        server.open_gate()
        assert firsts_of(outcomes.get(timeout=PATIENCE_S)) == list(range(0, 4 * WINDOW, 2))


def test_a_cancelled_call_counts_as_done_and_disturbs_no_other(spawn):
    server = Served(spawn)
    with fl.Client("model") as client:
        held = server.hold(client)
        assert held.cancel()
        assert concurrent.futures.wait([held], PATIENCE_S).done == {held}
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(client.acall(number(1)), 0.02))
        server.open_gate()
        assert_doubles(client)


def test_a_frame_from_a_lane_is_data(spawn):
    Served(spawn, echo)
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader, fl.Client("model") as client:
        writer.write(pattern(1))
        writer.write({"y": pattern(2)})
        assert_same(client.call(reader.read(10)), pattern(1))
        assert_same(client.call(reader.read(10))["y"], pattern(2))
        assert reader.stats().held == 0


def test_replies_as_frames_count_against_max_held_and_stay_true(spawn):
    server = Served(spawn)
    with fl.Client("model", max_held=2) as client:
        began_ns = time.monotonic_ns()
        first, second = client.call_frame(number(1)), client.call_frame(number(2))
        assert began_ns < first.timestamp_ns < time.monotonic_ns()
        assert not first.array.flags.writeable
        with pytest.raises(fl.LimitExceeded, match="max_held"):
            client.call_frame(number(3))
        for value in range(600):
            assert_doubles(client, value)
        second.release()
        assert client.call_frame(number(3)).array[0] == 6
        server.child.kill()
    assert first.array.tolist() == [2] * 4


def is_writable(x):
    return np.array(x.flags.writeable)


@pytest.mark.parametrize("copy", [True, False])
def test_inputs_are_writable_unless_copy_is_false(spawn, copy):
    Served(spawn, is_writable, copy=copy)
    with fl.Client("model") as client, fl.Memory.create(64) as memory:
        assert client.call(number(1)) == copy
        assert client.call(memory.array(64, "uint8")) == copy


def scale(x, meta):
    return x * (1 if meta is None else meta["factor"])


def test_with_meta_passes_the_meta_of_each_call(spawn):
    Served(spawn, scale, with_meta=True)
    with fl.Client("model") as client, fl.Memory.create(32) as memory:
        shared = memory.array(4, "int64")
        shared[...] = 3
        for data in (number(3), shared):
            assert client.call(data)[0] == 3
            assert client.call(data, meta={"factor": 5, "note": "x" * 5000})[0] == 15


def test_bad_data_is_refused_by_the_client_and_takes_no_place(spawn):
    server = Served(spawn)
    with fl.Client("model") as client:
        for _ in range(WINDOW + 1):
            with pytest.raises(TypeError):
                client.call(object(), timeout=PATIENCE_S)
        with pytest.raises(TypeError, match="meta"):
            client.submit(number(1), meta=object())
        assert_doubles(client)
    assert server.stats().calls == 1


def test_calls_send_no_socket_message(monkeypatch):
    sent, send = [], wire.send

    def counting_send(channel, message, fds=()):
        sent.append(message)
        return send(channel, message, fds)

    with fl.Server("model", echo), fl.Client("model") as client, fl.Memory.create(32) as memory:
        requests = number(1), memory.array(4, "int64")
        monkeypatch.setattr(wire, "send", counting_send)
        for request in requests * 500:
            client.call(request)
        eventually(lambda: 0 < len(sent) < 30)  # Only blocks are announced.


def wake_ups():
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def count_wake_ups_while_calls_wait(parent):
    clients = [fl.Client("model") for _ in range(10)]
    futures = [client.submit(number(1), timeout=600) for client in clients]
    before = wake_ups()
    assert not concurrent.futures.wait(futures, 0.5).done
    return wake_ups() - before


def test_futures_wait_without_polling(spawn):
    server = Served(spawn)
    with fl.Client("model") as client:
        server.hold(client)
        assert spawn(count_wake_ups_while_calls_wait).result() < 200


@pytest.mark.parametrize(("spin_us", "polls"), [(0, False), (None, False), (1e6, True)])
def test_a_call_polls_for_its_reply_only_when_asked_to(spin_us, polls):
    def slowly(x):
        time.sleep(0.3)
        return x

    with fl.Server("detect", slowly), fl.Client("detect", spin_us=spin_us) as client:
        gc.collect()  # Or a collection might pass for polling.
        before = time.thread_time()
        assert client.call(np.int8(3), timeout=30) == 3
        assert (time.thread_time() - before > 0.02) == polls
