"""Holoscan 5's channels between two processes, at their best: polling, on the default stream."""

import os
from typing import Any

import holoscan
import torch

from benchmarks.gpu_contenders import PIXELS
from benchmarks.gpu_hops import DEFAULT_STREAM, Hops
from benchmarks.harness import Contender

SLOTS = 8


def endpoints(publishes: str, subscribes: str) -> Any:
    """Python gets a catalog of tensor endpoints only by compiling a graph, which never runs."""
    tensor = holoscan.tensor
    bounds = tensor.TensorBounds(max_shape=PIXELS)
    form = {
        "memory_kind": tensor.MemoryKind.CUDA_DEVICE,
        "dtype": tensor.DLDataType(tensor.DLDataTypeCode.DLINT, 32, 1),
        "rank": len(PIXELS),
        "strides": tensor.TensorStridePolicy.CONTIGUOUS_ONLY,
    }

    class Relay(holoscan.Operator):
        source = holoscan.Input("source", holoscan.payload.Tensor)
        sink = holoscan.Output("sink", holoscan.payload.Tensor)

        def setup(self, spec: Any) -> None:
            spec.input(self.source).expects_tensor(tensor.InputSpec(bounds=bounds, **form))
            spec.output(self.sink).produces_tensor(tensor.OutputSpec(bounds=bounds, **form))

        def contract(self) -> Any:
            return holoscan.Contract().trigger(holoscan.OnEach(self.source))

        def compute(self, context: Any) -> None:
            """It is never called."""

    # CUDA imports compile only with this policy. It concerns foreign arrays: loans are not copied.
    policy = tensor.InterfaceTensorEmitPolicy.COPY_IF_NEEDED
    contract = tensor.TensorBoundaryContract(
        representation=tensor.TensorRepresentation(**form),
        bounds=bounds,
        transfer=tensor.TensorTransferPolicy(foreign_emit_policy=policy),
    )
    pool = holoscan.topics.PublisherEndpointBounds(max_loaned_samples=SLOTS)
    graph = holoscan.Graph("benchmark", default_clock=holoscan.RealtimeClock)
    kind, relay = holoscan.payload.TensorType, graph.op(Relay, "relay")
    inward = graph.import_topic(
        f"holomq://{publishes}",
        kind,
        endpoint_name=publishes,
        tensor=contract,
        bounds=holoscan.topics.EndpointBounds(publisher=pool),
    )
    outward = graph.export_topic(
        f"holomq://{subscribes}", kind, endpoint_name=subscribes, tensor=contract
    )
    queue = {"queue_depth": SLOTS, "queue_policy": holoscan.QueuePolicy.BLOCKING}
    graph.add_flow(inward.output, relay.source, **queue)
    graph.add_flow(relay.sink, outward.input, **queue)
    binding, gpu = holoscan.execution.DeploymentBinding(), holoscan.execution.DeviceId(0)
    binding.bind_imported_topic_device(endpoint_name=publishes, device=gpu)
    binding.bind_tensor_output_device(operator_path="relay", output_port="sink", device=gpu)
    plan = holoscan.compile(graph, holoscan.CompileOptions(deployment=binding))
    assert plan.ok, plan.summary()
    return plan.endpoint_catalog


class HoloscanHandOff(Contender):
    def __init__(self) -> None:
        self.prefix = f"framelane{os.getpid()}x{os.urandom(4).hex()}side"

    def open(self, side: int) -> None:
        os.environ.setdefault("HOLOMQ_LOG_LEVEL", "ERROR")
        torch.cuda.synchronize()  # A subscriber that has not started CUDA can import no frame.
        own, other = f"{self.prefix}{side}", f"{self.prefix}{1 - side}"
        self.catalog, self.runtime = endpoints(own, other), holoscan.channel.Runtime()
        self.publisher = self.runtime.publisher(self.catalog, own)
        self.subscriber = self.runtime.subscriber(self.catalog, other)
        self.publisher.wait_for_subscribers(60)

    def loan(self) -> Any:
        while True:
            try:
                return self.publisher.loan(PIXELS, "int32")
            except holoscan.errors.ResourceExhaustedError:
                pass

    def take(self) -> Any:
        while (sample := self.subscriber.try_receive()) is None:
            pass
        return sample

    def send(self, value: int) -> None:
        loan = self.loan()
        with loan.write(stream=DEFAULT_STREAM):
            pass
        self.publisher.emit(loan, frame_id=value + 1)  # 0 would be no id.

    def receive(self) -> int:
        sample = self.take()
        assert torch.from_dlpack(sample.data).is_cuda
        return sample.metadata.frame_id - 1


class HoloscanHops(Hops, HoloscanHandOff):
    def start(self) -> None:
        loan = self.loan()
        with loan.write(stream=DEFAULT_STREAM):
            torch.from_dlpack(loan).zero_()
        self.publisher.emit(loan)

    def hop(self) -> Any:
        loan = self.loan()
        with loan.write(stream=DEFAULT_STREAM):
            self.source = torch.from_dlpack(self.take().data)
            torch.add(self.source, 1, out=torch.from_dlpack(loan))
        self.publisher.emit(loan)
        return None

    def last_value(self, output: Any) -> int:
        """A loan cannot be read once it is sent, so this is what the kernel made of its input."""
        return int(self.source[-1, -1].item()) + 1
