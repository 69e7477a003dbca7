import random

import pytest

from framelane.viewer.boxes import read_boxes
from framelane.viewer.records import Box

SIZE, XYXY = (200, 100), [20, 20, 100, 80]
NAMED = dict(zip(["x1", "y1", "x2", "y2"], XYXY, strict=True))
MIN_MAX = dict(zip(["xmin", "ymin", "xmax", "ymax"], XYXY, strict=True))


@pytest.mark.parametrize(
    ("tags", "label", "score"),
    [
        ({"boxes": [XYXY]}, "", None),
        ({"boxes": XYXY}, "", None),
        ({"boxes": [[0.1, 0.2, 0.5, 0.8]]}, "", None),
        ({"boxes": [[*XYXY, 0.9]]}, "", 0.9),
        ({"boxes": [[*XYXY, "cat"]]}, "cat", None),
        ({"boxes": [[*XYXY, 0.9, "cat"]]}, "cat", 0.9),
        ({"boxes": [[*XYXY, "cat", 0.9]]}, "cat", 0.9),
        ({"boxes": [[*XYXY, 0.9, 0.0]]}, "0", 0.9),
        ({"boxes": [[*XYXY, 3, 0.9]]}, "3", 0.9),
        ({"boxes": [[*XYXY, 77.0, 0.9, 3.0]]}, "3", 0.9),
        ({"boxes": [[XYXY, "cat", 0.9]]}, "cat", 0.9),
        ({"boxes": [XYXY], "labels": ["cat"], "scores": [0.9]}, "cat", 0.9),
        ({"boxes": [XYXY], "labels": [], "scores": "high"}, "", None),
        ({"boxes": [NAMED | {"label": "cat"}]}, "cat", None),
        ({"boxes": [{"box": NAMED, "name": "cat", "class": 3, "confidence": 0.9}]}, "cat", 0.9),
        ({"boxes": [{"box": MIN_MAX, "label": "cat", "score": 0.9}]}, "cat", 0.9),
        ({"boxes": [{"bbox": XYXY}]}, "", None),
        ({"boxes": [{"bbox": [20, 20, 80, 60], "category_id": 3}]}, "3", None),
        ({"boxes": {"x": 20, "y": 20, "w": 80, "h": 60}}, "", None),
    ],
)
def test_every_usual_form_gives_the_same_box(tags, label, score):
    assert read_boxes(tags, SIZE) == ([Box(0.1, 0.2, 0.5, 0.8, label, score)], 0)


def test_anything_else_is_counted_and_spoils_no_other_box():
    rng = random.Random(1)
    keys = [*NAMED, "x", "y", "w", "h", "box", "bbox", "category_id", "label", "score"]
    scalars = [None, True, "x", b"x", -5, 0.5, 50, 2**63, 1e308, float("nan"), float("inf")]

    def junk(depth):
        kind = rng.randrange(3) if depth else 0
        items = [junk(depth - 1) for _ in range(rng.randrange(9) if kind else 0)]
        return [rng.choice(scalars), items, {rng.choice(keys): item for item in items}][kind]

    for _ in range(1000):
        boxes, bad = read_boxes({"boxes": [XYXY, junk(2)], "labels": junk(1)}, SIZE)
        assert (boxes[0].x2, len(boxes) + bad) == (0.5, 2)
        assert all(0 <= box.x1 < box.x2 <= 1 and 0 <= box.y1 < box.y2 <= 1 for box in boxes)
    assert read_boxes({"boxes": [XYXY] * 1000}, SIZE)[1] == 700
