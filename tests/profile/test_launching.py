"""`framelane profile -- COMMAND`."""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
from profiled import outcome, pids_in, profiler, rows, run_profiler

from framelane.profile.report import load

pytestmark = pytest.mark.slow

PIPELINE = """
import multiprocessing, sys, time
import framelane as fl

def think():
    time.sleep(0.03)

def read(name, work):
    with fl.Reader("cam", name=name) as reader:
        for frame in reader:
            work()

if __name__ == "__main__":
    for method, name, work in ("fork", "quick", int), ("spawn", "detector", think):
        context = multiprocessing.get_context(method)
        context.Process(target=read, args=(name, work), name=name).start()
    with fl.Writer("cam") as writer:
        writer.wait_for_readers(2)
        for _ in range(60):
            writer.write(b"frame")
    print("its own output")
    sys.exit(3)
"""

FAMILY = """
import os, subprocess, sys, time

def stay():
    time.sleep(0.05)
    print(os.getpid(), flush=True)

if sys.argv[1:] == ["leaf"]:
    stay()
    sys.exit()
subprocess.run(["sh", "-c", '"$0" "$1" leaf; true', sys.executable, __file__])
for leave in lambda: os._exit(0), lambda: os.execvp("true", ["true"]):
    if os.fork() == 0:
        os.closerange(3, 100)
        stay()
        leave()
    os.wait()
assert "numpy" not in sys.modules and sys.customized
"""


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace.json"


def script(folder, source):
    (folder / "main.py").write_text(source)
    return "--", sys.executable, folder / "main.py"


def test_a_slow_reader_is_ranked_first_and_arrows_follow_its_frames(tmp_path, trace):
    done = run_profiler("-o", trace, *script(tmp_path, PIPELINE))
    assert (done.returncode, done.stdout) == (3, "its own output\n"), done.stderr
    finding = re.search(
        r"^reader detector holds each frame (\d+) ms and stalls cam (\d+)% of the time; "
        r"\d+% of its time is in think \(main.py:5\), blocked$",
        done.stderr,
        re.MULTILINE,
    )
    assert finding, done.stderr
    assert int(finding[1]) >= 30
    assert int(finding[2]) > 50

    pids = {chunk.process: chunk.pid for chunk in load(trace)}
    [writer] = {chunk.pid for chunk in load(trace) if chunk.published}
    events = json.loads(trace.read_text())["traceEvents"]
    tails = {event["id"]: event for event in events if event["ph"] == "s"}
    arrows = [(tails[head["id"]], head) for head in events if head["ph"] == "f"]
    assert all(tail["ts"] < head["ts"] for tail, head in arrows)
    assert sorted((tail["pid"], head["pid"]) for tail, head in arrows) == sorted(
        [(writer, pids["quick"]), (writer, pids["detector"])] * 60
    )


def test_children_are_covered_however_they_start_and_leave(tmp_path, trace):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = "-o", trace, "--interval-us", 1000, *script(tmp_path, FAMILY)
    done = run_profiler(*command, env={**os.environ, "PYTHONPATH": paths})
    assert done.returncode == 0, done.stderr
    assert pids_in(load(trace), "stay") == set(map(int, done.stdout.split()))
    assert len(done.stdout.split()) == 3
    assert {chunk.interval_us for chunk in load(trace)} == {1000}


def test_a_killed_process_costs_only_its_last_second(tmp_path, trace):
    source = """
import os, time, framelane as fl
with fl.Writer("cam") as writer:
    for _ in range(150):
        writer.write(b"frame")
        time.sleep(0.01)
    print(time.monotonic_ns(), flush=True)
    os.kill(os.getpid(), 9)
"""
    done = run_profiler("-o", trace, *script(tmp_path, source))
    assert done.returncode == 128 + signal.SIGKILL
    frames = rows(load(trace), "published")
    assert [frame.seq for frame in frames] == list(range(1, len(frames) + 1))
    assert int(done.stdout) - frames[-1].published_ns < 1e9


def test_a_signal_reaches_the_command_and_the_profile_is_saved(tmp_path, trace):
    source = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
print(input(), flush=True)
while True:  # Python handles a signal that comes just before a sleep only after it.
    time.sleep(0.05)
"""
    with profiler("-o", trace, *script(tmp_path, source)) as process:
        print("its own input", file=process.stdin, flush=True)
        assert process.stdout.readline() == "its own input\n"
        process.terminate()
        assert outcome(process).returncode == 7
    assert load(trace)


@pytest.mark.parametrize("insists", [False, True])
def test_ctrl_c_while_the_trace_is_saved_costs_it_only_when_repeated(tmp_path, trace, insists):
    source = """
import framelane as fl
with fl.Writer("cam") as writer:
    for _ in range(3000):
        writer.write(b"frame")
"""
    os.mkfifo(trace)  # The trace is larger than a pipe, so saving waits for this test.
    with profiler("-o", trace, *script(tmp_path, source)) as process, open(trace, "rb") as pipe:
        process.send_signal(signal.SIGINT)
        assert any("Finishing the profile" in line for line in process.stderr)
        if insists:
            time.sleep(1.1)
            process.send_signal(signal.SIGINT)
        saved, done = pipe.read(), outcome(process)
    if insists:
        assert (done.returncode, done.stderr.splitlines()[0]) == (130, f"Did not save {trace}.")
    else:
        assert done.returncode == 0, done.stderr
        assert json.loads(saved)["framelane"]["chunks"]


def test_an_existing_file_is_refused_before_the_command_runs(tmp_path, trace):
    trace.write_text("precious")
    command = script(tmp_path, f"print(open({str(trace)!r}).read())")
    refused = run_profiler("-o", trace, *command)
    assert (refused.returncode, refused.stdout, trace.read_text()) == (1, "", "precious")
    assert "--overwrite" in refused.stderr
    done = run_profiler("-o", trace, "--overwrite", *command)
    assert (done.returncode, done.stdout) == (0, "precious\n")
    assert load(trace)


def test_a_file_that_appears_during_the_command_costs_neither_it_nor_the_trace(tmp_path, trace):
    done = run_profiler("-o", trace, *script(tmp_path, f"open({str(trace)!r}, 'w').write('mine')"))
    assert (done.returncode, trace.read_text()) == (1, "mine")
    assert load(done.stderr.split('"')[-2])


def test_a_profile_holds_no_password_from_a_command_line(trace):
    url = "rtsp://admin:secret@camera/1?key=secret"
    assert run_profiler("-o", trace, "--", sys.executable, "-c", "pass", url).returncode == 0
    assert "rtsp://camera/1" in trace.read_text()
    assert "secret" not in trace.read_text()


def test_a_command_outlives_its_profiler_and_stops_sampling(tmp_path):
    source = """
import os, threading, time
print(os.environ["FRAMELANE_PROFILER"], flush=True)
while threading.active_count() > 1:
    time.sleep(0.01)
print("unsampled")
"""
    with profiler(*script(tmp_path, source)) as process:
        folder = Path(process.stdout.readline().strip())
        process.kill()
        done = outcome(process)
    (folder / "socket").unlink()
    folder.rmdir()
    assert (done.stdout, done.stderr) == ("unsampled\n", "")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--", "sh", "-c", "exit 5"], 5, "No Python process took part"),
        (["--", "no-such-program"], 127, "Cannot run no-such-program: No such file"),
        (["--", ""], 2, "the command's name is empty"),
        (["--", "/"], 126, "Cannot run /: Permission denied"),
        (["-o", "absent/trace.json", "--", "echo", "ran"], 1, 'cannot write "absent/trace.json"'),
        (["--interval-us", "0", "--", "echo", "ran"], 2, "100 to 100000 microseconds"),
        (["--lane", "cam", "--", "echo", "ran"], 2, "either a command after --, or --lane"),
        (["--lane", "cam", "--seconds", "0"], 2, "must be above 0"),
        (["--lane", "cam", "--seconds", "1"], 1, "There is no writer or server at"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_with_nothing_to_profile_one_line_says_why(tmp_path, arguments, status, cause):
    done = run_profiler(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "")
    [line] = done.stderr.splitlines()
    assert cause in line
    assert os.listdir(tmp_path) == []
