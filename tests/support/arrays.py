"""Making and checking frames in the same way on every device."""

import ctypes

import numpy as np

import framelane as fl


def pattern(seed, shape=(48, 64, 3), dtype="uint8"):
    """Random bytes that the other process can make again from `seed`."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.random.default_rng(seed).integers(0, 256, size, np.uint8)
    return (raw & 1 if np.dtype(dtype) == bool else raw).view(dtype).reshape(shape)


def to_host(array):
    """The content of `frame.array` or `frame["name"]`, as NumPy."""
    return array.copy() if isinstance(array, fl.View) else array


def fill(array, values):
    """Store `values` in `draft.array` or `draft["name"]`. On a GPU this is queued."""
    if isinstance(array, fl.View):
        import cupy

        cupy.from_dlpack(array)[...] = cupy.asarray(values)
    else:
        array[...] = values


def overwrite(array):
    """As a library does that ignores the read-only flag."""
    ctypes.memset(array.ctypes.data, 255, array.nbytes)


def values_in(array):
    """The distinct values in an array or a frame."""
    return np.unique(array.copy()).tolist()


def assert_same(array, expected):
    """Equal bit for bit, which also covers NaN."""
    array = to_host(array)
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    assert array.tobytes() == expected.tobytes()


def assert_value(value, expected):
    """The same containers, keys, order, scalars and arrays."""
    if isinstance(expected, np.ndarray | np.generic):
        assert_same(value, expected)
        return
    assert type(value) is type(expected)
    if isinstance(expected, dict):
        assert list(value) == list(expected)
        assert_value(list(value.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(value, expected, strict=True):
            assert_value(*pair)
    else:
        assert repr(value) == repr(expected)


def assert_holds(frame, data):
    assert_value(frame.copy(), data)


def nested_value(seed=0):
    """It has every kind of container, key and leaf."""
    return {
        "obs": {"rgb": pattern(seed, (8, 8, 3)), "joints": [pattern(seed, (2,), "int16"), ()]},
        "reward": seed + 0.5,
        7: (np.zeros((0, 3)), [True, None, -seed, "größe", 1 + 2j], {}),
    }
