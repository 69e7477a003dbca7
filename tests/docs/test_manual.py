import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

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


@pytest.mark.parametrize(
    "program", programs_in("docs/migrating.md") + programs_in("docs/loading.md"), ids=lambda _: ""
)
def test_each_whole_program_runs(program, tmp_path, request):
    if "import torch" in program:
        request.getfixturevalue("torch")
    (script := tmp_path / "example.py").write_text(program)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr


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
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {path}#{anchor}"
