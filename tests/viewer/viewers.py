"""`framelane view` as a user runs it, a writer for it to show, and looks at its page."""

import contextlib
import io
import itertools
import time

import numpy as np
from PIL import Image
from support.commands import running
from support.processes import DEADLINE_S, eventually

import framelane as fl

RED, GREEN, BLUE = (200, 30, 30), (30, 200, 30), (30, 30, 200)


@contextlib.contextmanager
def viewing(*arguments):
    """Yields the URL. SIGTERM must then end the viewer cleanly, with no traceback on the way."""
    with running("view", *arguments, text=True) as process:
        yield process.stdout.readline().strip()
        process.terminate()
        errors = process.communicate(timeout=DEADLINE_S)[1]
        assert (process.returncode, errors.splitlines()[1:]) == (0, [])


def tile(page, name):
    return page.locator("article", has=page.get_by_role("heading", name=name, exact=True))


def await_state(page, name, state):
    tile(page, name).and_(page.locator(f"[data-state={state}]")).wait_for()


def on_screen(element):
    return np.asarray(Image.open(io.BytesIO(element.screenshot())).convert("RGB"), int)


def await_colour(canvas, colour):
    def shows_it():
        shot = on_screen(canvas)
        return np.allclose(shot[len(shot) // 2, shot.shape[1] // 2], colour, atol=8)

    eventually(shows_it, DEADLINE_S)


def flat(colour, height=180, width=320):
    return np.full((height, width, len(colour)), colour, np.uint8)


def write_forever(parent, address, colour):
    with fl.Writer(address) as writer:
        for index in itertools.count():
            writer.write(
                flat(colour), meta=None if address.startswith("fmvk:") else {"index": index}
            )
            time.sleep(0.05)
