"""Runs a sample of a CUDA kernel's programs from its PTX, with no GPU, to see what they ask of memory.

All threads of the sample run together, as NumPy arrays of 64-bit registers. Threads that branch apart take turns, the
one that is furthest behind first, so they meet again where a warp's would. Global memory holds made-up data, which is a
hash of the address, and what is stored there is forgotten. So it gives the right addresses and the right path through
the code, and no right results.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks import ptx_arithmetic
from benchmarks.ptx_arithmetic import Bits, from_floats, low_bits, width_of

WARP, SECTOR = 32, 32  # threads, and bytes
_SAMPLED_PROGRAMS = 8
_SHARED_BYTES = 1 << 18
_TENSOR_SPACING = 40  # the k-th argument points to address (k + 1) << 40
_MOST_BLOCKS = 200_000
_FLOAT_TYPES = {"*fp16": "f16", "*bf16": "bf16", "*fp32": "f32", "*fp64": "f64"}


class Run(NamedTuple):
    """Totals for a whole launch, scaled up from the sample."""

    warps: int
    sectors: float  # of 32 bytes. Each request of a warp counts those that it touches, whatever a cache would keep
    executions: dict[int, float]  # how often a warp runs each line of the PTX


class _Instruction(NamedTuple):
    line: int
    predicate: str | None  # such as "%p1" or "!%p1"
    opcode: list[str]  # such as ["ld", "global", "v4", "b32"]
    operands: list[str]


def run(ptx: str, arguments: Sequence[int | str], grid: Sequence[int], warps: int, index_bound: int) -> Run:
    """An argument is a number, or Triton's name for a pointer's type. Integers in memory are below `index_bound`."""
    programs = int(np.prod(grid))
    count = min(programs, _SAMPLED_PROGRAMS)
    # One program from each equal stretch of the grid. The irrational steps keep them from all being first in a tile.
    places = (np.arange(count) + (np.arange(1, count + 1) * 0.618) % 1) * programs / max(count, 1)
    machine = _Machine(ptx, arguments, grid, places.astype(np.int64), warps, index_bound)
    with np.errstate(all="ignore"):
        machine.run()
    scale = programs / max(count, 1)
    return Run(programs * warps, machine.sectors * scale, {k: n * scale for k, n in machine.executions.items()})


def _parse(ptx: str) -> tuple[list[str], list[_Instruction], dict[str, int]]:
    """The names of the kernel's parameters, its instructions, and the position of each label among those."""
    lines = [line.partition("//")[0] for line in ptx.splitlines()]
    first = next(k for k, line in enumerate(lines) if ".entry" in line)
    start = lines.index("{", first)
    end = next(k for k, line in enumerate(ptx.splitlines()) if k > start and "-- End function" in line)
    code, labels, pending = [], {}, ""
    for number in range(start + 1, end):
        text = lines[number].strip()
        if label := re.fullmatch(r"([$\w]+):", text):
            labels[label[1]] = len(code)
        elif not text.startswith((".loc", ".pragma")):
            *statements, pending = f"{pending} {text}".split(";")
            for statement in statements:
                if parts := re.fullmatch(r"[{}\s]*(?:@(!?%?\w+)\s+)?([a-z][\w.:]*)\s*(.*)", statement):
                    operands = re.findall(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+", parts[3])
                    code.append(_Instruction(number + 1, parts[1], parts[2].split("."), operands))
    return re.findall(r"\w+_param_\d+", "\n".join(lines[first:start])), code, labels


def _registers(operand: str) -> list[str]:
    return [name.strip() for name in operand.strip("{}").split(",")]


class _Machine:
    def __init__(
        self, ptx: str, arguments: Sequence[int | str], grid: Sequence[int], programs: Any, warps: int, bound: int
    ) -> None:
        parameters, self.code, self.labels = _parse(ptx)
        self.arguments, self.bound, self.threads = arguments, bound, len(programs) * warps * WARP
        self.sectors, self.executions = 0, Counter[int]()
        thread = np.arange(self.threads)
        self.lane, self.warp, self.program = thread % WARP, thread // WARP, thread // (warps * WARP)
        self.shared = np.zeros((len(programs), _SHARED_BYTES), np.uint8)
        special = {"%tid.x": thread % (warps * WARP), "%laneid": self.lane, "%ntid.x": warps * WARP}
        for name, size, place in zip("xyz", grid, np.unravel_index(programs, grid, order="F"), strict=False):
            special |= {f"%ctaid.{name}": place[self.program], f"%nctaid.{name}": size}
        # Triton adds parameters of its own at the end, which these kernels never read.
        for number, (name, argument) in enumerate(zip(parameters, arguments, strict=False)):
            special[name] = (number + 1) << _TENSOR_SPACING if isinstance(argument, str) else argument
        self.registers = {name: self._spread(value) for name, value in special.items()}
        self.active = np.ones(self.threads, bool)  # the threads that the current instruction acts for

    def run(self) -> None:
        positions = np.zeros(self.threads, np.int64)
        for _ in range(_MOST_BLOCKS):
            if (position := int(positions.min(initial=len(self.code)))) == len(self.code):
                return
            self._run_block(position, positions)
        raise RuntimeError("the kernel does not end")

    def _run_block(self, position: int, positions: Any) -> None:
        """Takes the threads that are at one position to the next branch, or to where others wait."""
        here = positions == position
        warps, stop = int(here.reshape(-1, WARP).any(1).sum()), positions[~here].min(initial=len(self.code))
        while position < stop:
            line, predicate, opcode, operands = self.code[position]
            position += 1
            self.executions[line] += warps
            self.active = here if predicate is None else here & (self._value(predicate) != 0)
            if opcode[0] == "bra" and self._waits(self.labels[operands[0]], position):
                continue
            if opcode[0] in ("bra", "ret", "exit", "trap"):
                positions[here] = position
                positions[self.active] = self.labels[operands[0]] if opcode[0] == "bra" else len(self.code)
                return
            if self.active.any():
                self._handler(opcode)(opcode, operands)
        positions[here] = position

    def _waits(self, first: int, end: int) -> bool:
        """Whether these instructions are a loop that polls what another program stores. It is given one turn."""
        return any(each.opcode[0] == "ld" and {"relaxed", "acquire"} & {*each.opcode} for each in self.code[first:end])

    def _handler(self, opcode: list[str]) -> Callable[[list[str], list[str]], None]:
        if opcode[0] in ("ld", "st", "atom", "red", "cp") and "global" in opcode:
            return self._global
        if opcode[0] in ("ld", "st") and any(part.startswith("shared") for part in opcode):
            return self._shared
        own = {"ldmatrix": self._matrix, "stmatrix": self._matrix, "shfl": self._shuffle, "mov": self._move}
        return own.get(opcode[0], self._parameter if opcode[0] == "ld" else self._compute)

    # Registers

    def _spread(self, value: Any) -> Bits:
        return np.broadcast_to(np.asarray(value, np.int64), self.threads).astype(np.uint64)

    def _value(self, operand: str) -> Bits:
        if operand.startswith("!"):
            return (self._value(operand[1:]) == 0).astype(np.uint64)
        if operand not in self.registers:  # a literal, or else a name that is taken for zero, as of shared memory
            number = re.fullmatch(r"(-?\d+|0[xX]\w+?)U?", re.sub("^0[fd]", "0x", operand))
            self.registers[operand] = np.full(self.threads, int(number[1], 0) % (1 << 64) if number else 0, np.uint64)
        return self.registers[operand]

    def _put(self, name: str, value: Bits) -> None:
        self.registers[name] = np.where(self.active, value, self._value(name))

    def _address(self, operand: str) -> Bits:
        base, *offsets = (self._value(part.strip()) for part in operand.strip("[]").split("+"))
        return sum(offsets, base)

    def _compute(self, opcode: list[str], operands: list[str]) -> None:
        if opcode[0] not in ("bar", "barrier", "fence", "membar", "call", "st", "cp", "nanosleep") and operands:
            self._put(operands[0], ptx_arithmetic.compute(opcode, list(map(self._value, operands[1:]))))

    def _parameter(self, opcode: list[str], operands: list[str]) -> None:
        """Local and constant memory, which hold no address and no length of a loop, read as zero."""
        for name in _registers(operands[0]):
            self._put(name, self._address(operands[1]) if "param" in opcode else self._value("0"))

    def _move(self, opcode: list[str], operands: list[str]) -> None:
        """A list of registers on either side is packed into the other, the first lowest."""
        targets, sources, bits = _registers(operands[0]), _registers(operands[1]), width_of(opcode[-1])
        each = bits // len(sources)
        whole = sum(low_bits(self._value(name), each) << np.uint64(k * each) for k, name in enumerate(sources))
        each = bits // len(targets)
        for k, name in enumerate(targets):
            self._put(name, low_bits(whole >> np.uint64(k * each), each))

    def _shuffle(self, opcode: list[str], operands: list[str]) -> None:
        step = (self._value(operands[2]) % np.uint64(WARP)).astype(np.int64)
        lanes = {"bfly": self.lane ^ step, "idx": step, "up": self.lane - step, "down": self.lane + step}[opcode[2]]
        lanes = np.where((lanes >= 0) & (lanes < WARP), lanes, self.lane)
        self._put(operands[0].partition("|")[0], self._value(operands[1])[self.warp * WARP + lanes])

    # Memory

    def _global(self, opcode: list[str], operands: list[str]) -> None:
        address = self._address([operand for operand in operands if operand.startswith("[")][-1])
        requests = self.warp.astype(np.uint64) << np.uint64(52) | address // np.uint64(SECTOR)
        self.sectors += len(np.unique(requests[self.active]))
        if opcode[0] == "ld":
            number = int(address[self.active][0] + np.uint64(1 << _TENSOR_SPACING - 1) >> np.uint64(_TENSOR_SPACING))
            kind = self.arguments[number - 1] if 0 < number <= len(self.arguments) else "*i8"
            bits = width_of(opcode[-1])
            for k, name in enumerate(_registers(operands[0])):
                self._put(name, self._made_up(address + np.uint64(k * bits // 8), str(kind), bits))

    def _made_up(self, address: Bits, kind: str, bits: int) -> Bits:
        """A register's worth of elements: floats between 0 and 1, bytes that can pass for bools, or indices."""
        each, packed = 8 if "fp8" in kind else max(width_of(kind), 8), np.zeros_like(address)
        for shift in range(0, bits, each):
            noise = (address + np.uint64(shift // 8)) * np.uint64(0x9E3779B97F4A7C15)
            noise = (noise ^ noise >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(40)
            if kind in _FLOAT_TYPES:
                element = from_floats(noise / float(1 << 24), _FLOAT_TYPES[kind])
            else:
                element = noise % np.uint64(2 if each == 8 else self.bound)
            packed |= element << np.uint64(shift)
        return packed

    def _transfer(self, is_store: bool, register: str, address: Any, size: int) -> None:
        """Between a register and `size` bytes of its program's shared memory."""
        programs, places = self.program[:, None], (address[:, None] + np.arange(size)) % _SHARED_BYTES
        if is_store:
            data = np.ascontiguousarray(self._value(register)).view(np.uint8).reshape(-1, 8)[:, :size]
            self.shared[programs[self.active], places[self.active]] = data[self.active]
        else:
            data = np.zeros((self.threads, 8), np.uint8)
            data[:, :size] = self.shared[programs, places]
            self._put(register, data.view(np.uint64)[:, 0])

    def _shared(self, opcode: list[str], operands: list[str]) -> None:
        is_store, size = opcode[0] == "st", width_of(opcode[-1]) // 8
        address = self._address(operands[not is_store]).astype(np.int64)
        for k, name in enumerate(_registers(operands[is_store])):
            self._transfer(is_store, name, address + k * size, size)

    def _matrix(self, opcode: list[str], operands: list[str]) -> None:
        """Eight lanes give the addresses of a matrix's rows of 16 bytes, and four lanes share each row.

        The transposing forms move only halves, which hold no addresses, so they are treated alike.
        """
        is_store = opcode[0] == "stmatrix"
        address = self._address(operands[not is_store]).astype(np.int64)
        for k, name in enumerate(_registers(operands[is_store])):
            row = address[self.warp * WARP + 8 * k + self.lane // 4]
            self._transfer(is_store, name, row + 4 * (self.lane % 4), 4)
