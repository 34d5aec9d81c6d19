"""Keeps generated code from arguments that it must not get. Such an op goes to the library, which raises eager's error.

Eager's own kernel says whether it takes the arguments, and `ir.bounds` whether the steps stay inside them. Where the
answer depends on a symbolic size, the host checks it on each call.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.bounds import Need, SizeCheck
from refcompiler.ir.ops import HALVES
from refcompiler.lower.builder import Builder
from refcompiler.lower.registry import Unsupported, aten

REFUSED = "eager refuses its arguments"
# Whether eager takes these depends on what the tensors hold, so blank ones tell nothing.
_JUDGED_BY_DATA = (aten.segment_reduce, aten.repeat_interleave)
# These take what the forward kept for them, whose size each device chooses. The host refuses another device's.
_TAKE_A_DEVICES_BUFFER = (aten.log_sigmoid_backward,)


def eager_refuses(node: fx.Node) -> bool:
    op: Any = node.target
    args, kwargs, traced = internals.example([node.args, node.kwargs, node])
    given = [x for x in pg.flat([args, kwargs]) if isinstance(x, torch.Tensor)]
    if not given or not hasattr(op, "overloadpacket") or op.overloadpacket in _JUDGED_BY_DATA:
        return False
    # The host answers for every device, but the others have more kernels in half precision.
    is_unlike_the_hosts = op.overloadpacket in _TAKE_A_DEVICES_BUFFER or any(x.dtype in HALVES for x in given)
    if is_unlike_the_hosts and any(not x.is_cpu for x in given):
        return False
    return internals.ask_eager(op, args, kwargs, traced) is internals.REFUSED


def require(b: Builder, needs: Iterable[Need], given: Sequence[torch.Tensor]) -> None:
    """Emits a check for each need. One that the traced sizes already fail sends the op to the library."""
    for need in sorted(needs, key=str):
        is_known = pg.symbols_in(tuple(need)) <= b.sizes.hints.keys()
        iterates = is_known and ix.evaluate(need.iterations, b.sizes.hints.__getitem__)
        if not ix.is_symbolic(need.margin) or (iterates and ix.evaluate(need.margin, b.sizes.hints.__getitem__) < 0):
            raise Unsupported("its lowering may reach outside a tensor")
        shapes = ", ".join(f"[{', '.join(map(ix.render, b.sizes.shape(x.shape)))}]" for x in given)
        b.emit(need.as_check(f"the sizes of {shapes} do not fit together: {ix.render(need.margin)} is negative"))


def with_size_checks_first(steps: Sequence[pg.Step]) -> tuple[pg.Step, ...]:
    """No kernel spans a check. So each stands once, after its sizes are bound and the graph's own assertions."""
    checks: dict[Need, SizeCheck] = {}
    for step in steps:
        if isinstance(step, SizeCheck):
            checks.setdefault(step.need, step)
    if not checks:
        return tuple(steps)
    waiting, unbound = list(checks.values()), {symbol for step in steps for symbol in step.binds}
    ordered: list[pg.Step] = []
    for step in steps:
        if waiting and not isinstance(step, pg.Formula):
            ordered += [check for check in waiting if check.symbols.isdisjoint(unbound)]
            waiting = [check for check in waiting if not check.symbols.isdisjoint(unbound)]
        if not isinstance(step, SizeCheck):
            ordered.append(step)
            unbound.difference_update(step.binds)
    return (*ordered, *waiting)
