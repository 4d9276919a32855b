import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import reroll.kernels

# The most shared memory that one block may have, in KiB, from the CUDA programming guide.
LIMITS = {75: 64, 80: 163, 89: 99, 90: 227}


@pytest.mark.slow
@pytest.mark.parametrize("capability", LIMITS)
def test_every_kernel_builds_within_the_cards_shared_memory(request, capability):
    pytest.importorskip("triton")
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.build", str(capability)],
        cwd=request.config.rootpath, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    sources = [path.read_text() for path in Path(reroll.kernels.__file__).parent.glob("triton/*.py")]
    # A kernel asks which program it is, and returns nothing. Any other function is a helper.
    functions = [part for source in sources for part in source.split("\n@triton.jit")[1:]]
    kernels = {
        re.search(r"def (\w+)", part)[1]
        for part in functions
        if re.search(r"-> None:.*?(program_id|_tile\()", part.split("\n\n\n")[0], re.DOTALL)
    }
    assert len(kernels) >= 11
    if capability < 80:
        kernels = {"_attend", "_join_splits", "_bisect_cutoff", "_convolve", "_delta_step"}
    for model, sizes in json.loads(done.stdout).items():
        assert set(sizes) == kernels, model
        assert 0 < max(sizes.values()) <= LIMITS[capability] * 1024, (model, sizes)
