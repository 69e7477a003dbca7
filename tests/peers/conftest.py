import pytest
from peers.faulty import FaultyReader, leaving_nothing_behind
from peers.sound_lane import SoundLane


@pytest.fixture
def lane():
    with SoundLane() as lane:
        yield lane


@pytest.fixture
def faulty(lane):
    with leaving_nothing_behind(), FaultyReader() as faulty:
        yield faulty
