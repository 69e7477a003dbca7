import select
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.arrays import assert_same, pattern
from support.processes import DEADLINE_S, eventually

import framelane as fl

pytestmark = pytest.mark.slow

# With -P the current folder is not importable, as under the installed command.
SERVE = [sys.executable, "-P", "-m", "framelane", "serve"]
MODULE = """
import pathlib, time
size = 3
def double(x):
    return x + x
def hang(x):
    pathlib.Path("running").touch()
    time.sleep(600)
"""


@pytest.fixture(autouse=True)
def project_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(MODULE)
    Path("broken.py").write_text(r"raise RuntimeError('no\nweights\x1b[2J')")


@pytest.fixture
def serve():
    """Returns the process once it has said that it is serving."""
    processes = []

    def start(*arguments):
        process = subprocess.Popen(
            [*SERVE, "model", *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        processes.append(process)
        assert select.select([process.stdout], [], [], DEADLINE_S)[0]
        assert process.stdout.readline().startswith(f'Serving {arguments[0]} as "model"')
        return process

    yield start
    for process in processes:
        process.kill()
        process.communicate(timeout=DEADLINE_S)


def stop(process, number=signal.SIGTERM):
    process.send_signal(number)
    output, errors = process.communicate(timeout=DEADLINE_S)
    assert (process.returncode, errors) == (0, "")
    (line,) = output.splitlines()
    return line


def refusal(*arguments):
    result = subprocess.run([*SERVE, *arguments], capture_output=True, text=True, timeout=60)
    assert result.returncode in (1, 2)
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    return line


def save_model(signature, body):
    pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    parser = pytest.importorskip("onnx.parser", reason="needs onnx")
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {signature} {{{body}}}')
    Path("m.onnx").write_bytes(model.SerializeToString())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_function_from_the_current_folder_is_served_until_a_signal(serve, number):
    process = serve("mine:double", "--max-batch", "4", "--workers", "2")
    process.send_signal(signal.SIGHUP)
    with fl.Client("model") as client:
        for seed in range(3):
            assert_same(client.call(pattern(seed), timeout=30), pattern(seed) * 2)
    assert "Calls: 3, failed: 0, batches: 3. Per call: queue" in stop(process, number)


def test_a_signal_right_after_the_announcement_is_a_clean_end(serve):
    assert stop(serve("numpy:flipud")) == "Stopped. Calls: 0, failed: 0, batches: 0."


def test_only_a_later_signal_ends_a_call_that_hangs(serve):
    process = serve("mine:hang")
    with fl.Client("model") as client:
        running = client.submit(pattern(1))
        eventually(Path("running").exists)
        queued = client.submit(pattern(2))
        process.terminate()
        assert isinstance(queued.exception(30), fl.ServerStopped)
        process.terminate()  # As `timeout` repeats it.
        with pytest.raises(TimeoutError):
            running.exception(1.2)
        process.terminate()
        assert process.wait(DEADLINE_S) == -signal.SIGTERM
        assert isinstance(running.exception(30), fl.PeerDied)


def test_an_onnx_model_takes_batches_and_outlives_a_wrong_input(serve):
    save_model("(float[N, 3] x) => (float[N, 3] y)", "y = Mul(x, x)")
    process = serve("m.onnx", "--max-batch", "8")
    rows = np.arange(60, dtype="float32").reshape(20, 3)
    with fl.Client("model") as client:
        with pytest.raises(fl.RemoteError, match="invalid dimensions"):
            client.call(np.zeros(4, "float32"), timeout=30)
        replies = [client.submit(row) for row in rows]
        assert_same(np.stack([reply.result(30) for reply in replies]), rows * rows)
    assert "Calls: 21, failed: 1," in stop(process)


def has_onnx_on_cuda():
    runtime = pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    return "CUDAExecutionProvider" in runtime.get_available_providers()


@pytest.mark.gpu
@pytest.mark.parametrize("options", [[], ["--processes", "2"]])
def test_an_onnx_model_runs_on_cuda_with_cudnn(serve, options):
    if not has_onnx_on_cuda():
        pytest.skip("needs onnxruntime-gpu")
    weights = "w = Constant<value = float[1, 1, 1, 2] {1, 2}>()"
    save_model("(float[N, 1, 1, 3] x) => (float[N, 1, 1, 2] y)", f"{weights} y = Conv(x, w)")
    process = serve("m.onnx", "--device", "cuda", "--max-batch", "8", *options)
    rows = np.arange(60, dtype="float32").reshape(20, 1, 1, 3)
    with fl.Client("model") as client:
        replies = [client.submit(row) for row in rows]
        results = np.stack([reply.result(60) for reply in replies])
    assert_same(results, rows[..., :2] + 2 * rows[..., 1:])
    assert "Calls: 20, failed: 0," in stop(process)


def test_several_onnx_inputs_and_outputs_are_dicts(serve):
    save_model("(int64[2] a, int64[2] b) => (int64[2] s, int64[2] d)", "s = Add(a,b) d = Sub(a,b)")
    serve("m.onnx")
    with fl.Client("model") as client:
        reply = client.call({"b": np.array([1, 2]), "a": np.array([10, 20])}, timeout=30)
        assert {name: array.tolist() for name, array in reply.items()} == {
            "s": [11, 22],
            "d": [9, 18],
        }
        with pytest.raises(fl.RemoteError, match=r"a dict with the keys \['a', 'b'\]"):
            client.call(np.array([1, 2]), timeout=30)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--max-batch", "8"], 'that of "x" in m.onnx is fixed at 1'),
        (["--device", "cuda"], "has no CUDA provider"),
        (["--device", "opencl"], "has no OpenCL provider"),
    ],
)
def test_what_an_onnx_model_cannot_do_is_refused(options, expected):
    if "cuda" in options and has_onnx_on_cuda():
        pytest.skip("needs an onnxruntime without CUDA")
    save_model("(float[1, 3] x) => (float[1, 3] y)", "y = Neg(x)")
    assert expected in refusal("model", "m.onnx", *options)


def test_a_scalar_input_is_refused_where_a_batch_would_mix_its_callers_values():
    save_model("(float[n, 4] x, float t) => (float[n, 4] y)", "y = Div(x, t)")
    assert '"t" in m.onnx is a scalar' in refusal("model", "m.onnx", "--max-batch", "4")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["model", "mine"], "neither module:function nor an .onnx file"),
        (["model", "absent:f"], "No module named 'absent'"),
        (["model", "broken:f"], r"RuntimeError: no\nweights\x1b[2J"),
        (["model", "mine:triple"], 'module mine has no "triple"'),
        (["model", "mine:size"], "cannot be called"),
        (["model", "absent.onnx"], "there is no file absent.onnx"),
        (["model", "text.onnx"], "cannot load text.onnx"),
        (["model", "mine:double", "--device", "tpu"], '"tpu" is not cpu'),
        (["model", "mine:double", "--max-batch", "0"], "--max-batch"),
        (["a:b", "mine:double"], "NAME"),
    ],
)
def test_a_mistake_gets_one_line(arguments, expected):
    if "text.onnx" in arguments:
        pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    Path("text.onnx").write_text("not a model")
    assert expected in refusal(*arguments)


def test_serve_help_has_an_example_and_loads_no_runtime():
    command = [sys.executable, "-X", "importtime", *SERVE[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert "framelane serve" in result.stdout.partition("Example")[2]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"cuda", "onnxruntime", "pyopencl", "rich.console", "torch"}


@pytest.mark.parametrize("target", ["mine", "broken:f", "mine:size", "absent.onnx"])
def test_a_bad_target_gets_the_same_line_with_processes(target):
    assert refusal("model", target, "--processes", "2") == refusal("model", target)


def test_with_processes_only_they_import_the_target(serve):
    Path("pids.py").write_text(
        "import os\nopen(f'{os.getpid()}.pid', 'w').close()\ndef pid(_): return os.getpid()"
    )
    process = serve("pids:pid", "--processes", "2")
    importers = {int(path.stem) for path in Path().glob("*.pid")}
    assert len(importers - {process.pid}) == len(importers) == 2
    with fl.Client("model") as client:
        assert client.call(0, timeout=30) in importers
    assert "Calls: 1," in stop(process)


@pytest.mark.parametrize(
    "signature", ["(bfloat16[2] x) => (float[2] y)", "(float[2] x) => (bfloat16[2] y)"]
)
def test_an_onnx_type_that_numpy_lacks_is_refused_at_the_start(signature):
    save_model(signature, f"y = Cast<to = {16 if 'bfloat16[2] y' in signature else 1}>(x)")
    assert "is a tensor(bfloat16)" in refusal("model", "m.onnx")
