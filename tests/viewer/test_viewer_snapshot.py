import numpy as np
from PIL import Image
from support.arrays import pattern
from support.commands import refusal, run, run_here
from viewers import flat

import framelane as fl
from framelane.viewer.contents import sketch

SNAPSHOT = "view", "cam", "--snapshot"


def test_a_png_has_the_exact_pixels_of_every_picture(tmp_path, device):
    colour, grey, path = pattern(1, (33, 47, 3)), pattern(2, (20, 11)), tmp_path / "a é.png"
    with fl.Writer("cam", device=device) as writer:
        arrays = {"colour": colour[..., ::-1], "scores": np.zeros(5), "grey": grey}
        writer.write(arrays, meta={"pix_fmt": "bgr24"})
        assert run_here(*SNAPSHOT, path) == 0
    saved = np.asarray(Image.open(path))
    assert saved.shape == (33, 58, 3)
    np.testing.assert_array_equal(saved[:, :47], colour)
    np.testing.assert_array_equal(saved[:20, 47:, 1], grey)


def test_the_pictures_and_scalars_of_a_nested_value_are_shown(tmp_path, device):
    colour, path = pattern(1, (33, 47, 3)), tmp_path / "nested.png"
    with fl.Writer("cam", device=device) as writer, fl.Reader("cam") as reader:
        writer.write(({"rgb": colour, "reward": 0.5}, "done"), meta={"step": 3})
        assert run_here(*SNAPSHOT, path) == 0
        note = sketch("cam", reader.read(5), (64, 64), {}).note
    np.testing.assert_array_equal(np.asarray(Image.open(path)), colour)
    assert [(array.name, array.size) for array in note.arrays] == [("0/rgb", (47, 33))]
    assert note.meta == [("0/reward", "0.5"), ("1", "done"), ("step", "3")]


def test_a_file_is_replaced_only_when_asked_and_only_by_a_whole_image(tmp_path, capsys):
    path = tmp_path / "old.JPG"
    path.write_text("precious")
    assert "--overwrite" in refusal(capsys, *SNAPSHOT, path)
    with fl.Writer("cam") as writer:
        assert "no frame came" in refusal(capsys, *SNAPSHOT, path, "--overwrite", "--timeout", 1)
        writer.write(np.zeros((100, 6), np.float32))
        assert "only float32 of shape (100, 6)" in refusal(capsys, *SNAPSHOT, path, "--overwrite")
        writer.write({})
        assert "only its meta" in refusal(capsys, *SNAPSHOT, path, "--overwrite")
        writer.write(flat((1, 2, 3), 1, 70_000))
        assert "Use .png" in refusal(capsys, *SNAPSHOT, path, "--overwrite")
        writer.write(pattern(1, (1081, 1921, 3)))
        # Enough for the reader's page of shared memory, but not for the image.
        result = run(*SNAPSHOT, path, "--overwrite", wrapper=["prlimit", "--fsize=100000"])
        assert (result.returncode, "File too large" in result.stderr) == (1, True)
        assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "precious")
        writer.write(flat((200, 30, 30), 33, 47))
        assert run_here(*SNAPSHOT, path, "--overwrite") == 0
    image = Image.open(path)
    assert (image.format, image.size) == ("JPEG", (47, 33))
    np.testing.assert_allclose(image.getpixel((20, 20)), (200, 30, 30), atol=4)


def test_a_missing_lane_or_folder_is_named(tmp_path, capsys):
    assert 'lane "cam" within 0.1 s' in refusal(
        capsys, *SNAPSHOT, tmp_path / "out.png", "--timeout", "0.1"
    )
    assert "No such file" in refusal(capsys, *SNAPSHOT, tmp_path / "gone" / "out.png")
    assert list(tmp_path.iterdir()) == []


def test_the_luma_plane_of_nv12_is_shown_as_grey(tmp_path):
    y = pattern(1, (24, 32))
    with fl.Writer("cam") as writer:
        writer.write({"y": y, "uv": pattern(2, (12, 16, 2))}, meta={"pix_fmt": "nv12"})
        assert run_here(*SNAPSHOT, tmp_path / "a.png") == 0
    np.testing.assert_array_equal(np.asarray(Image.open(tmp_path / "a.png"))[:, :32, 0], y)


def test_an_array_of_many_boxes_has_its_first_drawn_and_the_rest_counted():
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        writer.write({"image": pattern(1, (24, 32)), "boxes": np.tile([2, 2, 9, 9], (900, 1))})
        image = sketch("cam", reader.read(), (32, 24), {}).note.arrays[0]
    assert (len(image.boxes), image.bad_boxes) == (300, 600)
