import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
from support.clips import make_clip

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "classify_cameras.py"


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
@pytest.mark.timeout(600)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_frame_of_every_camera_is_classified(device, tmp_path, monkeypatch):
    """It downloads the model, once."""
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    clips = [make_clip(tmp_path / name) for name in ("door.mp4", "yard.mp4")]
    command = [sys.executable, EXAMPLE, *clips]
    result = subprocess.run(command, capture_output=True, text=True, timeout=590)
    assert result.returncode == 0, result.stderr
    assert f"20 frames on {device}." in result.stdout
