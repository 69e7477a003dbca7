"""Hundreds of clients, the limit, and what they leave behind."""

import contextlib
import gc
import os
import resource

import pytest
from servers import PATIENCE_S, Served, assert_doubles, firsts_of, number
from support.processes import eventually
from support.resources import allow_all_descriptors, descriptors, mapped_bytes

import framelane as fl


def call_from_many(parent, values):
    with contextlib.ExitStack() as stack:
        clients = {value: stack.enter_context(fl.Client("model")) for value in values}
        parent.send()
        parent.receive()
        for offset in (0, 1000, 2000):
            futures = [client.submit(number(value + offset)) for value, client in clients.items()]
            assert firsts_of(futures) == [2 * (value + offset) for value in values]


def test_256_clients_get_their_own_answers(spawn):
    server = Served(spawn, max_batch=32)
    children = [spawn(call_from_many, range(first, first + 32)) for first in range(0, 256, 32)]
    for child in children:
        child.receive()
    assert server.stats().clients == 256
    for child in children:
        child.send()
    for child in children:
        child.result()
    assert (server.stats().calls, server.stats().failures) == (3 * 256, 0)


def fill_the_server(parent):
    allow_all_descriptors()
    clients = [fl.Client("model") for _ in range(1024)]
    with pytest.raises(fl.LimitExceeded, match="1024 clients"):
        fl.Client("model")
    assert_doubles(clients[0])
    assert_doubles(clients[-1])
    clients.pop().close()
    parent.send()
    parent.receive()
    assert_doubles(fl.Client("model"))
    parent.send()


@pytest.mark.skipif(
    resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 16384, reason="needs 16,384 descriptors"
)
def test_a_server_takes_1024_clients_and_refuses_the_next(spawn):
    server = Served(spawn)
    child = spawn(fill_the_server)
    child.receive()
    eventually(lambda: server.stats().clients == 1023)
    child.send()
    child.receive()


def holdings(_server=None):
    gc.collect()
    ends = sum(isinstance(thing, fl.Reader | fl.Writer) for thing in gc.get_objects())
    return len(descriptors()), len(os.listdir("/proc/self/task")), mapped_bytes(), ends


def is_within(now, before):
    return all(count <= limit for count, limit in zip(now, before, strict=True))


def visit(count):
    for turn in range(count):
        client = fl.Client("model")
        with fl.Memory.create(32) as memory:
            client.submit(memory.array(4, "int64"), copy=False).result(PATIENCE_S)
        assert_doubles(client)
        if turn % 2:  # The others are left to the collector.
            client.close()


def visit_and_compare(parent):
    visit(2)
    parent.send()
    parent.receive()
    before = holdings()
    visit(40)
    eventually(lambda: is_within(holdings(), before))


def test_clients_that_come_and_go_leave_nothing_behind_on_either_side(spawn):
    server = Served(spawn, max_batch=4)
    child = spawn(visit_and_compare)
    child.receive()
    eventually(lambda: server.stats().clients == 0)
    before = server.ask(holdings)
    child.send()
    child.result()
    eventually(lambda: is_within(server.ask(holdings), before))
