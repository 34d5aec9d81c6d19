"""The PyTorch releases that the tests run on. Importing this on any other gives a warning.

That happens before any private name is imported, so that the warning precedes the error if such a name has gone.
"""

import logging
import re

import torch

TESTED = ("2.11", "2.13", "2.14", "2.16")


def is_tested(version: str) -> bool:
    """Any patch release and build of a tested release counts. A nightly or a release candidate does not."""
    found = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", version)
    return found is not None and found[1] in TESTED


if not is_tested(torch.__version__):
    logging.getLogger("refcompiler").warning(
        "refcompiler is tested on PyTorch %s, and this is %s. It relies on private parts of PyTorch, which may have "
        "changed: `refcompiler conformance --quick` checks a sample of results",
        f"{', '.join(TESTED[:-1])} and {TESTED[-1]}",
        torch.__version__,
    )
