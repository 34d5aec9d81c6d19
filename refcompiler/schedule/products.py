"""Takes matrix products back from the library, where the device's generated kernel is the faster.

Each becomes a Product step. That happens before inlining, so a cast or a dequantization moves into its operands, and
fusion can run what follows it on results that are still in cache.

    w = q * scale                                y_sums[i0, i1] = dot over i2 < 768 of x[i0, i2], q[i2, i1] * scale[i1]
    y = call aten.addmm(bias, x, w)      ->      y[i0, i1]      = y_sums[i0, i1] + bias[i1]
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace

import torch

from refcompiler.backends.device import ProductShape, Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.index import Shape
from refcompiler.ir.ops import HALVES, compute_dtype
from refcompiler.schedule.inline import Pins
from refcompiler.schedule.simplify import remove_dead_steps
from refcompiler.schedule.steering import Steering
from refcompiler.schedule.wide import keep_rows_together

OUT_MATMULS = ("aten.mm.out", "aten.bmm.out", "aten.addmm.out", "aten.baddbmm.out")  # they fill a buffer of ours
_MATMULS = (*OUT_MATMULS, "aten._int_mm.default")
_DTYPES = HALVES | {torch.float32, torch.int8}
_SEVERAL, _SMALL = 3, range(1 << 10, 1 << 22)  # products in a small network, and multiplications in its largest


def _is_gemv(call: pg.Extern) -> bool:
    """A matrix times a column is taken as one row times the matrix."""
    return call.args[-1].shape[-1:] == (1,)


def _written_out(call: pg.Extern, strides: dict[ex.Value, Shape]) -> list[pg.Step]:
    """A matmul as a Product and what finishes it, or nothing if it cannot be one."""
    *start, a, b = map(Array.viewing, call.args)
    result, alpha, beta = call.results, call.kwargs.get("alpha", 1), call.kwargs.get("beta", 1)
    if a.dtype not in _DTYPES or (a.dtype == torch.int8) != (result.dtype == torch.int32):
        return []
    if any(x.dtype != a.dtype for x in (b, *start)) or any(value not in strides for value in call.reads):
        return []
    if not all(type(scale) in (int, float) for scale in (alpha, beta)) or alpha == 0:
        return []
    if not all(ix.proves_le(1, n) for n in (*a.shape, *b.shape)) or b.shape[-2] == 1 or result.shape[-2:] == (1, 1):
        return []
    is_gemv = _is_gemv(call)
    if strides[result][-1 - is_gemv] != 1 or a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
        return []
    rank, batch = a.rank + 1, list(range(a.rank - 2))
    left, right = a.placed([*batch, rank - 3, rank - 1], rank), b.placed([*batch, rank - 1, rank - 2], rank)
    exact = result.derived("sums", dtype=compute_dtype(result.dtype))
    strides[exact], sums = strides[result], Array.of(exact)
    left, right = (x.to(exact.dtype) for x in ((right, left) if is_gemv else (left, right)))
    step = pg.Product(exact, left.expr, right.expr, left.shape[-1:], origins=call.origins)
    total = sums * alpha + start[0].widen() * beta if start and beta else sums * alpha
    if total.expr is sums.expr and total.dtype == result.dtype:
        return [replace(step, output=result)]
    return [step, pg.Map(result, total.to(result.dtype).expr, origins=call.origins)]


def _is_expanded(value: ex.Value, maps: Mapping[ex.Value, pg.Map], size: int, hints: Mapping[ix.Symbol, int]) -> bool:
    """Whether a Map makes it out of narrower numbers or by a gather, so that not storing it saves most traffic."""
    pending, seen = [value], set[ex.Value]()
    while pending:
        if (step := maps.get(pending.pop())) and step.output not in seen:
            seen.add(step.output)
            large = [load for load in step.loads if 16 * ix.estimate(load.value.numel, hints) >= size]
            narrow = {torch.int8, torch.uint8, torch.int32, *(HALVES if value.dtype == torch.float32 else ())}
            if any(load.children or load.dtype in narrow for load in large):
                return True
            pending += [load.value for load in large]
    return False


def _shape(call: pg.Extern, hints: Mapping[ix.Symbol, int]) -> ProductShape:
    a, b = (x.shape for x in call.args[-2:])
    sizes = (ix.mul(*a[:-2]), a[-2], b[-1], a[-1]) if len(a) >= 2 and b else (0, 0, 0, 0)
    batch, rows, columns, depth = (ix.estimate(size, hints) for size in sizes)
    return ProductShape(batch, *((1, rows) if _is_gemv(call) else (rows, columns)), depth)


def take_products(
    program: pg.Program, targets: Targets, autotune: bool, tf32: Container[str], steering: Steering
) -> tuple[pg.Program, Pins]:
    strides, hints = dict(program.strides), program.hints
    maps = {step.output: step for step in program.steps if isinstance(step, pg.Map)}
    steps: list[pg.Step] = []
    declined: dict[ex.Value, tuple[pg.Extern, list[pg.Step]]] = {}
    shapes = {x: _shape(x, hints) for x in program.steps if isinstance(x, pg.Extern) and x.op.path in _MATMULS}
    are_small = len(shapes) >= _SEVERAL and max(x.multiplications for x in shapes.values()) in _SMALL
    for call in program.steps:
        device = targets(call.writes[0].device) if call in shapes else None
        if not isinstance(call, pg.Extern) or device is None or call.stays or not (made := _written_out(call, strides)):
            steps.append(call)
            continue
        (a, b), product = call.args[-2:][:: -1 if _is_gemv(call) else 1], made[0]
        assert isinstance(product, pg.Product)
        shape = shapes[call]._replace(among_small=are_small, along_depth=bool(b.strides and b.strides[-2] == 1))
        shape = shape._replace(expanded=_is_expanded(b.value, maps, shape.columns * shape.depth, hints))
        panel = device.product_panel(shape, a.value.dtype, autotune)
        if panel is not None and not steering.choose("generate", (True, False), [product], program):
            steps.append(replace(call, reason="the schedule chose the library's", stays=True))
            continue
        made[0] = replace(product, panel=panel or 0, tf32=product.device.type in tf32)
        if panel is None:
            declined[product.output] = call, made
        steps += made
    if len(strides) == len(program.strides):
        return program, Pins()
    program, pins = keep_rows_together(replace(program, steps=tuple(steps), strides=strides), targets)
    back: dict[pg.Step, pg.Step | None] = {}
    kept = set(program.steps)
    for call, made in declined.values():
        if made[0] in kept:
            back |= dict.fromkeys(made) | {made[0]: call}
    steps = [new for step in program.steps if (new := back.get(step, step)) is not None]
    return remove_dead_steps(replace(program, steps=tuple(steps))), pins
