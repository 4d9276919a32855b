"""Minutes on a card are few, so its benchmark must not fail there for a reason that a CPU could have shown."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_shapes import GPU_SHAPES

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def test_a_rehearsal_writes_a_result_for_every_shape(real_data, tmp_path):
    shapes = [
        name for name in GPU_SHAPES if name not in ("7b-lora", "dense-twin")
    ]  # Those run as `paper` does.
    out = tmp_path / "results.jsonl"
    command = [sys.executable, "-m", "benchmarks.gpu", *shapes, "--rehearse", "--updates", "2", "--out", out]
    subprocess.run(command, cwd=ROOT, check=True)
    results = [json.loads(line) for line in out.read_text().splitlines()]
    assert [result.get("error") for result in results] == [None] * 5
    assert [result["shape"] for result in results] == ["paper", *shapes]
    assert all(result["tokens a second"] > 0 for result in results)


def test_a_hybrids_decode_step_moves_little_more_than_it_must():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "benchmarks.hybrids", "--only", "traffic"]
    table = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    ratios = [float(row.split("|")[-2]) for row in table.strip().splitlines()[2:]]
    assert len(ratios) == 3
    assert all(1 < ratio < 1.5 for ratio in ratios)
