"""Frames as a layout and plain bytes, whatever their types: for what stores or forwards them."""

import numpy as np

from framelane import _native
from framelane.lane.contents import Contents
from framelane.lane.draft import Draft
from framelane.lane.writer import Writer
from framelane.memory.layout import Layout

_BYTE = np.dtype(np.uint8)


def raw_arrays(contents: Contents) -> list[memoryview]:
    """One view for each array that is not empty. The padding between them is left out."""
    lease, layout, writable = contents._held(), contents._layout, contents._writable
    return [
        _native.numpy_view(lease, lease.address + offset, _BYTE, (size,), (), writable).data
        for spec, offset in zip(layout.specs, layout.offsets, strict=True)
        if (size := spec.nbytes)
    ]


def loan_like(layout: Layout, writer: Writer) -> Draft:
    """The caller may keep `raw_arrays` of it, but must not write to them after publishing."""
    if layout.is_dict:
        named = {name or "": (shape, dtype) for name, dtype, shape in layout.specs}
        return writer.loan(named, protect=False)
    return writer.loan(layout.specs[0].shape, layout.specs[0].dtype, protect=False)
