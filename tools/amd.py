"""Builds a kernel file for AMD's gfx942 with no GPU, and reads from it what the interpreter cannot see."""

import re
from dataclasses import dataclass

from refcompiler.backends.triton import compat
from refcompiler.backends.triton.spec import Entry, LaunchSpec

ARCHITECTURE = "gfx942"
_SHARED_BYTES = 64 << 10


@dataclass(frozen=True)
class Binary:
    registers: int
    problems: list[str]


def build(text: str, entry: Entry) -> Binary:
    """As a first launch would: with the first block sizes that an MI300X has the shared memory for."""
    spec, target = LaunchSpec.from_text(text), compat.GPUTarget("hip", ARCHITECTURE, 64)
    namespace, place = compat.execute(text), f"{entry.function} on {ARCHITECTURE}"
    built = (
        compat.compile_function(namespace, spec, entry, x, spec.variant(spec.hints), target) for x in entry.configs
    )
    if (binary := next((each for each in built if each.metadata.shared <= _SHARED_BYTES), None)) is None:
        return Binary(0, [f"{place}: needs more than {_SHARED_BYTES} bytes of shared memory"])
    assembly = binary.asm["amdgcn"]
    registers, spills = (
        int(re.findall(rf"\.{name}:\s+(\d+)", assembly)[0]) for name in ("vgpr_count", "vgpr_spill_count")
    )
    problems = [f"{place}: spills {spills} registers"] if spills else []
    if "tl.dot(" in text and "v_mfma" not in assembly:
        problems.append(f"{place}: no matrix instruction")
    return Binary(registers, problems)
