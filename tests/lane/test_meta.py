"""Meta arrives whole, or is refused where it is written."""

import dataclasses
import datetime
import decimal
import enum
import uuid
from typing import Any

import msgspec
import numpy as np
import pytest

import framelane as fl

ID = uuid.UUID(int=1)
DAY = datetime.date(2020, 1, 2)


class Side(enum.Enum):
    LEFT = "left"
    FIRST = 1


@dataclasses.dataclass(frozen=True)
class Box:
    content: Any


class Record(msgspec.Struct, frozen=True):
    content: Any


COLLIDING = [(ID, str(ID)), (DAY, "2020-01-02"), (Side.LEFT, "left"), (Side.FIRST, 1.0)]
COLLIDING += [(decimal.Decimal("0.1"), "0.1"), (frozenset([1]), (1,)), ((ID, 1), (str(ID), 1))]
NESTINGS = [lambda m: m, lambda m: {"a": [0, (m,)]}, Box, Record, lambda m: [Box(Record({1: m}))]]


@pytest.fixture
def ends():
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        yield writer, reader


def assert_refused(ends, meta, words):
    writer, reader = ends
    for data in np.zeros(1), {"named": np.zeros(1)}:
        with pytest.raises(ValueError, match=words):
            writer.write(data, meta=meta)
    with writer.loan(1, "uint8") as draft:
        draft.meta = meta
        with pytest.raises(ValueError, match=words):
            draft.publish()
        draft.meta = "mended"
    frame = reader.read(5)
    assert (frame.seq, frame.meta) == (1, "mended")


@pytest.mark.parametrize("nest", NESTINGS)
@pytest.mark.parametrize("keys", COLLIDING)
def test_keys_that_collide_are_refused_at_any_depth(ends, keys, nest):
    assert_refused(ends, nest(dict.fromkeys(keys)), "keys of one type")


@pytest.mark.parametrize("nest", NESTINGS)
@pytest.mark.parametrize(
    "meta", [{Box(1): 1}, {Record(1): 1}, {(1, Box(1)): 1}, msgspec.msgpack.Ext(-1, b"no time")]
)
def test_what_no_reader_could_decode_is_refused_at_any_depth(ends, meta, nest):
    assert_refused(ends, nest(meta), "no reader could decode.*strings or numbers as keys")


def test_text_that_is_not_unicode_is_refused(ends):
    assert_refused(ends, {"path": "\udcff"}, "as bytes")


def test_keys_that_stay_distinct_arrive(ends):
    writer, reader = ends
    now = datetime.datetime.now(datetime.UTC)
    same = {1: 0.1, "1": None, b"1": -(1 << 63), (1, (2,)): now, None: [{}], now: float("inf")}
    writer.write({}, meta=same | {ID: Box(np.float32(2)), DAY: {3}, Side.LEFT: Record(())})
    changed = {str(ID): {"content": 2.0}, "2020-01-02": [3], "left": {"content": []}}
    assert reader.read(5).meta == same | changed


def test_a_call_with_such_meta_is_refused_in_the_client():
    with fl.Server("s", abs) as server, fl.Client("s") as client, fl.Memory.create(8) as memory:
        for data in np.zeros(1), memory.array(1, "float64"):
            with pytest.raises(ValueError, match="keys of one type"):
                client.call(data, meta={ID: 1, str(ID): 2})
        assert server.stats().calls == 0
