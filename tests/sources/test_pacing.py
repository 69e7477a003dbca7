import time

import pytest

from framelane.sources.pacing import Pacer, Thinner


@pytest.mark.timeout(20)
def test_the_first_time_is_now_and_later_ones_follow_at_the_speed():
    pacer, started = Pacer(speed=1000), time.monotonic()
    pacer.wait_until(1e6)
    pacer.wait_until(1e6 + 100)
    assert time.monotonic() - started >= 0.1


def test_no_burst_follows_a_stall():
    pacer = Pacer()
    pacer.wait_until(0)
    time.sleep(0.3)
    resumed = time.monotonic()
    pacer.wait_until(0.05)
    pacer.wait_until(0.15)
    assert time.monotonic() - resumed >= 0.1


@pytest.mark.parametrize(("rate", "count"), [(1, 10), (7, 70), (10, 100), (30, 300), (50, 300)])
def test_thinning_keeps_the_rate_despite_rounded_times(rate, count):
    thinner = Thinner(rate)
    assert sum(thinner.keeps(round(index / 30, 3)) for index in range(300)) == count


def test_thinning_does_not_make_up_for_a_pause():
    thinner = Thinner(1)
    assert list(filter(thinner.keeps, [0, 0.5, 10, 10.1, 10.5, 11])) == [0, 10, 11]
