import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 40
    command = [sys.executable, EXAMPLES / name]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_every_colour_frame_is_aligned_or_counted():
    *aligned, summary = output_of("aligned_sensors.py")
    assert aligned
    assert summary == f"{30 - len(aligned)} skipped"


def test_a_pool_of_detectors_does_each_frame_of_each_camera_once():
    lines = output_of("detector_pool.py")
    frames = sorted(line.partition(":")[0] for line in lines)
    assert frames == sorted(f"{name} {seq}" for name in ("door", "yard") for seq in range(1, 31))
    assert len({line.partition(" by ")[2] for line in lines}) == 3


@pytest.mark.slow
def test_the_learner_gets_every_step_and_its_weights_reach_the_actors(torch):
    rewards = [
        float(re.search(r"reward (\S+),", line)[1]) for line in output_of("actors_and_learner.py")
    ]
    assert len(rewards) == 300
    assert rewards[-1] > -0.01 > rewards[0]
