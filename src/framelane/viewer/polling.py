"""Asks the writers how they are, on a thread of its own, since a busy one answers late."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from framelane.lane.address import Address
from framelane.lane.discovery import Inquirer, listed_addresses
from framelane.lane.stats import WriterStats


class Report(NamedTuple):
    at: float
    stats: WriterStats | None  # None from a writer that is paused.


Reports = dict[str, Report]


class StatsPoller:
    """Unlike `fl.lanes()`, it takes a socket path, and asks a paused writer only once."""

    def __init__(self, address: Address | None) -> None:
        self._address = address
        self._inquirer = Inquirer()
        self._thread = ThreadPoolExecutor(1, "framelane-stats")

    async def poll(self, delay_s: float) -> Reports:
        await asyncio.sleep(delay_s)
        return await asyncio.wrap_future(self._thread.submit(self._ask))

    def close(self) -> None:
        self._thread.submit(self._inquirer.__exit__)
        self._thread.shutdown(wait=False)

    def _ask(self) -> Reports:
        if self._address and self._address.kind != "socket":
            return {}
        reports = {}
        for answer in self._inquirer.ask([self._address] if self._address else listed_addresses()):
            if (stats := answer.decode(WriterStats)) is not None:
                if self._address or not stats.is_collector:  # That has no frames to show.
                    reports[answer.name(stats.name)] = Report(answer.at, stats)
            elif answer.is_silent:
                reports[answer.address.name] = Report(time.monotonic(), None)
        return reports
