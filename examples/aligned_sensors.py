"""Colour, depth and an IMU, each from a process of its own, aligned by their timestamps."""

import multiprocessing
import time

import numpy as np

import framelane as fl

SENSORS = {  # Frames a second, shape and type.
    "colour": (15, (480, 640, 3), "uint8"),
    "depth": (30, (480, 640), "uint16"),
    "imu": (200, (6,), "float32"),
}


def run_sensor(name: str, rate: int, shape: tuple[int, ...], dtype: str) -> None:
    with fl.Writer(name) as writer:
        writer.wait_for_readers(timeout=30)
        for _ in range(2 * rate):
            writer.write(np.zeros(shape, dtype))
            time.sleep(1 / rate)


if __name__ == "__main__":
    for name, sensor in SENSORS.items():
        multiprocessing.Process(target=run_sensor, args=(name, *sensor)).start()
    colour, depth, imu = (fl.Reader(name, wait=False) for name in SENSORS)
    aligned = fl.align(colour, depth, tolerance=0.02, between=[imu])
    with colour, depth, imu, aligned:
        for image, distances, motion in aligned:
            apart_ms = abs(distances.timestamp_ns - image.timestamp_ns) / 1e6
            print(f"frame {image.seq}: depth {apart_ms:.1f} ms apart, {len(motion)} IMU samples")
    print(f"{aligned.skipped} skipped")
