"""When arrays inside a Memory go to the server by reference, and when they are copied."""

import asyncio
import os
from pathlib import Path

import numpy as np
import pytest
from servers import (
    FAIL,
    PATIENCE_S,
    Served,
    assert_doubles,
    echo,
    firsts_of,
    interrupted_once_blocked,
    number,
)
from support.arrays import assert_same, pattern
from support.processes import eventually, wait_to_be_killed
from support.resources import descriptors
from support.seals import anonymous_file, forbid_shrinking

import framelane as fl

MEMORY = "framelane-memory"


def mappings(pid, name=MEMORY):
    return Path(f"/proc/{pid}/maps").read_text().count(name)


def holds(pid, name=MEMORY):
    return mappings(pid, name) > 0 or any(name in target for target in descriptors(pid))


def test_the_server_reads_the_clients_own_memory_and_maps_it_once(spawn):
    server = Served(spawn)
    with fl.Client("model") as client, fl.Memory.create(4096) as memory:
        array = memory.array(4, "int64", offset=64)
        server.hold(client)
        future = client.submit(array, copy=False)
        array[...] = 7  # A copy would have missed this.
        server.open_gate()
        assert future.result(PATIENCE_S).tolist() == [14] * 4
        assert [client.call(array)[0] for _ in range(5)] == [14] * 5
        assert array.tolist() == [7] * 4
        assert mappings(server.pid) == 1


def test_submit_and_acall_copy_unless_asked_not_to(spawn):
    server = Served(spawn)

    async def refill(client, array):
        calls = []
        for value in range(3):
            array[...] = value
            calls.append(asyncio.wrap_future(client.submit(array)))
            calls.append(asyncio.create_task(client.acall(array)))
            await asyncio.sleep(0)
        assert not holds(server.pid)
        calls.append(asyncio.create_task(client.acall(array, copy=False)))
        await asyncio.sleep(0)
        array[...] = 7
        server.open_gate()
        return [reply[0] for reply in await asyncio.wait_for(asyncio.gather(*calls), PATIENCE_S)]

    with fl.Client("model") as client, fl.Memory.create(32) as memory:
        server.hold(client)
        assert asyncio.run(refill(client, memory.array(4, "int64"))) == [0, 0, 2, 2, 4, 4, 14]


def add_all(arrays, meta):
    return arrays["shared"] + arrays["own"] + meta["value"]


def test_an_acall_that_waits_for_a_server_has_copied_its_arguments(spawn):
    async def refill(client, arrays):
        calls, meta = [], {}
        for value in range(3):
            arrays["shared"][...] = arrays["own"][...] = meta["value"] = value
            calls.append(asyncio.create_task(client.acall(arrays, meta=meta, timeout=PATIENCE_S)))
            await asyncio.sleep(0)
        Served(spawn, add_all, with_meta=True)
        return [reply[0] for reply in await asyncio.gather(*calls)]

    with fl.Client("model", wait=False) as client, fl.Memory.create(32) as memory:
        arrays = {"shared": memory.array(4, "int64"), "own": number(0)}
        assert asyncio.run(refill(client, arrays)) == [0, 3, 6]


def give_up_and_refill(parent):
    with fl.Client("model") as client, fl.Memory.create(32) as memory:
        array, futures = memory.array(4, "int64"), []
        for value, call in enumerate([client.call, client.call_frame]):
            with pytest.raises(fl.Timeout):
                call(array, timeout=0.02)
            with interrupted_once_blocked():
                call(array)
            array[...] = value + 1
            futures.append(client.submit(array))
        array[...] = FAIL  # Which the four abandoned calls would find.
        parent.send()
        assert firsts_of(futures) == [2, 4]
        array[...] = 5
        assert client.call(array, timeout=PATIENCE_S)[0] == 10


@pytest.mark.parametrize("max_batch", [None, 8])
def test_refilling_after_an_abandoned_call_changes_no_other_reply(spawn, max_batch):
    server = Served(spawn, max_batch=max_batch)
    with fl.Client("model") as client:
        server.hold(client)
        neighbour = client.submit(number(9))
        child = spawn(give_up_and_refill)
        child.receive()
        server.open_gate()
        assert firsts_of([neighbour]) == [18]
        child.result()
    stats = server.stats()
    assert (stats.failures, stats.expired + stats.cancelled) == (0, 4)


GUEST = 61002


def call_as_guest(parent):
    os.setgid(GUEST)
    os.setuid(GUEST)
    with fl.Client("model") as client, fl.Memory.create(64) as memory:
        array = memory.array(4, "int64")
        array[...] = 3
        parent.send(client.call(array)[0])
        parent.receive()
        parent.send(client.submit(array, copy=False).result(PATIENCE_S)[0])
        wait_to_be_killed()


@pytest.mark.root
def test_another_users_server_sees_a_block_only_when_asked_for(spawn, lane_folder, monkeypatch):
    Path(lane_folder).chmod(0o1777)
    monkeypatch.setenv("FRAMELANE_DIR", f"{lane_folder}/lanes")
    server = Served(spawn, group=GUEST)
    guest = spawn(call_as_guest)
    assert guest.receive() == 6
    assert not holds(server.pid)
    guest.send()
    assert guest.receive() == 6
    assert holds(server.pid)


def test_any_strides_and_mixed_dicts_arrive_right(spawn, device):
    Served(spawn, echo, device=device, max_batch=4)
    with fl.Client("model") as client, fl.Memory.create(1 << 17) as memory:
        array = memory.array((96, 64, 3), "int32", offset=12)
        array[...] = pattern(1, array.shape, "int32")
        broadcast = np.broadcast_to(array[0], (500, 64, 3))
        views = [array, array.T, array[::-1, 3::2], array[5, 6, 1, ...], array[:0], broadcast]
        for view, future in [(view, client.submit(view, copy=False)) for view in views * 2]:
            assert_same(future.result(PATIENCE_S), view)
        result = client.call({"own": pattern(2), "shared": array[1], "more": number(3)})
        assert list(result) == ["own", "shared", "more"]
        assert_same(result["own"], pattern(2))
        assert_same(result["shared"], array[1])


def test_a_sealed_descriptor_goes_by_reference_from_any_offset(spawn):
    server = Served(spawn, echo)
    with open(anonymous_file("camera-ring"), "wb", 0) as file:
        file.write(bytes(5001) + pattern(1).tobytes())
        forbid_shrinking(file)
        memory = fl.Memory.from_fd(file.fileno(), pattern(1).nbytes, offset=5001)
    with memory, fl.Client("model") as client:
        assert_same(client.call(memory.array(pattern(1).shape, "uint8")), pattern(1))
        assert mappings(server.pid, "camera-ring") == 1


def test_a_file_that_can_shrink_is_copied_and_never_mapped(spawn, tmp_path):
    server = Served(spawn)
    path = tmp_path / "shrinkable"
    path.write_bytes(number(5).tobytes())
    with path.open("r+b") as file, fl.Client("model") as client:
        array = fl.Memory.from_fd(file.fileno(), 32).array(4, "int64")
        server.hold(client)
        future = client.submit(array, copy=False)
        file.truncate(0)
        server.open_gate()
        assert future.result(PATIENCE_S).tolist() == [10] * 4
        assert not holds(server.pid, "shrinkable")


def test_a_freed_block_outlives_its_call_and_is_then_dropped(spawn):
    server = Served(spawn)
    with fl.Client("model") as client:
        server.hold(client)
        with fl.Memory.create(32) as memory:
            memory.array(4, "int64")[...] = 4
            future = client.submit(memory.array(4, "int64"), copy=False)
        eventually(lambda: holds(server.pid))
        server.open_gate()
        assert future.result(PATIENCE_S)[0] == 8
        eventually(lambda: not holds(server.pid))
        assert_doubles(client)


def share_and_wait(parent):
    with fl.Client("model") as client, fl.Memory.create(32) as memory:
        client.call(memory.array(4, "int64"))
        parent.send()
        wait_to_be_killed()


def test_the_blocks_of_a_killed_client_are_dropped(spawn):
    server = Served(spawn)
    child = spawn(share_and_wait)
    child.receive()
    assert holds(server.pid)
    child.kill()
    eventually(lambda: not holds(server.pid) and not server.stats().clients)


def test_blocks_beyond_the_limit_are_copied(spawn):
    server = Served(spawn)
    arrays = [fl.Memory.create(32).array(4, "int64") for _ in range(270)]
    with fl.Client("model") as client:
        for value, array in enumerate(arrays):
            array[...] = value
            assert client.call(array, timeout=PATIENCE_S)[0] == 2 * value
        assert mappings(server.pid) == 256
