"""Launches a kernel file on CPU tensors, one program after another in Triton's interpreter."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from refcompiler.backends.triton import compat, interpreter
from refcompiler.backends.triton.faults import FLAG_BYTES, decode
from refcompiler.backends.triton.spec import FAULTS, Config, Entry, LaunchSpec, Size, evaluate, program_count

# The interpreter's time goes by instructions, hardly by elements, so blocks grow until a launch has no more than this
# many programs and a loop this many turns. That leaves enough of both to show a race or a wrong carry.
_MOST_PROGRAMS = 4
_MOST_TURNS = 3
_LARGEST_BLOCK = 1 << 16  # beyond this, NumPy's temporaries leave the cache


def _enlarged(entry: Entry, sizes: Mapping[str, int]) -> Config:
    config = dict(entry.configs[0])

    def has_room() -> bool:
        length = max(entry.held, config.get("RBLOCK", 1))
        return math.prod(config[block] for block in entry.blocks if block != "RBLOCK") * length < _LARGEST_BLOCK

    def can_double(block: str, extent: Size) -> bool:
        """A product's program has one batch, and no mask along a lane that its blocks fill."""
        if config[block] >= entry.largest.get(block, _LARGEST_BLOCK):
            return False
        size = evaluate(extent, sizes)
        return "BBLOCK" not in config or (block != "BBLOCK" and size % (2 * config[block]) != config[block])

    for block, extent in entry.loops.items():
        while evaluate(extent, sizes) > _MOST_TURNS * config[block] and has_room() and can_double(block, extent):
            config[block] *= 2
    while program_count(entry, config, sizes) > _MOST_PROGRAMS + len(entry.parts) and has_room():
        counts = {block: evaluate(n, sizes) / config[block] for block, n in entry.grid.items() if can_double(block, n)}
        if max(counts.values(), default=0) <= 1:
            break
        config[max(counts, key=counts.__getitem__)] *= 2
    return config


class EmulatedLauncher:
    def __init__(self, text: str) -> None:
        self._spec = LaunchSpec.from_text(text)
        self._functions = interpreter.load(text)

    def __call__(self, *args: Any) -> int:
        spec = self._spec
        entry = spec.ordered if spec.ordered and torch.are_deterministic_algorithms_enabled() else spec.main
        sizes, tensors = spec.sizes(args), args[: len(spec.tensors)]
        config, wide = _enlarged(entry, sizes), spec.is_wide(sizes)

        values = [*(tensor.data_ptr() for tensor in tensors), *args[len(tensors) :]]
        storages = [tensor.untyped_storage() for tensor in tensors]
        spans = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        flags = np.zeros(FLAG_BYTES, np.uint8)
        if FAULTS in spec.arguments:
            values.append(flags.ctypes.data)
            spans.append((values[-1], values[-1] + FLAG_BYTES))

        # The order is scrambled, and the same on every run. It is never the natural one, which hides the most races.
        programs = list(range(program_count(entry, config, sizes)))
        random.Random(len(programs)).shuffle(programs)
        if programs == sorted(programs):
            programs.reverse()

        interpreter.running.memory = interpreter.Memory(spans)
        with np.errstate(all="ignore"):
            kinds = spec.signature(wide).values()
            arguments = [interpreter.scalar(value, kind) for value, kind in zip(values, kinds, strict=True)]
            constants = compat.constants(entry, config, wide)
            for program in programs:
                interpreter.running.program = program
                self._functions[entry.function](*arguments, **constants)
        return decode(flags.tobytes())
