import contextlib
import inspect
import io
import re
from pathlib import Path

import numpy as np

import framelane as fl
from framelane.cli.app import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def programs_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_readme_reader(parent, program):
    import torch

    sums = []
    exec(program, {"fl": fl, "torch": torch, "detect": lambda image: sums.append(int(image.sum()))})
    return sums


def test_the_readme_example_runs(spawn, torch):
    writing, reading = programs_in("README.md")[0].rsplit("\n\n", 1)
    reader = spawn(run_readme_reader, reading)

    def render(into):
        names["writer"].wait_for_readers(timeout=60)
        into[...] = 1

    names = {"image": np.zeros((4, 4), "uint8"), "render": render}
    exec(writing, names)
    assert reader.result()[-1] == 1080 * 1920 * 3


def run_program(parent, program):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(program, {})
    return output.getvalue().splitlines()


def test_the_first_example_of_lanes_runs(spawn):
    writer, reader = (spawn(run_program, program) for program in programs_in("docs/lanes.md")[:2])
    assert reader.result() == [f"{seq} (480, 640, 3) {{'exposure': 0.01}}" for seq in (1, 2, 3)]
    assert writer.result() == []


def test_the_reference_lists_all_that_is_public():
    lines = (ROOT / "docs" / "api.md").read_text().splitlines()
    public = {name: getattr(m, name) for m in (fl, fl.profile) for name in m.__all__}
    commands = [command.callback.__name__ for command in app.registered_commands]
    for name in [*public, *commands]:
        assert any(f"`{name}`" in line for line in lines), name
    for name, kind in public.items():
        if inspect.isclass(kind) and not issubclass(kind, fl.Error):
            (row,) = [line for line in lines if re.match(rf"\| \[?`{name}`", line)]
            assert [m for m in dir(kind) if m[0] != "_" and f"`{m}`" not in row] == [], name


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {path}#{anchor}"


def test_every_page_that_the_code_names_exists():
    for folder in ("src", "native", "examples", "benchmarks"):
        for source in (ROOT / folder).rglob("*"):
            if source.suffix in {".py", ".c", ".cpp", ".cu", ".h", ".js"}:
                for page in re.findall(r"docs/[\w-]+\.md", source.read_text()):
                    assert (ROOT / page).exists(), f"{source}: {page}"
