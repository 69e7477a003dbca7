"""The protocol over HTTP, with JSON tensors and the binary tensor extension."""

import json
import zlib
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from framelane.serving.kserve import tensors
from framelane.serving.kserve.access import Access, Endpoint, is_loopback
from framelane.serving.kserve.model import VERSION, Tensor
from framelane.serving.kserve.service import Service, timeout_of, unexpected
from framelane.serving.kserve.status import Refusal, Status, too_large

_JSON_LENGTH = "Inference-Header-Content-Length"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: list[Any] | None = None
    parameters: dict[str, Any] | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Request(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


async def listen(
    service: Service, endpoint: Endpoint, access: Access, grace_s: float
) -> tuple[int, Callable[[], Awaitable[None]]]:
    """Returns the port, and what stops it."""
    routes = _Routes(service, access)
    app = web.Application(middlewares=[_with_errors_as_json], client_max_size=service.max_bytes)
    app.router.add_get("/v2", routes.server_metadata)
    app.router.add_get("/v2/health/live", routes.live)
    app.router.add_get("/v2/health/ready", routes.ready)
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        app.router.add_get(model, routes.model_metadata)
        app.router.add_get(f"{model}/ready", routes.model_ready)
        app.router.add_get(f"{model}/config", routes.model_config)
        app.router.add_post(f"{model}/infer", routes.infer)
    runner = web.AppRunner(
        app,
        access_log=None,
        auto_decompress=False,  # It would go on inflating a body that was refused.
        handler_cancellation=True,
        shutdown_timeout=grace_s,
    )
    await runner.setup()
    context = access.tls.context() if access.tls else None
    await web.TCPSite(runner, *endpoint, ssl_context=context, backlog=1024).start()
    return runner.addresses[0][1], runner.cleanup


@web.middleware
async def _with_errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:
        return web.json_response({"error": error.reason}, status=error.status)
    except Refusal as error:
        refusal = error
    except Exception:
        refusal = unexpected()
    headers = {"WWW-Authenticate": "Bearer"} if refusal.status is Status.UNAUTHENTICATED else {}
    body = {"error": str(refusal)}
    return web.json_response(body, status=refusal.status.value[0], headers=headers)


class _Routes:
    def __init__(self, service: Service, access: Access) -> None:
        self._service = service
        self._access = access

    async def live(self, request: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def ready(self, request: web.Request) -> web.Response:
        is_ready = self._service.is_ready()
        return web.json_response({"ready": is_ready}, status=200 if is_ready else 503)

    async def model_ready(self, request: web.Request) -> web.Response:
        name, version = request.match_info["name"], request.match_info.get("version", VERSION)
        if (name, version) != (self._service.model.name, VERSION):
            raise Refusal("there is no such model", Status.NOT_FOUND)  # It names none to strangers.
        is_ready = self._service.is_ready()
        return web.json_response({"name": name, "ready": is_ready}, status=200 if is_ready else 503)

    async def server_metadata(self, request: web.Request) -> web.Response:
        self._admit(request)
        return web.json_response(self._service.metadata)

    async def model_metadata(self, request: web.Request) -> web.Response:
        self._admit(request)
        return web.json_response(self._service.model.metadata())

    async def model_config(self, request: web.Request) -> web.Response:
        self._admit(request)
        return web.json_response(self._service.model.config())

    async def infer(self, request: web.Request) -> web.Response:
        self._admit(request)
        service = self._service
        asked, binary = _parse(request, await _read_body(request, service.max_bytes))
        declared = [Tensor(i.name, i.datatype, i.shape) for i in asked.inputs]
        wanted = [output.name for output in asked.outputs or []]
        parameters = [t.parameters for t in asked.inputs]
        parameters += [t.parameters for t in asked.outputs or []]
        service.check_request(declared, wanted, (key for p in parameters for key in p or {}))
        inputs = {}
        for tensor, given in zip(declared, asked.inputs, strict=True):
            size = (given.parameters or {}).get("binary_data_size")
            if size is None and given.data is not None:
                inputs[tensor.name] = tensors.from_elements(tensor, given.data)
            elif type(size) is int and 0 <= size <= len(binary):
                inputs[tensor.name] = tensors.from_bytes(tensor, binary[:size])
                binary = binary[size:]
            else:
                raise Refusal(f'"{tensor.name}" needs data, or a binary_data_size within the body')
        if binary:
            raise Refusal("the body has more binary data than the inputs take")
        timeout = timeout_of((asked.parameters or {}).get("timeout", 0))
        outputs = await service.infer(request.remote or "", inputs, wanted, timeout)
        return _response(service.model.name, asked, outputs)

    def _admit(self, request: web.Request) -> None:
        access = self._access
        access.check_token(request.headers.get("Authorization", ""))
        if access.token is None:
            # A web page can post to loopback, and read the reply if its own name resolves there.
            if "Origin" in request.headers:
                raise Refusal("web pages may not call a server with no token", Status.FORBIDDEN)
            if not access.insecure and not _names_loopback(request.headers.get("Host", "")):
                raise Refusal("with no token, the Host header must be loopback", Status.FORBIDDEN)
        if "name" in (path := request.match_info):
            self._service.check_model(path["name"], path.get("version", ""))


def _names_loopback(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return is_loopback(name.lower())


async def _read_body(request: web.Request, limit: int) -> bytes:
    if (request.content_length or 0) > limit:
        raise too_large(limit)
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise Refusal("Content-Encoding must be gzip or deflate")
    try:
        body = await request.read()
        if encoding != "identity":
            body = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(body, limit + 1)
    except web.HTTPRequestEntityTooLarge:
        raise too_large(limit) from None
    except (zlib.error, web.RequestPayloadError, ConnectionError):
        raise Refusal("the body is damaged") from None
    if len(body) > limit:
        raise too_large(limit)
    return body


def _parse(request: web.Request, body: bytes) -> tuple[_Request, memoryview]:
    try:
        length = int(request.headers.get(_JSON_LENGTH, len(body)))
        if not 0 <= length <= len(body):
            raise ValueError(f"{_JSON_LENGTH} is beyond the body")
        # Unlike msgspec, json takes the NaN and Infinity that Triton's clients write.
        return msgspec.convert(json.loads(body[:length]), _Request), memoryview(body)[length:]
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise Refusal(f"this is not an inference request: {error}") from None


def _response(model: str, asked: _Request, outputs: dict[str, tensors.Array]) -> web.Response:
    by_default = (asked.parameters or {}).get("binary_data_output", False)
    parameters = {output.name: output.parameters or {} for output in asked.outputs or []}
    described, binary = [], []
    for name, array in outputs.items():
        output = tensors.describe(name, array)
        if parameters.get(name, {}).get("binary_data", by_default):
            binary.append(tensors.to_bytes(array))
            output["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            output["data"] = array.ravel().tolist()
        described.append(output)
    reply = {"model_name": model, "model_version": VERSION, "outputs": described}
    head = json.dumps(reply if asked.id is None else reply | {"id": asked.id}).encode()
    if not binary:
        return web.Response(body=head, content_type="application/json")
    return web.Response(body=b"".join([head, *binary]), headers={_JSON_LENGTH: str(len(head))})
