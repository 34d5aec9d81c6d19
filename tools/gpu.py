"""Runs the GPU tests, then the benchmark beside eager and Inductor, with and without graphs, inside a time limit.

It needs no network and no install: only a Python with PyTorch, Triton and pytest (and transformers, for the models).
The benchmark saves each workload as it goes, so whatever fits in the time is reported.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
TESTS_SHARE = 0.4
REPORT_SECONDS = 20
JOBS = min(os.cpu_count() or 1, 16)
CONTENDERS = ["eager", "inductor", "refcompiler", "inductor-graphs", "refcompiler-graphs"]
SUITES = {"programs": [], "models": ["distilbert", "minilm", "gpt2", "vit", "resnet50", "whisper"]}


def link_checkout(folder: Path) -> None:
    """Gives the checkout the shape that it has once installed."""
    (folder / "refcompiler").mkdir()
    for path in [*(ROOT / "refcompiler").iterdir(), ROOT / "ir", ROOT / "backends"]:
        (folder / "refcompiler" / path.name).symlink_to(path)
    for name in ("tests", "benchmarks", "tools", "pyproject.toml"):
        (folder / name).symlink_to(ROOT / name)


def run(folder: Path, seconds: float, *arguments: object, quiet: bool = False) -> int | None:
    """The exit status of `python -m`, or None if time ran out."""
    command = [sys.executable, "-m", *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1"}
    output = subprocess.DEVNULL if quiet else None
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=output, start_new_session=True) as process:
        try:
            return process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            print(f"Out of time in {arguments[0]}.", file=sys.stderr)
            return None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu", description=__doc__)
    parser.add_argument("--device", help="cuda or xpu; the default is the one that is there")
    parser.add_argument("--seconds", type=float, default=570, help="the time limit (default: 570)")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu", help="where the benchmark's JSON goes")
    stages = ["tests", "programs", *["models"] * bool(importlib.util.find_spec("transformers"))]
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages, help="what to run (default: all)")
    arguments = parser.parse_args()
    found = torch.accelerator.current_accelerator(check_available=True)
    if (device := arguments.device or (found and found.type)) is None:
        parser.error("PyTorch finds no GPU here; `refcompiler doctor` says why")
    deadline, out = time.monotonic() + arguments.seconds - REPORT_SECONDS, arguments.out.absolute()
    out.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as name:
        link_checkout(folder := Path(name))
        workers = ["-n", JOBS] if importlib.util.find_spec("xdist") else []
        failed, files = False, []
        if "tests" in arguments.stages:
            failed = run(folder, arguments.seconds * TESTS_SHARE, "pytest", "-q", "-m", "hardware", *workers) != 0
        settings = ["--device", device, "--random-weights", "--jobs", JOBS, "--budget", 0.25, "--freezing", "--dropout"]
        settings += ["--contenders", *CONTENDERS]
        for suite in filter(arguments.stages.__contains__, SUITES):
            files.append(file := out / f"{suite}.json")
            file.unlink(missing_ok=True)
            if (left := deadline - time.monotonic()) > 0:
                chosen = ["--suite", suite, *(f"-k{word}" for word in SUITES[suite])]
                failed |= run(folder, left, "benchmarks", *chosen, *settings, "--json", file, quiet=True) == 1
        if written := [file for file in files if file.exists()]:
            run(folder, REPORT_SECONDS, "benchmarks", "--load", *written)
    return int(failed or bool(files and not written))


if __name__ == "__main__":
    sys.exit(main())
