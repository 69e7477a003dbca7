"""Answers the pages' requests for news, within one budget of CPU time."""

import asyncio
import contextlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
from aiohttp import web

from framelane.lane.address import Address
from framelane.viewer.board import Board
from framelane.viewer.polling import StatsPoller
from framelane.viewer.records import Update, Wishes

_SHORTEST_GAP_S = 1 / 30
_LONGEST_GAP_S = 2.0
_POLL_GAP_S = 0.5
_SHARE_OF_EACH_CORE = 0.1
_PATIENCE_S = 5.0


class _Budget:
    """Gives turns so far apart that this process keeps to its share of the machine."""

    def __init__(self) -> None:
        self._cores = min(len(os.sched_getaffinity(0)) * _SHARE_OF_EACH_CORE, 1)
        self._queue = asyncio.Lock()
        self._began, self._cpu_s = time.monotonic(), time.process_time()

    async def take_turn(self) -> None:
        async with self._queue:
            cpu_s = time.process_time()
            gap = min((cpu_s - self._cpu_s) / self._cores, _LONGEST_GAP_S)
            await asyncio.sleep(self._began + gap - time.monotonic())
            self._began, self._cpu_s = time.monotonic(), cpu_s


class Feed:
    """A page asks again once it has drawn the last answer, so nothing queues for a slow one."""

    def __init__(self, lanes: Sequence[Address | str]) -> None:
        self._addresses = [lane for lane in lanes if isinstance(lane, Address)]
        self._patterns = [lane for lane in lanes if isinstance(lane, str)] if lanes else None
        self._budget = _Budget()
        self._painter = ThreadPoolExecutor(1, "framelane-painter")

    async def serve(self, socket: web.WebSocketResponse) -> None:
        """Returns, with its readers closed, once the page has left, stalled or spoken nonsense."""
        loop = asyncio.get_running_loop()
        board = Board([address.name for address in self._addresses])
        poller = StatsPoller(self._addresses, self._patterns)
        reports = loop.create_task(poller.poll(0))
        news: tuple[Update, list[bytes]] | None = None
        due = 0.0
        try:
            while (wishes := await _exchange(socket, news)) is not None:
                news = None
                while news is None:
                    await asyncio.sleep(due - time.monotonic())
                    await self._budget.take_turn()
                    due, fresh = time.monotonic() + _SHORTEST_GAP_S, None
                    if reports.done():
                        fresh = reports.result()
                        reports = loop.create_task(poller.poll(_POLL_GAP_S))
                    news = await loop.run_in_executor(self._painter, board.update, wishes, fresh)
        finally:
            reports.cancel()
            poller.close()
            self._painter.submit(board.close)

    def close(self) -> None:
        self._painter.shutdown()


async def _exchange(
    socket: web.WebSocketResponse, news: tuple[Update, list[bytes]] | None
) -> Wishes | None:
    """Send the answer to the last request, and return the next."""
    with contextlib.suppress(TimeoutError, ConnectionError, msgspec.DecodeError):
        async with asyncio.timeout(_PATIENCE_S):
            if news is not None:
                update, images = news
                for image in images:
                    await socket.send_bytes(image)
                await socket.send_str(msgspec.json.encode(update).decode())
            request = await socket.receive()
        if request.type is web.WSMsgType.TEXT:
            return msgspec.json.decode(request.data, type=Wishes)
    return None
