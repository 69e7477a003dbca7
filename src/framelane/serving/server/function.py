"""The function that a server calls: building it, and passing a dict to a torch module."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

_BY_NAME = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


def built(function: Any, setup: Any) -> Callable[..., Any]:
    result = function if setup is None else setup()
    if not callable(result):
        what = "fn must be" if setup is None else "setup must return what is"
        raise TypeError(f"{what} callable, and {type(result).__name__} is not")
    return result  # type: ignore[no-any-return]


def is_torch_module(function: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(function, torch.nn.Module)


def adapted(function: Any) -> Callable[..., Any]:
    """A torch module gets a dict as keyword arguments, if its `forward` asks for those."""
    if not is_torch_module(function):
        return function  # type: ignore[no-any-return]
    forward = getattr(function, "_orig_mod", function).forward  # That of torch.compile.
    if hasattr(forward, "schema"):  # That of TorchScript.
        arguments = forward.schema.arguments[1:]
        names, takes_others = {argument.name for argument in arguments}, False
        needed = {argument.name for argument in arguments if not argument.has_default_value()}
    else:
        parameters = inspect.signature(forward).parameters.values()
        names = {p.name for p in parameters if p.kind in _BY_NAME}
        needed = {p.name for p in parameters if p.name in names and p.default is p.empty}
        takes_others = any(p.kind is p.VAR_KEYWORD for p in parameters)

    @functools.lru_cache(maxsize=64)
    def are_keywords(keys: frozenset[Any]) -> bool:
        # With several parameters a dict cannot be meant as one, so its error should name the key.
        fits = needed <= keys and bool(keys & names) and (takes_others or keys <= names)
        return all(type(key) is str for key in keys) and (fits or len(needed) > 1)

    def call(value: Any) -> Any:
        is_spread = type(value) is dict and are_keywords(frozenset(value))
        return function(**value) if is_spread else function(value)

    return call
