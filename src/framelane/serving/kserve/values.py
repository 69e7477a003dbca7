"""From a request's named tensors to calls, and from their results to named tensors."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from framelane.lane.values import Flattened
from framelane.serving.kserve.model import Model
from framelane.serving.kserve.status import Refusal, Status
from framelane.serving.kserve.tensors import Array

_MAX_TEXT_BYTES = 1_000_000  # A lane carries text beside the arrays, in 1 MiB with the keys.


def to_calls(model: Model, inputs: dict[str, Array]) -> list[Any]:
    """If the model batches, each row is a call, and so joins the batches of other clients."""
    if model.max_batch is None:
        return [_value(inputs)]
    rows, *others = {len(array) if array.ndim else 0 for array in inputs.values()}
    if others or not 1 <= rows <= model.max_batch:
        raise Refusal(
            "this model batches, so all inputs need a first axis of the same length, "
            f"from 1 to {model.max_batch}"
        )
    return [_value({name: a[row, ...] for name, a in inputs.items()}) for row in range(rows)]


def to_outputs(model: Model, results: list[Any], wanted: list[str]) -> dict[str, Array]:
    stated = model.signature.outputs
    rows = [_named(r, stated[0].name if len(stated) == 1 else "output") for r in results]
    outputs = {}
    for name in wanted or dict.fromkeys(name for row in rows for name in row):
        parts = [row[name] for row in rows if name in row]
        if not parts:
            raise Refusal(f'there is no output "{name}", only {list(rows[0])}')
        if len(parts) < len(rows) or len({(part.shape, part.dtype) for part in parts}) > 1:
            raise Refusal(f'output "{name}" differs between rows. Send one row in each request.')
        outputs[name] = parts[0] if model.max_batch is None else np.stack(parts)
    return outputs


def _value(inputs: dict[str, Array]) -> Any:
    parts = {name: a.tolist() if a.dtype == object else a for name, a in inputs.items()}
    texts = [part for name, part in parts.items() if inputs[name].dtype == object]
    if texts and len(Flattened(texts).outline or b"") > _MAX_TEXT_BYTES:
        raise Refusal("a request, or each of its rows, may have 1 MB of text", Status.TOO_LARGE)
    return parts if len(parts) > 1 else parts.popitem()[1]


def _named(result: Any, default: str) -> dict[str, Array]:
    leaves = list(_leaves(result, () if isinstance(result, dict) else (default,)))
    if len(named := dict(leaves)) < len(leaves):
        raise Refusal("two of the model's outputs have the same name", Status.INTERNAL)
    return named


def _leaves(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, Array]]:
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _leaves(part, (*path, key))
    elif (array := _as_array(value)) is not None:
        yield ".".join(map(str, path)), array
    elif value is not None:
        for index, part in enumerate(value):
            yield from _leaves(part, (*path, index))


def _as_array(value: Any) -> Array | None:
    """A list is one tensor if it holds only numbers or only text, in rows of equal length."""
    if value is None or isinstance(value, dict | tuple):
        return None
    if not isinstance(value, list):
        return np.asarray(value, object if isinstance(value, str) else None)
    parts = []
    for part in value:
        if isinstance(part, np.ndarray) or (array := _as_array(part)) is None:
            return None
        parts.append(array)
    if len({(part.shape, part.dtype == object) for part in parts}) > 1:
        return None
    return np.stack(parts) if parts else np.empty(0)
