"""Partition: cuts a training graph into a forward and a backward one.

It is a minimum cut over the bytes that must be saved, so cheap ops are recomputed in the backward:

    y = relu(x + 1)      forward: saves x      backward: g * (relu(x + 1) > 0)
"""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from refcompiler import torch_internals as internals
from refcompiler.backends.device import Targets
from refcompiler.functionalize import Traced
from refcompiler.ir.program import flat
from refcompiler.partition.recompute import recompute, recompute_wide_matrices
from refcompiler.partition.routing import moved_rows
from refcompiler.partition.unread import Unread, find_unread
from refcompiler.torch_internals import Boxed

aten = torch.ops.aten


class Cut(NamedTuple):
    """What passes from a forward to its backward. The saved values end one's outputs, and begin the other's inputs."""

    saved: int
    checked: int  # so many of them come first, and are tensors that must not change in between
    rewritten: tuple[int, ...]  # saved values that are inputs which the backward updates
    exposed: tuple[int, ...]  # saved values whose memory is a result's too, so that the caller may change them
    exposing: tuple[int, ...]  # those results
    ignored: tuple[int, ...]  # inputs with a history, which get no gradient
    state: tuple[int, ...]  # inputs that the forward overwrites, and whose old values decide its results
    generators: tuple[torch.device, ...]  # those that the forward draws from
    unread: Unread  # inputs that the gradients can be computed without


class Halves(NamedTuple):
    forward: fx.GraphModule
    backward: fx.GraphModule
    cut: Cut


def partition(traced: Traced, fusible: Collection[Any], views: Collection[Any], targets: Targets) -> Halves:
    """`fusible` and `views` are the ops that cost little to recompute."""
    joint, convention = traced
    first = convention.first_saved
    early = recompute_wide_matrices(joint.graph, first, fusible, views, targets)
    recompute(moved_rows(joint.graph))
    # Unused draws move the generator, and the cut would drop them.
    unused = [node for node in _draws(joint) if not node.users and not internals.is_backward(node)]
    live, idle = _live_inputs(joint), _keep_in_forward(joint, first, [*(value for value, _ in early), *unused])
    while True:
        forward, backward = internals.min_cut_partition(joint, first + idle, convention, fusible, views)
        # A tight memory budget recomputes even a draw. Marked as in a checkpoint, it starts from the same state.
        repeated = {node.name for node in _draws(forward)} & {node.name for node in _draws(backward)}
        marked = [node for node in _draws(joint) if node.name in repeated and "recompute" not in node.meta]
        if not marked:
            break
        for node in marked:
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE

    results: list[Any] = list(forward.graph.output_node().args[0])  # type: ignore[arg-type]
    saves = _paired(results[first + idle :], backward)
    overwritten = [*_written(forward), *internals.inputs_updated_afterwards(forward.graph)]
    saves = _protected(saves, overwritten, forward)
    inputs = {node.name: node for half in (backward, forward) for node in half.graph.find_nodes(op="placeholder")}
    saves += [(inputs[name], inputs[now]) for name, now in live.items()]
    saves += [(value, inputs[given.name]) for value, (_, given) in zip(results[first:], early, strict=False)]
    rewritten = _written(backward)
    checked = [save for save in saves if internals.is_checked_save(save[0]) and save[1] not in rewritten]
    saves = list(dict.fromkeys(checked + saves))
    forward.graph.output_node().args = ((*results[:first], *(value for value, _ in saves)),)
    for _, placeholder in reversed(saves):
        if (start := next(iter(backward.graph.nodes))) is not placeholder:
            start.prepend(placeholder)
    forward.recompile()
    backward.recompile()

    given = {_memory(node) for node in forward.graph.find_nodes(op="placeholder")}
    returned = [_memory(node) for node in results[convention.tokens : first]]
    shared = {_memory(value) for value, _ in saves}.intersection(returned) - given - {None}
    exposing = [k for k, memory in enumerate(returned) if memory in shared]
    gradients = list(flat(backward.graph.output_node().args[0]))
    needed = (internals.input_number(node, whole=False) for node in overwritten if _decides(node, results[:first]))
    drawn = [each.meta.get("val") for node in _draws(joint) for each in (node, *node.users)]
    # A result that is also saved may have to be computed again by this very forward, which takes no shortcuts.
    keeps_inputs = shared or rewritten or convention.subclasses or convention.merges_inputs
    cut = Cut(
        saved=len(saves),
        checked=len(checked),
        rewritten=tuple(k for k, (_, placeholder) in enumerate(saves) if placeholder in rewritten),
        exposed=tuple(k for k, (value, _) in enumerate(saves) if _memory(value) in shared),
        exposing=tuple(range(convention.result_count) if shared and convention.subclasses else exposing),
        ignored=() if convention.subclasses else tuple(k for k in convention.intermediates if gradients[k] is None),
        state=tuple({number for number in needed if number is not None}),
        generators=tuple({x.device for x in flat(drawn) if isinstance(x, torch.Tensor)}),
        unread=Unread() if keeps_inputs else find_unread(forward, [value for value, _ in saves], overwritten),
    )
    return Halves(forward, backward, cut)


def traceable(backward: fx.GraphModule) -> Boxed:
    """A backward as plain ops, for compiled autograd to trace. Its inputs may be laid out otherwise than traced."""
    graph = copy.deepcopy(backward.graph)
    for node in graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    run = fx.GraphModule(backward, graph)
    return lambda args: run(*args)


def _draws(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if internals.draws(node)]


def _written(module: fx.GraphModule) -> list[Any]:
    return [write.args[0] for write in module.graph.find_nodes(op="call_function", target=aten.copy_.default)]


def _memory(node: Any) -> int | None:
    return internals.storage_id(x) if internals.is_strided(x := internals.example(node)) else None


def _paired(saved: list[fx.Node], backward: fx.GraphModule) -> list[tuple[fx.Node, fx.Node]]:
    """Each saved value with the backward's input for it. PyTorch returns numbers last, and takes them first."""
    numbers = sum(isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool) for node in saved)
    placeholders = backward.graph.find_nodes(op="placeholder")
    return list(zip(saved, placeholders[numbers : len(saved)] + placeholders[:numbers], strict=True))


def _live_inputs(joint: fx.GraphModule) -> dict[str, str]:
    """An input that the backward updates may change before then. So the backward gets it anew, as if it were a tangent.

    Returns the names of those inputs, each with that of its second placeholder.
    """
    graph, names = joint.graph, {}
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    left_by_forward = {write.args[0]: write.args[1] for write in writes if not internals.is_backward(write)}
    for given in dict.fromkeys(write.args[0] for write in writes if internals.is_backward(write)):
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            now = graph.placeholder(f"tangents_{given.name}")
        now.meta.update(given.meta)
        left_by_forward.get(given, given).replace_all_uses_with(now, internals.is_backward)
        given.replace_all_uses_with(now, lambda user: user in writes and internals.is_backward(user))
        names[given.name] = now.name
    return names


def _keep_in_forward(joint: fx.GraphModule, first: int, nodes: list[fx.Node]) -> int:
    """Makes them outputs of the forward, after its own. Returns how many they are."""
    output: Any = joint.graph.output_node()
    output.args = ([*output.args[0][:first], *nodes, *output.args[0][first:]],)
    if described := output.meta.get("desc"):
        output.meta["desc"] = [*described[:first], *[None] * len(nodes), *described[first:]]
    return len(nodes)


def _protected(
    saves: list[tuple[fx.Node, fx.Node]], overwritten: list[fx.Node], forward: fx.GraphModule
) -> list[tuple[fx.Node, fx.Node]]:
    """The cut may save an input to recompute from, though the forward goes on to overwrite it. That takes a copy."""
    graph, memories, protected = forward.graph, set(map(_memory, overwritten)) - {None}, []
    end = min([*graph.find_nodes(op="call_function", target=aten.copy_.default), graph.output_node()])
    for value, placeholder in saves:
        if _memory(value) in memories:
            with graph.inserting_before(end if value.op == "placeholder" else value.next):
                old, value = value, graph.call_function(aten.clone.default, (value,))
            value.meta["val"] = internals.retrace(aten.clone.default, (old.meta["val"],), {})
        protected.append((value, placeholder))
    return protected


def _decides(source: fx.Node, results: list[Any]) -> bool:
    """Whether a result is computed from an input. A batch norm that updates its statistics does not use them."""
    reached, pending = {source}, [source]
    while pending:
        node = pending.pop()
        if node in results:
            return True
        for user in node.users.keys() - reached:
            if not (node is source and user.target in internals.TRAINING_BATCH_NORMS):
                reached.add(user)
                pending.append(user)
    return False
