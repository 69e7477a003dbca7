"""Looks at the lanes as `ls` does, on a thread of its own, since a busy writer answers late."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from framelane._text import storable
from framelane.lane.address import Address
from framelane.lane.discovery import Inquirer
from framelane.lane.patterns import matching
from framelane.monitor.records import Lane
from framelane.monitor.stalls import explain_stalls
from framelane.monitor.watcher import Watcher
from framelane.viewer.records import Stall


class Report(NamedTuple):
    at: float
    lanes: dict[str, Lane | None]  # Those for the page. None for a writer that is paused.
    stalls: list[Stall]


class StatsPoller:
    """Reports on `addresses`, and on the lanes that match `patterns`, of which None means all."""

    def __init__(self, addresses: list[Address], patterns: list[str] | None) -> None:
        self._names = {address.name for address in addresses}
        self._patterns = patterns
        self._inquirers = Inquirer(), Inquirer()
        # The whole folder in any case, since the cause of a stall may be on another lane.
        self._watchers = [Watcher(self._inquirers[0], [])]
        if addresses:
            self._watchers.append(Watcher(self._inquirers[1], addresses))
        self._thread = ThreadPoolExecutor(1, "framelane-stats")

    async def poll(self, delay_s: float) -> Report:
        await asyncio.sleep(delay_s)
        return await asyncio.wrap_future(self._thread.submit(self._look))

    def close(self) -> None:
        for inquirer in self._inquirers:
            self._thread.submit(inquirer.__exit__)
        self._thread.shutdown(wait=False)

    def _look(self) -> Report:
        found: dict[str, Lane | None] = {}
        for watcher in self._watchers:
            overview = watcher.look()
            for named in overview.lanes + overview.unreachable:
                named.name = storable(named.name)  # JSON is UTF-8, and a file's name may not be.
            found |= {lane.name: lane for lane in overview.lanes}
            silent = (each for each in overview.unreachable if each.state == "not answering")
            found |= {each.name: None for each in silent}
        wanted = set(found)
        if self._patterns is not None:
            wanted = self._names | set(map(storable, matching(self._patterns)))
        stalls = _stalls_among([lane for lane in found.values() if lane])
        own = [stall for stall in stalls if stall.lane in wanted]
        shown = {name: lane for name, lane in found.items() if name in wanted}
        return Report(time.monotonic(), shown, own if all(s.is_cause for s in own) else stalls)


def _stalls_among(lanes: list[Lane]) -> list[Stall]:
    """The causes first. The sentence for a stall that is passed on goes on to say from where."""
    beginnings = {text: lane.name for lane in lanes for text in explain_stalls([lane])}
    stalls = [
        next(
            Stall(name, text, text == own)
            for own, name in beginnings.items()
            if text.startswith(own)
        )
        for text in explain_stalls(lanes)
    ]
    return sorted(stalls, key=lambda stall: not stall.is_cause)
