"""Two cameras feed a pool of detectors, and one process collects what they find."""

from multiprocessing import Process

import numpy as np

import framelane as fl

CAMERAS, DETECTORS = ("door", "yard"), 3


def run_camera(name: str) -> None:
    with fl.Writer(name) as writer:
        writer.wait_for_readers(DETECTORS, timeout=30)
        for number in range(30):
            writer.write(np.full((480, 640, 3), number, "uint8"))


def run_detector(name: str) -> None:
    readers = [fl.Reader(camera, share="detect") for camera in CAMERAS]
    with fl.Writer("results", connect=True, name=name) as results:
        while readers:
            reader = fl.wait(readers)[0]
            try:
                with reader.read() as frame:  # If this process dies here, another gets the frame.
                    boxes = frame.array[:2, :4, 0].astype("float32")
                    results.write({"camera": frame.lane, "seq": frame.seq, "boxes": boxes})
            except fl.EndOfStream:
                readers.remove(reader)


if __name__ == "__main__":
    for name in CAMERAS:
        Process(target=run_camera, args=(name,)).start()
    for number in range(DETECTORS):
        Process(target=run_detector, args=(f"detector {number}",)).start()
    for result in fl.Reader("results", collect=DETECTORS):
        print(f"{result['camera']} {result['seq']}: {result['boxes'].shape}, by {result.writer}")
