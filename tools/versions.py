"""Runs the tests on each PyTorch release that we support. Arguments that it does not know go to pytest.

    python -m tools.versions
    python -m tools.versions --torch 2.11 tests/backends/triton
    python -m tools.versions --torch 2.11 --short

Any release but the installed one gets an environment of its own, `.venv-torch2.11` and so on. That takes several GB
unless pip is set up to find PyTorch's CPU builds.
"""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path

from tools import environments

# Each release with the Triton that its GPU builds bring.
RELEASES = {
    "2.11": ["torch==2.11.0", "triton==3.6.0"],
    "2.13": ["torch==2.13.0", "triton==3.7.1"],
    "2.14": ["torch==2.14.1", "triton==3.8.0"],
    "2.16": ["torch==2.16.0", "triton==3.9.0"],
}
_IN_PARALLEL = ["-q", "-n", "auto", "--maxprocesses", "8"]
_STEP = "tests/test_models.py::test_training_matches_eager"
# A transformer's and a CNN's training step: on the CPU beside eager, and then planned and built at a GPU's sizes.
_SHORT_CHECK = [
    ("pytest", [*_IN_PARALLEL, f"{_STEP}[cpu-Llama]", f"{_STEP}[cpu-ResNet]"]),
    ("tools.build_cuda", ["--plans", "--only", "llama_amp_train", "resnet50_amp_train"]),
]
# PyTorch requires setuptools, and would be content with the old one that a new environment starts with.
_ALWAYS = ["setuptools>=70.1"]


def python_for(release: str) -> Path:
    if importlib.metadata.version("torch").startswith(f"{release}."):
        return Path(sys.executable)
    wanted = [name for name in RELEASES[release] if sys.platform == "linux" or not name.startswith("triton")]
    return environments.overlay(f"torch{release}", wanted + _ALWAYS)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--torch", action="append", choices=RELEASES, help="only this release; may be repeated")
    parser.add_argument("--short", action="store_true", help="in place of the tests, the two training steps of CI")
    arguments, for_pytest = parser.parse_known_args(argv)
    commands = _SHORT_CHECK if arguments.short else [("pytest", for_pytest or _IN_PARALLEL)]
    statuses = {}
    for release in arguments.torch or RELEASES:
        print(f"PyTorch {release}", flush=True)
        python = python_for(release)
        statuses[release] = max(environments.run_module(python, module, words) for module, words in commands)
    for release, status in statuses.items():
        print(f"PyTorch {release}: {'FAILED' if status else 'passed'}")
    return int(any(statuses.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
