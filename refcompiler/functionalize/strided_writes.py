"""Sends a write straight to its base, where functionalization cannot undo the views in between.

Functionalization turns a write to a view into a new value of the base, by inverting each view. Some are untrue:

    x.unfold(0, 2, 3).mul_(2)      zeroes the elements that no window covers
    x.expand(3, 4)[1].copy_(y)     adds the difference to x, and so rounds
    z.conj().add_(1j)              leaves z a lazy conjugate, whose parts cannot be viewed
    x[1:].as_strided(...).zero_()  drops what falls outside of x[1:]

So the call writes to a clone, which is stored by its strides. That is one view of the base, and has a true inverse:

    x.unfold(0, 2, 3).mul_(2)      ->      x.as_strided((n, 2), (3, 1), 0).copy_(x.unfold(0, 2, 3).clone().mul_(2))

That inverse also keeps the strides and the offset of the base, where any other update of an input gives a new, dense
value. So if anything addresses an input's memory by strides, all writes to that input go this way.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Iterator
from typing import NoReturn

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.capture import origins
from refcompiler.functionalize.updates import destinations
from refcompiler.ir.errors import CompileError
from refcompiler.torch_internals import called_name, example

_BY_STRIDES = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "fill_diagonal_")
_DETACHING = ("detach", "_get_data_attr")


def route_writes(module: fx.GraphModule) -> None:
    writes = list(_writes(module.graph))
    _refuse_strides_of_copied_inputs(module.graph, {views[0] for _, views in writes})
    pinned = set(_pinned_inputs(module.graph, writes))
    routed = [
        (write, views)
        for write, views in writes
        if views[0] in pinned or called_name(write) in _BY_STRIDES or _has_untrue_inverse(views)
    ]
    routed = [(write, views) for write, views in routed if not _is_transformed(write, views)]
    for write, views in routed:
        _route(write, views)
    for write, views in reversed(routed):  # an in-place op returns its destination, and now that is the clone
        if example(write) is example(views[-1]):
            write.replace_all_uses_with(views[-1])
    if routed:
        module.recompile()


def pinned_inputs(captured: fx.GraphModule) -> list[fx.Node]:
    """The inputs whose memory the trace will address by strides, so that it depends on their offsets too."""
    return _pinned_inputs(captured.graph, list(_writes(captured.graph)))


def _pinned_inputs(graph: fx.Graph, writes: list[tuple[fx.Node, list[fx.Node]]]) -> list[fx.Node]:
    calls = (node for node in graph.nodes if node.op in ("call_function", "call_method"))
    addressed = [node.all_input_nodes[:1] for node in calls if called_name(node) in _BY_STRIDES]
    addressed += [views[:1] for _, views in writes if _has_untrue_inverse(views)]
    storages = set(internals.storages_in(example(addressed)))
    inputs = graph.find_nodes(op="placeholder") if storages else []
    return [node for node in inputs if not storages.isdisjoint(internals.storages_in(example(node)))]


def _refuse_strides_of_copied_inputs(graph: fx.Graph, written: Collection[fx.Node]) -> None:
    """AOTAutograd traces the update of an input that has a history on a dense copy of it."""
    for node in written:
        x = example(node)
        if node.op != "placeholder" or x.grad_fn is None:
            continue
        layout = internals.layout_of(x)
        if layout.numel == layout.extent and not internals.typical(x.storage_offset()):
            continue
        for call in graph.nodes:
            if called_name(call).startswith("as_strided") and internals.share_storage(example(call.args[:1]), x):
                _refuse(
                    call,
                    "takes strides of an input that is updated, requires a gradient and is only a part of its storage",
                    "Pass the whole tensor and take its views inside",
                )


def _writes(graph: fx.Graph) -> Iterator[tuple[fx.Node, list[fx.Node]]]:
    """Each call that writes, with the nodes that lead from a base to its destination."""
    if not any(map(destinations, graph.nodes)):
        return
    paths: dict[fx.Node, list[fx.Node]] = {}
    storages: dict[fx.Node, set[int]] = {}
    for node in graph.nodes:
        storages[node] = set(internals.storages_in(value := example(node)))
        sources = (x for x in node.all_input_nodes if x in paths and storages[x] & storages[node])
        if source := next(sources, None):
            paths[node] = paths[source] if value is example(source) else [*paths[source], node]
        elif internals.is_strided(internals.unwrapped(value)):
            paths[node] = [node]
        for destination in destinations(node):
            if destination in paths and isinstance(example(destination), torch.Tensor):
                path = paths[destination]
                yield node, path if path[-1] is destination else [*path, destination]


def _has_untrue_inverse(views: list[fx.Node]) -> bool:
    base, destination = example(views[0]), example(views[-1])
    if not internals.is_row_major(destination) and internals.layout_of(destination).overlaps:
        return False  # `updates.mend` judges such a write
    tensors = (x for x in example(views) if isinstance(x, torch.Tensor))
    return (
        any((x.is_conj(), x.is_neg()) != (base.is_conj(), base.is_neg()) for x in tensors)
        or any(called_name(node) == "as_strided" for node in views[1:])
        or any(_loses_elements(*pair) or _loses_strides(*pair) for pair in itertools.pairwise(views))
    )


def _loses_strides(source: fx.Node, node: fx.Node) -> bool:
    """The inverse of an `unfold` is always contiguous."""
    return called_name(node) == "unfold" and not internals.is_row_major(example(source))


def _is_transformed(write: fx.Node, views: list[fx.Node]) -> bool:
    """Strides say nothing of the memory of a tensor that `torch.func` has wrapped. So a write to one stays as it is."""
    if not internals.is_func_wrapper(example(views[-1])):
        return False
    if any(_loses_elements(source, node) for source, node in itertools.pairwise(views)):
        _refuse(write, "writes through windows or an expansion, inside a transform of torch.func")
    return True


def _loses_elements(source: fx.Node, node: fx.Node) -> bool:
    """Whether a view repeats elements, or is an `unfold` that may leave some out."""
    if not isinstance(view := example(node), torch.Tensor):  # the pieces of a split
        return False
    if not internals.is_row_major(view) and internals.layout_of(view).overlaps:
        return True
    if called_name(node) != "unfold":
        return False
    counts = view.numel(), example(source).numel()
    return not all(type(count) is int for count in counts) or counts[0] != counts[1]


def _route(write: fx.Node, views: list[fx.Node]) -> None:
    """Has the call write to a clone of its destination, and stores that."""
    graph, destination = write.graph, views[-1]
    written = example(destination)
    is_detached = any(called_name(node) in _DETACHING for node in views[1:])
    _check(write, views, is_detached)
    with graph.inserting_before(write):
        clone = graph.call_method("clone", (destination,))
    clone.meta = dict(destination.meta)
    write.replace_input_with(destination, clone)
    with graph.inserting_before(write.next):
        # The memory of a lazy view holds the conjugates, or the negatives, of what the view shows.
        value = graph.call_method("conj_physical", (clone,)) if written.is_conj() else clone
        value = graph.call_method("neg", (value,)) if written.is_neg() else value
        if is_detached:  # functionalization takes `as_strided` only as the one view, so it cannot follow `detach`
            grad_mode = graph.call_function(torch.is_grad_enabled)
            graph.call_function(torch.set_grad_enabled, (False,))
        _store(value, destination, views[0])
        if is_detached:
            graph.call_function(torch.set_grad_enabled, (grad_mode,))


def _store(value: fx.Node, place: fx.Node, base: fx.Node) -> None:
    """Adds the nodes that copy a value into the memory of `base`, where its view `place` lies."""
    graph = value.graph

    def layout(node: fx.Node) -> list[fx.Node]:
        return [graph.call_method(name, (node,)) for name in ("size", "stride", "storage_offset")]

    def copy(source: fx.Node, target: fx.Node, where: list[fx.Node]) -> None:
        graph.call_method("copy_", (graph.call_method("as_strided", (target, *where)), source))

    if example(place).dtype == example(base).dtype:
        copy(value, base, layout(place))
        return
    # Real or imaginary parts go into a copy of the base's parts, which starts at offset 0.
    parts = graph.call_function(torch.view_as_real, (base,))
    size, strides, offset = layout(place)
    offset = graph.call_function(operator.sub, (offset, graph.call_method("storage_offset", (parts,))))
    copy(value, parts := graph.call_method("clone", (parts,)), [size, strides, offset])
    copy(graph.call_function(torch.view_as_complex, (parts,)), base, layout(base))


def _check(write: fx.Node, views: list[fx.Node], is_detached: bool) -> None:
    base, written = example(views[0]), example(views[-1])
    if base.is_conj() or base.is_neg():
        _refuse(write, "writes through a view of an input that is a lazy conjugate")
    if is_detached and written.requires_grad:
        _refuse(write, "writes through a view that is detached and then given a history of its own")
    if written.dtype != base.dtype:
        layout = internals.layout_of(base)
        if written.dtype != base.dtype.to_real() or layout.numel != layout.extent:
            _refuse(write, "writes through a view of another dtype than its base")
    elif views[0].op == "placeholder" and not _lies_within(written, base):
        _refuse(write, "writes through a view that reaches outside of its input, or whose input overlaps itself")


def _lies_within(view: torch.Tensor, whole: torch.Tensor) -> bool:
    """At the traced sizes. Only an input's own elements are written back to it."""
    inner, outer = internals.layout_of(view), internals.layout_of(whole)
    start = internals.typical(view.storage_offset()) - internals.typical(whole.storage_offset())
    if not inner.numel:
        return True
    if outer.overlaps or start < 0 or start + inner.extent > outer.extent:
        return False
    if outer.numel == outer.extent:
        return True
    with internals.compiling_alone():
        is_element = torch.zeros(outer.extent, dtype=torch.bool, device="cpu")
        is_element.as_strided(outer.shape, outer.strides).fill_(True)
        return bool(is_element.as_strided(inner.shape, inner.strides, start).all())


def _refuse(call: fx.Node, what: str, way_round: str = "Write to the tensor that it is a view of") -> NoReturn:
    origin = origins.origin_of(call)
    raise CompileError(f"{origin}\n  {what}.\n  {way_round}.", stage="functionalize", origins=[origin])
