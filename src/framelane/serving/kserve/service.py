"""What gRPC and HTTP have in common: checking a request, and calling the server with it."""

import asyncio
import collections
import contextlib
import importlib.metadata
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from framelane._text import printable
from framelane.errors import Error, LimitExceeded, RemoteError, Timeout
from framelane.serving.client.client import Client
from framelane.serving.kserve import tensors, values
from framelane.serving.kserve.model import VERSION, Model, Tensor
from framelane.serving.kserve.status import Refusal, Status
from framelane.serving.kserve.tensors import Array

_MAX_CLIENTS = 32
_MAX_REQUESTS = 256  # Of one host. Calls that wait to be sent are beyond the reach of max_queue.
_UNSUPPORTED = {"classification", "shared_memory_region"}
_CALLERS_FAULT = {"InvalidArgument", "ValueError"}  # The first is ONNX Runtime's.

_log = logging.getLogger("framelane")


class Service:
    """It is used on one event loop."""

    def __init__(
        self, address: str, model: Model, max_bytes: int, has_worker: Callable[[], bool]
    ) -> None:
        self.model = model
        self.max_bytes = max_bytes
        self.metadata = {
            "name": "framelane",
            "version": importlib.metadata.version("framelane"),
            "extensions": ["binary_tensor_data", "model_configuration"],
        }
        self._address = address
        self._has_worker = has_worker
        self._is_draining = False
        self._spare: list[Client] = []
        self._clients: dict[str, Client] = {}  # By host, while it has requests.
        self._requests = collections.Counter[str]()

    def is_ready(self) -> bool:
        return not self._is_draining and self._has_worker()

    def check_model(self, name: str, version: str) -> None:
        if name != self.model.name or version not in ("", VERSION):
            message = f'the only model here is "{self.model.name}", version {VERSION}'
            raise Refusal(message, Status.NOT_FOUND)

    def check_request(
        self, inputs: Sequence[Tensor], wanted: list[str], parameters: Iterable[str]
    ) -> None:
        """`parameters` are the names of those of all its tensors."""
        if unsupported := _UNSUPPORTED.intersection(parameters):
            raise Refusal(f"the parameter {min(unsupported)} is not supported")
        tensors.check_declared(inputs, self.max_bytes)
        if not (stated := {tensor.name: tensor for tensor in self.model.signature.inputs}):
            return
        if stated.keys() != {tensor.name for tensor in inputs}:
            raise Refusal(f"this model takes the inputs {list(stated)}")
        for tensor in inputs:
            name, datatype, shape = stated[tensor.name]
            fits = len(shape) == len(tensor.shape) and all(
                length in (-1, given) for length, given in zip(shape, tensor.shape, strict=True)
            )
            if datatype != tensor.datatype or (shape and not fits):
                raise Refusal(f'input "{name}" must be {datatype} of shape {list(shape)}')
        if not set(wanted) <= set(outputs := [t.name for t in self.model.signature.outputs]):
            raise Refusal(f"this model has the outputs {outputs}")

    async def infer(
        self, host: str, inputs: dict[str, Array], wanted: list[str], timeout: float | None
    ) -> dict[str, Array]:
        """When it is cancelled, or a row fails, the rows that have not begun never will."""
        if self._is_draining:
            raise Refusal("the server is stopping", Status.UNAVAILABLE)
        calls = values.to_calls(self.model, inputs)
        try:
            with self._client_of(host) as client:
                results = await _call_all(client, calls, timeout)
        except Error as error:
            raise _refusal_for(error) from None
        return values.to_outputs(self.model, results, wanted)

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and wait for those that were accepted."""
        self._is_draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._requests:
                    await asyncio.sleep(0.01)

    def close(self) -> None:
        for client in {*self._spare, *self._clients.values()}:
            client.close()

    @contextlib.contextmanager
    def _client_of(self, host: str) -> Iterator[Client]:
        """The server takes its clients in turn, so with one for each host, none starves another."""
        if self._requests[host] >= _MAX_REQUESTS:
            raise LimitExceeded
        if host not in self._clients:
            if self._spare:
                self._clients[host] = self._spare.pop()
            elif len(set(self._clients.values())) < _MAX_CLIENTS:
                self._clients[host] = Client(self._address, wait=False, spin_us=0)
            else:
                self._clients[host] = self._clients[self._requests.most_common()[-1][0]]
        client = self._clients[host]
        self._requests[host] += 1
        try:
            yield client
        finally:
            self._requests[host] -= 1
            if not self._requests[host]:
                del self._requests[host], self._clients[host]
                if client not in self._clients.values():
                    # One that was turned away or dropped must not fail later requests.
                    if client.connected:
                        self._spare.append(client)
                    else:
                        client.close()


async def _call_all(client: Client, calls: list[Any], timeout: float | None) -> list[Any]:
    """Rows that find the queue full are sent again, for as long as others of them get through.

    A worker may begin on the first few, and the queue may be shorter than a request.
    """
    results: dict[int, Any] = {}
    began = time.monotonic()

    async def send(row: int) -> None:
        left = None if timeout is None else max(began + timeout - time.monotonic(), 0)
        with contextlib.suppress(LimitExceeded):
            results[row] = await client.acall(calls[row], timeout=left)

    while (answered := len(results)) < len(calls):
        tasks = [asyncio.create_task(send(row)) for row in range(len(calls)) if row not in results]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        if len(results) == answered:
            raise LimitExceeded
    return [results[row] for row in range(len(calls))]


def timeout_of(microseconds: object) -> float | None:
    """Triton's `timeout` parameter."""
    if type(microseconds) is not int or not 0 <= microseconds < 2**64:
        raise Refusal("the parameter timeout is a whole number of microseconds")
    return min(microseconds / 1e6, 1e6) or None


def unexpected() -> Refusal:
    """For the exception that is being handled."""
    _log.exception("A remote request failed.")
    return Refusal("the request failed. The server's log has the cause.", Status.INTERNAL)


def _refusal_for(error: Error) -> Refusal:
    if isinstance(error, LimitExceeded):
        return Refusal("the server's queue is full", Status.OVERLOADED)
    if isinstance(error, Timeout):
        return Refusal("the request's time ran out", Status.EXPIRED)
    if not isinstance(error, RemoteError):
        return Refusal("the server cannot take the request now", Status.UNAVAILABLE)
    # Its message may hold paths, and other callers' data.
    lines = (error.traceback or str(error)).splitlines()
    _log.warning("A remote request failed:\n  %s", "\n  ".join(map(printable, lines)))
    status = Status.INVALID if error.type_name in _CALLERS_FAULT else Status.INTERNAL
    return Refusal(f"the model failed with {error.type_name}. The server's log has more.", status)
