"""GPU sampling through `fl.profile.Profile`. Each test has a process of its own for CUDA."""

import collections
import ctypes
import functools
import os
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from profiled import chunks_of

import framelane as fl
from framelane.profile.cupti.buffer import UNNAMED

pytestmark = pytest.mark.gpu

# Each sample is of one warp on one SM, so kernels of one shape are sampled in proportion to time.
BLOCKS, THREADS = 4096, 256
SOURCE = """#line 1 "kernels.cu"
__device__ __forceinline__ void iterate(float* data, int rounds) {
  float value = threadIdx.x;
  for (int i = 0; i < rounds; i++)
    value = fmaf(value, value, 0.25f);
  data[blockIdx.x * blockDim.x + threadIdx.x] = value;
}
extern "C" __global__ void heavy(float* data, int rounds) { iterate(data, rounds); }
extern "C" __global__ void light(float* data, int rounds) { iterate(data, rounds); }
extern "C" __global__ void gather(float* data, int rounds) {
  unsigned own = blockIdx.x * blockDim.x + threadIdx.x, at = own;
  for (int i = 0; i < rounds; i++)
    at = (at * 1664525u + 1013904223u + (unsigned)data[(1 << 20) + at]) % (1 << 26);
  data[own] = at;
}
"""
LOOP_LINES = {3, 4}


class Kernels:
    def __init__(self, *options):
        import cupy

        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._data = cupy.zeros((1 << 20) + (1 << 26), "float32")
        self._module = cupy.RawModule(code=SOURCE, options=options)
        cupy.cuda.Device().synchronize()
        for name in ("heavy", "light", "gather"):
            self.launch(name, 1)
        self.stream.synchronize()

    def launch(self, name, rounds):
        arguments = (self._data, np.int32(rounds))
        self._module.get_function(name)((BLOCKS,), (THREADS,), arguments, stream=self.stream)

    def three_to_one(self, rounds=20_000):
        self.launch("heavy", 3 * rounds)
        self.launch("light", rounds)

    def capture(self):
        self.stream.begin_capture()
        for _ in range(50):
            self.three_to_one(1000)
        return self.stream.end_capture()

    def repeat(self, launch, seconds=1.5):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            launch()
            self.stream.synchronize()


def profiled(work, interval_us=None):
    with fl.profile.Profile(interval_us, gpu=True) as profile:
        work()
    return chunks_of(profile)


def reasons(chunks):
    return {chunk.unavailable["gpu"] for chunk in chunks if "gpu" in chunk.unavailable}


def shares(chunks, key=lambda pc: pc.kernel, kernel=None):
    assert reasons(chunks) == set()
    samples = collections.Counter()
    for pc in (pc for chunk in chunks for pc in chunk.pcs if kernel in (None, pc.kernel)):
        samples[key(pc)] += pc.samples
    total = samples.total()
    assert total > 100, samples
    return collections.Counter({name: count / total for name, count in samples.items()})


def assert_three_to_one(chunks):
    by_kernel = shares(chunks)
    assert (by_kernel["heavy"], by_kernel["light"]) == pytest.approx((0.75, 0.25), abs=0.05)


def run_three_to_one(parent, interval_us=None, seconds=1.5):
    kernels = Kernels()
    return profiled(lambda: kernels.repeat(kernels.three_to_one, seconds), interval_us)


@pytest.mark.parametrize("interval_us", [None, 100])
def test_samples_split_between_kernels_as_their_time_does(spawn, interval_us):
    chunks = spawn(run_three_to_one, interval_us).result()
    assert_three_to_one(chunks)
    assert not any(chunk.lost.get("gpu") for chunk in chunks)


def test_samples_arrive_steadily_and_not_only_at_the_end(spawn):
    chunks = spawn(run_three_to_one, seconds=4).result()
    assert_three_to_one(chunks[:-1])
    totals = [sum(pc.samples for pc in chunk.pcs) for chunk in chunks]
    assert max(totals) < sum(totals) / 2


def replay_short_kernels(parent):
    kernels = Kernels()
    graph = kernels.capture()
    return profiled(lambda: kernels.repeat(lambda: graph.launch(kernels.stream)))


def test_kernels_shorter_than_the_interval_are_sampled_in_a_graph(spawn):
    assert_three_to_one(spawn(replay_short_kernels).result())


def profile_graphs_that_are_running(parent):
    """Each run has a new module, which CUPTI has not seen while it sampled."""
    runs = []
    for number in range(3):
        kernels = Kernels(f"-DRUN={number}")
        replay = functools.partial(kernels.capture().launch, kernels.stream)
        with ThreadPoolExecutor(1) as thread:
            replaying = thread.submit(kernels.repeat, replay, 1.5)
            time.sleep(0.1)
            runs.append(profiled(replaying.result))
    return runs


def test_a_graph_that_is_running_already_is_sampled_in_the_first_profile_and_in_later_ones(spawn):
    for chunks in spawn(profile_graphs_that_are_running).result():
        assert_three_to_one(chunks)


def end_a_profile_during_a_capture(parent):
    kernels, began = Kernels(), threading.Event()

    def capture_slowly():
        kernels.stream.begin_capture()
        began.set()
        time.sleep(1)
        kernels.three_to_one()
        return kernels.stream.end_capture()

    with ThreadPoolExecutor(1) as thread:
        with fl.profile.Profile(gpu=True) as profile:
            kernels.repeat(kernels.three_to_one, 0.5)
            capture = thread.submit(capture_slowly)
            began.wait(20)
        capture.result().launch(kernels.stream)
    kernels.stream.synchronize()
    return chunks_of(profile)


def test_the_end_of_a_profile_spares_a_graph_that_is_being_captured(spawn):
    assert_three_to_one(spawn(end_a_profile_during_a_capture).result())


def compute_and_gather(parent):
    kernels = Kernels()
    both = lambda: (kernels.launch("heavy", 50_000), kernels.launch("gather", 50))  # noqa: E731
    return profiled(lambda: kernels.repeat(both))


def test_memory_bound_and_compute_bound_kernels_stall_differently(spawn):
    chunks = spawn(compute_and_gather).result()
    memory, compute = (
        shares(chunks, lambda pc: pc.stall, kernel).most_common(1)[0][0]
        for kernel in ("gather", "heavy")
    )
    assert memory in ("long_scoreboard", "lg_throttle")
    assert compute in ("not_selected", "math_pipe_throttle", "wait", "selected", "dispatch_stall")


def run_with_lineinfo(parent, loaded_first):
    import cupy

    cupy.zeros(1)
    load = functools.cache(lambda: Kernels("-lineinfo"))
    if loaded_first:
        load()
    return profiled(lambda: load().repeat(load().three_to_one))


@pytest.mark.parametrize("loaded_first", [False, True], ids=["loaded-during", "loaded-before"])
def test_a_kernel_built_with_lineinfo_has_source_lines(spawn, loaded_first):
    chunks = spawn(run_with_lineinfo, loaded_first).result()
    places = shares(chunks, lambda pc: (os.path.basename(pc.file), pc.line), "heavy")
    assert sum(places["kernels.cu", line] for line in LOOP_LINES) > 0.9, places


def start_cuda_during_a_profile(parent):
    def work():
        kernels = Kernels()
        kernels.repeat(kernels.three_to_one, 3)

    return profiled(work)


def test_a_profile_may_start_before_cuda_does(spawn):
    assert_three_to_one(spawn(start_cuda_during_a_profile).result())


def profile_repeatedly(parent):
    kernels, runs = Kernels(), []
    for name in ("heavy", "light") * 3:
        launch = functools.partial(kernels.launch, name, 20_000)
        runs.append((name, profiled(functools.partial(kernels.repeat, launch, 0.3))))
        kernels.repeat(lambda: kernels.launch("gather", 10), 0.05)
    return runs


def test_each_of_many_profiles_has_only_its_own_kernel(spawn):
    for name, chunks in spawn(profile_repeatedly).result():
        assert shares(chunks) == {name: 1}


def want_the_gpu_for_a_part(parent):
    kernels = Kernels()
    light = functools.partial(kernels.launch, "light", 20_000)
    heavy = functools.partial(kernels.launch, "heavy", 20_000)
    with fl.profile.Profile() as outer:
        kernels.repeat(light, 0.3)
        inner = profiled(lambda: kernels.repeat(heavy, 0.3))
        kernels.repeat(light, 0.3)
    return chunks_of(outer), inner


def test_the_gpu_is_sampled_only_while_some_profile_wants_it(spawn):
    outer, inner = spawn(want_the_gpu_for_a_part).result()
    assert shares(inner) == {"heavy": 1}
    assert {pc.kernel for chunk in outer for pc in chunk.pcs} == {"heavy"}


def use_the_gpu_unsampled(parent):
    with fl.profile.Profile() as profile:
        kernels = Kernels()
        kernels.repeat(kernels.three_to_one, 0.3)
    return chunks_of(profile), profile.summary()


def test_by_default_a_gpu_is_not_sampled_and_the_summary_says_how_to(spawn):
    chunks, summary = spawn(use_the_gpu_unsampled).result()
    assert not any(chunk.pcs for chunk in chunks)
    assert "--gpu, or Profile(gpu=True)" in summary


def only_load_the_driver(parent):
    ctypes.CDLL("libcuda.so.1")  # As importing a GPU library may.
    with fl.profile.Profile() as profile:
        time.sleep(1.5)
    return profile.summary(), fork_and_use_cuda()


def test_looking_for_a_gpu_in_use_finds_none_and_starts_no_cuda(spawn):
    summary, status_in_a_fork = spawn(only_load_the_driver).result()
    assert ("--gpu" in summary, status_in_a_fork) == (False, 0)


def profile_while_threads_launch(parent):
    import cupy

    kernels, done = Kernels(), threading.Event()
    source, target = cupy.zeros(1000), cupy.zeros(1000)

    def launch_until_done():
        with cupy.cuda.Stream(non_blocking=True) as stream:
            while not done.is_set():
                kernels.launch("heavy", 1000)
                target.data.copy_from_device_async(source.data, source.nbytes, stream)
                target.data.memset_async(0, 100, stream)
                kernels.stream.synchronize()

    with ThreadPoolExecutor(3) as threads:
        launchers = [threads.submit(launch_until_done) for _ in range(3)]
        try:
            runs = [profiled(lambda: time.sleep(0.7)) for _ in range(5)]
        finally:
            done.set()
        for launcher in launchers:
            launcher.result()
    return runs


def test_profiles_start_and_stop_while_other_threads_launch(spawn):
    for chunks in spawn(profile_while_threads_launch).result():
        assert shares(chunks)["heavy"] > 0.9


def serve_a_model(parent):
    import torch

    layers = [torch.nn.Conv2d(16, 16, 3, padding=1) for _ in range(8)]
    model = torch.nn.Sequential(*layers, torch.nn.ReLU()).cuda().requires_grad_(False)
    with fl.Server("model", lambda x: model(x).mean((2, 3)), device="cuda", max_batch=4):
        parent.send()
        parent.receive()
        with fl.profile.Profile(gpu=True) as profile:
            early = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            time.sleep(4)
            grown_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - early
        parent.send((chunks_of(profile), grown_kib))
        parent.receive()


def test_a_served_torch_model_is_profiled_while_it_runs(spawn):
    server, image = spawn(serve_a_model), np.ones((16, 256, 256), "float32")
    server.receive()
    with fl.Client("model") as client:
        expected = client.call(image, timeout=60)
        server.send()
        while not server.has_message():
            np.testing.assert_allclose(client.call(image, timeout=60), expected, atol=1e-3)
    chunks, grown_kib = server.receive()
    server.send()
    server.result()
    kernels = shares(chunks)
    assert any("at::native::" in kernel for kernel in kernels), kernels
    assert kernels[UNNAMED] < 0.05, kernels
    assert any(chunk.batches for chunk in chunks)
    assert grown_kib < 200 << 10


def fork_and_use_cuda():
    if (child := os.fork()) == 0:
        os._exit(ctypes.CDLL("libcuda.so.1").cuInit(0))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def profile_without_cuda(parent):
    return profiled(lambda: time.sleep(0.7)), fork_and_use_cuda()


def test_a_process_that_uses_no_gpu_is_left_without_cuda(spawn):
    chunks, status_in_a_fork = spawn(profile_without_cuda).result()
    assert (reasons(chunks), status_in_a_fork) == (set(), 0)


def fork_and_unload_modules(parent):
    from cuda.bindings import driver

    kernels = Kernels()
    ptx = b".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry idle() { ret; }\0"

    def disturb():
        kernels.three_to_one()
        status, module = driver.cuModuleLoadData(ptx)
        assert not status
        assert not driver.cuModuleGetFunction(module, b"idle")[0]
        assert not driver.cuModuleUnload(module)[0]

    def work():
        fork_and_use_cuda()
        kernels.repeat(disturb)

    return profiled(work)


def test_sampling_outlasts_a_fork_and_modules_that_come_and_go(spawn):
    assert_three_to_one(spawn(fork_and_unload_modules).result())


def reset_the_device(parent):
    api, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()

    def work():
        for _ in range(2):
            assert not api.cuInit(0)
            assert not api.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
            time.sleep(1)
            assert not api.cuDevicePrimaryCtxReset_v2(0)
        kernels = Kernels()
        kernels.repeat(kernels.three_to_one, 3)

    return profiled(work)


def test_sampling_resumes_after_the_device_is_reset(spawn):
    assert_three_to_one(spawn(reset_the_device).result())


def profile_under_torchs_profiler(parent):
    import torch

    kernels = Kernels()
    with torch.profiler.profile():
        return profiled(lambda: kernels.repeat(kernels.three_to_one, 0.3))


def test_another_profiler_is_named_and_the_other_methods_go_on(spawn):
    chunks = spawn(profile_under_torchs_profiler).result()
    (reason,) = reasons(chunks)
    assert "torch.profiler" in reason
    assert any(chunk.stacks for chunk in chunks)


def profile_on_cue(parent):
    kernels = Kernels()
    with fl.profile.Profile(gpu=True) as profile:
        kernels.repeat(kernels.three_to_one, 1)
        parent.send()
        parent.receive()
    return chunks_of(profile)


def test_a_second_process_on_the_gpu_gets_samples_or_the_reason(spawn):
    first = spawn(profile_on_cue)
    first.receive()
    second = spawn(run_three_to_one).result()
    first.send()
    assert_three_to_one(first.result())
    if reasons(second):
        assert all("process" in reason for reason in reasons(second))
    else:
        assert_three_to_one(second)
