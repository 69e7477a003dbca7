"""What GPU sampling does without a GPU: its reasons, its decoding, and CUPTI's host functions."""

import collections
import ctypes
import ctypes.util
import importlib.metadata
import os
import shutil
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.processes import eventually

import framelane as fl
from framelane import _native
from framelane.profile import cupti
from framelane.profile.cupti import abi, library
from framelane.profile.cupti.availability import lacks_rights
from framelane.profile.cupti.buffer import (
    CAPACITY,
    MAX_EXACT_ROWS,
    UNNAMED,
    SampleBuffer,
    stall_names,
)
from framelane.profile.cupti.gpu import configuration, hardware_buffer_bytes, period_exponent
from framelane.profile.cupti.subscriber import call_alone, kept_cubins, launching_calls
from framelane.profile.cupti.symbols import NOWHERE, SourceLines, demangle
from framelane.profile.methods import MAX_INTERVAL_US, MIN_INTERVAL_US
from framelane.profile.records import PcCount

COUNTERS = {
    0: "smsp__pcsamp_sample_count",
    1: "smsp__pcsamp_samples_data_dropped",
    14: "smsp__pcsamp_warps_issue_stalled_long_scoreboard",
    15: "smsp__pcsamp_warps_issue_stalled_long_scoreboard_not_issued",
    36: "smsp__pcsamp_warps_issue_stalled_wait",
}
SCALE = b"_Z5scaleIfEvPT_i"
SCALE_NAME = "void scale<float>(float*, int)"
SCALE_SOURCE = """template <class T> __global__ void scale(T* out, int n) {
  T value = threadIdx.x;
  for (int i = 0; i < n; i++)
    value = value * value + 1;
  out[threadIdx.x] = value;
}
template __global__ void scale<float>(float*, int);
"""


@pytest.fixture
def wheel():
    """The library in NVIDIA's wheel."""
    try:
        files = importlib.metadata.files("nvidia-cuda-cupti")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-cupti")
    return next(Path(file.locate()) for file in files if file.name == "libcupti.so.13")


def mapped_files(name):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {Path(line.split(maxsplit=5)[5]) for line in lines if name in line}


def test_the_reason_for_no_sampling_is_also_the_error_of_starting():
    reason, sampler = cupti.why_unavailable(), cupti.PcSampler(1000)
    if ctypes.util.find_library("cuda") is None:
        assert "no NVIDIA driver" in reason
    if reason:
        with pytest.raises(fl.DeviceError) as raised:
            sampler.start()
        assert str(raised.value) == reason
    sampler.stop()
    assert sampler.drain() == ([], 0)


def test_importing_loads_neither_cuda_nor_numpy():
    code = "import framelane.profile.cupti; print(open('/proc/self/maps').read())"
    maps = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert [name for name in ("libcuda", "libcupti", "numpy") if name in maps] == []


def find_cupti(parent, loaded_first):
    if loaded_first:
        ctypes.CDLL(str(loaded_first))
    return library.find(13), mapped_files("libcupti")


def test_the_wheel_is_found_without_being_loaded(wheel, spawn):
    assert spawn(find_cupti, None).result() == (wheel, set())


def test_a_loaded_copy_is_preferred(wheel, spawn, tmp_path):
    (tmp_path / "torch lib").mkdir()
    bundled = Path(shutil.copy(wheel, tmp_path / "torch lib" / "libcupti-0a1b2c3d.so.13"))
    assert spawn(find_cupti, bundled).result() == (bundled, {bundled})


def find_in_a_bare_environment(parent, folder):
    sys.path.clear()
    sys.prefix = folder
    os.environ.update(CUDA_HOME=folder, LD_LIBRARY_PATH="")
    reasons = []
    for cuda_major in (11, 12, 13, 14):
        with pytest.raises(fl.DeviceError) as raised:
            library.find(cuda_major)
        reasons.append(str(raised.value))
    return reasons


def test_a_missing_cupti_names_the_package_that_suits_the_driver(spawn, tmp_path):
    old, twelve, thirteen, later = spawn(find_in_a_bare_environment, str(tmp_path)).result()
    assert "Update the NVIDIA driver" in old
    assert twelve.endswith("pip install nvidia-cuda-cupti-cu12")
    assert thirteen.endswith("pip install nvidia-cuda-cupti")
    assert later == thirteen


def load_and_explain(parent, path):
    loaded = library.load(path)
    return mapped_files("libnvperf_host"), [str(loaded.error(code, "call")) for code in (35, 39, 9)]


def test_cupti_loads_with_its_own_helper_and_its_errors_give_advice(wheel, spawn):
    helpers, (rights, taken, other) = spawn(load_and_explain, wheel).result()
    assert helpers == {wheel.with_name("libnvperf_host.so")}
    assert "NVreg_RestrictProfilingToAdminUsers=0" in rights
    assert rights.endswith("(call: CUPTI_ERROR_INSUFFICIENT_PRIVILEGES, 35)")
    assert "torch.profiler" in taken
    assert str(wheel) in other


def test_a_damaged_cupti_is_a_device_error(tmp_path):
    (tmp_path / "libcupti.so.13").write_text("cut short")
    with pytest.raises(fl.DeviceError, match="Reinstall"):
        library.load(tmp_path / "libcupti.so.13")


@pytest.mark.parametrize(
    ("admin_only", "user", "capabilities", "lacking"),
    [
        (1, 1000, 0, True),
        (0, 1000, 0, False),
        (None, 1000, 0, False),
        (1, 0, 0, False),
        (1, 1000, 1 << 21, False),
        (1, 1000, 1 << 38, False),
    ],
)
def test_rights_are_read_from_the_drivers_options(
    tmp_path, admin_only, user, capabilities, lacking
):
    files = {"self/status": f"Name:\tpython\nCapEff:\t{capabilities:016x}\nCapBnd:\t1ffffffffff\n"}
    if admin_only is not None:
        files["driver/nvidia/params"] = f"EnableMSI: 1\nRmProfilingAdminOnly: {admin_only}\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert lacks_rights(tmp_path, user) == lacking


def test_an_interval_becomes_the_nearest_power_of_two_cycles_up_to_a_cap():
    intervals = (MIN_INTERVAL_US, 250, 500, 10_000, MAX_INTERVAL_US)
    assert [period_exponent(us, 1_980_000) for us in intervals] == [18, 19, 20, 20, 20]


def test_the_configuration_asks_for_continuous_sampling_into_the_buffer():
    counters, buffer = (ctypes.c_uint32 * 5)(*COUNTERS), SampleBuffer(5)
    infos = configuration(counters, buffer, 19)
    assert {kind: data for kind, _, *data in struct.iter_unpack("iiQQQ", infos)} == {
        abi.Attribute.STALL_REASON: [5, ctypes.addressof(counters), 0],
        abi.Attribute.SAMPLING_DATA_BUFFER: [ctypes.addressof(buffer.data), 0, 0],
        abi.Attribute.COLLECTION_MODE: [abi.PC_SAMPLING_COLLECTION_MODE_CONTINUOUS, 0, 0],
        abi.Attribute.SAMPLING_PERIOD: [19, 0, 0],
        abi.Attribute.HARDWARE_BUFFER_SIZE: [64 << 20, 0, 0],
    }


def test_the_hardware_buffer_follows_the_rate_up_to_a_bound():
    assert [hardware_buffer_bytes(period) >> 20 for period in (20, 18, 16)] == [32, 128, 128]


def test_only_mangled_names_are_demangled():
    symbols = (SCALE, b"f", b"triton_poi_fused_0", b"_Zbroken", b"\xff")
    names = [SCALE_NAME, "f", "triton_poi_fused_0", "_Zbroken", "\ufffd"]
    assert [demangle(symbol) for symbol in symbols] == names


def fill(buffer, records):
    """Writes rows of (crc, function index, symbol, offset, counts) through the pointers."""
    slots = ctypes.cast(buffer.data.pPcData, ctypes.POINTER(abi.PCSamplingPCData))
    for index, (crc, function, symbol, offset, counts) in enumerate(records):
        slot = slots[index]
        slot.cubinCrc, slot.functionIndex, slot.pcOffset = crc, function, offset
        slot.functionName = ctypes.cast(symbol, ctypes.c_void_p).value or 0
        slot.stallReasonCount = len(counts)
        (abi.PCSamplingStallReason * len(counts)).from_address(slot.stallReason)[:] = [
            abi.PCSamplingStallReason(*count) for count in counts.items()
        ]
    buffer.data.totalNumPcs = len(records)


def decode(buffer, find_line=lambda *pc: NOWHERE):
    return buffer.decode(stall_names(COUNTERS), find_line)


def test_each_sample_is_decoded_once_with_its_kernel_and_line():
    buffer = SampleBuffer(len(COUNTERS))
    fill(
        buffer,
        [
            (7, 1, SCALE, 0x10, {0: 12, 14: 9, 15: 8, 36: 3}),
            (7, 2, b"copy", 0x10, {36: 2**32 - 1, 14: 0}),
            (2**63, 1, b"other", 0x20, {14: 5}),
            (9, 0, None, 0x30, {36: 1}),
            (7, 1, SCALE, 0x40, {}),
        ],
    )
    lines = {(7, SCALE, 0x10): ("scale.cu", 4), (2**63, b"other", 0x20): ("other.cu", 8)}
    assert collections.Counter(decode(buffer, lambda *pc: lines.get(pc, NOWHERE))) == {
        PcCount(SCALE_NAME, 0x10, "", "scale.cu", 4, "long_scoreboard", 9): 1,
        PcCount(SCALE_NAME, 0x10, "", "scale.cu", 4, "wait", 3): 1,
        PcCount("copy", 0x10, "", "", None, "wait", 2**32 - 1): 1,
        PcCount("other", 0x20, "", "other.cu", 8, "long_scoreboard", 5): 1,
        PcCount("", 0x30, "", "", None, "wait", 1): 1,
    }


def test_a_reused_buffer_shows_nothing_of_its_last_use():
    buffer = SampleBuffer(len(COUNTERS))
    fill(buffer, [(7, 1, b"old", 0, {14: 1, 36: 2}), (7, 1, b"old", 16, {14: 1, 36: 2})])
    fill(buffer, [(7, 2, b"new", 32, {36: 4}), (7, 2, b"new", 48, {0: 1, 1: 1})])
    assert decode(buffer) == [PcCount("new", 32, "", "", None, "wait", 4)]
    fill(buffer, [(7, 2, b"new", 48, {0: 1})])
    assert decode(buffer) == []
    buffer.clear()
    assert decode(buffer) == []


def test_samples_in_code_without_a_name_are_a_kernel_of_their_own():
    buffer = SampleBuffer(len(COUNTERS))
    buffer.data.nonUsrKernelsTotalSamples = 70
    assert decode(buffer) == [PcCount(UNNAMED, None, "", "", None, "", 70)]
    buffer.clear()
    assert decode(buffer) == []


def test_a_full_buffer_keeps_its_hottest_instructions_and_every_total():
    buffer, symbols = SampleBuffer(len(COUNTERS)), (b"even", b"odd")
    fill(buffer, [(7, i % 2, symbols[i % 2], i * 16, {14: 10 + i, 36: 1}) for i in range(CAPACITY)])
    counts = decode(buffer)
    assert len(counts) == MAX_EXACT_ROWS + 4
    hottest = {i * 16 for i in range(CAPACITY - MAX_EXACT_ROWS, CAPACITY)}
    assert {count.offset for count in counts} == {*hottest, None}
    totals = collections.Counter()
    for count in counts:
        totals[count.kernel, count.stall] += count.samples
    assert totals == {
        ("even", "long_scoreboard"): sum(range(10, 10 + CAPACITY, 2)),
        ("odd", "long_scoreboard"): sum(range(11, 10 + CAPACITY, 2)),
        ("even", "wait"): CAPACITY // 2,
        ("odd", "wait"): CAPACITY // 2,
    }


def lines_of_loaded_modules(parent, path, cubins):
    """Hands each cubin to the callback, frees it, and then asks for every instruction's line."""
    loaded, callback = library.load(path), ctypes.CDLL(_native.__file__).framelane_cupti_callback
    crcs = []
    for module_id, cubin in enumerate(cubins):
        copy = ctypes.create_string_buffer(cubin, len(cubin))
        request = abi.GetCubinCrcParams(cubin=ctypes.addressof(copy), cubinSize=len(cubin))
        loaded.call("cuptiGetCubinCrc", ctypes.byref(request))
        crcs.append(request.cubinCrc)
        module = ctypes.create_string_buffer(
            struct.pack("INP", module_id, len(cubin), request.cubin)
        )
        resource = struct.pack("PPP", 0, 0, ctypes.addressof(module))
        callback(None, abi.CB_DOMAIN_RESOURCE, abi.CBID_RESOURCE_MODULE_LOADED, resource)
        ctypes.memset(copy, 0, len(cubin))
    lines = SourceLines(loaded)
    lines.catch_up()
    places = [{lines.find(crc, SCALE, offset) for offset in range(0, 2048, 16)} for crc in crcs]
    return places, lines.find(crcs[0], b"absent", 0), len(list(kept_cubins(0)))


def test_a_module_built_with_lineinfo_gives_source_lines(wheel, spawn, tmp_path):
    nvcc = shutil.which("nvcc", path=wheel.parents[1] / "bin") or shutil.which("nvcc")
    if not nvcc:
        pytest.skip("needs nvcc")
    source, cubins = tmp_path / "scale.cu", []
    source.write_text(SCALE_SOURCE)
    for flags in (["-lineinfo"], []):
        subprocess.run([nvcc, "-arch=sm_90", "-cubin", *flags, source], cwd=tmp_path, check=True)
        cubins.append((tmp_path / "scale.cubin").read_bytes())
    child = spawn(lines_of_loaded_modules, wheel, [*cubins, cubins[0]])
    (with_lines, without, again), absent, kept = child.result()
    assert with_lines - {NOWHERE} == {(str(source), line) for line in range(1, 7)}
    assert (without, again, absent, kept) == ({NOWHERE}, with_lines, NOWHERE, 1)


def names_of_launching_calls(parent, path):
    return set(launching_calls(library.load(path)).values())


def test_every_way_to_launch_passes_the_gate(wheel, spawn):
    names = spawn(names_of_launching_calls, wheel).result()
    launches = {b"cuLaunchKernel", b"cuLaunchKernelEx_ptsz", b"cuGraphLaunch", b"cuMemsetD8Async"}
    assert launches | {b"cuStreamBeginCapture_v2", b"cuStreamEndCapture_ptsz"} <= names
    assert not names & {b"cuStreamSynchronize", b"cuEventQuery", b"cuCtxGetCurrent"}


def call_until_one_fails(parent, path):
    version, name = ctypes.c_uint32(), ctypes.c_char_p()
    calls = [
        ("cuptiGetResultString", (abi.Error.HARDWARE_BUSY, ctypes.addressof(name))),
        ("cuptiGetCubinCrc", [abi.GetCubinCrcParams()]),
        ("cuptiGetResultString", (0, ctypes.addressof(name))),
    ]
    with pytest.raises(fl.DeviceError, match="cuptiGetCubinCrc"):
        call_alone(library.load(path), calls, ("cuptiGetVersion", [ctypes.addressof(version)]))
    return name.value, version.value


def test_calls_stop_at_a_failure_and_are_undone(wheel, spawn):
    name, version = spawn(call_until_one_fails, wheel).result()
    assert name == b"CUPTI_ERROR_HARDWARE_BUSY"
    assert version >= abi.OLDEST_VERSION


def announce(name, site, status=0):
    """Tells the native callback of a driver call's entry (0) or exit (1), as CUPTI would."""
    text, result = ctypes.create_string_buffer(name), ctypes.c_int(status)
    call = struct.pack("iPPP", site, ctypes.addressof(text), 0, ctypes.addressof(result))
    ctypes.CDLL(_native.__file__).framelane_cupti_callback(None, abi.CB_DOMAIN_DRIVER_API, 0, call)


def switch_between_launches(parent):
    """Returns the order in which a launch under way, the switch and a later launch happen."""
    core, order, switching = ctypes.CDLL(_native.__file__), [], threading.Event()

    def launch(name, seconds):
        announce(b"cuLaunchKernel", 0)
        order.append(f"{name} began")
        time.sleep(seconds)
        order.append(f"{name} ended")
        announce(b"cuLaunchKernel", 1)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
    def switch(_):
        switching.set()
        launch("own", 0.2)
        return 0

    core.framelane_cupti_reset()
    with ThreadPoolExecutor(2) as threads:
        threads.submit(launch, "earlier", 0.2)
        threads.submit(lambda: switching.wait(20) and launch("later", 0))
        eventually(lambda: order)
        call = (ctypes.c_void_p * 5)(ctypes.cast(switch, ctypes.c_void_p))
        assert core.framelane_cupti_call_alone(call, 1, (ctypes.c_int * 1)()) == 1
    return order


def test_sampling_is_switched_while_no_other_thread_launches(spawn):
    assert spawn(switch_between_launches).result() == [
        f"{name} {step}" for name in ("earlier", "own", "later") for step in ("began", "ended")
    ]


def switch_around_a_capture(parent):
    core, order = ctypes.CDLL(_native.__file__), []

    def call(name, status=0):
        announce(name, 0)
        order.append(name)
        announce(name, 1, status)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
    def switch(_):
        order.append("switch")
        return 0

    core.framelane_cupti_reset()
    call(b"cuStreamEndCapture")  # Of one that began before the profile.
    call(b"cuStreamBeginCapture_v2", status=1)
    call(b"cuStreamBeginCapture_v2")
    order.clear()
    with ThreadPoolExecutor(2) as threads:
        table = (ctypes.c_void_p * 5)(ctypes.cast(switch, ctypes.c_void_p))
        switching = threads.submit(core.framelane_cupti_call_alone, table, 1, (ctypes.c_int * 1)())
        time.sleep(0.2)
        threads.submit(call, b"cuLaunchKernel").result()
        call(b"cuStreamEndCapture")
        switching.result(20)
    return order


def test_a_switch_waits_for_a_graphs_capture_and_lets_its_launches_pass(spawn):
    order = spawn(switch_around_a_capture).result()
    assert order == [b"cuLaunchKernel", b"cuStreamEndCapture", "switch"]
