import contextlib
import html
import os
import re
import signal
import subprocess
import textwrap
import urllib.parse
from pathlib import Path

import av
import pytest
from support.arrays import pattern
from support.browser import open_page
from support.commands import command
from support.processes import DEADLINE_S, eventually
from support.resources import mapped_bytes

import framelane as fl

pytestmark = pytest.mark.slow


class Demo:
    """`framelane demo` as a user runs it, in the process group that a shell would give it."""

    def __init__(self, arguments, environment):
        self.process = subprocess.Popen(
            command("demo", *arguments),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=environment,
            process_group=0,
        )

    def finish(self):
        """The children share the standard error, so this returns only once they are gone too."""
        self.output, errors = self.process.communicate(timeout=DEADLINE_S)
        self.errors = errors.splitlines()
        return self.process.returncode

    def row(self, role):
        """Its frames, drops, corrupt frames, latency and bytes copied."""
        line = re.search(rf"[│|] {role} +[│|](.*)[│|]", self.output)
        return [cell.strip() for cell in re.split("[│|]", line[1])]

    def wait_for_children(self):
        """Their process ids by role, once each has joined the lane."""

        def joined():
            children = dict(self._children())
            return children if len(children) == 3 else None

        return eventually(joined, DEADLINE_S)

    def _children(self):
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"\nPPid:\t{self.process.pid}\n" not in (folder / "status").read_text():
                    continue
                role = re.search('"role":"(.*?)"', (folder / "cmdline").read_text())
                if role and mapped_bytes(folder.name):
                    yield role[1], int(folder.name)


@pytest.fixture
def temporary(tmp_path):
    """Where the demo keeps its lane."""
    (tmp_path / "tmp").mkdir()
    return tmp_path / "tmp"


@pytest.fixture
def demo(tmp_path, temporary):
    """`demo(*arguments)` starts one. `prelude` is Python that each of its processes runs first."""
    demos = []

    def start(*arguments, prelude=None, **variables):
        environment = {**os.environ, "TMPDIR": str(temporary), "COLUMNS": "100", **variables}
        environment.pop("FORCE_COLOR", None)
        if prelude is not None:
            (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(prelude))
            paths = [str(tmp_path), os.environ.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        demos.append(Demo(arguments, environment))
        return demos[-1]

    yield start
    for started in demos:
        with started.process:
            started.process.kill()


@pytest.fixture
def clip(tmp_path):
    """Five frames of 100 kB, at 50 a second."""
    with av.open(tmp_path / "clip.mkv", "w") as container:
        stream = container.add_stream("ffv1", 50, width=200, height=167, pix_fmt="bgra")
        for seed in range(5):
            frame = av.VideoFrame.from_ndarray(pattern(seed, (167, 200, 3)), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return tmp_path / "clip.mkv"


def test_the_julia_set_arrives_whole_with_no_optional_library(demo, device, temporary):
    prelude = "import sys; sys.modules.update(av=None, cupy=None, torch=None)"
    run = demo("--seconds", "0.7", "--device", device, prelude=prelude)
    assert (run.finish(), run.errors) == (0, [])
    assert f"Julia set, 1280x720 on {device}" in run.output
    writer, fifo, latest = map(run.row, ["writer", "FIFO reader", "latest reader"])
    assert fifo[:3] == [writer[0], "0", "0"]
    assert 0 < int(latest[0]) + int(latest[1]) <= int(writer[0])
    assert latest[2] == "0"
    assert re.fullmatch(r"[0-9.]+ [um]?s", fifo[3])
    assert [row[4] == "0 bytes" for row in (writer, fifo, latest)] == [device == "cpu"] * 3
    assert ("downloads frames from the GPU" in run.output) == (device == "cuda")
    assert list(temporary.iterdir()) == []


def test_a_video_is_copied_once_and_its_name_is_only_text(demo, device, clip):
    video = clip.rename(clip.with_name("[red]é :smile: \x1b[2J\n.mkv"))
    run = demo(video, "--seconds", "0.5", "--device", device)
    assert (run.finish(), run.errors) == (0, [])
    assert run.output.startswith(rf"[red]é :smile: \x1b[2J\n.mkv, 200x167 on {device}")
    frames, *_, copied = run.row("writer")
    assert run.row("FIFO reader")[:3] == [frames, "0", "0"]
    number, unit = copied.split()
    size = float(number) * {"kB": 1e3, "MB": 1e6}[unit]
    assert size == pytest.approx(int(frames) * 100_200, abs=60_000)


def test_the_view_opens_a_page_that_shows_the_lane(demo, clip, tmp_path):
    opened = tmp_path / "opened"
    browser = f"sh -c 'echo $0 > {opened}' %s"
    with open_page() as page:
        run = demo(clip, "--view", BROWSER=browser)
        url = run.process.stdout.readline().split()[-1]
        eventually(lambda: opened.exists() and opened.read_text().endswith("\n"))
        argument = opened.read_text().strip()  # Other users can read it.
        file = Path(urllib.parse.unquote(argument.removeprefix("file://")))
        assert url in html.unescape(file.read_text())
        assert file.stat().st_mode & 0o077 == 0
        page.goto(argument)
        for text in ("167\u00d7200\u00d73 uint8", "crc32", "FIFO reader", "latest reader"):
            page.get_by_text(text).wait_for()
    assert run.process.poll() is None


def test_the_writer_does_not_take_a_viewer_for_one_of_its_readers(demo, clip, tmp_path, temporary):
    start_the_fifo_reader_late = f"""
        import os, sys, time

        while "FIFO reader" in " ".join(sys.orig_argv) and not os.path.exists("{tmp_path}/go"):
            time.sleep(0.01)
    """
    no_desktop = dict.fromkeys(["BROWSER", "DISPLAY", "WAYLAND_DISPLAY"], "")
    run = demo(clip, "--view", "--seconds", "0.2", prelude=start_the_fifo_reader_late, **no_desktop)
    (address,) = eventually(lambda: list(temporary.glob("*/demo.sock")), DEADLINE_S)
    with fl.Reader(address, mode="latest") as viewer:
        with pytest.raises(fl.Timeout):
            viewer.read(0.5)
        (tmp_path / "go").touch()
        assert (run.finish(), run.errors) == (0, [])
    assert run.row("FIFO reader")[0] == run.row("writer")[0]
    assert list(temporary.iterdir()) == []


def test_two_demos_run_at_once(demo, clip):
    endless = demo(clip, "--seconds", "600")
    endless.wait_for_children()
    assert demo(clip, "--seconds", "0.1").finish() == 0
    assert endless.process.poll() is None


def test_a_corrupt_frame_is_counted_and_fails_the_demo(demo, device, clip):
    flip_a_bit_in_the_first_frame = """
        import framelane as fl

        def write(self, pixels, *, meta, write=fl.Writer.write):
            pixels[-1, -1, -1] ^= self.stats().frames == 0
            return write(self, pixels, meta=meta)

        fl.Writer.write = write
    """
    run = demo(clip, "--seconds", "0.3", "--device", device, prelude=flip_a_bit_in_the_first_frame)
    assert run.finish() == 1
    assert run.row("FIFO reader")[2] == "1"
    (line,) = run.errors
    assert re.search(r"the FIFO reader found 1 of \d+ frames corrupt", line)


def test_a_frame_that_the_fifo_reader_misses_fails_the_demo(demo, clip):
    lose_the_first_frame = """
        import itertools
        import framelane as fl

        def frames(reader):
            try:
                while True:
                    yield reader.read()
            except fl.EndOfStream:
                return

        fl.Reader.__iter__ = lambda reader: itertools.islice(frames(reader), 1, None)
    """
    run = demo(clip, "--seconds", "0.3", prelude=lose_the_first_frame)
    assert run.finish() == 1
    written = int(run.row("writer")[0])
    assert f"the FIFO reader got {written - 1} of {written} frames" in run.errors[0]


def test_a_missing_video_gets_one_line(demo):
    run = demo("[bold]gone\x1b[0m.mp4")
    assert (run.finish(), run.output) == (1, "")
    assert run.errors == [r'framelane: "[bold]gone\x1b[0m.mp4" does not exist']


def test_cuda_without_a_gpu_gets_one_line_and_no_fallback(demo):
    run = demo("--device", "cuda", CUDA_VISIBLE_DEVICES="")
    assert (run.finish(), run.output) == (1, "")
    (line,) = run.errors
    assert re.search("NVIDIA|GPU", line)


@pytest.mark.parametrize("role", ["writer", "latest reader"])
def test_a_killed_child_is_named_and_ends_the_demo(demo, clip, role):
    run = demo(clip, "--seconds", "600")
    os.kill(run.wait_for_children()[role], signal.SIGKILL)
    assert run.finish() == 1
    (line,) = run.errors
    assert f"the {role} was ended by signal 9" in line


def test_ctrl_c_is_quiet_and_leaves_nothing_behind(demo, clip, temporary):
    run = demo(clip, "--seconds", "600")
    children = run.wait_for_children()
    os.killpg(run.process.pid, signal.SIGINT)
    assert (run.finish(), run.errors) == (130, [])
    assert not any(Path(f"/proc/{pid}").exists() for pid in children.values())
    assert list(temporary.iterdir()) == []


def test_the_children_end_when_the_parent_is_killed(demo, clip, temporary):
    run = demo(clip, "--seconds", "600")
    run.wait_for_children()
    run.process.kill()
    assert (run.finish(), run.errors) == (-signal.SIGKILL, [])
    assert list(temporary.iterdir()) == []
