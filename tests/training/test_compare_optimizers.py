"""tools/compare_optimizers.py, at a size that shows only that it works."""

import subprocess
import sys

import pytest
from PIL import Image
from training.helpers import ROOT


@pytest.mark.slow
def test_the_comparison_runs_and_continues_from_its_finished_runs(tmp_path):
    def compare():
        command = [sys.executable, ROOT / "tools/compare_optimizers.py", "--work-dir", tmp_path]
        command += ["--optimizers", "CAMEWrapper", "--steps", "16", "--seeds", "1", "--workers", "1"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=500)
        assert result.returncode == 0, result.stderr
        return (tmp_path / "results.md").read_text(encoding="utf-8")

    report = compare()
    for row in (
        "| CAMEWrapper |",
        "| bf16, rounded to nearest |",
        "| 16x batch (1 updates), linear scaling |",
    ):
        assert row in report
    assert len([Image.open(path) for path in tmp_path.glob("*.png")]) == 4

    lost, *kept = tmp_path.glob("runs/*.json")
    assert len(kept) >= 3 + 2 + 6 - 1  # the grid, bf16 and the larger batches
    times = [path.stat().st_mtime_ns for path in kept]
    lost.unlink()
    assert compare() == report
    assert [path.stat().st_mtime_ns for path in kept] == times
