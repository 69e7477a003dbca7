"""`framelane config`."""

import importlib.util
import shlex
from pathlib import Path
from typing import Annotated

import typer

from framelane.errors import Error

_LIBRARY = "libframelane.so.0"


def config(
    cflags: Annotated[bool, typer.Option("--cflags", help="Print the compiler's flags.")] = False,
    libs: Annotated[bool, typer.Option("--libs", help="Print the linker's flags.")] = False,
) -> None:
    """Print the flags that build a C, C++ or CUDA program.

    \b
    Examples:
      cc reader.c -o reader $(framelane config --cflags --libs)
      nvcc julia.cu -o julia $(framelane config --cflags --libs)
    """
    if not cflags and not libs:
        raise typer.BadParameter("give --cflags, --libs or both")
    flags = []
    if cflags:
        flags += [f"-I{_folder_with('include/framelane.h')}"]
    if libs:
        folder = _folder_with(f"lib/{_LIBRARY}")
        # A wheel has no link for -lframelane to find, and nvcc knows -Xlinker but not -Wl.
        flags += [f"-L{folder}", f"-l:{_LIBRARY}", "-Xlinker", f"-rpath={folder}"]
    typer.echo(shlex.join(flags))


def _folder_with(file: str) -> Path:
    """Built files lie beside the native module, which an editable install keeps apart from this."""
    native = importlib.util.find_spec("framelane._native")
    if native and native.origin and (path := Path(native.origin).parent / file).exists():
        return path.parent
    raise Error(f"this installation lacks {file}. Install framelane again.")
