"""The native core builds for aarch64, and its protocol needs nothing but a compiler."""

import pytest
from support.commands import need
from toolchain import C_API, COMMON, CORE, DEADLINE_S, NATIVE, succeed, write_unit

CROSS_COMPILER = "aarch64-linux-gnu-g++"
STRICT = [*COMMON, f"-I{NATIVE}", "-Wall", "-Wextra", "-Werror"]
ELF_MACHINE_AARCH64 = 183

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * DEADLINE_S)]


def test_the_core_and_the_c_api_build_for_aarch64_without_warnings(tmp_path):
    need(CROSS_COMPILER)
    units = [write_unit(tmp_path / f"{i}.cpp", unit) for i, unit in enumerate([*CORE, C_API])]
    library = ["-fPIC", "-shared", "-Wl,--no-undefined", "-ldl", "-o", "library"]
    succeed([CROSS_COMPILER, *STRICT, *units, *library], tmp_path)
    elf = (tmp_path / "library").read_bytes()
    assert int.from_bytes(elf[18:20], "little") == ELF_MACHINE_AARCH64


@pytest.mark.parametrize("compiler", ["g++", CROSS_COMPILER])
def test_each_protocol_header_compiles_alone_without_the_other_layers(compiler, tmp_path):
    need(compiler)
    headers = sorted(NATIVE.glob("protocol/*.h"))
    assert headers
    for header in headers:
        user = write_unit(tmp_path / "user.cpp", [header])
        succeed([compiler, *STRICT, "-MD", "-MF", "user.d", "-fsyntax-only", user], tmp_path)
        included = (tmp_path / "user.d").read_text()
        assert "Python.h" not in included
        assert included.count(f"{NATIVE}/") == included.count(f"{NATIVE}/protocol/")
