"""A real QEMU guest with an ivshmem device, which runs one Python program.

    skip_without_guest()
    with Guest("print('hello')", backing_file=tmp_path / "bar") as guest:
        assert guest.read_line() == "hello"
        assert guest.wait() == 0

The program runs as root under this interpreter, with this `sys.path`. The environment and the
checkout are mounted read-only at their own paths, and /tmp is the guest's own. There is no
network. The CPU is emulated, so the first line takes many seconds.

`.ci/prepare-guest` makes the kernel and the initramfs, once. It puts them in build/guest, or in
the folder named by $FRAMELANE_GUEST_DIR, through which several checkouts can share them.
"""

import os
import platform
import select
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import framelane

DEADLINE_S = 100
_QEMU = "qemu-system-x86_64"
_CHECKOUT = Path(__file__).resolve().parents[2]
_IMAGES = Path(os.environ.get("FRAMELANE_GUEST_DIR") or _CHECKOUT / "build" / "guest")
_SYSTEM_FOLDERS = [Path(name) for name in ("/usr", "/bin", "/lib", "/lib64")]
_EXIT_MARK = "the guest's program ended with status "


def why_no_guest():
    """The reason that no guest can boot here, or None."""
    if platform.machine() != "x86_64":
        return "needs an x86-64 host, whose Python the guest runs"
    if not shutil.which(_QEMU):
        return f"needs {_QEMU}"
    if not ((_IMAGES / "kernel").exists() and (_IMAGES / "initramfs").exists()):
        return f"needs a guest kernel in {_IMAGES}: run .ci/prepare-guest"
    return None


def skip_without_guest():
    """Call it in a test or a fixture."""
    if reason := why_no_guest():
        pytest.skip(reason)


class Guest:
    """Boots, and runs the Python text `source` with `args` in `sys.argv[1:]`.

    `backing_file` is the memory of the ivshmem device. If it is missing or empty it gets `size`
    bytes, a power of two. Leaving the `with` block kills the guest.
    """

    def __init__(self, source, *args, backing_file, size=32 << 20):
        with open(backing_file, "ab") as memory:
            size = memory.tell() or memory.truncate(size)
        self._job = Path(tempfile.mkdtemp(prefix="framelane-guest-"))
        self._unread = b""
        self._transcript = []
        self._status = None
        folders = _folders_to_share()
        (self._job / "program.py").write_text(source)
        (self._job / "start").write_text(_start_script(folders, args))
        self._process = subprocess.Popen(
            _qemu_command(self._job, folders, backing_file, size),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def read_line(self):
        """The program's next line, from stdout or stderr. Fails if it ends or stays silent."""
        line = self._next_line(time.monotonic() + DEADLINE_S)
        assert line is not None, f"the program ended with status {self._status}"
        return line

    def lines(self, timeout=DEADLINE_S):
        """Yield its lines until it ends, which must be within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while (line := self._next_line(deadline)) is not None:
            yield line

    def send_line(self, line=""):
        """For the program's `input()`. What is sent before its first line is read may be lost."""
        self._process.stdin.write(f"{line}\n".encode())

    def wait(self, timeout=DEADLINE_S):
        """Skip the remaining lines, and return the program's exit status."""
        for _ in self.lines(timeout):
            pass
        return self._status

    def kill(self):
        """Pull the plug. Returns once QEMU is gone."""
        self._process.kill()
        self._process.wait(DEADLINE_S)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()
        console = self._job / "console"
        if console.exists():  # Both are shown when the test fails.
            sys.stderr.write(console.read_text(errors="replace"))
        print(*self._transcript, sep="\n", file=sys.stderr)
        self._process.stdin.close()
        self._process.stdout.close()
        shutil.rmtree(self._job)

    def _next_line(self, deadline):
        """None once the program has ended."""
        if self._status is not None:
            return None
        output = self._process.stdout
        while b"\n" not in self._unread:
            patience = max(0, deadline - time.monotonic())
            assert select.select([output], [], [], patience)[0], "the guest said nothing in time"
            chunk = output.read(65536)
            assert chunk, "the guest stopped before its program ended"
            self._unread += chunk
        raw, _, self._unread = self._unread.partition(b"\n")
        self._transcript.append(raw.decode(errors="replace"))
        line, ended, status = self._transcript[-1].partition(_EXIT_MARK)
        if not ended:
            return line
        self._status = int(status)
        return line or None  # The program's last line may lack its line break.


def _folders_to_share():
    """All that this interpreter loads from, leaving out folders that lie inside others."""
    wanted = [sys.prefix, sys.base_prefix, _CHECKOUT, *framelane.__path__, *sys.path]
    folders = {Path(os.path.abspath(path)) for path in wanted if path and os.path.isdir(path)}
    folders |= {folder for folder in _SYSTEM_FOLDERS if folder.is_dir()}
    return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))


def _start_script(folders, args):
    options = "ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000"
    environment = [f"PYTHONPATH={os.pathsep.join(sys.path)}", "PYTHONDONTWRITEBYTECODE=1"]
    program = ["env", *environment, sys.executable, "-u", "/boot/job/program.py", *map(str, args)]
    commands = [
        # The second serial port is the program's, so that the kernel never talks in between.
        "exec </dev/ttyS1 >/dev/ttyS1 2>&1",
        "stty raw -echo 115200",
        "mkdir -p -m 1777 /tmp /dev/shm",
        shlex.join(["mkdir", "-p", *map(str, folders)]),
        *(
            shlex.join(["mount", "-t", "9p", "-o", options, f"share{index}", str(folder)])
            for index, folder in enumerate(folders)
        ),
        shlex.join(program),
        f'echo "{_EXIT_MARK}$?"',
        "sleep 600",  # Powering off at once would cut the output short.
    ]
    return "\n".join(commands) + "\n"


def _qemu_command(job, folders, backing_file, size):
    def quoted(path):
        return str(path).replace(",", ",,")

    shares = {"job": job} | {f"share{index}": folder for index, folder in enumerate(folders)}
    command = [
        *(_QEMU, "-nodefaults", "-no-user-config", "-no-reboot", "-M", "q35", "-m", "512"),
        *("-nic", "none", "-display", "none", "-monitor", "none"),
        # One emulation thread loses atomic updates, and NumPy refuses the default CPU.
        *("-accel", "tcg,thread=multi", "-smp", "2", "-cpu", "Nehalem"),
        *("-kernel", _IMAGES / "kernel", "-initrd", _IMAGES / "initramfs"),
        *("-append", "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check"),
        *("-serial", f"file:{job / 'console'}", "-serial", "stdio"),
        "-object",
        f"memory-backend-file,id=shm,mem-path={quoted(backing_file)},size={size},share=on",
        *("-device", "ivshmem-plain,memdev=shm"),
    ]
    for tag, folder in shares.items():
        access = "security_model=none,readonly=on,multidevs=remap"
        command += ["-virtfs", f"local,path={quoted(folder)},mount_tag={tag},{access}"]
    return command
