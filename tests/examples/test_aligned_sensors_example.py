import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "aligned_sensors.py"


def test_every_colour_frame_is_aligned_or_counted():
    result = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    *aligned, summary = result.stdout.splitlines()
    assert aligned
    assert summary == f"{30 - len(aligned)} skipped"
