"""Runs the GPU tests, the conformance suite, and the benchmark beside eager and Inductor, inside a time limit.

It needs no network and no install: only a Python with PyTorch, Triton and pytest (and transformers, for the models).
A smoke test gives a first verdict, then three training steps are timed, and then the rest runs. Each result is saved as
it arrives. The next run goes on from there, unless the source has changed.
"""

import argparse
import hashlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

from tools import journal

ROOT = Path(__file__).resolve().parent.parent
REPORT_SECONDS = 20
CORES = min(os.cpu_count() or 1, 16)
CONTENDERS = ["eager", "inductor", "refcompiler", "inductor-graphs", "refcompiler-graphs"]
_NOTHING_TO_RUN = 5  # pytest's exit status


class Stage(NamedTuple):
    share: float  # the most of a run's time that it takes while later stages wait
    tests: tuple[str, ...] = ()
    suite: str = ""
    words: tuple[str, ...] = ()
    most_workers: int = CORES  # for tests; each takes seconds to import PyTorch and to open the GPU
    conformance: tuple[str, ...] = ()  # suites, which are judged by float64 on the CPU


_BACK_END = "tests/backends/triton", "tests/runtime/test_graph_trees.py", "tests/lower/test_user_kernels.py"
SMOKE = "smoke"
STAGES = {
    SMOKE: Stage(0.15, tests=("tests/test_smoke.py",), most_workers=4),
    "steps": Stage(0.6, suite="gpu", words=("resnet50_amp", "bert_amp", "llama_amp")),
    "back-end": Stage(0.2, tests=_BACK_END),
    "attention": Stage(0.4, suite="gpu", words=("flex_", "written_", "linear_")),
    "wide": Stage(0.5, suite="gpu", words=("wide_",)),
    "loops": Stage(0.5, suite="gpu", words=("loop_",)),
    "tests": Stage(0.4, tests=("tests",)),
    "conformance": Stage(0.4, conformance=("opinfo", "autocast", "gradients"), most_workers=8),
    "schedules": Stage(0.5, suite="gpu", words=("norm_bf16", "sums_bf16", "entropy_bf16", "cumsum", "adamw")),
    "whisper": Stage(0.4, suite="gpu", words=("whisper_amp",)),
    "programs": Stage(1.0, suite="programs"),
    "models": Stage(1.0, suite="models", words=("distilbert", "minilm", "gpt2", "vit", "resnet50", "whisper")),
}


def link_checkout(folder: Path) -> None:
    """Gives the checkout the shape that it has once installed."""
    (folder / "refcompiler").mkdir()
    for path in [*(ROOT / "refcompiler").iterdir(), ROOT / "ir", ROOT / "backends"]:
        (folder / "refcompiler" / path.name).symlink_to(path)
    for name in ("tests", "benchmarks", "tools", "examples", "docs", "README.md", "pyproject.toml"):
        (folder / name).symlink_to(ROOT / name)


def results_folder(out: Path, device: str) -> Path:
    """One for each state of the source, so that no result outlives the code that gave it."""
    digest = hashlib.sha256(torch.__version__.encode())
    for top in ("refcompiler", "ir", "backends", "tests", "benchmarks"):
        for path in sorted((ROOT / top).rglob("*.py")):
            digest.update(path.read_bytes())
    return out / f"{device}-{digest.hexdigest()[:12]}"


def run(folder: Path, seconds: float, *arguments: object, quiet: bool = False) -> int | None:
    """The exit status of `python -m`, or None if time ran out."""
    command = [sys.executable, "-m", *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1"}
    # A GPU machine's image has many plug-ins for pytest, which would each be imported by every worker.
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONUNBUFFERED": "1"}
    output = subprocess.DEVNULL if quiet else None
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=output, start_new_session=True) as process:
        try:
            return process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def run_stage(stage: Stage, folder: Path, seconds: float, device: str, results: Path) -> int | None:
    if stage.tests:
        count = min(CORES, stage.most_workers)
        workers = ["-p", "xdist", "-n", count] if importlib.util.find_spec("xdist") else []
        saving = ["-p", "tools.journal", f"--journal={results / 'tests.jsonl'}"]
        status = run(folder, seconds, "pytest", "-q", "--tb=short", "-m", "hardware", *saving, *workers, *stage.tests)
        return 0 if status == _NOTHING_TO_RUN else status
    if stage.conformance:
        settings = ["--device", device, "--reference", "cpu64", "--suite", *stage.conformance]
        settings += ["--jobs", min(CORES, stage.most_workers), "--json", results / "conformance.json", "--resume"]
        return run(folder, seconds, "refcompiler", "conformance", *settings)
    settings = ["--suite", stage.suite, *(f"-k{word}" for word in stage.words), "--contenders", *CONTENDERS]
    settings += ["--device", device, "--random-weights", "--budget", 0.25, "--freezing", "--dropout"]
    # A model's compile has many kernels to share among threads, and its step takes much of the GPU's memory.
    settings += ["--jobs", max(CORES // (2 if stage.suite == "programs" else 5), 2)]
    settings += ["--caches", results.with_name("caches"), "--json", results / "benchmark.json", "--resume"]
    return run(folder, seconds, "benchmarks", *settings, quiet=True)


def report_tests(results: Path) -> bool:
    """Whether none has failed, in this run or in one that it continues."""
    entries = journal.read(results / "tests.jsonl").values()
    for entry in entries:
        if entry["outcome"] == "failed":
            print(f"\nFAILED {entry['test']}\n{entry['text']}")
    counts = Counter(entry["outcome"] for entry in entries)
    print(f"\nTests: {counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped.", flush=True)
    return not counts["failed"]


def smoke_verdict(results: Path, status: int | None) -> tuple[bool, str]:
    """Tests that all skipped, as they do where Triton cannot build for the GPU, have shown nothing."""
    entries = journal.read(results / "tests.jsonl").values()
    counts = Counter(entry["outcome"] for entry in entries if entry["test"].startswith(STAGES[SMOKE].tests))
    if counts["failed"] or status:
        return False, "FAILED"
    if status is None:
        return True, f"out of time after {counts['passed']} tests had passed"
    if not counts["passed"]:
        return False, "FAILED: no test could run; `refcompiler doctor` says why"
    return True, "passed: kernels launch, graphs replay, and a small training step matches eager"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu", description=__doc__)
    parser.add_argument("--device", help="cuda or xpu; the default is the one that is there")
    parser.add_argument("--seconds", type=float, default=570, help="the time limit (default: 570)")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu", help="where results and caches go")
    has_models = importlib.util.find_spec("transformers")
    stages = [name for name in STAGES if has_models or name not in ("steps", "whisper", "models")]
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages, help="what to run (default: all)")
    arguments = parser.parse_args()
    found = torch.accelerator.current_accelerator(check_available=True)
    if (device := arguments.device or (found and found.type)) is None:
        parser.error("PyTorch finds no GPU here; `refcompiler doctor` says why")
    deadline = time.monotonic() + arguments.seconds - REPORT_SECONDS
    (results := results_folder(arguments.out.absolute(), device)).mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as temporary:
        link_checkout(folder := Path(temporary))
        waiting = [name for name in arguments.stages if not (results / f"{name}.done").exists()]
        failed = False
        while waiting and (left := deadline - time.monotonic()) > 0:
            name = waiting.pop(0)
            seconds = min(left, STAGES[name].share * arguments.seconds) if waiting else left
            print(f"\n== {name}, for up to {seconds:.0f} s", flush=True)
            status = run_stage(STAGES[name], folder, seconds, device, results)
            if name == SMOKE:
                is_well, verdict = smoke_verdict(results, status)
                print(f"Smoke test {verdict}.", flush=True)
                status = status if is_well else 1
            failed |= bool(status)
            if status is None:
                waiting.append(name)
            elif not status:
                (results / f"{name}.done").touch()
        if (benchmark := results / "benchmark.json").exists():
            failed |= run(folder, REPORT_SECONDS, "benchmarks", "--load", benchmark) != 0
        if (conformance := results / "conformance.json").exists():
            table = ["--table", results / "conformance.md"]
            failed |= run(folder, REPORT_SECONDS, "refcompiler", "conformance", "--load", conformance, *table) != 0
    failed |= not report_tests(results)
    print(f"Results are in {results}." + f" Run it again to finish: {', '.join(waiting)}." * bool(waiting))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
