"""Saved profiles: Chrome trace JSON that also holds the chunks, under a versioned key."""

import codecs
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

import msgspec

from framelane._output import OutputFile
from framelane.errors import Error
from framelane.profile.packing import packed_fields, share_functions
from framelane.profile.records import Chunk, Function
from framelane.profile.report.rocprof import read_rocprof
from framelane.profile.report.trace import trace_events

VERSION = 1

# The lines by which a file that `save` wrote is read a piece at a time.
_EVENTS_BEGIN = b'{"traceEvents":[\n'
_EVENTS_END = b"],\n"
_CHUNKS_BEGIN = b'"framelane":{"version":%d,"chunks":[\n' % VERSION


class _Contents(msgspec.Struct):
    version: int
    chunks: msgspec.Raw = msgspec.Raw()  # Left alone until the version is known.


class _Trace(msgspec.Struct):
    framelane: _Contents | None = None


def save(chunks: Sequence[Chunk], file: OutputFile) -> None:
    """Write a trace that both Perfetto and `load` open."""
    encode = msgspec.json.Encoder(enc_hook=list).encode
    events = trace_events(chunks)
    batches = iter(lambda: list(itertools.islice(events, 1000)), [])
    # The events come first, because some versions of Perfetto stop at an unknown key.
    file.write(_EVENTS_BEGIN)
    _write_lines(file, (encode(batch)[1:-1] for batch in batches))
    file.write(_EVENTS_END, _CHUNKS_BEGIN)
    _write_lines(file, map(encode, chunks))
    file.write(b"]}}\n")
    file.keep()


def _write_lines(file: OutputFile, items: Iterable[bytes]) -> None:
    for place, item in enumerate(items):
        file.write(b",\n" if place else b"", item)
    file.write(b"\n")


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
            return _read_trace(file) if opening.startswith(b"{") else read_rocprof(file)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise Error(f"Cannot read {path}: {error}.") from error


def _read_trace(file: BinaryIO) -> list[Chunk]:
    chunks = []
    functions: dict[Function, Function] = {}
    try:
        for encoded in _encoded_chunks(file):
            chunk = msgspec.json.decode(encoded, type=Chunk)
            places = {place for stack in chunk.stacks for place in stack.functions}
            if not places.issubset(range(len(chunk.functions))):
                raise ValueError("it is damaged (a stack names a function that is not listed)")
            share_functions(chunk, functions)
            chunks.append(msgspec.structs.replace(chunk, **packed_fields(chunk)))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, OverflowError) as error:
        raise ValueError(f"it is cut short or damaged ({error})") from error
    return chunks


def _encoded_chunks(file: BinaryIO) -> Iterator[bytes | msgspec.Raw]:
    """Takes out the lines of events and chunks that `save` wrote. What is left is still JSON."""
    rest = bytearray(file.readline().removeprefix(codecs.BOM_UTF8))
    if rest == _EVENTS_BEGIN:
        while _is_items(line := file.readline(), b'{"ph":'):
            pass
        rest += line + file.readline() + file.readline(len(_CHUNKS_BEGIN))
        if rest.endswith(b"\n" + _EVENTS_END + _CHUNKS_BEGIN):
            while _is_items(line := file.readline(), b'{"pid":'):
                yield line[:-2]
            rest += line
    while block := file.read(1 << 20):
        rest += block
    contents = msgspec.json.decode(rest, type=_Trace).framelane
    if contents is None:
        raise ValueError("it is JSON, but not a profile that framelane saved")
    if not 1 <= contents.version <= VERSION:
        raise ValueError(
            f"it is a profile of format version {contents.version}, and this release reads "
            f"up to version {VERSION}. Upgrade framelane"
        )
    yield from msgspec.json.decode(contents.chunks, type=list[msgspec.Raw])


def _is_items(line: bytes, opening: bytes) -> bool:
    return line.startswith(opening) and line.endswith(b"},\n")
