"""Chooses, for each matrix product, convolution and gradient of one, between a generated `Product` and the library.

That happens before inlining, so a cast or a dequantization moves into a generated product's operands, and fusion can
run what follows it on results that are still in cache.

    w = q * scale                                y_sums[i0, i1] = dot over i2 < 768 of x[i0, i2], q[i2, i1] * scale[i1]
    y = call aten.addmm(bias, x, w)      ->      y[i0, i1]      = y_sums[i0, i1] + bias[i1]

A matrix product that the library would do faster alone is still generated if it is part of a chain: see wide/chains.py.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from refcompiler.backends.device import Device, ProductShape, Speeds, Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import program as pg
from refcompiler.ir.editor import Editor
from refcompiler.ir.ops import HALVES
from refcompiler.lower.contractions import MATMULS, Contraction, contraction_of, matmul_sizes
from refcompiler.lower.convolutions import Convolution, FilterGradient, parts_of, write_gradient_of_bias
from refcompiler.lower.geometry import FORWARD, geometry_of, only_for
from refcompiler.lower.images import FEW_PLANES
from refcompiler.schedule.costs import Estimator, Way
from refcompiler.schedule.depthwise import is_depthwise
from refcompiler.schedule.inline import Pins
from refcompiler.schedule.simplify import remove_dead_steps
from refcompiler.schedule.steering import Steering
from refcompiler.schedule.wide.chains import keep_rows_together

# In a graph with so many products, whose largest has so few multiplications, the calls between them take longest.
_SEVERAL, _SMALL = 3, range(1 << 10, 1 << 22)


def select_products(
    program: pg.Program, targets: Targets, autotune: bool, boundary: pg.Boundary, steering: Steering
) -> tuple[pg.Program, Pins]:
    selector = _Selector(program, autotune, boundary, steering)
    for step in program.steps:
        device = targets(step.writes[0].device) if isinstance(step, pg.Extern) and step.writes else None
        if isinstance(step, pg.Extern) and device and (found := contraction_of(step, program)):
            selector.add(step, found, device)
        elif isinstance(step, pg.Extern) and device and not is_depthwise(step, targets) and (parts := parts_of(step)):
            selector.add_convolution(step, parts, device)
        else:
            selector.steps.append(step)
    channels_last = frozenset(selector.channels_last) if selector.is_a_network else None
    if len(selector.strides) == len(program.strides):
        return selector.result(), Pins(channels_last=channels_last)
    program, pins = (selector.result(), Pins()) if boundary.is_chunk else keep_rows_together(selector.result(), targets)
    # The products that were found in a chain have been replaced. The others that were on trial go back to the library.
    kept, back = set(program.steps), dict[pg.Step, pg.Step | None]()
    for call, (product, *finishing) in selector.on_trial.items():
        back |= {product: call, **dict.fromkeys(finishing)} if product in kept else {}
    steps = tuple(new for step in program.steps if (new := back.get(step, step)) is not None)
    return remove_dead_steps(replace(program, steps=steps)), pins._replace(
        stored=pins.stored | selector.images, channels_last=channels_last
    )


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
        images = [step for step in program.steps if isinstance(step, pg.Extern) and len(geometry_of(step)) == 2]
        self.is_a_network, self.images_may_move = (
            len(images) >= pg.NETWORK,
            len(images) > 1 or bool(boundary.moved_inputs),
        )
        self.estimators: dict[tuple[Device, Speeds], Estimator] = {}
        self.channels_last: set[ex.Value] = set()
        self.on_trial: dict[pg.Extern, list[pg.Step]] = {}
        self.images: set[ex.Value] = set()  # what convolutions read and write, which stays stored until it has a layout

    def add(self, call: pg.Extern, contraction: Contraction, device: Device) -> None:
        mark, panel = len(self.steps), self._matmul_panel(call, contraction, device)
        contraction.write(self)
        self._settle(mark, panel or 0)
        if panel is None:
            self.on_trial[call] = self.steps[mark:]
        else:
            self._ask_policy(call, mark)

    def _settle(self, mark: int, panel: int) -> None:
        for k, step in enumerate(self.steps[mark:], mark):
            if isinstance(step, pg.Product):
                self.steps[k] = replace(step, panel=panel, tf32=step.device.type in self.tf32)

    def _ask_policy(self, call: pg.Extern, mark: int) -> None:
        products = [step for step in self.steps[mark:] if isinstance(step, pg.Product)]
        if products and not self.steering.choose("generate", (True, False), products, self.program):
            self.steps[mark:] = [replace(call, reason="the schedule chose the library's", stays=True)]

    def add_convolution(self, call: pg.Extern, parts: Sequence[Convolution | FilterGradient], device: Device) -> None:
        speeds, mark, reasons = device.speeds(call.writes[0].dtype, self.autotune), len(self.steps), []
        if speeds is None or any(0 in x.shape for x in (*call.reads, *call.writes)):
            return self.steps.append(call)
        if (device, speeds) not in self.estimators:
            self.estimators[device, speeds] = Estimator(self.program, device, speeds, self.is_a_network)
        estimator, left = self.estimators[device, speeds], set(call.writes)
        widens = device.capabilities.packs_operands
        for part in parts:
            if not (ways := estimator.ways(part)):
                continue
            if not self.autotune and ways[0].seconds > (theirs := estimator.library(part)):
                reasons.append(f"{1e6 * theirs:.0f} µs, and ours at {1e6 * ways[0].seconds:.0f}")
                continue
            self._write_convolution(part, ways[0], estimator, widens)
            left.remove(part.result)
        self._settle(mark, speeds.lanes * speeds.tile_vectors if widens else 0)
        if call.op.path != FORWARD and left == {call.results[2]}:
            write_gradient_of_bias(self, call)
        elif left:
            reason = f"the library's kernel is estimated at {'; '.join(reasons)}" if reasons else call.reason
            rest = call if call.op.path == FORWARD else only_for(call, [x if x in left else None for x in call.results])
            self.steps.append(replace(rest, reason=reason))
        return self._ask_policy(call, mark)

    def _write_convolution(
        self, part: Convolution | FilterGradient, way: Way, estimator: Estimator, widens: bool
    ) -> None:
        mark = len(self.steps)
        if isinstance(part, Convolution) and way.in_pairs:
            part.write_in_pairs(self, estimator.is_channels_last(part.image))
        elif isinstance(part, Convolution):
            part.write(self, way.along_rows, self.images_may_move, widens)
        else:
            part.write(self, way.parts, self.is_a_network and part.result.shape[1] > FEW_PLANES, widens)
        operands = {value for step in self.steps[mark:] if isinstance(step, pg.Product) for value in step.reads}
        sums = {step.output for step in self.steps[mark:] if isinstance(step, pg.Product)}
        self.images |= operands.union(*(step.writes for step in self.steps[mark:] if not sums.isdisjoint(step.reads)))
        images = [part.image] if isinstance(part, Convolution) else [part.small, part.large]
        self.channels_last.update(() if way.along_rows else (x.value for x in images if x.is_whole))

    def _matmul_panel(self, call: pg.Extern, contraction: Contraction, device: Device) -> int | None:
        (batch, rows, columns, depth), right = map(self.typical, contraction.sizes), contraction.right
        shape = ProductShape(batch, rows, columns, depth)._replace(
            expanded=self._is_expanded(right.value, columns * depth),
            is_accumulated=self.shares.issuperset(call.writes),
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
