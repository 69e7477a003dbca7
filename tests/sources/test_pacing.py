import time

import pytest

from framelane.sources.pacing import Pacer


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
