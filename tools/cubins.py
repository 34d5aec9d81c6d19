"""Builds a kernel file to an NVIDIA binary with no GPU, and reads from it what the interpreter cannot see."""

import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from refcompiler.backends.triton import compat
from refcompiler.backends.triton.spec import Entry, LaunchSpec, Variant

ARCHITECTURES = (80, 90)
_SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}  # that one program may have on an A100 and on an H100

_INEXACT = re.compile(r"\.approx\b|\.ftz\b|^div\.full")
_FUSED = re.compile(r"^(fma|mad)\.(rn\.)?b?f\d+")
# Without a rounding mode, ptxas is free to fuse a product and a sum.
_FUSABLE = re.compile(r"^(add|sub|mul)\.b?f\d+")
_BF16_UNIT = ("0x3F80", "0xBF80", "1065369472", "-1082081408")  # 1 and -1: alone, and packed in pairs
_BF16_MINUS_ZERO = ("0x8000", "-2147450880")


@dataclass(frozen=True)
class Cubin:
    function: str
    architecture: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    load_bits: frozenset[int]  # the width of each load from global memory
    inexact: tuple[str, ...]  # our instructions that are approximate, flush denormals, or fuse unasked
    ptx: str = field(repr=False)

    @property
    def problems(self) -> list[str]:
        spills = [f"spills {self.spilled_bytes} bytes"] if self.spilled_bytes else []
        if self.shared_bytes > _SHARED_BYTES[self.architecture]:
            spills.append(f"needs {self.shared_bytes} bytes of shared memory")
        return [f"{self.function} on sm_{self.architecture}: {problem}" for problem in [*spills, *self.inexact]]

    @property
    def uses_matrix_units(self) -> bool:
        return bool(re.search(r"\b(wg)?mma[._]", self.ptx))

    @property
    def pipelines_loads(self) -> bool:
        return "cp.async" in self.ptx


def build(text: str, architecture: int, entry: Entry | None = None, variant: Variant | None = None) -> Cubin:
    """By default it builds what a first launch would run."""
    spec = LaunchSpec.from_text(text)
    entry, variant = entry or spec.main, variant or spec.variant(spec.hints)

    def compiled(source: str) -> Any:
        target = compat.GPUTarget("cuda", architecture, 32)
        return compat.compile_function(compat.execute(source), spec, entry, entry.configs[0], variant, target)

    ptx = (binary := compiled(text)).asm["ptx"]
    instructions = _instructions(ptx, text)
    loads = [_load_bits(each.opcode) for each in instructions if each.opcode.startswith("ld.global")]
    # The math library builds accurate functions from approximate instructions, as it does in eager's kernels.
    suspects = [each for each in instructions if each.is_inexact and "libdevice." not in each.line]
    if suspects and "libdevice." in text:
        # Inlining loses the lines of some of its instructions, so look again with its calls taken out.
        bare = re.sub(r"libdevice\.\w+\((\w+)[^)]*\)", r"tl.floor(\1)", text)
        suspects = [each for each in _instructions(compiled(bare).asm["ptx"], bare) if each.is_inexact]
    inexact = dict.fromkeys(f"{each.opcode} for `{each.line}`" for each in suspects)
    usage = *_resources(binary), binary.metadata.shared
    return Cubin(entry.function, architecture, *usage, frozenset(loads), tuple(inexact), ptx)


def _resources(binary: Any) -> tuple[int, int]:
    """Registers and spilled bytes. A cubin gives only its stack, which also holds the tables of sin and cos."""
    with tempfile.TemporaryDirectory() as folder:

        def run(tool: str, *arguments: str) -> str:
            done = subprocess.run([compat.nvidia_tool(tool), *arguments], cwd=folder, capture_output=True, check=True)
            return (done.stdout + done.stderr).decode()

        Path(folder, "kernel.cubin").write_bytes(binary.asm["cubin"])
        ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", run("cuobjdump", "-res-usage", "kernel.cubin"))
        if stack == "0":
            return int(registers), 0
        Path(folder, "kernel.ptx").write_text(ptx := binary.asm["ptx"])
        (target,) = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)
        log = run("ptxas", "-v", "--fmad=false", f"--gpu-name={target}", "kernel.ptx", "-o", "again.cubin")
    return int(registers), sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


class _Instruction(NamedTuple):
    opcode: str
    operands: list[str]  # with the constant in place of a register that holds one
    line: str  # of the kernel file, or "" if it comes from none

    @property
    def is_inexact(self) -> bool:
        if "tl.exp2(" in self.line or "tf32x3" in self.line:  # these ask for what they get
            return False
        if not _FUSED.match(self.opcode):
            return bool(_INEXACT.search(self.opcode) or _FUSABLE.match(self.opcode))
        # sm_80 has only fma in bfloat16, and writes a sum as x * 1 + y, a difference with -1, a product as x * y + -0.
        is_one_op = "bf16" in self.opcode and (self.operands[2] in _BF16_UNIT or self.operands[3] in _BF16_MINUS_ZERO)
        return not is_one_op and "tl.fma" not in self.line


def _instructions(ptx: str, text: str) -> list[_Instruction]:
    ours = re.findall(r'\.file\s+(\d+) ".*kernel_\w+\.py"', ptx)
    constants = dict(re.findall(r"mov\.b\d+\s+(%\w+), (-?\d\w*);", ptx))
    lines, line, found = ["", *text.splitlines()], "", []
    for row in ptx.splitlines():
        if location := re.match(r"\s+\.loc\s+(\d+) (\d+)", row):
            line = lines[int(location[2])].strip() if location[1] in ours else ""
        elif instruction := re.match(r"\s+(?:@!?%\w+\s+)?([a-z]\w*\.[\w.:]+)\s+([^;]*)", row):
            found.append(_Instruction(instruction[1], [constants.get(x, x) for x in instruction[2].split(", ")], line))
    return found


def _load_bits(opcode: str) -> int:
    ((count, bits),) = re.findall(r"(?:\.v(\d))?\.[a-z](\d+)$", opcode)
    return int(count or 1) * int(bits)
