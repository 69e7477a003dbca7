import gzip
import http.client
import json
import os
import re
import select
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.commands import run
from support.processes import DEADLINE_S, eventually

import framelane as fl

grpc = pytest.importorskip("grpc", reason="needs the kserve extra")
pytest.importorskip("tritonclient", reason="needs the kserve extra")
import tritonclient.grpc as triton_grpc  # noqa: E402
import tritonclient.http as triton_http  # noqa: E402
from tritonclient.grpc import service_pb2, service_pb2_grpc  # noqa: E402
from tritonclient.utils import InferenceServerException, np_to_triton_dtype  # noqa: E402

slow = pytest.mark.slow
FRAMELANE = [sys.executable, "-P", "-m", "framelane"]
INFER = "/v2/models/model/infer"
TOKEN = "0123456789abcdef"
MODULE = """
import os, pathlib, time
if os.path.exists("unloadable"):
    raise RuntimeError
def label(texts):
    if "fail" in texts:
        open("/no/such/secret")
    return [{"label": t.upper(), "box": {"size": len(t), "at": [0, 1.5]}} for t in texts]
def gated(x):
    with open("begun", "a") as file:
        print(x.item(), file=file)
    while not os.path.exists(f"open{x.item()}") and not os.path.exists("open"):
        time.sleep(0.01)
    return x
"""


class Served:
    def __init__(self, *arguments):
        ports = ["--grpc", "localhost:0", "--http", "127.0.0.1:0"]
        self.process = subprocess.Popen(
            [*FRAMELANE, "serve", "model", *arguments, *ports],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def wait(self):
        assert select.select([self.process.stdout], [], [], 2 * DEADLINE_S)[0]
        line = self.process.stdout.readline() or pytest.fail(self.process.stderr.read())
        self.grpc, self.http = re.findall(r"127\.0\.0\.1:\d+", line)
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(grpc.insecure_channel(self.grpc))
        return self

    def clients(self):
        yield triton_grpc, triton_grpc.InferenceServerClient(self.grpc)
        yield triton_http, triton_http.InferenceServerClient(self.http)

    def send(self, path, body=None, headers=None, source="127.0.0.1"):
        connection = http.client.HTTPConnection(
            self.http, timeout=DEADLINE_S, source_address=(source, 0)
        )
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        return connection

    def ask(self, *arguments):
        return answer(self.send(*arguments))

    def stats(self):
        return eventually(fl.servers)[0]  # A busy server may miss one inquiry.

    def stop(self):
        self.process.terminate()
        output, errors = self.process.communicate(timeout=DEADLINE_S)
        assert self.process.returncode == 0
        return output, errors


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(MODULE)
    started = []

    def start(*arguments):
        started.append(Served(*arguments))
        return started[-1].wait()

    yield start
    for served in started:
        served.process.kill()
        served.process.wait(DEADLINE_S)


def answer(connection):
    with connection.getresponse() as response:
        result = response.status, json.loads(response.read())
    connection.close()
    return result


def body(data, datatype="INT32", shape=(1,), **more):
    return {"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data}], **more}


def message(number=0, **tensor):
    x = {"name": "x", "datatype": "INT32", "shape": [1], "contents": {"int_contents": [number]}}
    return service_pb2.ModelInferRequest(model_name="model", inputs=[x | tensor])


def code_of(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value.code().name


def inputs_of(api, arrays, **options):
    return [
        api.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a, **options)
        for name, a in arrays.items()
    ]


def begun():
    return Path("begun").read_text().split() if Path("begun").exists() else []


def save_model(signature, nodes):
    pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    parser = pytest.importorskip("onnx.parser", reason="needs onnx")
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {signature} {{{nodes}}}')
    Path("m.onnx").write_bytes(model.SerializeToString())


@pytest.mark.parametrize("options", [[], pytest.param(["--processes", "2"], marks=slow)])
def test_tritonclient_calls_an_onnx_model(serve, options):
    save_model(
        "(float[N, 3] x, string[N, 2] s) => (float[N, 3] y, string[N, 2] t)",
        "y = Mul(x, x) t = Identity(s)",
    )
    served = serve("m.onnx", "--max-batch", "4", *options)
    x = np.arange(9, dtype="float32").reshape(3, 3)
    s = np.array([["a", "é"], ["", "b\0c"], ["d", "e"]], object)
    for api, client in served.clients():
        assert client.is_server_live()
        assert client.is_model_ready("model", "1")
        assert not client.is_model_ready("other")
        result = client.infer("model", inputs_of(api, {"x": x, "s": s}))
        assert result.as_numpy("y").tolist() == (x * x).tolist()
        assert [text.decode() for text in result.as_numpy("t").flat] == list(s.flat)
        wanted = [api.InferRequestedOutput("y")]
        result = client.infer("model", inputs_of(api, {"x": x, "s": s}), outputs=wanted)
        assert result.as_numpy("t") is None
        for arrays, expected in [
            ({"x": x}, "takes the inputs"),
            ({"x": x[0], "s": s}, r"FP32 of shape \[-1, 3\]"),
            ({"x": x[:2], "s": s}, "same length"),
            ({"x": x.repeat(2, 0), "s": s.repeat(2, 0)}, "from 1 to 4"),
        ]:
            with pytest.raises(InferenceServerException, match=expected):
                client.infer("model", inputs_of(api, arrays))
    (_, by_grpc), (_, by_http) = served.clients()
    stated = by_http.get_model_metadata("model")["inputs"][0]
    assert stated == {"name": "x", "datatype": "FP32", "shape": [-1, 3]}
    assert by_grpc.get_model_metadata("model").inputs[0].shape == [-1, 3]
    assert by_grpc.get_model_config("model").config.input[0].dims == [3]
    assert by_grpc.get_server_metadata().name == by_http.get_server_metadata()["name"]
    as_json = inputs_of(triton_http, {"x": x, "s": s}, binary_data=False)
    wanted = [triton_http.InferRequestedOutput("t", binary_data=False)]
    result = by_http.infer("model", as_json, outputs=wanted, request_compression_algorithm="gzip")
    assert result.as_numpy("t").tolist() == s.tolist()
    with fl.Client("model") as local:
        assert local.call({"x": x[0], "s": ["p", "q"]}, timeout=30)["t"] == ["p", "q"]
    assert ("onnxruntime" in Path(f"/proc/{served.process.pid}/maps").read_text()) != bool(options)
    output, errors = served.stop()
    assert ("Calls: 16, failed: 0" in output, errors) == (True, "")


@slow
@pytest.mark.timeout(600)
def test_tritonclient_gets_onnx_runtimes_own_numbers_from_a_real_model(serve):
    hub = pytest.importorskip("huggingface_hub", reason="needs huggingface_hub")
    runtime = pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 20000, (5, 12))
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    (expected,) = runtime.InferenceSession(path).run(None, feed)
    served = serve(path, "--max-batch", "8")
    for api, client in served.clients():
        got = client.infer("model", inputs_of(api, feed)).as_numpy("last_hidden_state")
        np.testing.assert_allclose(got, expected, atol=1e-5)  # Batches may be cut differently.


def test_a_nested_reply_is_named_outputs_and_a_failure_reveals_nothing(serve):
    served = serve("mine:label", "--max-batch", "4")
    status, reply = served.ask(INFER, body(["a", "bc"], "BYTES", [2], id="7"))
    assert (status, reply["id"]) == (200, "7")
    assert [tuple(output.values()) for output in reply["outputs"]] == [
        ("label", "BYTES", [2], ["A", "BC"]),
        ("box.size", "INT64", [2], [1, 2]),
        ("box.at", "FP64", [2, 2], [0, 1.5, 0, 1.5]),
    ]
    status, reply = served.ask(INFER, body(["fail"], "BYTES"))
    assert status == 500
    assert "FileNotFoundError" in reply["error"]
    assert "/" not in reply["error"]
    assert "/no/such/secret" in served.stop()[1]


def test_bad_requests_get_the_protocols_errors(serve):
    served = serve("numpy:copy", "--max-request-mib", "1")
    assert served.ask(INFER, body([[1], [2]], shape=[2, 1]))[1]["outputs"][0]["data"] == [1, 2]
    cut = {"name": "x", "datatype": "INT32", "shape": [1], "parameters": {"binary_data_size": 4}}
    for status, *request in [
        (400, INFER, b"{"),
        (400, INFER, b"[" * 100_000),
        (400, INFER, {"inputs": []}),
        (400, INFER, {"inputs": [cut]}),
        (400, INFER, body([1.5])),
        (400, INFER, body([2**31])),
        (400, INFER, body([1, 2])),
        (400, INFER, body([1], shape=[-1])),
        (400, INFER, body([1], "INT3")),
        (400, INFER, body(["\ud800"], "BYTES")),
        (400, INFER, body([1], outputs=[{"name": "absent"}])),
        (400, INFER, body([1], parameters={"timeout": "soon"})),
        (400, INFER, body([1]), {"Inference-Header-Content-Length": "999"}),
        (400, INFER, b"plain", {"Content-Encoding": "gzip"}),
        (403, INFER, body([1]), {"Origin": "null"}),
        (403, "/v2", None, {"Host": "rebound.example"}),
        (404, "/v2/models/other/infer", body([1])),
        (404, "/v1"),
        (413, INFER, body([], shape=[2**40, 0])),
        (413, INFER, b"", {"Content-Length": str(2**40)}),
        (413, INFER, gzip.compress(bytes(2**21)), {"Content-Encoding": "gzip"}),
    ]:
        got, reply = served.ask(*request)
        assert (got, list(reply)) == (status, ["error"]), request
    infer = served.stub.ModelInfer
    assert infer(message(7)).raw_output_contents == [np.int32(7).tobytes()]
    assert code_of(infer, message(300, datatype="INT8")) == "INVALID_ARGUMENT"
    assert code_of(infer, message(shape=[2**40])) == "RESOURCE_EXHAUSTED"
    for compression in (None, grpc.Compression.Gzip):
        large = message(name="x" * 2**21)
        assert code_of(infer, large, compression=compression) == "RESOURCE_EXHAUSTED"
    raw = grpc.insecure_channel(served.grpc).unary_unary(
        "/inference.GRPCInferenceService/ModelInfer"
    )
    assert code_of(raw, b"\xff") == "INVALID_ARGUMENT"
    with socket.socket() as rival:
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        with pytest.raises(OSError, match="in use"):
            rival.bind(("127.0.0.1", int(served.grpc.partition(":")[2])))
    assert served.stop()[1] == ""


@slow
def test_requests_that_were_given_up_never_run(serve):
    served = serve("mine:gated")
    running = served.send(INFER, body([0]))
    eventually(begun)
    assert code_of(served.stub.ModelInfer, message(1), timeout=0.5) == "DEADLINE_EXCEEDED"
    assert served.ask(INFER, body([2], parameters={"timeout": 1000}))[0] == 504
    hung_up, cancelled = served.send(INFER, body([3])), served.stub.ModelInfer.future(message(4))
    eventually(lambda: served.stats().queued == 2)
    hung_up.close()
    cancelled.cancel()
    eventually(lambda: served.stats().queued == 0)
    Path("open").touch()
    assert answer(running)[0] == served.ask(INFER, body([5]))[0] == 200
    assert begun() == ["0", "5"]
    assert "cancelled: " in served.stop()[0]


@slow
def test_a_request_may_have_more_rows_than_the_queue_but_not_any_text(serve):
    served = serve("numpy:negative", "--max-batch", "32", "--max-queue", "0")
    for _ in range(5):
        status, reply = served.ask(INFER, body(list(range(32)), shape=(32,)))
        assert (status, reply["outputs"][0]["data"]) == (200, [-n for n in range(32)])
    status, reply = served.ask(INFER, body(["x" * (1 << 20)], "BYTES"))
    assert (status, "1 MB of text" in reply["error"]) == (413, True)


@slow
def test_a_full_queue_refuses_the_greedy_host_first(serve):
    served = serve("mine:gated", "--max-queue", "3")
    greedy = [served.send(INFER, body([0]))]
    eventually(begun)
    greedy += [served.send(INFER, body([1])) for _ in range(3)]
    eventually(lambda: served.stats().queued == 3)
    assert code_of(served.stub.ModelInfer, message(1)) == "RESOURCE_EXHAUSTED"
    modest = served.send(INFER, body([2]), source="127.0.0.2")
    eventually(lambda: served.stats().refused == 2)
    table = eventually(lambda: "REFUSED" in (text := run("ls").stdout) and text, DEADLINE_S)
    assert "EXPIRED" not in table
    Path("open").touch()
    assert answer(modest)[0] == 200
    assert sorted(answer(connection)[0] for connection in greedy) == [200, 200, 200, 429]
    assert "2" in begun()[:3]


@slow
def test_it_is_not_ready_with_no_process_or_while_it_drains(serve):
    served = serve("mine:gated", "--processes", "1")
    Path("unloadable").touch()
    os.kill(served.stats().processes[0], signal.SIGKILL)
    eventually(lambda: served.ask("/v2/health/ready")[0] == 503)
    Path("unloadable").unlink()
    eventually(lambda: served.ask("/v2/health/ready")[0] == 200, DEADLINE_S)
    running = served.send(INFER, body([0]))
    eventually(begun)
    queued = served.stub.ModelInfer.future(message(1))
    eventually(lambda: served.stats().queued == 1)
    served.process.terminate()
    eventually(lambda: not served.stub.ServerReady(service_pb2.ServerReadyRequest()).ready)
    assert (served.ask("/v2/health/live")[0], served.ask(INFER, body([2]))[0]) == (200, 503)
    Path("open").touch()
    assert answer(running)[0] == 200
    assert queued.result(DEADLINE_S).raw_output_contents == [np.int32(1).tobytes()]
    assert "restarts: " in served.process.communicate(timeout=DEADLINE_S)[0]
    assert served.process.returncode == 0


@slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_with_tls_and_a_token_only_health_is_open(serve):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    Path("token").write_text(f"\ufeff{TOKEN}\r\n")
    served = serve("numpy:copy", "--tls-cert", "cert", "--tls-key", "key", "--token-file", "token")
    client = triton_grpc.InferenceServerClient(served.grpc, ssl=True, root_certificates="cert")
    inputs = inputs_of(triton_grpc, {"x": np.arange(2)})

    def status_of(path, headers):
        context = ssl.create_default_context(cafile="cert")
        connection = http.client.HTTPSConnection(served.http, context=context, timeout=DEADLINE_S)
        connection.request("GET", path, headers=headers)
        return answer(connection)[0]

    assert client.is_server_ready()
    assert status_of("/v2/health/ready", {}) == 200
    for headers in ({}, {"authorization": f"Bearer {TOKEN}0"}):
        assert status_of("/v2/models/model", headers) == 401
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.infer("model", inputs, headers=headers)
    headers = {"authorization": f"Bearer {TOKEN}"}
    assert status_of("/v2/models/model", headers) == 200
    assert client.infer("model", inputs, headers=headers).as_numpy("output").tolist() == [0, 1]


@slow
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        # The target is absent, so nothing would listen even if these were let through.
        ("absent:f --grpc 0.0.0.0:0", "is not loopback"),
        ("absent:f --http [::]:0 --token-file token", "is not loopback"),
        ("absent:f --http localhost", "is not HOST:PORT"),
        ("absent:f --http :0 --token-file empty", "16 to 1024"),
        ("absent:f --http :0 --tls-cert token", "as PEM files"),
        ("numpy:copy --grpc :{port}", "in use"),
        ("numpy:copy --http :{port}", "in use"),
        ("absent.onnx --http :0 --processes 1", "there is no file"),
    ],
)
def test_a_mistake_in_the_remote_options_gets_one_line(serve, options, expected):
    Path("token").write_text(TOKEN)
    Path("empty").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = options.format(port=taken.getsockname()[1]).split()
        result = subprocess.run(
            [*FRAMELANE, "serve", "model", *arguments], capture_output=True, text=True, timeout=60
        )
    (line,) = result.stderr.splitlines()
    assert result.returncode in (1, 2)
    assert expected in line
