"""A target of the form module:function."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import typer

from framelane.errors import Error


def check(target: str) -> None:
    module_name, _, path = target.partition(":")
    if not module_name or not path or "/" in module_name:
        raise typer.BadParameter(
            f'"{target}" is neither module:function nor an .onnx file', param_hint="TARGET"
        )


def load(target: str) -> Callable[..., Any]:
    module_name, _, path = target.partition(":")
    sys.path.insert(0, os.getcwd())  # As `python -m` does, and an installed command does not.
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        hint = ". Name the module without .py." if module_name.endswith(".py") else ""
        raise Error(f"cannot import {module_name}: {type(error).__name__}: {error}{hint}") from None
    try:
        function: object = functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        raise Error(f'module {module_name} has no "{path}"') from None
    if not callable(function):
        raise Error(f"{target} is of type {type(function).__name__}, which cannot be called")
    return function
