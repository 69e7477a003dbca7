"""Reads a detector's boxes, in the forms that docs/monitoring.md lists."""

import math
from typing import Any, TypeGuard

from framelane.viewer.records import Box

BOX_KEYS = ("boxes", "labels", "scores")
MOST_BOXES = 300
_LABEL_CHARACTERS = 40
_LABEL_KEYS = ("label", "name", "class_name", "class", "class_id", "category_id")
_SCORE_KEYS = ("score", "confidence", "conf")


def read_boxes(tags: dict[Any, Any], size: tuple[int, int]) -> tuple[list[Box], int]:
    """The boxes for a picture of `size`, and how many were bad or beyond the limit."""
    entries = tags.get("boxes")
    if not isinstance(entries, list):
        entries = [] if entries is None else [entries]
    elif entries and _is_number(entries[0]):  # One row by itself.
        entries = [entries]
    boxes = []
    for index, entry in enumerate(entries[:MOST_BOXES]):
        corners, label, score = _from_dict(entry) if isinstance(entry, dict) else _from_row(entry)
        if len(corners) != 4 or not all(map(_is_number, corners)):
            continue
        label = _nth(tags.get("labels"), index) if label is None else label
        score = _nth(tags.get("scores"), index) if score is None else score
        is_relative = all(0 <= corner <= 1 for corner in corners)
        sides = (1, 1) if is_relative else size
        x1, y1, x2, y2 = (min(max(c / sides[i % 2], 0), 1) for i, c in enumerate(corners))
        if x1 < x2 and y1 < y2:
            boxes.append(Box(x1, y1, x2, y2, _text(label), score if _is_number(score) else None))
    return boxes, len(entries) - len(boxes)


def _from_row(row: Any) -> tuple[list[Any], Any, Any]:
    """Its corners, label and score."""
    match row:
        case [[x1, y1, x2, y2], *rest] | [x1, y1, x2, y2, *rest]:
            corners = [x1, y1, x2, y2]
        case _:
            return [], None, None
    match rest:
        case [float(score)] if 0 <= score <= 1:
            return corners, None, score
        case [label]:
            return corners, label, None
        case [str(label), score] | [int(label), float(score)] | [*_, score, label]:
            return corners, label, score
    return corners, None, None


def _from_dict(entry: dict[Any, Any]) -> tuple[list[Any], Any, Any]:
    is_sized = "category_id" in entry and "bbox" in entry  # COCO's are x, y, width and height.
    match _first(entry, ("box", "bbox", "xyxy")) or entry:
        case (
            [a, b, c, d]
            | {"x1": a, "y1": b, "x2": c, "y2": d}
            | {"xmin": a, "ymin": b, "xmax": c, "ymax": d}
        ):
            corners = [a, b, c, d]
        case {"x": a, "y": b, "w": c, "h": d} | {"x": a, "y": b, "width": c, "height": d}:
            corners, is_sized = [a, b, c, d], True
        case _:
            return [], None, None
    if is_sized and all(map(_is_number, corners)):
        corners = [a, b, a + c, b + d]
    return corners, _first(entry, _LABEL_KEYS), _first(entry, _SCORE_KEYS)


def _first(entry: dict[Any, Any], keys: tuple[str, ...]) -> Any:
    return next((entry[key] for key in keys if key in entry), None)


def _nth(values: Any, index: int) -> Any:
    return values[index] if isinstance(values, list) and index < len(values) else None


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


def _text(label: Any) -> str:
    if isinstance(label, str):
        return " ".join(label[:_LABEL_CHARACTERS].split())
    return f"{label:.10g}" if _is_number(label) else ""
