import os
import re
import select
import signal
import subprocess
import termios

import pytest
from monitored import hold_addresses, started, write_for_ever
from rich.cells import cell_len
from support.commands import command, running
from support.processes import DEADLINE_S, eventually

import framelane as fl

pytestmark = pytest.mark.slow

ENTER_SCREEN, LEAVE_SCREEN, SHOW_CURSOR = b"\x1b[?1049h", b"\x1b[?1049l", b"\x1b[?25h"


class Top:
    """`framelane top` on a pty."""

    def __init__(self, rows, columns):
        self.output = b""
        self._master, self._slave = os.openpty()
        self._settings = termios.tcgetattr(self._slave)
        self.resize(rows, columns)
        unset = "COLUMNS", "LINES", "NO_COLOR"
        self.process = subprocess.Popen(
            ["env", "--default-signal=TSTP", *command("top", "--interval=0.1")],
            env={k: v for k, v in os.environ.items() if k not in unset} | {"TERM": "xterm"},
            stdin=self._slave,
            stdout=self._slave,
            stderr=self._slave,
            process_group=0,  # An orphaned group would ignore Ctrl-Z.
        )

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._slave, (rows, columns))

    def press(self, keys):
        os.write(self._master, keys)

    def read(self):
        while select.select([self._master], [], [], 0)[0]:
            self.output += os.read(self._master, 1 << 16)
        return self.output

    def wait_for(self, condition):
        """The lines of the first whole picture for which it holds."""

        def picture():
            last = b"".join(self.read().split(b"\x1b[H")[1:][-2:-1]).decode()
            lines = re.sub(r"\x1b\[[0-9;?]*[a-z]", "", last).splitlines()
            return lines and condition(lines) and lines

        return eventually(picture, DEADLINE_S)

    def shows(self, text):
        return self.wait_for(lambda lines: any(text in line for line in lines))

    def is_restored(self):
        tail = self.read().rpartition(ENTER_SCREEN)[2]
        is_back = LEAVE_SCREEN in tail and SHOW_CURSOR in tail
        return is_back and termios.tcgetattr(self._slave) == self._settings

    def close(self):
        self.process.kill()
        self.process.wait(DEADLINE_S)
        os.close(self._master)
        os.close(self._slave)


@pytest.fixture
def top():
    top = Top(24, 100)
    yield top
    top.close()


def test_it_follows_a_pipeline_through_a_stall_a_pause_and_a_death(top, spawn):
    top.shows("There is no lane")
    writer = started(spawn, write_for_ever, "[red]cam")
    top.shows("No writer is stalled")
    with fl.Reader("[red]cam", name="[/]slow\u202e"):
        top.shows(rf'Reader "[/]slow\u202e" (pid {os.getpid()}) stalls "[red]cam" 100% of the time')
    top.shows("No writer is stalled")
    writer.pause()
    top.shows("not answering")
    writer.resume()
    top.shows("No writer is stalled")
    writer.kill()
    top.shows("There is no lane")
    top.press(b"q")
    eventually(top.is_restored)
    assert top.process.wait(DEADLINE_S) == 0


def test_many_lanes_scroll_and_fit_any_size(top, spawn):
    names = [f"{number:02} " + "摄像头" * 15 for number in range(60)]
    started(spawn, hold_addresses, names, ["detect"])
    started(spawn, write_for_ever, "last")
    with fl.Reader("last", name="slow"):
        top.shows("61 lanes")
        lines = top.shows('stalls "last"')  # Though that lane is out of sight.
        assert not any(line.startswith(("last", "detect")) for line in lines)
        top.press(b" " * 5)
        lines = top.shows("detect")
        assert lines[3].startswith("LANE")
        top.press(b"\x1b[5~" * 5 + b"\x1b[B")
        top.wait_for(lambda lines: lines[4].startswith("01 "))
        for rows, columns in (2, 8), (60, 200), (12, 40):
            top.resize(rows, columns)
            size = [columns] * rows
            top.wait_for(lambda lines, size=size: list(map(cell_len, lines)) == size)
        # The first picture of a new size may have been laid out for the old one.
        heading = ["LANE", "FRAMES/S", "LAG", "STALL"]
        top.wait_for(lambda lines: heading in map(str.split, lines) and '"slow"' in lines[1])


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_signals_leave_the_terminal_as_it_was(top, ending):
    top.shows("framelane top")
    top.process.send_signal(signal.SIGTSTP)
    eventually(top.is_restored)
    assert os.WIFSTOPPED(os.waitpid(top.process.pid, os.WUNTRACED)[1])
    before, top.output = top.read(), b""
    top.process.send_signal(signal.SIGCONT)
    top.shows("framelane top")
    assert top.output.count(ENTER_SCREEN) == 1
    top.process.send_signal(ending)
    eventually(top.is_restored)
    assert top.process.wait(DEADLINE_S) == 0
    assert b"Traceback" not in before + top.read()


def test_a_pipe_gets_plain_reports_until_it_closes(spawn):
    name = "a name of nearly the greatest length, which is never cut here"
    started(spawn, write_for_ever, name)
    with running("top", "--interval=0.1", text=True) as process:
        rows = (line for line in process.stdout if line.startswith(name))
        row = next(row for row in rows if "iB/s" in row)
        assert "\x1b" not in row + next(rows)
        process.stdout.close()
        process.wait(DEADLINE_S)
        assert process.stderr.read() == ""
