import pytest

import framelane as fl


@pytest.fixture
def writer(device):
    with fl.Writer("cam", device=device) as writer:
        yield writer


@pytest.fixture
def reader(writer):
    with fl.Reader("cam") as reader:
        yield reader
