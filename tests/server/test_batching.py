"""Which requests run together, and what a failure in a batch does to the rest."""

import contextlib
import sys
import time

import numpy as np
import pytest
from servers import FAIL, HOLD, PATIENCE_S, Served, assert_doubles, double, firsts_of, number
from support.peers import in_thread, is_blocked
from support.processes import eventually

import framelane as fl
from framelane.lane.internal import ReaderSet

ONLY_FULL = {"max_batch": 4, "max_wait_us": 600e6}


def test_only_requests_of_equal_shape_and_type_run_together(spawn):
    server = Served(spawn, max_batch=3)
    with fl.Client("model") as client:
        server.hold(client)
        requests = [number(1), number(2, 9), number(3), number(4).astype("int32"), number(5, 9)]
        futures = [client.submit(request) for request in [*requests, number(6), number(7)]]
        server.open_gate()
        assert firsts_of(futures) == [2, 4, 6, 8, 10, 12, 14]
    assert server.seen() == [[HOLD], [1, 3, 6], [2, 5], [4], [7]]


@pytest.mark.parametrize("max_batch", [None, 4])
def test_a_busy_client_cannot_starve_another(spawn, max_batch):
    server = Served(spawn, max_batch=max_batch)
    with fl.Client("model") as busy, fl.Client("model") as modest:
        server.hold(busy)
        futures = [busy.submit(number(1)) for _ in range(100)] + [modest.submit(number(2))]
        server.open_gate()
        assert firsts_of(futures) == [2] * 100 + [4]
    assert [value for batch in server.seen() for value in batch].index(2) <= 2


def waits_for_company(monkeypatch, **options):
    """How often a server lingers with a request in hand, while one client calls 200 times."""
    waits, wait = [], ReaderSet.wait
    monkeypatch.setattr(
        ReaderSet, "wait", lambda s, timeout: waits.append(timeout) or wait(s, timeout)
    )
    with (
        fl.Server("model", double, max_batch=64, **options) as server,
        fl.Client("model") as idle,
        fl.Client("model") as client,
    ):
        assert_doubles(idle)
        for value in range(200):
            assert_doubles(client, value)
        assert server.stats().batch_sizes == {1: 201}
    # A worker with nothing to do waits with no timeout, and one that only looks passes 0.
    return sum(map(bool, waits))


def test_a_lone_client_never_waits_for_a_batch(monkeypatch):
    assert waits_for_company(monkeypatch) == 0


def test_a_lone_client_waits_for_a_batch_if_the_server_is_told_to(monkeypatch):
    assert waits_for_company(monkeypatch, max_wait_us=5000) > 0


def slowly_double(x):
    time.sleep(0.015)
    return double(x)


def call_in_a_loop(parent):
    with fl.Client("model") as client:
        parent.send()
        while not parent.has_message():
            assert_doubles(client)


def test_clients_that_call_right_back_end_up_in_one_batch(spawn):
    server = Served(spawn, slowly_double, max_batch=8)
    for _ in range(3):  # One by one, so that they begin out of step.
        spawn(call_in_a_loop).receive()
    eventually(lambda: [len(batch) for batch in server.seen()[-4:]] == [3] * 4, PATIENCE_S)


def test_max_wait_us_holds_a_request_until_its_batch_is_full(spawn):
    server = Served(spawn, **ONLY_FULL)
    with fl.Client("model") as client:
        futures = [client.submit(number(value)) for value in range(3)]
        assert is_blocked(futures[0])
        assert_doubles(client)
        assert firsts_of(futures) == [0, 2, 4]
    assert server.stats().batch_sizes == {4: 1}


def test_max_wait_us_runs_a_short_batch_when_it_is_over(spawn):
    Served(spawn, max_batch=4, max_wait_us=50_000)
    with fl.Client("model") as client:
        began = time.monotonic()
        assert_doubles(client)
        assert time.monotonic() - began >= 0.05


def detect(batch):
    return [{"boxes": np.full((row[0], 4), row[0]), "count": int(row[0])} for row in batch]


def test_a_list_gives_each_request_a_result_of_its_own_shape(spawn):
    Served(spawn, detect, **ONLY_FULL)
    with fl.Client("model") as client:
        for count, future in enumerate([client.submit(number(count)) for count in range(4)]):
            result = future.result(PATIENCE_S)
            assert result["boxes"].tolist() == [[count] * 4] * count
            assert result["count"] == count


OUTPUTS = {
    "two outputs": lambda x: [x, x + 1],
    "two dicts": lambda x: [{"boxes": x}, {"scores": x + 1}],
    "no batch axis": lambda x: [x.ravel(), x.ravel() + 1],
    "one output": lambda x: [x],
    "one dict": lambda x: [{"boxes": x}],
}


def list_outputs(batch, names):
    return OUTPUTS[names[0]](batch)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("name", OUTPUTS)
def test_a_list_of_outputs_is_refused_at_any_batch_size(spawn, device, name, workers):
    options = {"max_batch": 2, "max_wait_us": 50e3, "workers": workers, "with_meta": True}
    Served(spawn, list_outputs, device=device, **options)
    with fl.Client("model") as one, fl.Client("model") as other:
        for clients in [one, other] * 8, [one], [one, other]:
            for future in [client.submit(number(1), meta=name) for client in clients]:
                with pytest.raises(fl.RemoteError, match=r"one result for each request.* a dict"):
                    future.result(PATIENCE_S)


def rearrange(batch, names):
    if names[0] == "stacked outputs":
        return np.stack([batch, batch + 1])
    if names[0] == "time first":
        return {"good": batch, "states": batch.T}
    return [batch, batch + 1] if names[0] == "outputs" else list(batch)


@pytest.mark.parametrize("name", ["stacked outputs", "time first"])
def test_a_first_axis_that_equals_the_batch_by_chance_is_refused(spawn, name):
    Served(spawn, rearrange, max_batch=2, max_wait_us=600e6, with_meta=True)
    with fl.Client("model") as client:
        for future in [client.submit(number(value, 2), meta=name) for value in range(2)]:
            assert "first axis must be the batch" in str(future.exception(PATIENCE_S))


def test_a_real_list_does_not_vouch_for_a_later_list_of_outputs(spawn):
    Served(spawn, rearrange, max_batch=2, max_wait_us=600e6, with_meta=True)
    with fl.Client("model") as client:
        assert firsts_of([client.submit(number(value)) for value in range(2)]) == [0, 1]
        for future in [client.submit(number(value), meta="outputs") for value in range(2)]:
            assert isinstance(future.exception(PATIENCE_S), fl.RemoteError)


BUFFER = np.zeros(64, np.int64)


def double_into_buffer(batch, as_list):
    BUFFER[...] = 0
    rows = BUFFER[: batch.size].reshape(batch.shape)
    rows[...] = double(batch)
    return list(rows) if as_list[0] else rows


@pytest.mark.parametrize(
    ("as_list", "size", "trials"), [(True, 3, 1), (True, 4, 1), (False, 4, 1), (False, 3, 0)]
)
def test_a_trial_runs_once_and_spoils_no_reused_buffer(spawn, as_list, size, trials):
    server = Served(spawn, double_into_buffer, with_meta=True, **ONLY_FULL)
    with fl.Client("model") as client:
        futures = [client.submit(number(value, size), meta=as_list) for value in range(12)]
        assert firsts_of(futures) == list(range(0, 24, 2))
    assert server.seen() == [[0, 1, 2, 3], *[[0]] * trials, [4, 5, 6, 7], [8, 9, 10, 11]]
    assert (server.stats().calls, server.stats().batch_sizes) == (12, {4: 3})


@pytest.mark.parametrize(("as_list", "size"), [(False, 2), (True, 3)])
def test_an_earlier_lone_call_spares_the_trial(spawn, as_list, size):
    server = Served(spawn, double_into_buffer, max_batch=2, with_meta=True)
    with fl.Client("model") as client:
        futures = [client.submit(number(HOLD, size), meta=as_list)]
        eventually(server.seen, PATIENCE_S)
        futures += [client.submit(number(value, size), meta=as_list) for value in range(2)]
        server.open_gate()
        assert firsts_of(futures) == [2 * HOLD, 0, 2]
    assert server.seen() == [[HOLD], [0, 1]]


def list_rows(batch):
    return list(double(batch))


def list_only_row(batch):
    (row,) = double(batch)
    return [row]


@pytest.mark.parametrize("max_batch", [1, 4])
@pytest.mark.parametrize("function", [list_rows, list_only_row])
def test_a_lone_result_of_one_row_is_served_after_at_most_one_trial(spawn, function, max_batch):
    server = Served(spawn, function, max_batch=max_batch)
    with fl.Client("model") as client:
        assert [client.call(number(value, 1)).tolist() for value in (1, 2)] == [[2], [4]]
    assert server.seen() == ([[1], [2]] if max_batch == 1 else [[1], [1, 1], [2]])


def test_an_error_spares_the_neighbours_in_its_batch(spawn, device):
    server = Served(spawn, device=device, **ONLY_FULL)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(fl.Client("model")) for _ in range(4)]
        futures = [c.submit(number(v)) for c, v in zip(clients, [1, FAIL, 3, 4], strict=True)]
        error = futures.pop(1).exception(PATIENCE_S)
        assert firsts_of(futures) == [2, 6, 8]
    assert isinstance(error, fl.RemoteError)
    assert "ValueError: this request is bad" in str(error)
    assert "in double" in error.traceback
    assert (server.stats().calls, server.stats().failures) == (4, 1)


def spoil_and_fail(batch, metas):
    factors = [meta.pop("factor") for meta in metas]
    batch *= np.array(factors)[:, None]
    if 0 in factors:
        sys.exit("a factor is 0")
    return batch


def test_a_batch_that_is_run_again_gets_fresh_inputs_and_meta(spawn):
    Served(spawn, spoil_and_fail, with_meta=True, **ONLY_FULL)
    with fl.Client("model") as client:
        futures = [client.submit(number(10), meta={"factor": factor}) for factor in range(4)]
        assert "a factor is 0" in str(futures[0].exception(PATIENCE_S))
        assert firsts_of(futures[1:]) == [10, 20, 30]


MISFITS = {
    "padding rows": lambda x: np.concatenate([x, x]),
    "too few rows": lambda x: x[1:],
    "no batch axis": lambda x: x.sum(),
    "a long list": lambda x: [*x, x[0]],
    "one short array": lambda x: {"good": x, "bad": x[1:]},
    "a tuple of rows": tuple,
    "rows by number": lambda x: dict(enumerate(x)),
    "one text for all": lambda x: "text",
    "objects": lambda x: x.astype(object),
    "a float as a key": lambda x: {0.5: x},
}


def misfit(batch, names):
    return MISFITS[name](batch) if (name := max(names)) else batch


def test_a_result_that_does_not_fit_its_batch_reaches_nobody(spawn):
    Served(spawn, misfit, with_meta=True, **ONLY_FULL)
    with fl.Client("model") as client:
        for name in MISFITS:
            futures = [client.submit(number(v), meta=name if v == 0 else "") for v in range(4)]
            assert isinstance(futures[0].exception(PATIENCE_S), fl.RemoteError), name
            if name != "a float as a key":  # Found only as each reply is sent.
                assert firsts_of(futures[1:]) == [1, 2, 3], name


def test_stats_tell_queueing_copying_and_computing_apart(spawn):
    server = Served(spawn, max_batch=4)
    with fl.Client("model") as client:
        began = time.monotonic()
        server.hold(client)
        calls = [in_thread(client.call, number(value)) for value in range(3)]
        eventually(lambda: server.stats().queued == 3)
        time.sleep(0.05)
        server.open_gate()
        assert firsts_of(calls) == [0, 2, 4]
        stats, took = server.stats(), time.monotonic() - began
    assert (stats.name, stats.pid, stats.devices) == ("model", server.pid, ("cpu",))
    assert (stats.workers, stats.clients, stats.calls, stats.failures) == (1, 1, 4, 0)
    assert (stats.queued, stats.batch_sizes) == (0, {1: 1, 3: 1})
    assert 3 * 0.05 <= stats.queue_s <= 4 * took
    assert 0.05 <= stats.compute_s <= took
    assert 0 < stats.copy_s <= took - stats.compute_s
    with pytest.raises(AttributeError):
        stats.calls = 0
