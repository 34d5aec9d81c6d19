"""PyTorch's `scan`, `map` and `associative_scan`, as loops."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.functionalize.loops.looper import Looper, Tensors
from refcompiler.functionalize.loops.steps import Step, call

# An associative scan of fewer rows than one vector has is cut into pieces, up to so many rows in all.
_FEWEST_ROWS, _ROWS_IN_PIECES = 8, 512


def _kind(node: fx.Node) -> str | None:
    if node.target is internals.associative_scan_of_slices:
        return "associative_scan"
    name = getattr(node.target, "__name__", None) if internals.namespace_of(node.target) == "higher_order" else None
    return name if name in _RUNS else None


def _body_of(node: fx.Node) -> fx.GraphModule:
    return operator.attrgetter(node.args[0].target)(node.graph.owning_module)  # type: ignore[union-attr, arg-type]


def is_a_loop(node: fx.Node) -> bool:
    """One whose step reads a number from a tensor, or updates an operand, stays a call of the library."""
    if _kind(node) is None or node.kwargs:
        return False
    modules = internals.modules_in(_body_of(node))
    given = set(internals.storages_in(internals.example(modules[0].graph.find_nodes(op="placeholder"))))
    for inner in (inner for module in modules for inner in module.graph.nodes):
        updates = given.intersection(internals.storages_in(internals.example(internals.written_by(inner))))
        if updates or inner.meta.get("unbacked_bindings") or "as_strided" in internals.called_name(inner):
            return False
    return not any(map(internals.has_size_from_data, internals.example(node.all_input_nodes)))


def replace(node: fx.Node, looper: Looper, with_inner_loops: Callable[[fx.GraphModule], fx.GraphModule]) -> None:
    kind, body = _kind(node), with_inner_loops(_body_of(node))
    assert kind is not None
    reverse = kind != "map_impl" and _without_flips(node, kind)
    run = _RUNS[kind]
    step = _with_restarts(body, len(node.args[1])) if kind == "associative_scan" else body  # type: ignore[arg-type]

    def loop(*operands: Any) -> list[torch.Tensor]:
        return run(looper, step, *operands, reverse=reverse)

    node.target, node.args = loop, node.args[1:]


def _is_a_flip(node: Any) -> bool:
    return internals.called_name(node) == "flip" and not node.kwargs and list(node.args[1:]) == [[0]]


def _without_flips(node: Any, kind: str) -> bool:
    """PyTorch reverses a loop by flipping its sequences and its results. Such a loop loses those flips here."""
    place, carries = (2, len(node.args[1])) if kind == "scan" else (1, 0)
    if any(user.target is not operator.getitem for user in node.users):
        return False
    stacks = [user for user in node.users if user.args[1] >= carries]
    flips = [user for stack in stacks for user in stack.users]
    if not all(_is_a_flip(x) and len(x.users) == 1 for x in node.args[place]) or not all(map(_is_a_flip, flips)):
        return False
    for flip in (*node.args[place], *flips):
        flip.op, flip.target, flip.args = "call_function", torch.clone, flip.args[:1]
    return True


def _scan(looper: Looper, step: Step, carries: Tensors, sequences: Tensors, fixed: Any, reverse: bool) -> list[Any]:
    last, stacks = looper.run(step, carries, sequences, fixed, sequences[0].shape[0], reverse)
    return [*last, *(stack.contiguous() for stack in stacks)]


def _map(looper: Looper, step: Step, sequences: Tensors, fixed: Any, reverse: bool) -> list[Any]:
    return _scan(looper, step, [], sequences, fixed, reverse)


# Associative scans


def _with_restarts(combine: Step, count: int) -> Step:
    """The step that combines a total with one more element. It starts anew from an element that is marked as first."""

    def step(*operands: Any) -> list[torch.Tensor]:
        totals, elements, (is_first, *fixed) = operands[:count], operands[count : 2 * count], operands[2 * count :]

        def sealed(x: Any) -> Any:
            """What is combined with a first element means nothing, and its gradient may be NaN."""
            return torch.where(is_first, x.detach(), x) if getattr(x, "requires_grad", False) else x

        combined = call(combine, [*totals, *map(sealed, elements), *map(sealed, fixed)])
        return [torch.where(is_first, x, y) for x, y in zip(elements, combined, strict=True)] * 2

    return step


def _in_order(looper: Looper, step: Step, xs: Tensors, is_first: torch.Tensor, fixed: Any, reverse: bool) -> list[Any]:
    anything = [torch.ones_like(x[0]) if x.is_floating_point() else x[0] for x in xs]
    return looper.run(step, anything, [*xs, is_first], fixed, xs[0].shape[0], reverse)[1]


def _associative_scan(looper: Looper, step: Step, xs: Tensors, fixed: Any, reverse: bool) -> list[Any]:
    length = xs[0].shape[0]
    if (pieces := _piece_count(looper, xs)) > 1:
        flipped = (lambda x: x.flip(0)) if reverse else (lambda x: x)
        results = list(map(flipped, _in_pieces(looper, step, list(map(flipped, xs)), fixed, pieces)))
    else:
        is_first = torch.arange(length, device=xs[0].device) == (length - 1 if reverse else 0)
        results = _in_order(looper, step, xs, is_first, fixed, reverse)
    return [x.contiguous() for x in results]


def _piece_count(looper: Looper, xs: Tensors) -> int:
    if (device := looper.targets(xs[0].device)) is None:
        return 1
    limits, length = device.capabilities, internals.typical(xs[0].shape[0])
    rows = max(max(math.prod(map(internals.typical, x.shape[1:])) for x in xs), 1)
    if rows >= max(limits.parallel_rows, _FEWEST_ROWS) or length < limits.shortest_piece:
        return 1
    pieces = min(math.isqrt(length) // 2, max(limits.parallel_rows, _ROWS_IN_PIECES) // rows)
    pieces = 1 << pieces.bit_length() - 1
    return pieces if internals.guard_or_false(xs[0].shape[0] >= 2 * pieces * pieces) else 1


@functools.lru_cache(maxsize=16)
def _for_many(step: Step, batched: int, fixed: int) -> Step:
    return torch.vmap(step, (0,) * batched + (None,) * fixed)


def _in_pieces(looper: Looper, step: Step, xs: Tensors, fixed: Sequence[Any], pieces: int) -> list[torch.Tensor]:
    """Scans the pieces side by side, then their totals, and combines each element with the total before its piece."""
    length, count, device = xs[0].shape[0], len(xs), xs[0].device
    run = (length + 1) // pieces + 1
    spare = run * pieces - length  # they come first, where a restart leaves no trace of them
    padded = [torch.cat([x[:1].detach().expand(spare, *x.shape[1:]), x]) for x in xs]
    position = torch.arange(run * pieces, device=device)
    restarts = (position <= spare) | (position % run == 0)
    *by_pieces, restarts = (x.unflatten(0, (pieces, run)).transpose(0, 1) for x in (*padded, restarts))
    side_by_side = _for_many(step, 2 * count + 1, len(fixed))
    within = _in_order(looper, side_by_side, by_pieces, restarts, fixed, reverse=False)
    is_first = torch.arange(pieces, device=device) == 0
    totals = _in_order(looper, step, [x[-1] for x in within], is_first, fixed, reverse=False)
    before = [torch.cat([x[:1].detach(), x[:-1]]) for x in totals]
    everywhere = torch.vmap(side_by_side, (None,) * count + (0,) * count + (None,) * (1 + len(fixed)), out_dims=1)
    return [x.flatten(0, 1)[spare:] for x in call(everywhere, [*before, *within, is_first, *fixed])[:count]]


_RUNS: dict[str, Callable[..., list[Any]]] = {"scan": _scan, "map_impl": _map, "associative_scan": _associative_scan}
