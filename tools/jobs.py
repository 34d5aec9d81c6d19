"""Runs the tests of whole jobs, which take minutes: torchrun, four ranks, and recipes that need further libraries.

Its arguments go to pytest.
"""

import sys

from tools import environments
from tools.architectures.libraries import REQUIREMENTS

# As there, with no dependencies. But torchvision is left out: beside a CPU build of PyTorch it breaks transformers.
_NEEDED = ["peft==0.22.0", *(line for line in REQUIREMENTS if not line.startswith(("timm", "torchvision")))]

if __name__ == "__main__":
    python = environments.overlay("recipes", ["--no-deps", *_NEEDED])
    tests = ["tests/collectives", "tests/test_recipes.py"]
    sys.exit(environments.run_module(python, "pytest", ["-q", "-m", "job", *tests, *sys.argv[1:]]))
