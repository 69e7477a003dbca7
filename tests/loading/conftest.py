import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def no_earlier_garbage():
    """A forked worker would hang if it freed another test's FFmpeg decoder, which has threads."""
    gc.collect()
