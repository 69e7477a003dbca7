"""How the reader of an ivshmem lane learns the offset of its writer's clock."""

import pytest
from toolchain import Program


@pytest.fixture(scope="module")
def estimates(tmp_path_factory):
    program = Program(tmp_path_factory, [["clocks.cpp"]], ["-O0"])
    return lambda *offsets_ns: [int(line) for line in program.check(*map(str, offsets_ns)).split()]


def test_the_offset_is_found_and_found_again_after_each_jump(estimates):
    offsets_ns = [5 * 10**11, 7 * 10**11, -3 * 10**11]
    assert estimates(*offsets_ns) == pytest.approx(offsets_ns, abs=500_000)


def test_one_kernel_has_an_offset_of_exactly_zero(estimates):
    assert estimates(0) == [0]
