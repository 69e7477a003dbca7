"""Whatever a peer sends or stores, the core takes it or refuses it, and sanitizers find no fault.

For a longer search, set FUZZ_SECONDS to the time for each test, and FUZZ_SEED to any number.
"""

import os

import pytest
from toolchain import ADDRESS, CORE, DEADLINE_S, Program

SECONDS = float(os.environ.get("FUZZ_SECONDS", "0"))
SEED = os.environ.get("FUZZ_SEED", "0")
ROUNDS = {
    "messages": 20_000,
    "layouts": 20_000,
    "text": 20_000,
    "records": 1000,
    "pages": 300,
    "outcomes": 300,
    "regions": 25,
}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(SECONDS + 3 * DEADLINE_S)]


@pytest.fixture(scope="module")
def fuzz(tmp_path_factory):
    return Program(tmp_path_factory, [["fuzz.cpp"], *CORE], ADDRESS)


@pytest.mark.parametrize("target", ROUNDS)
def test_damage_is_survived(fuzz, target):
    output = fuzz.check(target, str(ROUNDS[target]), str(SECONDS), SEED, extra_s=SECONDS)
    accepted, refused = map(int, output.split())
    # A search that sees one answer only is blind.
    assert accepted > 0
    assert refused > 0
