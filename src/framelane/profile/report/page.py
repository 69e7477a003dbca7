"""The report as one HTML file. It is built as a tree, so a name can only ever be text."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

import msgspec

from framelane._output import OutputFile
from framelane._text import printable
from framelane.profile.records import Chunk
from framelane.profile.report.content import Content, content
from framelane.profile.report.flames import flames
from framelane.profile.report.lanes import WriterTimes
from framelane.profile.report.tables import Table
from framelane.profile.report.words import duration, ratio

_RANKED_ROWS = 20

_Bars = list[tuple[str, list[float]]]


def save_page(chunks: Sequence[Chunk], file: OutputFile, title: str) -> None:
    report = content(chunks)
    script, style = Element("script"), Element("style")
    script.text, style.text = _asset("page.js"), _asset("page.css")
    digest = base64.b64encode(hashlib.sha256(script.text.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", http_equiv="Content-Security-Policy", content=policy),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", text=f"{title}: framelane report"),
        style,
    )
    page = _tag("html", head, _tag("body", *_sections(chunks, report, title), script), lang="en")
    file.write(b"<!doctype html>\n", tostring(page, encoding="utf-8", method="html"))
    file.keep()


def _sections(chunks: Sequence[Chunk], report: Content, title: str) -> Iterator[Element]:
    first, *others = report.findings or [report.all_clear]
    headline, _, detail = first.partition("; ")
    yield _tag(
        "header",
        _tag("p", text=f"framelane report · {title}", class_="source"),
        _tag("h1", text=headline),
        _tag("p", text=detail, class_="detail"),
        _tag("ol", *(_tag("li", text=other) for other in others), start="2"),
        class_="found" if report.findings else "clear",
    )
    if report.latency_tables:
        yield _section("Latency", *_breakdowns(report), *map(_table, report.latency_tables))
    if boxes := flames(chunks, report.blame):
        yield _section("Python", *_flame_graph(boxes), *map(_table, report.python_tables))
    if report.gpu_tables:
        yield _section("GPU", *map(_table, report.gpu_tables))
    yield _tag("footer", *(_tag("p", text=note) for note in report.notes))


def _section(title: str, *children: Element) -> Element:
    return _tag("section", _tag("h2", text=title), *children, id=title.lower())


def _breakdowns(report: Content) -> Iterator[Element]:
    frames: _Bars = []
    for reader in report.lanes.readers:
        before = _writing_stages([w for w in report.lanes.writers if w.lane == reader.lane])
        stages = [*before, reader.queued_ns, reader.work_ns or 0]
        frames.append((f"{reader.lane} → {reader.name}", stages))
    if frames:
        names = ["wait for a slot", "write", "queued", "work"]
        yield _bars(
            "The mean frame, from its writer to the end of its reader's work", names, frames
        )
    if calls := [
        (s.name, [s.queue_ns, s.copy_in_ns, s.compute_ns, s.copy_out_ns]) for s in report.servers
    ]:
        names = ["queue", "copy in", "compute", "copy out"]
        yield _bars("The mean call, from its sending to its reply", names, calls)


def _writing_stages(writers: list[WriterTimes]) -> list[float]:
    """Of the mean frame, since a collector has many writers."""
    frames = sum(len(writer.end.events) for writer in writers) or 1
    return [
        sum(writer.wait_ns * len(writer.end.events) for writer in writers) / frames,
        sum(writer.write_ns * len(writer.end.events) for writer in writers) / frames,
    ]


def _bars(title: str, names: list[str], bars: _Bars) -> Element:
    longest_ns = max(sum(stages) for _, stages in bars)
    classes = [f"stage {name}" for name in names]
    cells = []
    for label, stages in bars:
        parts = [
            _tag(
                "span",
                text=duration(ns) if ratio(ns, longest_ns) > 0.08 else "",
                class_=class_,
                title=f"{name}: {duration(ns)}",
                style=f"width:{ratio(ns, longest_ns):.3%}",
            )
            for name, class_, ns in zip(names, classes, stages, strict=True)
            if ns > 0
        ]
        cells += [
            _tag("div", text=label, class_="label"),
            _tag("div", *parts, class_="bar"),
            _tag("div", text=duration(sum(stages)), class_="figure"),
        ]
    keys = [_tag("span", text=n, class_=c) for n, c in zip(names, classes, strict=True)]
    caption = _tag("figcaption", _tag("h3", text=title), _tag("div", *keys, class_="legend"))
    return _tag("figure", caption, _tag("div", *cells, class_="bars"))


def _flame_graph(boxes: object) -> Iterator[Element]:
    yield _tag(
        "div",
        _tag("h3", text="Flame graph"),
        _tag("input", id="search", type="search", placeholder="Find a function"),
        _tag(
            "select",
            _tag("option", text="Running", value="running"),
            _tag("option", text="Running or blocked", value="all"),
            id="samples",
            aria_label="Samples",
        ),
        class_="controls",
    )
    flame = _tag("div", id="flames")
    flame.set("data-boxes", msgspec.json.encode(boxes).decode())
    yield _tag("div", flame, _tag("p", id="status"))  # The status floats only over the graph.


def _table(table: Table) -> Element:
    shown = table.rows[:_RANKED_ROWS] if table.shares else table.rows

    def row(name: str, cells: tuple[str, ...]) -> Element:
        kinds = ("figure" if column in table.figures else "name" for column in range(len(cells)))
        return _tag(
            "tr", *(_tag(name, text=c, class_=k) for c, k in zip(cells, kinds, strict=True))
        )

    rows = [row("td", cells) for cells in shown]
    for ranked, share in zip(rows, table.shares, strict=False):
        ranked[0].attrib.update({"class": "figure share", "style": f"--share:{share:.1%}"})
    return _tag(
        "div",
        _tag("h3", text=table.heading(len(shown))),
        _tag("table", _tag("thead", row("th", table.headings)), _tag("tbody", *rows)),
        class_="table ranking" if table.shares else "table",
    )


def _tag(tag: str, /, *children: Element, text: str = "", **attributes: str) -> Element:
    element = Element(tag, {k.rstrip("_").replace("_", "-"): v for k, v in attributes.items()})
    element.text = printable(text)
    element.extend(children)
    return element


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
