"""The protocol over gRPC, with the messages that tritonclient publishes."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from framelane.serving.kserve import tensors
from framelane.serving.kserve.access import Access, Endpoint
from framelane.serving.kserve.model import VERSION, Tensor
from framelane.serving.kserve.service import Service, timeout_of, unexpected
from framelane.serving.kserve.status import Refusal

_Method = Callable[[Service, Any, Any], Awaitable[dict[str, Any]]]

_HEALTH = {"ServerLive", "ServerReady", "ModelReady"}
_CONTENTS = {
    "BOOL": "bool_contents",
    "BYTES": "bytes_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    **{f"INT{bits}": "int_contents" for bits in (8, 16, 32)},
    **{f"UINT{bits}": "uint_contents" for bits in (8, 16, 32)},
}


async def listen(
    service: Service, endpoint: Endpoint, access: Access, grace_s: float
) -> tuple[int, Callable[[], Awaitable[None]]]:
    """Returns the port, and what stops it."""
    options = [
        ("grpc.so_reuseport", 0),  # Or another process could bind the port too, and take calls.
        ("grpc.max_receive_message_length", service.max_bytes),  # Also once decompressed.
    ]
    server = grpc.aio.server(options=options)
    handlers = {name: _handler(service, access, name) for name in _METHODS}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)]
    )
    try:
        if tls := access.tls:
            pair = tls.key.read_bytes(), tls.certificate.read_bytes()
            port = server.add_secure_port(str(endpoint), grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(str(endpoint))
    except RuntimeError:
        raise OSError("the port is in use, or the address is not this machine's") from None
    await server.start()
    return port, lambda: server.stop(grace_s)


def _handler(service: Service, access: Access, name: str) -> Any:
    method = _METHODS[name]
    request_type = getattr(service_pb2, f"{name}Request")
    response_type = getattr(service_pb2, f"{name}Response")

    async def handle(_: object, context: Any) -> Any:
        try:
            if name not in _HEALTH:
                access.check_token(dict(context.invocation_metadata()).get("authorization", ""))
            if (data := await context.read()) is grpc.aio.EOF:
                raise Refusal("no request came, or it was too large")
            reply = await method(service, request_type.FromString(data), context)
            return response_type(**reply).SerializeToString()
        except DecodeError:
            refusal = Refusal(f"this is not a {name}Request")
        except Refusal as error:
            refusal = error
        except Exception:
            refusal = unexpected()
        return await context.abort(grpc.StatusCode[refusal.status.value[1]], str(refusal))

    # On the wire this is a unary call, but the token is checked before the request is read.
    return grpc.stream_unary_rpc_method_handler(handle)


async def _server_live(service: Service, request: Any, context: Any) -> dict[str, Any]:
    return {"live": True}


async def _server_ready(service: Service, request: Any, context: Any) -> dict[str, Any]:
    return {"ready": service.is_ready()}


async def _model_ready(service: Service, request: Any, context: Any) -> dict[str, Any]:
    is_ours = request.name == service.model.name and request.version in ("", VERSION)
    return {"ready": is_ours and service.is_ready()}


async def _server_metadata(service: Service, request: Any, context: Any) -> dict[str, Any]:
    return service.metadata


async def _model_metadata(service: Service, request: Any, context: Any) -> dict[str, Any]:
    service.check_model(request.name, request.version)
    return service.model.metadata()


async def _model_config(service: Service, request: Any, context: Any) -> dict[str, Any]:
    service.check_model(request.name, request.version)
    return {"config": service.model.config()}


async def _model_infer(service: Service, request: Any, context: Any) -> dict[str, Any]:
    service.check_model(request.model_name, request.model_version)
    declared = [Tensor(i.name, i.datatype, tuple(i.shape)) for i in request.inputs]
    wanted = [output.name for output in request.outputs]
    parameters = (key for t in (*request.inputs, *request.outputs) for key in t.parameters)
    service.check_request(declared, wanted, parameters)
    if raw := request.raw_input_contents:
        if len(raw) != len(declared) or any(i.contents.ListFields() for i in request.inputs):
            raise Refusal("raw_input_contents is for all inputs, and in place of their contents")
        inputs = {t.name: tensors.from_bytes(t, d) for t, d in zip(declared, raw, strict=True)}
    else:
        inputs = {t.name: _typed(t, i) for t, i in zip(declared, request.inputs, strict=True)}

    limits = [context.time_remaining()]
    if "timeout" in request.parameters:
        given = request.parameters["timeout"]
        limits.append(timeout_of(given.int64_param or given.uint64_param))
    timeout = min((seconds for seconds in limits if seconds is not None), default=None)
    host = context.peer().rpartition(":")[0].partition(":")[2]
    outputs = await service.infer(host, inputs, wanted, timeout)
    return {
        "model_name": service.model.name,
        "model_version": VERSION,
        "id": request.id,
        "outputs": [tensors.describe(name, array) for name, array in outputs.items()],
        "raw_output_contents": [tensors.to_bytes(array) for array in outputs.values()],
    }


def _typed(tensor: Tensor, message: Any) -> tensors.Array:
    if tensor.datatype not in _CONTENTS:
        raise Refusal(f"{tensor.datatype} must be sent in raw_input_contents")
    contents = getattr(message.contents, _CONTENTS[tensor.datatype])
    return tensors.from_elements(tensor, list(contents))


_METHODS: dict[str, _Method] = {
    "ServerLive": _server_live,
    "ServerReady": _server_ready,
    "ModelReady": _model_ready,
    "ServerMetadata": _server_metadata,
    "ModelMetadata": _model_metadata,
    "ModelConfig": _model_config,
    "ModelInfer": _model_infer,
}
