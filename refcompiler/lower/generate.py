"""Gives one node to its lowering, and stores the results with the dtypes and layouts that were traced."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.backends.device import Targets
from refcompiler.functionalize.decompositions import rounds_between_steps
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, ShapeError, as_array, assumptions
from refcompiler.ir.bounds import Need, needs_of, needs_of_access
from refcompiler.ir.layout import Layout
from refcompiler.ir.ops import FLOAT8S, HALVES
from refcompiler.lower import complexes, library, registry, safety
from refcompiler.lower.builder import Builder
from refcompiler.lower.registry import Unsupported

Env = dict[fx.Node, Any]  # what each node has become: an Array, an index, a constant, or a list of them

_WIDEST_SPREAD = 32
_WRITES_A_PART = re.compile(r"^aten\.(\w*scatter|index_(put|copy|add|fill|reduce))")


def generate(b: Builder, targets: Targets, env: Env, node: fx.Node, given: list[torch.Tensor], traced: Any) -> Any:
    """The node's results, or Unsupported. `given` and `traced` are its tensor arguments and results, as traced."""
    lowering = registry.find(node.target)
    if is_users := node.target in b.options.extensions.lowerings:
        if (function := b.options.extensions.lowerings[node.target]) is None:
            raise Unsupported("its lowering is switched off")
        lowering = registry.Lowering(function, is_view=internals.share_storage(given, traced), takes_empty=False)
    if in_pairs := None if is_users else complexes.find(node.target, given, traced):
        lowering = in_pairs
    if lowering is None or internals.mutates_arguments(node.target):
        raise Unsupported(library.reason_without_lowering(node.target))
    many = isinstance(traced, list | tuple)
    enter(b, given, list(pg.flat(traced)), complexes.is_readable if in_pairs else library.is_plain)
    if not lowering.is_view:
        choose_target(b, targets, node, given, bool(in_pairs), lowering.takes_float8)
    follows_eager = b.options.numerics == "eager" and not is_users
    if follows_eager and any(rounds_between_steps(node.target, x) for x in b.traced):
        raise Unsupported("in half precision, eager rounds between its steps")
    if not lowering.takes_empty and any(0 in b.sizes.shape(x.shape) for x in given):
        # Empty results need no lowering, but indices that remain must still be checked.
        has_indices = any(x.dtype == torch.int64 and 0 not in b.sizes.shape(x.shape) for x in given)
        if has_indices or any(x is not None and 0 not in b.sizes.shape(x.shape) for x in b.traced):
            raise Unsupported("an argument is empty")
        lowering = lowering._replace(function=lambda *_, **__: [None] * len(b.traced) if many else None)
    b.updates_input = _updates_input(b, node)
    are_picked = all(user.target is operator.getitem for user in node.users)
    b.used = {user.args[1] for user in node.users if user.users} if many and are_picked else range(len(b.traced))
    args, kwargs = operands(b, env, node)
    if in_pairs and not lowering.is_view:
        args = complexes.with_pairs(b, args)
    try:
        results = within_bounds(b, functools.partial(_results, b, lowering, many, is_users), args, kwargs, given)
    except Unsupported:
        raise
    except Exception as error:
        if safety.eager_refuses(node):
            raise Unsupported(safety.REFUSED) from None
        if isinstance(error, ShapeError) and not is_users:
            raise Unsupported(f"its arguments do not fit its lowering: {error}") from None
        raise
    if not lowering.is_view and safety.eager_refuses(node):
        raise Unsupported(safety.REFUSED)
    in_order = iter(results if many else ())
    return pg.map_tree(lambda _: next(in_order), traced) if many else results


def within_bounds(b: Builder, lower: Callable[..., Any], args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
    """Calls a lowering, and then proves or checks that its steps, or the views that it returns, stay in range."""
    mark = len(b.steps)
    with assumptions() as gaps:
        results = lower(args, kwargs)
    needs = {need for step in b.steps[mark:] for need in needs_of(step)}
    if needs and any(map(_is_a_view, pg.flat([args, kwargs]))) and any(map(_has_conditions, b.steps[mark:])):
        # A view's index can hide what a condition says of it. A copy has a plain one, and inlining removes the copy.
        b.take_back(mark)
        args, kwargs = pg.map_tree(lambda x: b.store(x) if _is_a_view(x) else x, (args, kwargs))
        with assumptions() as gaps:
            results = lower(args, kwargs)
        needs = {need for step in b.steps[mark:] for need in needs_of(step)}
    for x in filter(_is_a_view, pg.flat(results)):
        needs.update(needs_of_access(x.expr.value.shape, x.expr.at, x.shape))
    if len(b.steps) > mark:  # PyTorch checks the sizes of a view itself
        needs.update(Need(ix.mul(gap, sign)) for gap in gaps for sign in (1, -1))
    safety.require(b, needs, given)
    return results


def _is_a_view(x: Any) -> bool:
    is_load = isinstance(x, Array) and isinstance(x.expr, ex.Load)
    return is_load and (x.shape, x.expr.at) != (x.expr.value.shape, pg.own_indices(x.shape))


def _has_conditions(step: pg.Step) -> bool:
    nodes = list(ex.walk(step.exprs)) if isinstance(step, pg.Loop) else []
    atoms = (atom for node in nodes for index in node.indices for atom in ix.atoms(index))
    return ex.Guarded in map(type, nodes) or any(isinstance(x, ix.Min | ix.Max) and ix.varies(x) for x in atoms)


def _results(b: Builder, lowering: registry.Lowering, many: bool, is_users: bool, args: Any, kwargs: Any) -> Any:
    mark = len(b.steps)
    lowered = lowering.function(b, *args, **kwargs)
    if is_users:
        _check_users_result(lowered, many, lowering.is_view)
    if lowering.is_view:
        loads = [x.expr for x in (lowered if many else [lowered]) if isinstance(x.expr, ex.Load)]
        if any(ix.spread(index) > _WIDEST_SPREAD for load in loads for index in load.at):
            raise Unsupported("it ends a chain of views whose index would grow too large")
        return lowered
    made = {value for step in b.steps[mark:] for value in step.writes}
    stored = [_store(b, x, t, made) for x, t in zip(lowered if many else [lowered], b.traced, strict=True)]
    return stored if many else stored[0]


def _check_users_result(lowered: Any, many: bool, is_view: bool) -> None:
    results = lowered if many and isinstance(lowered, list | tuple) else [lowered]
    if many == (results is not lowered) or not all(isinstance(x, Array) or (many and x is None) for x in results):
        wanted = "a tuple of Arrays, one for each result" if many else "an Array"
        raise TypeError(f"this op's lowering must return {wanted}, and returned {type(lowered).__name__}")
    if is_view and not all(isinstance(x.expr, ex.Load) for x in results):
        raise TypeError("this op's result is a view, so its lowering may only reindex its argument")


def enter(
    b: Builder, given: list[torch.Tensor], results: list[Any], takes: Callable[[torch.Tensor], bool] = library.is_plain
) -> None:
    """Points the builder at an op's results."""
    made = [x for x in results if isinstance(x, torch.Tensor)]
    if not made or not all(map(takes, given + made)):
        raise Unsupported(library.NOT_PLAIN)
    b.given, b.traced, b.device = given, results, made[0].device
    for x in made:
        b.sizes.shape((*x.shape, *x.stride()))  # raises if only running the op can tell


def choose_target(
    b: Builder, targets: Targets, node: fx.Node, given: list[torch.Tensor], in_pairs: bool = False, float8: bool = False
) -> None:
    """Finds the device that runs the op's kernel, or raises Unsupported if none could take its arguments."""
    if (target := targets(b.device)) is None:
        raise Unsupported(f"no back end is registered for {b.device.type}")
    b.target = target
    tensors = [*given, *(x for x in b.traced if isinstance(x, torch.Tensor))]
    has_complex_number = any(isinstance(x, complex) for x in pg.flat([node.args, node.kwargs]))
    if not in_pairs and (has_complex_number or any(x.is_complex() for x in tensors)):
        raise Unsupported("it has no lowering for complex numbers")
    for x in tensors:
        is_number = x.device != b.device and x.is_cpu and x.dim() == 0 and not x.is_complex()
        if x.device != b.device and not is_number:
            raise Unsupported("it copies between devices")
        if x.dtype in FLOAT8S and (is_number or not float8):
            raise Unsupported("float8 is only converted and copied in generated code")
        # A number arrives as a float64 or an int64, but one in half precision is then rounded to its own dtype.
        if not ((is_number and x.dtype not in HALVES) or x.dtype.to_real() in target.capabilities.dtypes):
            raise Unsupported(f"{target.name} kernels have no {x.dtype}")


def operands(b: Builder, env: Env, node: fx.Node) -> Any:
    def operand(source: fx.Node) -> Any:
        x, traced = env[source], source.meta.get("val")
        if not isinstance(x, Array) or traced is None or traced.device == b.device:
            return x
        # A 0-d CPU tensor in an accelerator's op travels as a kernel argument.
        number = b.bind("number", not x.dtype.is_floating_point, "{0}.item()", library.for_host(b, env, source))
        return as_array(number, x.dtype)

    def number(position: int | str, x: Any) -> Any:
        return _exact(b, x) if ix.is_symbolic(x) and internals.is_number_parameter(node.target, position) else x

    args, kwargs = fx.node.map_arg((node.args, node.kwargs), operand)
    return tuple(number(*item) for item in enumerate(args)), {name: number(name, x) for name, x in kwargs.items()}


def _exact(b: Builder, x: ix.Index) -> ix.Index:
    """A kernel's integers wrap at 64 bits and Python's never do, so the host computes a number that could get there."""
    if ix.is_symbol(x) and not x.is_integer:
        return x
    tensors = [t for t in (*b.given, *b.traced) if isinstance(t, torch.Tensor)]
    if any(
        count != 0 and ix.exact_div(count, x) is not None
        for count in (ix.mul(*b.sizes.shape(t.shape)) for t in tensors)
    ):
        return x
    integer = not (b.dtype.to_real().is_floating_point or (b.given and all(t.is_floating_point() for t in b.given)))
    if (x, integer) not in b.numbers:
        b.numbers[x, integer] = b.bind("number", integer, "{0}" if integer else "float({0})", x)
    return b.numbers[x, integer]


def _updates_input(b: Builder, node: Any) -> bool:
    """Whether a node is the last of a run of partial writes, made on an input that the graph writes back to."""
    if internals.is_operator(node.target) and _WRITES_A_PART.search(internals.op_path(node.target)):
        node = b.first_bases.setdefault(node, b.first_bases.get(node.args[0], node.args[0]))
    return any(user.target is registry.aten.copy_.default and user.args[0] is node for user in node.users)


def _store(b: Builder, x: Array | None, traced: torch.Tensor | None, made: set[ex.Value]) -> Array | None:
    if traced is None:
        return None
    shape, strides = b.sizes.shape(traced.shape), b.sizes.shape(traced.stride())
    if 0 in shape or x is None:
        x = as_array(0, traced.dtype)
    if Layout.at(b.sizes.hints, shape, strides, traced.dtype).overlaps:
        raise Unsupported("its result overlaps itself")
    x = (x.reshape(shape) if x.rank > len(shape) else x.expand(shape)).to(traced.dtype)
    if isinstance(x.expr, ex.Load) and x.expr.value in made and _is_whole(b, x.expr, shape, strides):
        made.remove(x.expr.value)  # two results never share a buffer
        return x
    value = b.new_value(traced.dtype, shape, strides)
    b.emit(pg.Map(value, x.expr))
    return Array.of(value)


def _is_whole(b: Builder, load: ex.Load, shape: ix.Shape, strides: ix.Shape) -> bool:
    """Whether a load is all of its value, with this layout already, and so needs no copy."""
    own = zip(load.at, load.value.shape, b.strides[load.value], strict=True)
    wanted = zip(ix.axes(len(shape)), shape, strides, strict=True)
    return [dim for dim in own if dim[1] != 1] == [dim for dim in wanted if dim[1] != 1]
