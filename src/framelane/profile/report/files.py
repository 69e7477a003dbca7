"""Saved profiles: Chrome trace JSON that also holds the chunks, under a versioned key."""

import codecs
import itertools
import os
from collections.abc import Sequence

import msgspec

from framelane._output import OutputFile
from framelane.errors import Error
from framelane.profile.records import Chunk
from framelane.profile.report.rocprof import read_rocprof
from framelane.profile.report.trace import trace_events

VERSION = 1


class _Contents(msgspec.Struct):
    version: int
    chunks: msgspec.Raw = msgspec.Raw()  # Left alone until the version is known.


class _Trace(msgspec.Struct):
    framelane: _Contents | None = None


def save(chunks: Sequence[Chunk], file: OutputFile) -> None:
    """Write a trace that both Perfetto and `load` open."""
    encode = msgspec.json.Encoder().encode
    events = trace_events(chunks)
    # The events come first, because some versions of Perfetto stop at an unknown key.
    file.write(b'{"traceEvents":[\n')
    separator = b""
    while some := list(itertools.islice(events, 1000)):
        file.write(separator, encode(some)[1:-1])
        separator = b",\n"
    file.write(b'\n],\n"framelane":', encode({"version": VERSION, "chunks": list(chunks)}), b"}\n")
    file.keep()


def load(path: str | os.PathLike[str]) -> list[Chunk]:
    """Read a saved profile, or the CSV of rocprofv3's PC sampling.

    Raises:
        Error: the file is unreadable, neither of these, damaged, or from a later release.
    """
    try:
        with open(path, "rb") as file:
            opening = file.peek().removeprefix(codecs.BOM_UTF8).lstrip()
            if not opening:
                raise ValueError("it is empty")
            return _read_trace(file.read()) if opening.startswith(b"{") else read_rocprof(file)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise Error(f"Cannot read {path}: {error}.") from error


def _read_trace(data: bytes) -> list[Chunk]:
    try:
        contents = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=_Trace).framelane
        if contents is None:
            raise ValueError("it is JSON, but not a profile that framelane saved")
        if not 1 <= contents.version <= VERSION:
            raise ValueError(
                f"it is a profile of format version {contents.version}, and this release reads "
                f"up to version {VERSION}. Upgrade framelane"
            )
        chunks = msgspec.json.decode(contents.chunks, type=list[Chunk])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is cut short or damaged ({error})") from error
    for chunk in chunks:
        places = {place for stack in chunk.stacks for place in stack.functions}
        if not places.issubset(range(len(chunk.functions))):
            raise ValueError("it is damaged (a stack names a function that is not listed)")
    return chunks
