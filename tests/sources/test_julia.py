import numpy as np
import pytest
from support.arrays import to_host

import framelane as fl
from framelane.sources.julia import render_julia


def rendered(shape, seconds, device="cpu"):
    """The picture as a reader gets it."""
    with fl.Writer("julia", device=device) as writer, fl.Reader("julia") as reader:
        with writer.loan(shape, "uint8") as draft:
            render_julia(draft.array, seconds)
        assert writer.stats().bytes_copied == 0
        return reader.read(30).copy()


def share_that_differs(one, other):
    """Rounding decides the fate of points at the set's edge, so two renderers never quite agree."""
    return (np.abs(one.astype(int) - other).max(axis=2) > 8).mean()


def test_the_picture_has_detail_and_moves(device):
    first, again, later = (rendered((90, 160, 3), seconds, device) for seconds in (1, 1, 1.5))
    assert len(np.unique(first.reshape(-1, 3), axis=0)) > 200
    assert np.array_equal(first, again)
    assert share_that_differs(first, later) > 0.02


def test_rgba_is_rgb_and_opaque(device):
    rgba = rendered((45, 81, 4), 3, device)
    assert np.array_equal(rgba[..., :3], rendered((45, 81, 3), 3, device))
    assert (rgba[..., 3] == 255).all()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 40000, 4), (999, 2, 3), (301, 403, 3)])
def test_every_byte_is_written_and_none_beside(device, shape):
    size, margin = int(np.prod(shape)), 64
    pictures = []
    for background in (0x00, 0xA5):
        with fl.Memory.create(size + 2 * margin, device=device) as memory:
            whole = memory.array((size + 2 * margin,), "uint8")
            if device == "cpu":
                whole[...] = background
            else:
                pytest.importorskip("cupy").from_dlpack(whole).fill(background)
            render_julia(memory.array(shape, "uint8", offset=margin), 2)
            before, picture, after = np.split(to_host(whole).copy(), [margin, margin + size])
        assert (before == background).all()
        assert (after == background).all()
        pictures.append(picture)
    assert np.array_equal(*pictures)


def test_an_array_with_strides_is_filled_in_place():
    canvas = np.zeros((40, 100, 4), np.uint8)
    render_julia(canvas[:, 20:80, :3], 1)
    assert np.array_equal(canvas[:, 20:80, :3], rendered((40, 60, 3), 1))
    assert not canvas[:, :20].any()


def test_an_empty_picture_is_published(device):
    assert rendered((0, 16, 3), 0, device).shape == (0, 16, 3)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((8, 8), "uint8"), ((8, 8, 2), "uint8"), ((8, 8, 3), "float32")]
)
def test_other_shapes_and_types_are_refused(shape, dtype):
    with pytest.raises(ValueError, match="uint8 array of shape"):
        render_julia(np.zeros(shape, dtype), 0)


def test_a_published_frame_is_refused(device):
    with fl.Writer("julia", device=device) as writer, fl.Reader("julia") as reader:
        writer.write(np.zeros((8, 8, 3), np.uint8))
        with pytest.raises(ValueError, match="read-only"):
            render_julia(reader.read(30).array, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1080, 1920, 4), (271, 483, 3)])
def test_the_kernel_draws_what_numpy_draws(shape):
    assert share_that_differs(rendered(shape, 4, "cuda"), rendered(shape, 4)) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_the_kernel_is_only_queued_and_the_frame_waits_for_it(on_side_stream):
    import cupy
    from support.gpu import occupy

    shape = (90, 160, 3)
    expected = rendered(shape, 7, "cuda")
    stream = cupy.cuda.Stream(non_blocking=True) if on_side_stream else cupy.cuda.Stream.null
    with fl.Writer("busy", device="cuda") as writer, fl.Reader("busy") as reader:
        with writer.loan(shape, "uint8") as draft:
            occupy(stream, 1000)
            render_julia(draft.array, 7, stream=stream if on_side_stream else None)
        assert not stream.done
        assert np.array_equal(reader.read(30).copy(), expected)
