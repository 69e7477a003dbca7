"""Backing files like those behind an ivshmem device, and frames that prove themselves whole."""

import os
import struct
import zlib

import numpy as np

MIB = 1 << 20
# As pinned in native/protocol/seats.h.
OWNER_KERNEL, REPLACED_WRITERS, FIRST_SEAT = MIB + 32, MIB + 48, MIB + 256 + 896 + 2048 * 256


class BackingFile:
    def __init__(self, path, size=8 * MIB):
        self.path = path
        self.ivshmem, self.fmvk = f"ivshmem:{path}", f"fmvk:{path}"
        with open(path, "wb") as file:
            file.truncate(size)

    def put(self, offset, data):
        with open(self.path, "r+b") as file:
            os.pwrite(file.fileno(), data, offset)

    def get(self, offset, size):
        with open(self.path, "rb") as file:
            return os.pread(file.fileno(), size, offset)


def fmvk_header(width, height, *, seq, stride=None, version=1, pixel_format=0, timestamp_ns=0):
    stride = 4 * width if stride is None else stride
    fields = 0x4B564D46, version, width, height, stride, pixel_format, seq, 0, timestamp_ns
    return struct.pack("<8IQ", *fields)


def write_checksummed(writer, seq):
    """Noise, in a shape that changes every few frames."""
    shape = 120 + 40 * (seq // 7 % 4), 320, 3
    noise = np.frombuffer(np.random.default_rng(seq).bytes(np.prod(shape)), np.uint8)
    writer.write(noise.reshape(shape), meta=[seq, zlib.crc32(noise)], timeout=30)


def verified_seq(frame):
    assert frame.meta == [frame.seq, zlib.crc32(frame.array)], f"frame {frame.seq} is torn"
    return frame.seq
