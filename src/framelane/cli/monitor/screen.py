"""The picture of `top`: a title, the stalls, and as much of the tables as fits."""

import time

from rich.console import Console
from rich.text import Text

from framelane._text import counted
from framelane.cli.monitor.grid import cell
from framelane.cli.monitor.tables import nothing_found, tables
from framelane.cli.text import size
from framelane.monitor.records import Overview
from framelane.monitor.stalls import explain_stalls


class Screen:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._offset = 0
        self._page = 1  # How many lines of the tables were shown last.

    def scroll(self, *, lines: int, pages: int) -> None:
        lines += pages * (self._page - 1)  # A heading covers a page's first line.
        self._offset = max(self._offset + lines, 0)

    def draw(self, overview: Overview) -> Text:
        height = self._console.height
        top = [_title(overview), *self._stalls(overview, max(height // 4, 1)), Text()]
        self._page = max(height - len(top) - 1, 2)
        # Each line with its table's heading, which stays in sight.
        body = [
            (table[0], line)
            for table in tables(self._console, overview)
            for line in (*table, Text())
        ][:-1]
        self._offset = max(min(self._offset, len(body) - self._page), 0)
        shown = body[self._offset : self._offset + self._page]
        lines = [shown[0][0], *(line for _, line in shown[1:])] if shown else [nothing_found()]
        lines += [Text()] * (self._page - len(lines))
        hint = "q: quit"
        if len(body) > self._page:
            hint += f"   up, down, space: scroll ({self._offset + self._page} of {len(body)} lines)"
        picture = Text("\n", no_wrap=True, overflow="ellipsis")
        return picture.join([*top, *lines, Text(hint, "dim")][:height])

    def _stalls(self, overview: Overview, most: int) -> list[Text]:
        lines = [
            line
            for sentence in list(explain_stalls(overview.lanes))[: most + 1]
            for line in cell(sentence, "bold red").wrap(self._console, self._console.width)
        ]
        if len(lines) > most > 1:
            return [*lines[: most - 1], Text("More are marked below.", "red")]
        return lines[:most] or [Text("No writer is stalled." if overview.lanes else "", "green")]


def _title(overview: Overview) -> Text:
    counts = {
        "lane": len(overview.lanes),
        "reader": sum(len(lane.readers) for lane in overview.lanes),
        "server": len(overview.servers),
    }
    facts = [counted(count, noun) for noun, count in counts.items()]
    if overview.unreachable:
        facts.append(f"{len(overview.unreachable)} unreachable")
    everything = overview.lanes + overview.servers
    facts.append(f"{size(sum(each.bytes_per_s or 0 for each in everything))}/s")
    return Text.assemble(
        ("framelane top", "bold"), (time.strftime("  %H:%M:%S  "), "dim"), ", ".join(facts)
    )
