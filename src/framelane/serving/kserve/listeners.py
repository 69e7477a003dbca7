"""The ports of a service, and the thread whose event loop serves them."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Self, TypeVar

from framelane.errors import Error
from framelane.serving.kserve import over_grpc, over_http
from framelane.serving.kserve.access import Access, Endpoint
from framelane.serving.kserve.service import Service

_T = TypeVar("_T")

_PROTOCOLS = {"gRPC": over_grpc.listen, "HTTP": over_http.listen}
_DRAIN_S = 20  # Kubernetes kills after 30.
_SEND_S = 5  # For the last replies to reach their callers.


class Listeners:
    def __init__(self, service: Service, access: Access) -> None:
        self._service = service
        self._access = access
        self._stops: list[Callable[[], Awaitable[None]]] = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="kserve", daemon=True)
        self._thread.start()

    def listen(self, protocol: str, endpoint: Endpoint) -> Endpoint:
        """Returns the endpoint with its real port, in case that was 0."""
        opening = _PROTOCOLS[protocol](self._service, endpoint, self._access, _SEND_S)
        try:
            port, stop = self._run(opening)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise Error(f"cannot listen for {protocol} on {endpoint}: {reason}") from None
        self._stops.append(stop)
        return Endpoint(endpoint.host, port)

    def drain(self) -> None:
        """Stop being ready, and wait for the requests that were accepted. The ports stay open."""
        if self._thread.is_alive():
            self._run(self._service.drain(_DRAIN_S))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._run(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._service.close()

    async def _stop(self) -> None:
        await asyncio.gather(*(stop() for stop in self._stops))

    def _run(self, work: Coroutine[Any, Any, _T]) -> _T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
