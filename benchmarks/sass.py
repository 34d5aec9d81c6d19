"""Counts the machine instructions that the warps of a CUDA launch issue, with no GPU.

The disassembler says which line of PTX each instruction came from, and `ptx.run` how often each line runs. The
assembler moves instructions about, so a basic block is taken to run as often as most of its lines do.
"""

import re
import statistics
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple

from benchmarks.ptx import Run

_GLOBAL_ACCESS = re.compile(r"\b(LDG|STG|ATOMG|REDG?|LDGSTS)\b")


class _Instruction(NamedTuple):
    line: int  # of the PTX
    text: str


def issued_instructions(cubin: bytes, run: Run) -> float:
    blocks, loops = _blocks(_disassemble(cubin))
    innermost = [min((loop for loop in loops if k in loop), key=len, default=None) for k in range(len(blocks))]
    shares, total = _shares(blocks, innermost), 0.0
    for block, loop in zip(blocks, innermost, strict=True):
        # The assembler's own calls are the slow paths of divisions and roots, for operands that are rare.
        if block and not any("CALL" in each.text for each in block):
            runs = statistics.median_low(run.executions.get(each.line, 0) for each in block)
            total += len(block) * (min(runs, run.warps) if loop is None else runs * shares.get(loop, 1))
    return total


def _disassemble(cubin: bytes) -> str:
    from refcompiler.backends.triton.compat import nvidia_tool

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [nvidia_tool("nvdisasm"), "--print-code", "--print-line-info-ptx", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _blocks(listing: str) -> tuple[list[list[_Instruction]], list[range]]:
    """The kernel's basic blocks, and the run of them that each loop spans."""
    blocks: list[list[_Instruction]] = [[]]
    labels, loops, line = dict[str, int](), [], 0
    for row in listing.splitlines():
        if row.startswith("$"):  # the first subroutine
            break
        if place := re.search(r"//## File .* line (\d+)", row):
            line = int(place[1])
        elif label := re.match(r"(\.L_x_\d+):", row):
            labels[label[1]] = len(blocks)
            blocks.append([])
        elif (instruction := re.search(r"/\*[0-9a-f]{4,}\*/\s+([^;]*);", row)) and "NOP" not in instruction[1]:
            blocks[-1].append(_Instruction(line, instruction[1]))
            if (branch := re.search(r"BRA.*`\((\.L_x_\d+)\)", row)) and branch[1] in labels:
                loops.append(range(labels[branch[1]], len(blocks)))
                if len(blocks[-1]) == len(loops[-1]) == 1:  # the branch to itself that ends every kernel
                    blocks[-1].clear()
            if branch or "EXIT" in row:
                blocks.append([])
    return blocks, loops


def _shares(blocks: list[list[_Instruction]], innermost: list[range | None]) -> dict[range, float]:
    """The turns of each loop, for one turn in the PTX. The assembler may unroll a loop, and add another for the rest.

    Both show in the copies that it makes of an access to memory. The first loop that has one gets all of its turns.
    """
    copies: dict[range, Counter[int]] = {}
    for block, loop in zip(blocks, innermost, strict=True):
        if loop and (lines := [each.line for each in block if _GLOBAL_ACCESS.search(each.text)]):
            copies.setdefault(loop, Counter()).update(lines)
    shares, taken = {}, set[int]()
    for loop, lines in copies.items():
        shares[loop] = 1 / min(lines.values()) if taken.isdisjoint(lines) else 0
        taken.update(lines)
    return shares
