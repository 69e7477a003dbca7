"""Wrong arguments and input past a limit get a clear error, and cost no frame."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import framelane as fl

SELF_CONTAINING = []
SELF_CONTAINING.append(SELF_CONTAINING)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda w: w.write({1, 2}), TypeError, "numpy.asarray"),
        (lambda w: w.write("text"), TypeError, "not str"),
        (lambda w: w.write(np.array(["a"])), TypeError, "numbers or booleans"),
        (lambda w: w.write(np.array([None])), TypeError, "numbers or booleans"),
        (lambda w: w.write(np.zeros(2, "i4,f4")), TypeError, "dict of arrays"),
        (lambda w: w.write(np.ma.array([1, 2], mask=[0, 1])), TypeError, "mask"),
        (lambda w: w.loan({1: (2, "uint8")}), TypeError, "named by strings"),
        (lambda w: w.write({str(i): b"x" for i in range(4097)}), fl.LimitExceeded, "4096 arrays"),
        (lambda w: w.write(np.zeros((1,) * 17)), fl.LimitExceeded, "16 dimensions"),
        (lambda w: w.write(b"x", meta=bytes(1 << 20)), fl.LimitExceeded, "1048576"),
        (lambda w: w.write(b"x", meta=np.zeros(2)), TypeError, "dict frame"),
        (lambda w: w.write(b"x", meta=2**64), ValueError, "64 bits"),
        (lambda w: w.write(b"x", meta=SELF_CONTAINING), ValueError, "contains itself"),
        (lambda w: w.write(b"x", timestamp_ns=1.5), TypeError, "integer"),
        (lambda w: w.write(b"x", timestamp_ns=2**63), ValueError, "64 bits"),
        (lambda w: w.write(b"x", timeout=-1), ValueError, "timeout"),
        (lambda w: w.write(b"x", timeout=float("nan")), ValueError, "timeout"),
        (lambda w: w.write(b"x", timeout="1"), TypeError, "timeout"),
        (lambda w: w.write(b"x", {}), TypeError, "positional"),
        (lambda w: w.write(b"x", mta={}), TypeError, "mta"),
        (lambda w: w.write(), TypeError, "data"),
        (lambda w: w.loan((2, 2)), TypeError, "dtype"),
        (lambda w: w.loan((2, -1), "uint8"), ValueError, "negative"),
        (lambda w: w.loan((2.0,), "uint8"), TypeError, "integers"),
        (lambda w: w.loan(2, ">u2"), TypeError, "native byte order"),
        (lambda w: w.loan({"a": (2, np.dtype(">f4"))}), TypeError, "native byte order"),
        (lambda w: w.write(b"x", meta=np.timedelta64(3, "s")), TypeError, "timedelta64"),
        (lambda w: fl.wait(fl.Reader("cam", mode="latest"), 0), TypeError, "list of Readers"),
        (lambda w: w.loan(2, "nonsense"), TypeError, "nonsense"),
        (lambda w: w.loan({"a": (2, 2, "uint8")}), TypeError, "shape, dtype"),
        (lambda w: w.loan((2**62, 2**62), "uint8"), fl.LimitExceeded, "bytes"),
        (lambda w: w.loan((0, 2**70), "uint8"), fl.LimitExceeded, "bytes"),
        (lambda w: w.loan(2**45, "uint8"), fl.LimitExceeded, str(2**45)[:3]),
        (lambda w: w.loan(2, "uint8", stream="main"), TypeError, "stream"),
        (lambda w: [w.loan(1, "uint8") for _ in range(513)], fl.LimitExceeded, "512 open drafts"),
        (lambda w: w.wait_for_readers(257), ValueError, "256"),
        (lambda w: w.wait_for_readers(2, timeout=0), fl.Timeout, "1 of 2"),
    ],
)
def test_a_refused_call_leaves_the_lane_working(call, error, words):
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        with pytest.raises(error, match=words):
            call(writer)
        assert writer.write(b"ok") == 1
        assert reader.read(5).array.tobytes() == b"ok"


def test_a_draft_with_bad_meta_can_be_mended_and_published():
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        draft = writer.loan(1, "uint8")
        draft.meta = object()
        with pytest.raises(TypeError):
            draft.publish()
        draft.meta = "mended"
        draft.publish()
        assert reader.read(5).meta == "mended"
        with pytest.raises(fl.Closed, match="published"):
            draft.publish()


def test_a_changed_list_is_not_taken_for_the_last_shape():
    with fl.Writer("cam") as writer:
        shape = [2, 2]
        assert writer.loan(shape, "uint8").shape == (2, 2)
        shape[0] = 5
        assert writer.loan(shape, "uint8").shape == (5, 2)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "newest"},
        {"depth": 0},
        {"depth": 1025},
        {"max_held": 1},
        {"spin_us": -1},
        {"latency_us": -1},
        {"connect_timeout": -1},
        {"device": "gpu"},
        {"name": "two\nlines"},
    ],
)
def test_a_reader_checks_its_options_before_it_waits(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fl.Reader("cam", **options)


@pytest.mark.parametrize("name", ["", "a/b", "a:b", "tab\t", "x" * 65, "\udc80"])
def test_a_malformed_name_is_refused(name):
    with pytest.raises(ValueError, match="name"):
        fl.Writer(name)


@pytest.mark.parametrize("name", ["front door", "..", "-rf *", "é" * 64, "🎥" * 64])
def test_any_printable_name_works_and_is_listed(name, lane_folder, patient_listing):
    with fl.Writer(name) as writer, fl.Reader(name) as reader:
        writer.write(b"x")
        assert reader.read(5).seq == 1
        [lane] = fl.lanes()
        assert (lane.name, lane.pid, lane.stats.frames) == (name, os.getpid(), 1)
        assert len(lane.stats.readers) == 1
    assert fl.lanes() == []
    assert os.listdir(lane_folder) == []


@pytest.mark.parametrize("folders", ["cams", "deep/" * 40])
def test_a_socket_path_of_any_length_is_an_address(lane_folder, folders):
    path = Path(lane_folder, folders, "a.sock")
    with fl.Writer(path) as writer, fl.Reader(str(path)) as reader:
        writer.write(b"x")
        assert reader.read(5).seq == 1


def test_a_file_in_the_way_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("precious")
    with pytest.raises(fl.NameInUse, match="not a socket"):
        fl.Writer(tmp_path / "notes")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_a_name_has_one_writer_at_a_time():
    with fl.Writer("cam") as first:
        with pytest.raises(fl.NameInUse, match="in this process"):
            fl.Writer("cam")
        fl.Reader("cam", connect_timeout=0).close()
    second = fl.Writer("cam")
    assert second.stats().epoch != first.stats().epoch
    del second
    fl.Writer("cam").close()


def test_a_reader_with_no_writer_says_where_it_looked(lane_folder):
    with pytest.raises(fl.Timeout, match=lane_folder) as raised:
        fl.Reader("cam", connect_timeout=0.05)
    assert isinstance(raised.value, TimeoutError)


def run_python(code, **environment):
    command = [sys.executable, "-c", f"import sys, framelane as fl\n{code}"]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize(
    "call",
    [
        'fl.Writer("a", device="cuda")',
        'fl.Reader("a", device="cuda:0")',
        'fl.Memory.create(1, device="cuda")',
    ],
)
def test_cuda_without_a_gpu_is_an_error_and_never_a_fallback(call):
    assert "framelane.errors.DeviceError" in run_python(call, CUDA_VISIBLE_DEVICES="").stderr


def test_importing_touches_no_optional_package_and_starts_no_thread():
    optional = {"cuda", "av", "torch", "cupy", "jax", "typer", "rich", "asyncio", "ml_dtypes"}
    code = f"import threading; print(set(sys.modules) & {optional}, threading.active_count())"
    assert run_python(code).stdout == "set() 1\n"
