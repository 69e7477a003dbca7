"""Streams whose frames differ in size, such as JPEG images or point clouds."""

import random

import numpy as np
import pytest
from support.processes import eventually

import framelane as fl


def blocks_used_for(sizes, **writer_options):
    regions = []
    with fl.Writer("cam", **writer_options) as writer:
        for size in sizes:
            with writer.loan(size, "uint8", timeout=5) as draft:
                regions.append(draft._lease.region)
    return len(set(regions))


@pytest.mark.parametrize("max_bytes", [None, 256 << 20])
def test_a_growing_stream_seldom_allocates(max_bytes):
    assert blocks_used_for(range(200_000, 240_000, 100), max_bytes=max_bytes) < 12


def test_a_stream_of_many_sizes_seldom_allocates():
    sizes = random.Random(1)
    assert blocks_used_for(int(2 ** sizes.uniform(8, 20)) for _ in range(400)) < 50


@pytest.mark.parametrize("max_bytes", [None, 32 << 20])
def test_large_frames_of_varying_size_stop_allocating_once_the_pool_is_warm(max_bytes):
    sizes, blocks = random.Random(2), []
    with fl.Writer("cam", max_bytes=max_bytes) as writer, fl.Reader("cam") as reader:
        for number in range(1500):
            with writer.loan(sizes.randint(200_000, 4_000_000), "uint8", timeout=5) as draft:
                blocks.append(draft._lease.region)
            if number >= 2:
                reader.read(5).release()
    assert set(blocks[300:]) <= set(blocks[:300])


@pytest.mark.slow
def test_the_pool_shrinks_after_frames_have_become_smaller_for_good():
    with fl.Writer("cam") as writer:
        for size in [30_000_000] * 3 + [200_000] * 1000:
            writer.loan(size, "uint8").publish()
        eventually(lambda: writer.stats().pool_bytes < 1_000_000, timeout=15)


def test_kept_frames_of_many_sizes_stay_within_max_bytes():
    with fl.Writer("cam", max_bytes=1 << 20) as writer, fl.Reader("cam", max_held=256) as reader:
        kept = []
        for size in range(1000, 1200):
            writer.write(np.zeros(size, np.uint8), timeout=5)
            kept.append(reader.read(5))
        assert writer.stats().pool_bytes <= 1 << 20


def test_a_small_frame_among_many_large_ones_gets_a_small_block():
    with fl.Writer("cam") as writer, fl.Reader("cam", depth=64):
        for _ in range(40):
            writer.write(np.zeros(1 << 20, "uint8"))
        before = writer.stats().pool_bytes
        writer.write(np.zeros(2048, "uint8"))
        assert 0 < writer.stats().pool_bytes - before <= 128 << 10
