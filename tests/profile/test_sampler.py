"""The sampler thread's life: shared by all profiles, and safe under threads, forks and exits."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from profiled import burn, chunks_of, pids_in, rows, samplers, samples
from support.processes import DEADLINE_S
from support.programs import Program
from support.resources import descriptors

import framelane as fl
from framelane.profile import Profile


def overlap_profiles(parent):
    usual_switch_s = sys.getswitchinterval()
    first, second = Profile(2000), Profile()
    assert samplers() == []
    with fl.Writer("cam") as writer:
        writer.write(b"before")
        first.__enter__()
        [thread] = samplers()
        writer.write(b"first")
        with second:
            writer.write(b"both")
            first.__exit__()
            assert samplers() == [thread]
            writer.write(b"second")
        assert not thread.is_alive()
        writer.write(b"after")
    assert sys.getswitchinterval() == usual_switch_s
    return chunks_of(first), chunks_of(second)


def test_the_first_profile_starts_the_one_thread_and_the_last_joins_it(spawn):
    first, second = spawn(overlap_profiles).result()
    assert [frame.seq for frame in rows(first, "published")] == [2, 3]
    assert [frame.seq for frame in rows(second, "published")] == [3, 4]
    assert {chunk.interval_us for chunk in first + second} == {2000}


def test_a_program_that_is_not_profiled_loads_no_profiler():
    source = """
import sys, framelane as fl
with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
    writer.write(b"x")
    reader.read()
with fl.Server("same", lambda x: x), fl.Client("same") as client:
    client.call(b"x")
print([name for name in sys.modules if name.startswith("framelane.profile")])
"""
    assert subprocess.check_output([sys.executable, "-c", source], timeout=DEADLINE_S) == b"[]\n"


@pytest.mark.parametrize("interval_us", [0, -1, 99.9, 100_001, float("nan"), float("inf")])
def test_an_interval_out_of_range_is_refused_with_the_range(interval_us):
    with pytest.raises(ValueError, match="the interval is 100 to 100000 microseconds, not"):
        Profile(interval_us)


@pytest.mark.parametrize("interval_us", ["1000", True])
def test_an_interval_must_be_a_number(interval_us):
    with pytest.raises(TypeError, match="a number of microseconds"):
        Profile(interval_us)


def test_a_conflicting_interval_is_refused_and_harms_neither_profile():
    late = Profile(5000)
    with Profile(1000) as running:
        with pytest.raises(ValueError, match="every 1000 microseconds, so it cannot be every 5000"):
            late.__enter__()
        burn(0.05)
    with late:
        pass
    assert samples(chunks_of(running))["burn"] > 0
    assert {chunk.interval_us for chunk in chunks_of(late)} == {5000}


def test_a_profile_runs_once_and_has_results_only_from_then():
    profile = Profile()
    with pytest.raises(ValueError, match="has not run"):
        profile.summary()
    with profile:
        assert "Profiled 1 process" in profile.summary()
    with pytest.raises(fl.Closed, match="runs once"):
        profile.__enter__()


def test_capabilities_give_each_methods_range_and_what_it_lacks():
    lanes, python, gpu = fl.profile.capabilities()
    assert samplers() == []
    assert (lanes.method, lanes.available, lanes.min_interval_us) == ("lanes", True, None)
    assert (python.method, python.available, python.reason) == ("python", True, None)
    assert (gpu.method, gpu.available) == ("gpu", gpu.reason is None)
    for interval_us in python.min_interval_us, python.max_interval_us:
        assert gpu.min_interval_us <= interval_us <= gpu.max_interval_us
        with Profile(interval_us, gpu=True) as profile:
            pass
        assert gpu.available or gpu.reason in profile.summary()


def churn(parent):
    usual = sys.getswitchinterval(), descriptors()

    def start_and_stop(seed):
        choose = random.Random(seed)
        for _ in range(40):
            with Profile() as profile:
                assert len(samplers()) == 1
                time.sleep(choose.choice([0, 0.001]))
            assert "Profiled 1 process" in profile.summary()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(start_and_stop, range(8)))
    assert samplers() == []
    assert (sys.getswitchinterval(), descriptors()) == usual


def test_many_threads_start_and_stop_profiles_at_once(spawn):
    spawn(churn).result()


def keep_churning(stop):
    while not stop.is_set():
        with contextlib.suppress(fl.Error), Profile():
            pass


def fork_amid_profiles(parent):
    usual_switch_s, stop = sys.getswitchinterval(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        churning = [pool.submit(keep_churning, stop) for _ in range(2)]
        try:
            for number in range(30):
                with Profile() if number % 2 else contextlib.nullcontext():
                    child = os.fork()
                if child == 0:
                    signal.alarm(DEADLINE_S // 2)
                    found = samplers(), sys.getswitchinterval()
                    with Profile(1234) as own:
                        pass
                    pids = {chunk.pid for chunk in chunks_of(own)}
                    os._exit((found, pids) != (([], usual_switch_s), {os.getpid()}))
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
    return [thread.result() for thread in churning]


def test_a_fork_inherits_no_sampler_and_can_start_its_own(spawn):
    spawn(fork_amid_profiles).result()


def exit_with_a_profile_open(parent):
    return Profile(100).__enter__()


def exit_while_daemons_churn(parent):
    for _ in range(3):
        threading.Thread(target=keep_churning, args=(threading.Event(),), daemon=True).start()
    time.sleep(0.05)


def profile_as_python_exits(parent):
    class Late:
        def __del__(self, profile=Profile(), closed=fl.Closed, suppress=contextlib.suppress):  # noqa: B008
            with suppress(closed), profile:
                pass

    return Late()


def test_exit_neither_hangs_nor_complains():
    ways = exit_with_a_profile_open, exit_while_daemons_churn, profile_as_python_exits
    with contextlib.ExitStack() as stack:
        programs = [stack.enter_context(Program(way)) for way in ways]
        assert [program.outcome() for program in programs] == [(0, "")] * 3


def be_interrupted(parent):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), Profile(1000) as profile:  # noqa: PT012
        burn(0.05)
        parent.send()
        burn(DEADLINE_S)
    assert samplers() == []
    return chunks_of(profile)


def test_ctrl_c_ends_a_profile_and_keeps_what_it_saw(spawn):
    child = spawn(be_interrupted)
    child.receive()
    os.kill(child.pid, signal.SIGINT)
    assert pids_in(child.result(), "burn") == {child.pid}
