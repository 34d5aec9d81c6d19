"""All the cases, and ways to choose among them."""

import fnmatch
import random
from collections.abc import Sequence

from tools.architectures import from_diffusers, from_func, from_timm, from_transformers
from tools.architectures.case import Case

CASES = [*from_transformers.cases(), *from_timm.cases(), *from_diffusers.cases(), *from_func.cases()]


def matching(patterns: Sequence[str]) -> list[Case]:
    """The cases whose library, name or `library/name` matches one of these shell patterns."""
    chosen: set[Case] = set()
    for pattern in patterns:
        found = [case for case in CASES if fnmatch.filter([case.library, case.name, str(case)], pattern)]
        if not found:
            raise LookupError(f"no case matches {pattern!r}; --list shows them all")
        chosen.update(found)
    return [case for case in CASES if case in chosen]


def sample(cases: Sequence[Case], count: int) -> list[Case]:
    """The same draw at every call."""
    return random.Random(0).sample(cases, min(count, len(cases)))
