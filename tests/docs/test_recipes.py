"""Runs the programs and commands of docs/recipes.md as they are written."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from support.peers import in_thread
from support.processes import DEADLINE_S

from benchmarks import rtsp

ROOT = Path(__file__).parents[2]
RECIPES = dict(
    section.split("\n", 1) for section in (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:]
)


def steps_of(title):
    """Each program and each command of the recipe, as a line for the shell."""
    steps = []
    for language, text in re.findall(r"```(\w+)\n(.*?)```", RECIPES[title], re.DOTALL):
        if language == "sh":
            steps += text.splitlines()
        else:
            script = Path("model.py" if text.startswith("def predict") else f"step{len(steps)}.py")
            script.write_text(text)
            steps.append(shlex.join([sys.executable, str(script)]))
    return steps


@pytest.fixture
def start(tmp_path, monkeypatch):
    """`start(line)` runs it in an empty folder, until the test ends."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with contextlib.ExitStack() as stack:

        def start(line):
            pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
            process = subprocess.Popen(f"exec {line}", shell=True, text=True, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def output_of(process):
    output, _ = process.communicate(timeout=2 * DEADLINE_S)
    assert process.returncode == 0
    return output.splitlines()


def wait_for_line(process, pattern):
    def search():
        return next(match for line in process.stdout if (match := re.search(pattern, line)))

    return in_thread(search).result(DEADLINE_S)[0]


@pytest.mark.slow
@pytest.mark.usefixtures("torch")
def test_train(start):
    (train,) = steps_of("Train")
    losses = output_of(start(train))
    assert len(losses) == 8
    assert all(re.fullmatch(r"loss \d+\.\d\d", line) for line in losses)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs mediamtx")
def test_watch_cameras(start):
    pub, view, watch = steps_of("Watch cameras")
    with rtsp.Server() as server:
        server.start()
        pub = re.sub(r"rtsp://(\w+)\S+", lambda match: server.url(match[1]), pub)
        with rtsp.camera(server.url("door"), (64, 48)), rtsp.camera(server.url("yard"), (32, 24)):
            watcher, viewer = start(watch), start(view)
            start(pub)
            wait_for_line(watcher, r"^door \(48, 64, 3\)")
            wait_for_line(watcher, r"^yard \(24, 32, 3\)")
            url = wait_for_line(viewer, r"http://127\.0\.0\.1\S+")
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(url, timeout=DEADLINE_S) as page:
                assert b"framelane" in page.read()


@pytest.mark.slow
def test_log_a_robot(start):
    record, robot, play, align = steps_of("Log a robot")
    for process in [start(record), start(robot)]:
        output_of(process)
    player = start(play)
    assert output_of(start(align)) == [f"image {n} follows 10 IMU samples" for n in range(1, 11)]
    output_of(player)


def test_serve_a_model(start):
    _, serve, call = steps_of("Serve a model")
    server = start(serve)
    assert output_of(start(call)) == ["[7. 7. 7.]"]
    server.terminate()
    output_of(server)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_join_from_c(start):
    Path("examples").symlink_to(ROOT / "examples")
    build, write, read = steps_of("Join from C")
    output_of(start(build))
    writer = start(write)
    assert output_of(start(read)) == [f"{seq} (480, 640, 3)" for seq in range(1, 101)]
    output_of(writer)


def test_replace_a_queue(start):
    (program,) = steps_of("Replace a queue")
    output_of(start(program))  # It checks each frame itself.


def test_every_recipe_has_a_test():
    assert [t for t in RECIPES if f"test_{t.lower().replace(' ', '_')}" not in globals()] == []
