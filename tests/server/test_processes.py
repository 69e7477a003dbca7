"""Worker processes behind one address."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import functions
import numpy as np
import pytest
from servers import PATIENCE_S, Served
from support.commands import running
from support.peers import in_thread
from support.processes import DEADLINE_S, eventually
from support.resources import descriptors, mapped_bytes

import framelane as fl
from framelane import _native


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def begin(client, tmp_path, name):
    """A call that has begun, and lasts until the file "go" exists. Also its process."""
    mark = tmp_path / name
    future = client.submit({"touch": str(mark), "until": str(tmp_path / "go")})
    eventually(lambda: mark.exists() and mark.read_text())
    return future, int(mark.read_text())


def test_one_clients_calls_go_to_whichever_process_is_free(tmp_path):
    with fl.Server("m", functions.act, processes=2) as server, fl.Client("m") as client:
        held, busy = begin(client, tmp_path, "a")
        (free,) = set(server.stats().processes) - {busy}
        assert {client.call({}, timeout=PATIENCE_S)["pid"] for _ in range(10)} == {free}
        (tmp_path / "go").touch()
        assert held.result(PATIENCE_S)["pid"] == busy
        (listed,) = eventually(fl.servers)
        assert (listed.calls, listed.processes) == (11, server.stats().processes)
    assert not is_running(busy)
    assert not is_running(free)


def test_a_death_fails_only_the_call_that_had_begun(tmp_path):
    with fl.Server("m", functions.act, processes=2) as server, fl.Client("m") as client:
        (doomed, victim), (spared, _) = (begin(client, tmp_path, name) for name in "ab")
        queued = [client.submit({"n": n}) for n in range(5)]
        os.kill(victim, signal.SIGKILL)
        with pytest.raises(fl.RemoteError, match=rf"pid {victim}.*SIGKILL") as caught:
            doomed.result(PATIENCE_S)
        assert caught.value.type_name == "PeerDied"
        assert [future.result(PATIENCE_S)["n"] for future in queued] == list(range(5))
        (tmp_path / "go").touch()
        spared.result(PATIENCE_S)
        stats = server.stats()
        assert (stats.restarts, stats.failures, stats.calls, len(stats.processes)) == (1, 1, 7, 2)


def test_a_call_that_a_dead_process_never_began_goes_to_the_next():
    with fl.Server("m", functions.act, processes=1) as server, fl.Client("m") as client:
        (first,) = server.stats().processes
        os.kill(first, signal.SIGSTOP)
        os.waitid(os.P_PID, first, os.WSTOPPED | os.WNOWAIT)
        future = client.submit({})
        eventually(lambda: server.stats().calls == 1)
        os.kill(first, signal.SIGKILL)
        assert future.result(PATIENCE_S)["pid"] != first
        assert (server.stats().calls, server.stats().batch_sizes) == (1, {1: 1})


def test_errors_and_crashes_keep_their_cause():
    with fl.Server("m", functions.act, processes=1), fl.Client("m") as client:
        with pytest.raises(fl.RemoteError, match=r"^on server .m.: KeyError: 'k'") as caught:
            client.call({"raise": "k"}, timeout=PATIENCE_S)
        assert caught.value.type_name == "KeyError"
        assert "in act" in caught.value.traceback
        with pytest.raises(fl.RemoteError, match="SIGABRT"):
            client.call({"signal": "SIGABRT"}, timeout=PATIENCE_S)
        assert client.call({"signal": "SIGTERM", "n": 1}, timeout=PATIENCE_S)["n"] == 1


def test_batches_meta_and_halving_work_across_processes():
    options = {"processes": 1, "max_batch": 4, "max_wait_us": 5e6, "with_meta": True}
    with fl.Server("m", functions.describe_batch, **options), fl.Client("m") as client:

        def submit(*numbers):
            return [client.submit({"x": np.full(3, n), "name": f"n{n}"}, meta=n) for n in numbers]

        replies = [future.result(PATIENCE_S) for future in submit(1, 2, 3, 4)]
        assert [(r["twice"][0], r["name"], r["size"]) for r in replies] == [
            (2 * n, f"n{n} {n}", 4) for n in (1, 2, 3, 4)
        ]
        errors = [future.exception(PATIENCE_S) for future in submit(1, -2, 3, 4)]
        assert [error and error.type_name for error in errors] == [None, "ValueError", None, None]


def test_a_process_that_cannot_start_is_tried_ever_less_often(lane_folder):
    broken, tries = Path(lane_folder, "broken"), Path(lane_folder, "tries")
    broken.touch()
    with pytest.raises(FileNotFoundError, match="no weights"):
        fl.Server("m", setup=functions.build_unless_broken, processes=2)
    broken.unlink()
    with (
        fl.Server("m", setup=functions.build_unless_broken, processes=1) as server,
        fl.Client("m") as client,
    ):
        broken.touch()
        tries.write_text("")
        os.kill(server.stats().processes[0], signal.SIGKILL)
        eventually(lambda: not server.stats().processes)
        waiting = client.submit({"n": 1})
        eventually(lambda: len(tries.read_text().split()) >= 3, 60)
        broken.unlink()
        assert waiting.result(60)["n"] == 1
    gaps = np.diff([float(line) for line in tries.read_text().split()])
    assert all(gaps[:3] > [0.2, 0.4, 0.8])


def test_a_death_at_the_start_is_noticed_though_setup_had_forked():
    with pytest.raises(fl.PeerDied, match="as it started"):
        fl.Server("m", setup=functions.fork_and_die, processes=1)


@pytest.mark.parametrize("processes", [None, 1])
def test_a_function_can_terminate_a_process_of_its_own(spawn, processes):
    Served(spawn, functions.end_a_fork, processes=processes)
    with fl.Client("model") as client:
        assert client.call(None, timeout=PATIENCE_S) == -signal.SIGTERM


def test_no_process_outlives_a_killed_server(spawn, tmp_path):
    served = Served(spawn, functions.act, processes=2)
    pids = served.stats().processes
    with fl.Client("model") as client:
        future, _ = begin(client, tmp_path, "a")
        os.kill(served.pid, signal.SIGKILL)
        assert isinstance(future.exception(PATIENCE_S), fl.PeerDied)
    eventually(lambda: not any(map(is_running, pids)))


def test_closing_lets_running_calls_finish(tmp_path):
    with fl.Server("m", functions.act, processes=1) as server, fl.Client("m") as client:
        (held, pid), queued = begin(client, tmp_path, "a"), client.submit({})
        closing = in_thread(server.close)
        assert isinstance(queued.exception(PATIENCE_S), fl.ServerStopped)
        (tmp_path / "go").touch()
        assert held.result(PATIENCE_S)["pid"] == pid
        closing.result(PATIENCE_S)
        assert not is_running(pid)


def test_wrong_arguments_are_explained():
    with pytest.raises(TypeError, match="must be importable"):
        fl.Server("m", lambda x: x, processes=1)
    with pytest.raises(TypeError, match="left out"):
        fl.Server("m", functions.act, setup=functions.build_unless_broken)
    with pytest.raises(ValueError, match="processes must be 1"):
        fl.Server("m", functions.act, processes=0)
    with pytest.raises(ValueError, match="a device is"):
        fl.Server("m", functions.act, processes=1, device="tpu")


@pytest.mark.parametrize("guard", ['if __name__ == "__main__":', "if True:"])
def test_a_function_of_the_main_script_needs_a_guard(tmp_path, guard):
    (script := tmp_path / "script.py").write_text(
        "import framelane as fl\n"
        "def shout(text): return text.upper()\n"
        f"{guard}\n"
        "    server = fl.Server('m', shout, processes=1)\n"
        "    print(fl.Client('m').call('hello'))\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    if "main" in guard:
        assert (result.stdout, result.stderr, result.returncode) == ("HELLO\n", "", 0)
    else:
        assert result.returncode == 1
        assert '__name__ == "__main__"' in result.stderr


@pytest.mark.parametrize("source", ["-", "-c"])
def test_processes_start_as_their_server_did(tmp_path, source):
    (tmp_path / "queue.py").write_text("raise ImportError('not on the path of the server')")
    script = (
        "import multiprocessing, functions, framelane as fl\n"
        "with fl.Server('m', functions.optimization, processes=2), fl.Client('m') as client:\n"
        "    print(client.call(0), multiprocessing.get_start_method(allow_none=True))\n"
    )
    script = f"import sys; sys.path[0] = {str(Path(__file__).parent)!r}\n{script}"
    command = [sys.executable, "-O", source, script]
    options = {"capture_output": True, "text": True, "timeout": 60}
    result = subprocess.run(command, input=script, cwd=tmp_path, **options)
    assert (result.stdout, result.stderr) == ("1 None\n", "")


def test_a_closed_server_keeps_no_descriptor():
    fl.Server("m", functions.act).close()
    before = len(descriptors())
    (server := fl.Server("m", functions.act, processes=1)).close()
    eventually(lambda: len(descriptors()) <= before)
    server.close()


@pytest.mark.slow
def test_a_profile_of_the_server_has_its_processes(tmp_path):
    with fl.Server("m", functions.spin, processes=2) as server, fl.Client("m") as client:
        with running("profile", "--lane", "m", "-o", tmp_path / "p.json") as profiler:
            pids = set(server.stats().processes)
            eventually(lambda: set(client.map([0.05] * 8)) == pids, DEADLINE_S)
            list(client.map([0.05] * 20))
            profiler.terminate()
            errors = profiler.communicate(timeout=DEADLINE_S)[1]
        assert profiler.returncode == 0, errors
        text = (tmp_path / "p.json").read_text()
        assert all(str(pid) in text for pid in pids)
    assert ("cannot show the stacks" if _native.IS_FREE_THREADED else '"spin') in text


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_200_kills_under_load_give_no_wrong_reply_hang_or_leak(caplog):
    caplog.set_level("ERROR", "framelane")
    chance, is_over, counts = random.Random(1), threading.Event(), {"right": 0, "failed": 0}

    def load(client, first):
        for number in range(first, 1 << 60, 1000):
            futures = [client.submit(np.full(20_000, number + n), timeout=60) for n in range(6)]
            for n, future in enumerate(futures):
                if (error := future.exception()) is None:
                    assert (future.result() == 2 * (number + n)).all()
                else:
                    assert (type(error), error.type_name) == (fl.RemoteError, "PeerDied")
                counts["failed" if error else "right"] += 1
            if is_over.is_set():
                return

    def kill(count):
        killed = set()
        while len(killed) < count:
            time.sleep(chance.random() * 0.05)
            # Starting takes most of the time, so the ready ones are killed before the others.
            if alive := set(server.stats().processes) - killed:
                os.kill(pid := chance.choice(sorted(alive)), signal.SIGKILL)
                killed.add(pid)
        eventually(lambda: len(set(server.stats().processes) - killed) == 3, 60)
        return killed

    with (
        fl.Server("m", functions.slowly_double, processes=3, max_batch=4) as server,
        fl.Client("m") as first,
        fl.Client("m") as second,
    ):
        loads = [in_thread(load, client, n * 100) for n, client in enumerate([first, second])]
        killed = kill(20)
        before = len(descriptors()), mapped_bytes(), threading.active_count()
        killed |= kill(180)
        after = len(descriptors()), mapped_bytes(), threading.active_count()
        is_over.set()
        for one in loads:
            one.result(90)
        assert server.stats().restarts == 200
    assert not any(map(is_running, killed))
    assert counts["right"] > 1000
    assert 0 < counts["failed"] <= 200 * 4
    # The pools of six lanes vary with the load. A leak would grow with each of 180 kills.
    assert np.all(np.subtract(after, before) < [60, 30 << 20, 4])
