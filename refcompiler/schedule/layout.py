"""Layout: keeps images channels-last from one convolution to the next, where the device's library prefers that.

Every other value keeps its traced strides. So do outputs and the arguments of other library calls: if one of those
is made channels-last, it gets a twin that is, and a copy in the traced layout for those who need it.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from refcompiler.backends.device import Targets
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.editor import Editor
from refcompiler.ir.expr import Load, Value
from refcompiler.lower.geometry import BACKWARD, FORWARD
from refcompiler.schedule.depthwise import is_depthwise
from refcompiler.schedule.nest import column_of
from refcompiler.schedule.simplify import remove_dead_steps, with_loads_renamed

# How many of each op's leading arguments are images or filters. Its results of rank 4 follow their layout.
_IMAGE_ARGUMENTS = {FORWARD: 2, BACKWARD: 3}


def channels_last(shape: ix.Shape) -> ix.Shape:
    return ix.dense_strides(shape, order=(0, *range(2, len(shape)), 1))


def _images(step: pg.Step, targets: Targets) -> tuple[pg.Ref, ...]:
    """The arguments that a step would rather have channels-last."""
    if not isinstance(step, pg.Extern) or step.aliases or step.stays:
        return ()
    refs = step.args[: _IMAGE_ARGUMENTS.get(step.op.path, 0)]
    device = targets(refs[0].value.device) if refs else None
    if device is None or any(len(ref.shape) != 4 or 0 in ref.shape for ref in refs):
        return ()
    dtype = refs[0].value.dtype
    return refs if dtype in device.capabilities.dtypes and device.prefers_channels_last(step.op.path, dtype) else ()


def choose_layouts(
    program: pg.Program,
    targets: Targets,
    wanted: Collection[Value] | None,
    first_saved: int | None,
    moved_inputs: Collection[int],
) -> tuple[pg.Program, list[int]]:
    """Also returns which outputs are now channels-last.

    `wanted` are the images that products would rather have so, or None if the graph is no network of convolutions.
    Outputs from number `first_saved` on go to our own backward graph, so they may be. `moved_inputs` are such values.
    """
    # A depthwise convolution is generated for either layout, so only its neighbours are a reason to change.
    calls = (step for step in program.steps if wanted is not None or not is_depthwise(step, targets))
    images = {step: refs for step in calls if (refs := _images(step, targets))}
    products = (step for step in program.steps if isinstance(step, pg.Product) and step.has_windows)
    by_pixels = {
        step.output: (len(step.output.shape) + 1) // 2  # a window and a phase stand for each dimension of the image
        for step in products
        if len(step.output.shape) >= 5 and column_of(step, program.strides) == 2
    }
    if not (images or moved_inputs or by_pixels or wanted):
        return program, []
    saved = range(len(program.outputs) if first_saved is None else first_saved, len(program.outputs))
    flexible = [ref for refs in images.values() for ref in refs] + [program.outputs[k] for k in saved]
    flexible_ids = {id(ref) for ref in flexible if isinstance(ref, pg.Ref) and ref.is_whole}
    leaves = pg.flat([program.outputs, [step.arguments for step in program.steps if isinstance(step, pg.Host)]])
    image_ids = {id(ref) for refs in images.values() for ref in refs}
    free = flexible_ids | image_ids
    pinned = {program.root(x.value) for x in leaves if isinstance(x, pg.Ref) and id(x) not in free}
    chooser = _Chooser(program, pinned | {root for root in program.storage.values() if root in program.inputs})
    chooser.wanted = {ref.value for refs in images.values() for ref in refs if ref.is_whole}.union(wanted or ())
    chooser.by_pixels = by_pixels

    inputs = list(program.inputs)
    for number in moved_inputs:
        inputs[number] = chooser.arrives_moved(inputs[number])
    for step in program.steps:
        chooser.visit(step, images.get(step, ()))
    outputs = list(program.outputs)
    moved_outputs = [k for k in saved if id(outputs[k]) in flexible_ids and chooser.is_moved(outputs[k].value)]
    for k in moved_outputs:
        outputs[k] = chooser.as_channels_last(outputs[k], ())
    chooser.steps += chooser.restores.values()
    return remove_dead_steps(replace(chooser.result(), inputs=tuple(inputs), outputs=tuple(outputs))), moved_outputs


class _Chooser(Editor):
    def __init__(self, program: pg.Program, pinned: set[Value]) -> None:
        super().__init__(program)
        self.pinned, self.wanted = pinned, set[Value]()
        # The sums of products over windows whose channels are neighbours, each with the rank of its image.
        self.by_pixels: dict[Value, int] = {}
        self.twins: dict[Value, Value] = {}
        self.restores: dict[Value, pg.Map] = {}  # copies back to the traced layout, held until someone needs one
        self.copies: dict[pg.Ref, Value] = {}
        self.moved: set[Value] = set()

    def is_moved(self, value: Value) -> bool:
        return self.twins.get(value, value) in self.moved

    def _move(self, value: Value) -> Value:
        self.strides[value] = channels_last(value.shape)
        self.moved.add(value)
        return value

    def arrives_moved(self, value: Value, origins: tuple[pg.Origin, ...] = ()) -> Value:
        """For a value whose layout is not ours to choose: the value that really arrives."""
        if value not in self.pinned or self.strides[value] == channels_last(value.shape):
            return self._move(value)
        twin = self.twins[value] = self._move(value.derived("nhwc"))
        origins = origins or (pg.Origin(value.name, "aten.clone.default"),)
        self.restores[value] = pg.Map(value, Load(twin, pg.own_indices(value.shape)), origins=origins)
        return twin

    def as_channels_last(self, ref: pg.Ref, origins: tuple[pg.Origin, ...]) -> pg.Ref:
        value, wanted = self.twins.get(ref.value, ref.value), channels_last(ref.shape)
        address = ix.flatten(ref.at, self.strides[value], ref.shape)
        dims = [dim for dim, size in enumerate(ref.shape) if size != 1]
        if all(ix.stride_of(address, ix.axis(dim)) == wanted[dim] for dim in dims):
            return replace(ref, value=value, strides=wanted)
        if ref not in self.copies:
            self.copies[ref] = self._move(value.derived(f"nhwc{len(self.copies)}", ref.shape))
            self.steps.append(pg.Map(self.copies[ref], Load(value, ref.at), origins=origins))
        return pg.Ref.whole(self.copies[ref], wanted)

    def _stand_in(self, filters: pg.Ref) -> tuple[pg.Ref, ...]:
        """The filters' gradient depends on their layout alone, so their own memory may do in place of a copy."""
        shape, value = filters.shape, filters.value
        if not filters.is_whole or value in self.twins or self.strides[value] != ix.dense_strides(shape):
            return ()
        position = ix.flatten(pg.own_indices(shape), channels_last(shape))
        return (pg.Ref(value, shape, ix.unflatten(position, shape), channels_last(shape)),)

    def visit(self, step: pg.Step, images: tuple[pg.Ref, ...]) -> None:
        if isinstance(step, pg.Extern) and images:
            stand_ins = self._stand_in(images[2]) if step.op.path == BACKWARD and not step.results[0] else ()
            moved = (self.as_channels_last(ref, step.origins) for ref in images[: len(images) - len(stand_ins)])
            args = (*moved, *stand_ins, *step.args[len(images) :])

            def result(x: Any) -> Any:
                return self.arrives_moved(x, step.origins) if isinstance(x, Value) and len(x.shape) == 4 else x

            step = replace(step, args=args, results=pg.map_tree(result, step.results))
        elif isinstance(step, pg.Bind) and not step.origins:
            # It reads a size of an input, which the twin has too.
            step = step.with_arguments(
                lambda x: replace(x, value=self.twins.get(x.value, x.value)) if isinstance(x, pg.Ref) else x
            )
        else:
            step = with_loads_renamed(step, self.twins)
            if isinstance(step, pg.Map) and len(step.output.shape) in map(self.by_pixels.get, step.reads):
                step = replace(step, output=self.arrives_moved(step.output, step.origins))
            elif isinstance(step, pg.Map | pg.Scatter):
                self._follow(step)
        if not (isinstance(step, pg.Bind) and not step.origins):
            self.steps += [self.restores.pop(value) for value in step.reads if value in self.restores]
        self.steps.append(step)

    def _follow(self, step: pg.Map | pg.Scatter) -> None:
        """A result goes channels-last if a convolution reads it, or if it is computed channel by channel from such."""
        root = self.program.root(step.output)
        if len(root.shape) < 3 or root in self.pinned:
            return
        alike = (load for load in step.loads if load.value in self.moved and len(load.at) == len(root.shape))
        follows = any(load.at[1] == ix.axis(1) for load in alike)
        if follows or step.output in self.wanted or root in self.moved:
            for version in (root, *(value for value, first in self.program.storage.items() if first is root)):
                self._move(version)
