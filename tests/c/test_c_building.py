"""The header, the exports, and the three ways to find the library."""

import ctypes
import importlib.util
import os
import re
import shlex
import shutil
from pathlib import Path

import libframelane
import numpy as np
import pytest
from c_programs import ROOT, STRICT, flags, installed, succeed
from support.commands import need, refusal, run_here
from support.processes import DEADLINE_S

import framelane as fl

HEADER = (ROOT / "native/include/framelane.h").read_text()
LANGUAGES = [
    ("cc", "c", "c99"),
    ("cc", "c", "c17"),
    ("c++", "c++", "c++11"),
    ("c++", "c++", "c++20"),
]
STRUCTS = {
    "fl_writer_options": libframelane.WriterOptions,
    "fl_publish_options": libframelane.PublishOptions,
    "fl_reader_options": libframelane.ReaderOptions,
    "fl_writer_stats": libframelane.WriterStats,
    "fl_reader_stats": libframelane.ReaderStats,
}
USE_OF_EVERY_INITIALIZER = "".join(f"{name} a_{name} = {name.upper()}_INIT;\n" for name in STRUCTS)


def layout_checks():
    """libframelane.py mirrors the first release, and no member may ever move."""
    others = {"fl_array": libframelane.Array, "fl_frame_info": libframelane.FrameInfo}
    facts = [
        f"offsetof({name}, {member}) == {getattr(struct, member).offset}"
        for name, struct in (STRUCTS | others).items()
        for member, _ in struct._fields_
    ]
    facts += [f"sizeof(DLTensor) == {ctypes.sizeof(libframelane.Tensor)}"]
    facts += [f"FL_{status.name} == {status.value}" for status in libframelane.Status]
    return "".join(f"typedef char fact{i}[{fact} ? 1 : -1];\n" for i, fact in enumerate(facts))


def complaints(compiler, language, standard, before=""):
    need(compiler)
    source = f"{before}\n#include <framelane.h>\n{USE_OF_EVERY_INITIALIZER}{layout_checks()}"
    options = [f"-std={standard}", *STRICT, "-fsyntax-only", flags()[0], "-x", language, "-"]
    return succeed(compiler, *options, input=source)


@pytest.mark.parametrize(("compiler", "language", "standard"), LANGUAGES)
def test_the_header_is_strict_c_and_cxx(compiler, language, standard):
    assert complaints(compiler, language, standard) == ""


@pytest.mark.parametrize(("compiler", "language", "standard"), LANGUAGES)
def test_the_header_agrees_with_dlpacks_own(compiler, language, standard):
    if (torch := importlib.util.find_spec("torch")) is None:
        pytest.skip("needs torch, for its dlpack.h")
    dlpack = Path(torch.origin).parent / "include/ATen/dlpack.h"
    assert complaints(compiler, language, standard, f'#include "{dlpack}"') == ""


def test_the_library_exports_the_headers_functions_and_nothing_else():
    need("nm")
    listing = succeed("nm", "--dynamic", "--defined-only", installed("lib/libframelane.so.0"))
    symbols = [line.split()[2] for line in listing.splitlines() if line.split()[1] != "A"]
    declared = set(re.findall(r"\b(fl_\w+)\(", HEADER))
    assert {symbol.partition("@")[0] for symbol in symbols} == declared
    assert {f"fl_{name}" for name in libframelane.SIGNATURES} == declared


def test_the_library_needs_neither_python_nor_cuda_to_load():
    need("readelf")
    listing = succeed("readelf", "--dynamic", installed("lib/libframelane.so.0"))
    needed = " ".join(re.findall(r"NEEDED.*\[(.*)\]", listing))
    assert "libc." in needed
    assert not re.search("python|cuda", needed)


def test_the_library_has_the_version_of_the_package(lib):
    assert lib.version().decode() == fl.__version__


def test_config_prints_each_half_alone(capsys):
    assert run_here("config", "--cflags") == run_here("config", "--libs") == 0
    cflags, libs = map(shlex.split, capsys.readouterr().out.splitlines())
    assert cflags == [f"-I{installed('include')}"]
    assert cflags + libs == flags()
    assert "--cflags" in refusal(capsys, "config", status=2)


def test_two_copies_of_the_library_and_python_are_three_peers(lib, tmp_path, address):
    copy = shutil.copy(installed("lib/libframelane.so.0"), tmp_path / "libplugin.so")
    with libframelane.Library(copy) as plugin:
        writer = lib.writer(address)
        with pytest.raises(libframelane.CError, match="NAME_IN_USE"):
            plugin.writer(address)
        with pytest.raises(fl.NameInUse):
            fl.Writer(address)
        reader = plugin.reader(address)
        with fl.Reader(address) as python_reader:
            lib.writer_wait_for_readers(writer, 2, libframelane.DEADLINE_NS)
            lib.write(writer, np.arange(3))
            assert plugin.read_copy(reader).tolist() == [0, 1, 2]
            assert python_reader.read(DEADLINE_S).array.tolist() == [0, 1, 2]
        with pytest.raises(libframelane.CError, match="TIMEOUT"):
            plugin.read(reader, 0)
        assert lib.last_error() != plugin.last_error()


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation by CMake alone, moved afterwards."""
    need("cmake", "make", "c++")
    folder = tmp_path_factory.mktemp("standalone")
    settings = ["-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON", "-DCMAKE_INSTALL_LIBDIR=lib"]
    succeed("cmake", "-S", ROOT, "-B", folder / "build", "-DCMAKE_BUILD_TYPE=None", *settings)
    succeed("cmake", "--build", folder / "build", timeout=500)
    succeed("cmake", "--install", folder / "build", "--prefix", folder / "first")
    shutil.rmtree(folder / "build")
    return (folder / "first").rename(folder / "moved")


def frames_from(program, **options):
    with fl.Reader("cam", wait=False, depth=100) as reader:
        succeed(program, "cam", **options)
        return sum(1 for _ in reader)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_pkg_config_finds_a_standalone_installation(prefix, tmp_path):
    need("pkg-config")
    paths = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    env = os.environ | paths
    assert succeed("pkg-config", "--modversion", "framelane", env=env).strip() == fl.__version__
    found = shlex.split(succeed("pkg-config", "--cflags", "--libs", "framelane", env=env))
    succeed("cc", ROOT / "examples/c/writer.c", "-o", tmp_path / "writer", *found)
    assert frames_from(tmp_path / "writer", env=env) == 100


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_find_package_finds_a_standalone_installation(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        project(camera C)
        find_package(framelane {fl.__version__} REQUIRED)
        add_executable(writer "{ROOT}/examples/c/writer.c")
        target_link_libraries(writer PRIVATE framelane::framelane)
    """)
    succeed("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    succeed("cmake", "--build", tmp_path / "build")
    assert frames_from(tmp_path / "build/writer") == 100
