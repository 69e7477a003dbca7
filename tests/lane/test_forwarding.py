"""write(frame) keeps what the frame came with."""

import numpy as np
import pytest
from support.regions import BackingFile

import framelane as fl


@pytest.fixture
def frame(device):
    with fl.Writer("first", device=device) as writer, fl.Reader("first") as reader:
        writer.write(np.zeros((2, 2, 4), "uint8"), meta={"pix_fmt": "bgra"}, timestamp_ns=5)
        return reader.read(5)


def forward(data, address="second", **options):
    with fl.Writer(address) as writer:
        writer.write(data, **options)
        with fl.Reader(address, mode="latest") as reader:
            frame = reader.read(5)
    return frame.meta, frame.timestamp_ns


def test_meta_and_timestamp_go_along_unless_others_are_given(frame):
    assert forward(frame) == ({"pix_fmt": "bgra"}, 5)
    assert forward(frame, meta={}) == ({}, 5)
    assert forward(frame, timestamp_ns=0) == ({"pix_fmt": "bgra"}, 0)
    assert forward(frame.array)[0] is None


def test_meta_goes_along_as_the_reader_has_changed_it(frame):
    frame.meta["boxes"] = [1]
    assert forward(frame)[0] == {"pix_fmt": "bgra", "boxes": [1]}


def test_fmvk_takes_the_timestamp_and_has_no_room_for_meta(frame, tmp_path):
    assert forward(frame, BackingFile(tmp_path / "bar").fmvk) == (None, 5)
