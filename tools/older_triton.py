"""Runs the Triton tests on the oldest Triton that we support, in an environment that it sets up: `.venv-triton36`.

Arguments go to pytest.
"""

import sys

from tools import environments

REQUIREMENTS = ["triton==3.6.0"]

if __name__ == "__main__":
    python = environments.overlay("triton36", REQUIREMENTS)
    sys.exit(environments.run_module(python, "pytest", sys.argv[1:] or ["-q", "tests/triton"]))
