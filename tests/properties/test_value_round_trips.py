"""Any nested value arrives as it was written."""

from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from properties.seeded import seeded
from support.arrays import assert_holds, assert_value

import framelane as fl

KEYS = st.sampled_from(["", "a", "a/a", "0", 0, "array"]) | st.text(max_size=4) | st.integers(-9, 9)
ARRAYS = hnp.arrays(
    st.sampled_from(["bool", "uint8", "int64", "float16", "complex64"]),
    hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
)
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text()
LEAVES = st.one_of(ARRAYS, ARRAYS.map(lambda a: a.T), SCALARS | st.complex_numbers())


def containers(items):
    lists = st.lists(items, max_size=4)
    return lists | lists.map(tuple) | st.dictionaries(KEYS, items, max_size=4)


def test_any_value_arrives_whole_and_can_be_forwarded(device):
    with fl.Writer("cam", device=device) as writer, fl.Reader("cam") as reader:

        @seeded(150)
        @given(containers(st.recursive(LEAVES, containers, max_leaves=8)), st.none() | st.text())
        def check(value, meta):
            writer.write(value, meta=meta)
            with reader.read(5) as frame:
                assert_value(frame.value, value)
                writer.write(frame)
            with reader.read(5) as forwarded:
                assert_holds(forwarded, value)
                assert forwarded.meta == meta

        check()
