"""A file that the user named. It replaces nothing, and leaves nothing, until it is kept."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

from framelane.errors import Error


class OutputFile:
    """Checks at once that `path` can be written. A write that fails ends all writing.

    With `allow_pipe`, a pipe or a terminal is written directly, and needs no `overwrite`.
    """

    def __init__(self, path: Path, *, overwrite: bool, allow_pipe: bool = False) -> None:
        self.path = path
        self.size = 0
        self._overwrite = overwrite
        self._target = Path(os.path.realpath(path))
        self._spare = self._target.parent / f".framelane-{os.urandom(8).hex()}"
        self._permissions = 0o666
        self._file: IO[bytes] | None = None
        self._is_kept = False
        self._failure: Error | None = None
        with self.naming_failures():
            self._is_pipe = allow_pipe and (path.is_fifo() or path.is_char_device())
            if not self._is_pipe:
                self._check_existing()
                self.open_scratch().close()

    def write(self, *pieces: bytes | bytearray | memoryview) -> None:
        """Once this returns, the pieces survive the death of the process."""
        if self._failure is not None:
            raise self._failure
        with self.naming_failures():
            self._file = self._file or self._open()
            self._file.writelines(pieces)
            self._file.flush()
        self.size += sum(map(len, pieces))

    def sync(self) -> None:
        """Make what was written survive a power cut. Any thread may call it."""
        if self._file is not None and not self._is_pipe:
            with self.naming_failures():
                os.fdatasync(self._file.fileno())

    def keep(self) -> None:
        """Give the file its name, now that it is worth having. Writing may go on."""
        if self._is_pipe:
            return
        self.sync()
        with self.naming_failures():
            try:
                if not self._overwrite:
                    self._target.touch(exist_ok=False)
            except FileExistsError:
                self._is_kept = True
                raise Error(
                    f'"{self.path}" has appeared meanwhile, so the output is in "{self._spare}"'
                ) from None
            self._spare.replace(self._target)
        self._is_kept = True

    def open_scratch(self) -> IO[bytes]:
        """A nameless file on the same disk, since the usual place for one may be memory."""
        return tempfile.TemporaryFile(dir=self._target.parent)

    @contextlib.contextmanager
    def naming_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            rest = ". It plays up to where it breaks off." if self._is_kept else ""
            self._failure = Error(f'cannot write "{self.path}": {error.strerror}{rest}')
            raise self._failure from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # It would only repeat a write that failed.
                self._file.close()
        if not self._is_kept and not self._is_pipe:
            with contextlib.suppress(OSError):  # Nothing may have been written.
                self._spare.unlink()
        if self._failure is not None:
            raise self._failure

    def _check_existing(self) -> None:
        try:
            mode = self.path.stat().st_mode
        except FileNotFoundError:
            return
        if not stat.S_ISREG(mode):
            raise Error(f'"{self.path}" is a folder, a pipe or a device, not a file')
        if not self._overwrite:
            raise Error(f'"{self.path}" exists. Choose another name, or add --overwrite.')
        self._target.open("ab").close()  # Renaming over it would ignore that it is read-only.
        self._permissions &= mode  # A private file stays private.

    def _open(self) -> IO[bytes]:
        if self._is_pipe:
            return self.path.open("wb")
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        return open(os.open(self._spare, flags, self._permissions), "wb")
