"""Pads and packs the operands of a convolution's product, so that a micro-kernel can read its windows where they lie.

The left operand must be a plain load, and one row of a window, with all its channels, must be one run of memory.

    sums = dot over t, c of guarded(j + t > 0, x[c, j + t - 1], 0), w[o, c, t]

        ->      padded[j, c] = guarded(j > 0, x[c, j - 1], 0)
                panels[t, c, o] = w[o, c, t]
                sums = dot over t, c of padded[j + t, c], panels[t, c, o]
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import ALWAYS, Array, guarded, in_range
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Shape
from refcompiler.schedule.inline import Pins, inline
from refcompiler.schedule.operands import in_panels
from refcompiler.schedule.simplify import remove_dead_steps


def settle_windows(program: pg.Program, frozen: frozenset[ex.Value], inlines: bool) -> pg.Program:
    if not any(map(pg.sums_a_window, program.steps)):
        return program
    settler = _Settler(program)
    for step in program.steps:
        if isinstance(step, pg.Product) and pg.sums_a_window(step):
            step = replace(step, right=settler.filters(step, frozen), left=settler.image(step))
        settler.steps.append(step)
    program = remove_dead_steps(settler.result())
    # An image that is made only to be copied with padding is made in its copy.
    readers = Counter(value for step in program.steps for value in step.reads)
    free = {value for value in settler.copied if readers[value] == 1}
    return inline(program, pins=Pins(stored=frozenset(program.strides.keys() - free))) if free and inlines else program


class _Settler(Editor):
    def __init__(self, program: pg.Program) -> None:
        super().__init__(program)
        self.maps = {step.output: step for step in program.steps if isinstance(step, pg.Map)}
        self.copied: set[ex.Value] = set()

    def filters(self, step: pg.Product, frozen: frozenset[ex.Value]) -> ex.Expr:
        """A matrix that runs along memory is packed as it is multiplied. Any other is packed first, once."""
        (load,), rank = ex.loads([step.right]), len(step.output.shape)
        every = self.steps_through(load, step.extents)
        steps, has_one_tap = (every[-1], every[rank - 1]), ix.mul(*step.reduced) == step.reduced[-1]
        if has_one_tap and 1 in steps and 0 not in steps and None not in steps and load.value not in frozen:
            return step.right
        dims = [
            *(dim for dim in range(len(step.extents)) if dim != rank - 1 and ix.axis(dim) in load.symbols),
            rank - 1,
        ]
        shape = tuple(step.extents[dim] for dim in dims)
        matrix = Array(shape, ex.Rewriter({ix.axis(dim): ix.axis(k) for k, dim in enumerate(dims)}, shape)(load))
        return in_panels(self, step, matrix, step.panel).placed(dims, len(step.extents)).expr

    def image(self, step: pg.Product) -> ex.Expr:
        (load,), domain = ex.loads([step.left]), step.extents
        image = self._by_pixels(step, self._viewed(step, load.value))
        if step.left is load:
            in_place = image.reindex(domain, load.at).load
            *_, across, along = self.steps_through(in_place, domain)
            if along == 1 and (across == domain[-1] or domain[-2] == 1):
                return in_place
        self.copied.update([image.load.value] if image.rank > 3 else [])
        return self._padded(step, image, load.at).expr

    def _viewed(self, step: pg.Product, value: ex.Value) -> Array:
        """An image that lowering has named for the product alone is read from the tensor that it is a view of."""
        view = self.maps.get(value)
        is_own = view and view.origins[-1:] == step.origins[-1:] and isinstance(view.body, ex.Load)
        return Array(value.shape, view.body) if view and is_own else Array.of(value)

    def _by_pixels(self, step: pg.Product, image: Array) -> Array:
        """With its channels as neighbours in memory. The layout pass has seen to that, except for sequences."""
        if image.rank > 3 or self.steps_through(image.load, image.shape)[1] == 1:
            return image
        return self.store(step, "transposed", image, [0, 2, 1])

    def _padded(self, step: pg.Product, image: Array, at: Shape) -> Array:
        """In the copy each group lies apart, and so does each remainder of the last dimension's dilation."""
        domain, (n, channel, *places) = step.extents, at
        width, tap = domain[-1], pg.own_indices(domain)[-2]
        gap = ix.stride_of(places[-1], tap) if tap != 0 else 1
        firsts, lasts = zip(*(ix.bounds(place, domain) for place in places), strict=True)
        *outer, length = (ix.add(ix.sub(last, first), 1) for first, last in zip(firsts, lasts, strict=True))
        shape = (image.shape[0], ix.floordiv(image.shape[1], width), *outer, gap, ix.ceildiv(length, gap), width)
        own_n, group, *own, remainder, quotient, own_channel = pg.own_indices(shape)
        sources = list(map(ix.add, [*own, ix.add(ix.mul(quotient, gap), remainder)], firsts))
        inside = ALWAYS
        for source, size in zip(sources, image.shape[2:], strict=True):
            inside = inside & in_range(shape, source, size)
        element = image.reindex(shape, [own_n, ix.add(ix.mul(group, width), own_channel), *sources])
        order = [0, *range(2, len(shape) - 3), 1, *range(len(shape) - 3, len(shape))]
        copy = self.store(step, "padded", guarded(inside, element, 0).expand(shape), order)
        *within, start = map(ix.sub, [*places[:-1], ix.sub(places[-1], ix.mul(tap, gap))], firsts)
        along = ix.mod(start, gap, domain), ix.add(ix.floordiv(start, gap, domain), tap)
        group, channel = ix.floordiv(channel, width, domain), ix.mod(channel, width, domain)
        return copy.reindex(domain, [n, group, *within, *along, channel])
