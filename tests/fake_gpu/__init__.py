"""Programs traced on fake `cuda` and `xpu` tensors, and so under those devices' own autocast and promotion rules.

That needs a change to PyTorch that cannot be undone, so each device type gets a process: see `worker.py`.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks import fake_gpu

HERE = Path(__file__).parent
GPUS = ("cuda", "xpu")


@functools.cache
def _run_worker(gpu):
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        done = subprocess.run(
            [sys.executable, "-P", HERE / "worker.py", gpu, results],
            env={**os.environ, **fake_gpu.environment(gpu), "PYTHONPATH": str(HERE.parents[1])},
            capture_output=True,
            text=True,
        )
        return json.loads(results.read_text()) if done.returncode == 0 else done.stderr


def outcome(gpu, case):
    """What a function of `cases.py` returned. The test fails here if it raised."""
    pytest.importorskip("triton")
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    results = _run_worker(gpu)
    assert isinstance(results, dict), results
    assert "error" not in results[case], results[case]["error"]
    return results[case]
