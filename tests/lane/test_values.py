"""Nested values: dicts, lists and tuples of arrays and scalars."""

import asyncio
import collections
import datetime
import enum
import re
from collections.abc import Mapping

import numpy as np
import pytest
from support.arrays import assert_holds, assert_same, assert_value, nested_value, pattern

import framelane as fl

ROW = np.arange(3, dtype="float32")


@pytest.fixture
def lane(device):
    with fl.Writer("cam", device=device) as writer, fl.Reader("cam") as reader:
        yield writer, reader


@pytest.fixture
def send(lane):
    def send(value, **options):
        lane[0].write(value, **options)
        return lane[1].read(5)

    return send


def nest(depth, leaf):
    return leaf if depth == 0 else [nest(depth - 1, leaf)]


@pytest.mark.parametrize(
    "value",
    [
        nested_value(),
        ROW,
        {},
        [],
        (ROW, ROW[::-1]),
        {"a": ROW},
        {0: ROW, "0": ROW + 1},
        {"a/b": ROW, "a": {"b": ROW + 1}, "a/b#1": ROW + 2},
        ["array", 0],
        [np.float64(1), np.int8(2), np.bool_(True), 2**64 - 1, -(2**63), float("nan")],
        nest(32, ROW),
        [pattern(i, (2,)) for i in range(4096)],
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("meta", [None, {"step": 1}])
def test_a_value_arrives_in_its_own_form_beside_its_meta(send, value, meta):
    frame = send(value, meta=meta)
    assert_value(frame.value, value)
    assert_holds(frame, value)
    assert frame.meta == meta


def test_subclasses_arrive_as_their_plain_kinds(send):
    level, colour = enum.IntEnum("Level", "LOW"), enum.StrEnum("Colour", "RED")
    pair = collections.namedtuple("Pair", "a b")(level.LOW, colour.RED)
    value = collections.OrderedDict({colour.RED: pair, np.int64(2): collections.UserDict(a=1)})
    assert_holds(send(value), {"red": (1, "red"), 2: {"a": 1}})


def test_scalars_change_without_changing_the_layout(send):
    frames = [send({"obs": ROW, "reward": reward}) for reward in (1.0, None, "long " * 99)]
    assert [frame["reward"] for frame in frames] == [1.0, None, "long " * 99]
    assert frames[0]._layout is frames[1]._layout is frames[2]._layout


def test_values_that_differ_in_one_thing_do_not_share_a_layout(send):
    values = [
        ROW,
        {"": ROW},
        {"0": ROW},
        [ROW],
        {"1": ROW},
        {"1": ROW.view("int32")},
        {"1": ROW[:2]},
    ]
    for value in values + values[::-1]:
        assert_holds(send(value), value)


def test_the_frame_of_a_dict_is_a_mapping(send):
    frame = send(nested_value())
    assert isinstance(frame, Mapping)
    assert type(frame) is fl.Frame
    assert (len(frame), list(frame)) == (3, ["obs", "reward", 7])
    assert_value(dict(frame.items()), nested_value())
    assert_value(list(frame.values()), list(nested_value().values()))
    assert_same(frame["obs"]["rgb"], nested_value()["obs"]["rgb"])
    assert (frame.get("reward"), frame.get("absent"), frame.get(0, 5)) == (0.5, None, 5)
    assert "obs/rgb" not in frame
    with pytest.raises(KeyError, match="reward"):
        frame["absent"]
    with pytest.raises(TypeError, match=r"\.value"):
        _ = frame.array


@pytest.mark.parametrize("value", [ROW, [ROW]])
def test_other_frames_are_no_mappings(send, value):
    frame = send(value)
    assert not isinstance(frame, Mapping)
    for use in (len, fl.Frame.items, lambda frame: frame[0]):
        with pytest.raises(TypeError, match=r"\.value|\.array"):
            use(frame)


@pytest.mark.parametrize("value", [ROW, {}, [], {"a": ROW}])
def test_every_frame_is_true_and_equals_only_itself(send, value):
    first, second = send(value), send(value)
    assert first
    assert len({first, second, first}) == 2


def test_edits_to_a_value_reach_no_other(send):
    frame = send(nested_value())
    frame.value["obs"].clear()
    frame[7][1].append(1)
    copy = frame.copy()
    copy["obs"]["rgb"][...] = 0
    assert_holds(frame, nested_value())


def test_the_views_of_a_value_outlive_its_frame(send):
    with send(nested_value(1)) as frame:
        value = frame.value
    for seed in range(2, 20):
        send(nested_value(seed))
    assert_value(value, nested_value(1))
    with pytest.raises(fl.Closed):
        _ = frame.value


def test_a_frame_is_moved_forwarded_and_awaited_whole(lane, send):
    frame = send(nested_value(), meta={"step": 1})
    for other in (frame.to("cpu"), send(frame)):
        assert_holds(other, nested_value())
        assert (other.meta, other.timestamp_ns) == ({"step": 1}, frame.timestamp_ns)
    assert send(frame, meta="new").meta == "new"
    asyncio.run(lane[0].awrite([frame, 1]))
    assert_holds(lane[1].read(5), [nested_value(), 1])


LOOP = {}
LOOP["again"] = LOOP


@pytest.mark.parametrize(
    ("leaf", "error", "words"),
    [
        (datetime.date(2020, 1, 1), TypeError, ": expected an array, not date"),
        ([0, {1}], TypeError, "[1]: expected an array, not set"),
        (np.array(["a"]), TypeError, ": arrays hold numbers"),
        (np.ma.array([1], mask=[1]), TypeError, ": the mask"),
        (np.zeros((1,) * 17), fl.LimitExceeded, ": an array has at most 16 dimensions"),
        ({"k" * 300: ROW}, fl.LimitExceeded, f'["{"k" * 80}"]: an array\'s name'),
        ({1.5: 0}, TypeError, ": keys are text or integers, not float"),
        ({True: 0}, TypeError, ": keys are text or integers, not bool"),
        (2**64, ValueError, ": integers must fit"),
        ("\ud800", ValueError, ": text must be valid"),
        (LOOP, ValueError, '["again"]' * 30 + ": the value contains itself"),
    ],
    ids=range(11),
)
def test_what_cannot_be_sent_is_refused_with_its_path(lane, send, leaf, error, words):
    with pytest.raises(error, match=re.escape('["info"]["when"]' + words)):
        lane[0].write({"obs": ROW, "info": {"when": leaf}})
    assert send(ROW).seq == 1


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ([ROW] * 4097, "4096 arrays"),
        (["x" * (1 << 20)], "keys, scalars and meta"),
        ([[[0] * 2000] * 2000] * 2000, "keys, scalars and meta"),
        ({f"{i:0256}": ROW for i in range(4096)}, "Shorten the names"),
    ],
    ids=range(4),
)
def test_a_value_over_a_limit_is_refused(lane, value, words):
    with pytest.raises(fl.LimitExceeded, match=words):
        lane[0].write(value)


def test_a_loan_names_the_array_at_fault(lane):
    with pytest.raises(ValueError, match=r'\["uv"\]: .*negative'):
        lane[0].loan({"y": (2, "uint8"), "uv": (-2, "uint8")})
    with pytest.raises(TypeError, match=r'\["uv"\]: .*integers'):
        lane[0].loan({"y": (2, "uint8"), "uv": (2.0, "uint8")})


def test_fmvk_refuses_a_nested_value(tmp_path):
    (tmp_path / "region").write_bytes(bytes(4 << 20))
    with fl.Writer(f"fmvk:{tmp_path}/region") as writer, pytest.raises(ValueError, match="nested"):
        writer.write([pattern(0, (2, 2, 4))])


def test_a_state_dict_loads_into_another_model(send, torch, device):
    def model():
        layers = [torch.nn.TransformerEncoderLayer(8, 2, 16) for _ in range(6)]
        return torch.nn.Sequential(*layers, torch.nn.BatchNorm1d(8)).to(device)

    learner, actor = model(), model()
    for weights in (learner.state_dict(), learner.state_dict(keep_vars=True)):
        frame = send({"weights": weights, "step": 3})
        actor.load_state_dict({k: torch.from_dlpack(v) for k, v in frame["weights"].items()})
        assert all(torch.equal(v, weights[k]) for k, v in actor.state_dict().items())


def test_tensors_of_every_kind_keep_their_values(send, torch):
    grid = torch.arange(12.0).reshape(3, 4)
    waves = torch.complex(grid, grid + 1)
    tensors = [
        *(
            grid,
            grid[1:],
            grid.T,
            grid[:, :1],
            grid[:1].expand(3, 4),
            grid[0, 1],
            grid[:0],
            grid > 3,
        ),
        *(waves, waves.conj(), waves.conj().imag, waves[0, :1].conj().imag),
        *(grid.clone().requires_grad_(), torch.nn.Parameter(grid)),
    ]
    for tensor in tensors:
        expected = tensor.numpy(force=True)
        assert_holds(send(tensor), expected)
        assert_holds(send([tensor, ROW]), [expected, ROW])
    assert torch.equal(torch.from_dlpack(send(grid.bfloat16())).cpu(), grid.bfloat16())
    with pytest.raises((BufferError, RuntimeError), match=r'\["sparse"\]'):
        send({"sparse": grid.to_sparse()})
