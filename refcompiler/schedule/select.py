"""Chooses, for each matrix product, convolution and gradient of one, between a generated `Product` and the library.

That happens before inlining, so a cast or a dequantization moves into a generated product's operands, and fusion can
run what follows it on results that are still in cache.

    w = q * scale                                y_sums[i0, i1] = dot over i2 < 768 of x[i0, i2], q[i2, i1] * scale[i1]
    y = call aten.addmm(bias, x, w)      ->      y[i0, i1]      = y_sums[i0, i1] + bias[i1]

A matrix product that the library would do faster alone is still generated if it is part of a chain: see wide/chains.py.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from refcompiler.backends.device import Device, ProductShape, Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.editor import Editor
from refcompiler.ir.ops import HALVES
from refcompiler.lower.contractions import MATMULS, Contraction, contractions_of, matmul_sizes
from refcompiler.lower.geometry import only_for
from refcompiler.schedule.inline import Pins
from refcompiler.schedule.simplify import remove_dead_steps
from refcompiler.schedule.steering import Steering
from refcompiler.schedule.wide.chains import keep_rows_together

# In a graph with so many products, whose largest has so few multiplications, the calls between them take longest.
_SEVERAL, _SMALL = 3, range(1 << 10, 1 << 22)
# With larger images, or a single tap, the library's gradient for the filters is the faster.
_MOST_PIXELS_PER_FILTER = 8


def select_products(
    program: pg.Program, targets: Targets, autotune: bool, boundary: pg.Boundary, steering: Steering
) -> tuple[pg.Program, Pins]:
    selector = _Selector(program, autotune, boundary, steering)
    for step in program.steps:
        found = contractions_of(step, program) if isinstance(step, pg.Extern) else []
        if isinstance(step, pg.Extern) and found and (device := targets(step.writes[0].device)):
            selector.add(step, found, device)
        else:
            selector.steps.append(step)
    if len(selector.strides) == len(program.strides):
        return program, Pins()
    program, pins = (selector.result(), Pins()) if boundary.is_chunk else keep_rows_together(selector.result(), targets)
    # The products that were found in a chain have been replaced. The others that were on trial go back to the library.
    kept, back = set(program.steps), dict[pg.Step, pg.Step | None]()
    for call, (product, *finishing) in selector.on_trial.items():
        back |= {product: call, **dict.fromkeys(finishing)} if product in kept else {}
    steps = tuple(new for step in program.steps if (new := back.get(step, step)) is not None)
    return remove_dead_steps(replace(program, steps=steps)), pins._replace(stored=pins.stored | selector.images)


class _Selector(Editor):
    def __init__(self, program: pg.Program, autotune: bool, boundary: pg.Boundary, steering: Steering) -> None:
        super().__init__(program)
        self.autotune, self.tf32, self.steering = autotune, boundary.tf32, steering
        self.maps = {step.output: step for step in program.steps if isinstance(step, pg.Map)}
        calls = (step for step in program.steps if isinstance(step, pg.Extern) and step.op.path in MATMULS)
        sizes = [self.typical(*matmul_sizes(call)) for call in calls]
        self.are_small = boundary.is_step or (len(sizes) >= _SEVERAL and max(sizes) in _SMALL)
        totals = set(program.storage.values()).intersection(program.inputs if boundary.is_chunk else ())
        self.shares = {x for step in self.maps.values() if totals.intersection(step.reads) for x in step.reads}
        self.on_trial: dict[pg.Extern, list[pg.Step]] = {}
        self.images: set[ex.Value] = set()  # what convolutions read and write, which stays stored until it has a layout

    def add(self, call: pg.Extern, contractions: list[Contraction], device: Device) -> None:
        mark, generated = len(self.steps), list[ex.Value]()
        for each in contractions:
            panel = self._convolution_panel(each, device) if each.geometry else self._matmul_panel(each, device)
            if panel is not None or not each.geometry:
                made = self._write(each, panel or 0)
                generated += each.results
                self.on_trial |= {call: made} if panel is None else {}
        products = [step for step in self.steps[mark:] if isinstance(step, pg.Product)]
        is_open = bool(products) and call not in self.on_trial
        if is_open and not self.steering.choose("generate", (True, False), products, self.program):
            self.steps[mark:] = [replace(call, reason="the schedule chose the library's", stays=True)]
        elif not generated:
            self.steps.append(call)
        elif set(generated) != set(call.writes):
            self.steps.append(only_for(call, [None if x in generated else x for x in call.results]))
        if generated and contractions[0].geometry:
            self.images.update(value for step in self.steps[mark:] for value in (*step.reads, *step.writes))

    def _write(self, contraction: Contraction, panel: int) -> list[pg.Step]:
        mark = len(self.steps)
        contraction.write(self)
        for k, step in enumerate(self.steps[mark:], mark):
            if isinstance(step, pg.Product):
                self.steps[k] = replace(step, panel=panel, tf32=step.device.type in self.tf32)
        return self.steps[mark:]

    def _shape(self, contraction: Contraction) -> ProductShape:
        batch, rows, columns, depth = map(self.typical, contraction.sizes)
        return ProductShape(batch, rows, columns, depth)

    def _matmul_panel(self, contraction: Contraction, device: Device) -> int | None:
        shape, right = self._shape(contraction), contraction.right
        shape = shape._replace(
            expanded=self._is_expanded(right.value, shape.columns * shape.depth),
            is_accumulated=self.shares.issuperset(contraction.results),
            among_small=self.are_small,
            along_depth=bool(right.strides and right.strides[-2] == 1),
        )
        return device.product_panel(shape, right.value.dtype, self.autotune)

    def _is_expanded(self, value: ex.Value, size: int) -> bool:
        """Whether a Map makes it out of narrower numbers or by a gather, so that not storing it saves most traffic."""
        pending, seen = [value], set[ex.Value]()
        narrow = {torch.int8, torch.uint8, torch.int32, *(HALVES if value.dtype == torch.float32 else ())}
        while pending:
            if (step := self.maps.get(pending.pop())) and step.output not in seen:
                seen.add(step.output)
                large = [load for load in step.loads if 16 * self.typical(load.value.numel) >= size]
                if any(load.children or load.dtype in narrow for load in large):
                    return True
                pending += [load.value for load in large]
        return False

    def _convolution_panel(self, contraction: Contraction, device: Device) -> int | None:
        """Only a micro-kernel that packs panels can read windows, and it takes K as runs along at most two axes."""
        shape, geometry = self._shape(contraction), contraction.geometry
        is_empty = not shape.multiplications or not ix.proves_le(1, contraction.sizes[-1])
        if len(geometry) > 2 or is_empty or 1 in contraction.sizes[2:]:
            return None
        if contraction.sums_pixels:
            has_taps = len(geometry) == 2 and math.prod(each.size for each in geometry) > 1
            if not has_taps or shape.depth > _MOST_PIXELS_PER_FILTER * shape.rows:
                return None
        elif shape.depth == math.prod(each.taps for each in geometry):
            return None  # with one channel in a group, there is no run to read: see depthwise.py
        return device.product_panel(shape, contraction.right.value.dtype, self.autotune) or None
