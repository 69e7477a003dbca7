"""When the default setting polls, and what that costs."""

import pytest
from toolchain import Program


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    program = Program(tmp_path_factory, [["waits.cpp"]], ["-O1"])
    return lambda *times_us: map(float, program.check(*map(str, times_us)).split())


@pytest.mark.parametrize("wake_up_us", [10, 60, 200])
@pytest.mark.parametrize("wait_us", [50, 400, 1500, 3500])
def test_steady_waits_end_while_polling_for_a_short_time(simulate, wait_us, wake_up_us):
    caught, polled_us = simulate(wait_us, 40, wake_up_us)
    assert caught > 0.95
    assert polled_us < 100


@pytest.mark.parametrize("wait_us", [500, 2000])
def test_unsteady_waits_hardly_poll(simulate, wait_us):
    _, polled_us = simulate(wait_us, wait_us, 60)
    assert polled_us < 5


def test_a_camera_is_never_polled_for(simulate):
    caught, polled_us = simulate(33_000, 40, 60)
    assert caught == 0
    assert polled_us < 0.1
