"""The tile IR, which lies between a kernel and its source, and the passes on it that all devices share.

nodes.py, config.py                  the IR, and the value that says how to cut one kernel into blocks
text.py, verify.py, evaluate.py      its text form, its verifier and its evaluator
strip_mine.py, ragged.py             Kernel -> Function
trim.py, masks.py, prologue.py       block skipping
stream.py, exponentials.py           loop merging and online softmax
carry.py, hoist.py                   explicit state, and loop-invariant code motion
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from refcompiler.ir.kernel import Kernel
from refcompiler.ir.tile import carry, hoist, stream, strip_mine, trim
from refcompiler.ir.tile.config import TileConfig
from refcompiler.ir.tile.nodes import Function

Pass = Callable[[Function], Function]


class Step(NamedTuple):
    """What one pass made."""

    name: str
    function: Function


def lower(kernel: Kernel, config: TileConfig, own: Sequence[Pass] = ()) -> Iterator[Step]:
    """Runs the shared passes. A device's `own` passes see reductions before their state is made explicit."""
    function = strip_mine.strip_mine(kernel, config)
    yield Step("strip_mine", function)
    passes = [("trim", trim.trim), ("stream", stream.stream), *((each.__name__, each) for each in own)]
    for name, run in (*passes, ("carry", carry.carry), ("hoist", hoist.hoist)):
        if (changed := run(function)) is not function:
            yield Step(name, function := changed)
