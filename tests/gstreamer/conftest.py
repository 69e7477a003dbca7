import shutil
import subprocess
from pathlib import Path

import pytest
from pipelines import PLAYING, Remote, serve

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def plugin_folder():
    if not all(map(shutil.which, ["cmake", "flock", "gst-launch-1.0", "make", "pkg-config"])):
        pytest.skip("needs GStreamer, CMake, make and pkg-config")
    if subprocess.run(["pkg-config", "--exists", "gstreamer-video-1.0"]).returncode:
        pytest.skip("needs GStreamer's headers")
    # Two test processes may both want it built.
    subprocess.run(["flock", "native/gstreamer", "make", "gstreamer"], cwd=ROOT, check=True)
    return ROOT / "build/gstreamer"


@pytest.fixture
def play(plugin_folder, spawn, monkeypatch):
    """`play(description)` starts a pipeline in a child, which any of GLib's criticals ends."""
    monkeypatch.setenv("GST_PLUGIN_PATH", str(plugin_folder))
    monkeypatch.setenv("G_DEBUG", "fatal-criticals")

    def start(description):
        pipeline = Remote(spawn(serve, description))
        pipeline.set_state(PLAYING)
        return pipeline

    return start
