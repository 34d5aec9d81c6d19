"""Makes the ATen graph of one step. A rule is traced once for each layout of parameter, and its nodes are repeated.

The graph takes each cohort's numbers, and then each cohort's tensors. For plain SGD on two parameters:

    def step(lr, ..., parameter_0, gradient_0, parameter_1, gradient_1):
        rate = scalar_tensor(lr)
        new_0 = parameter_0 - rate * gradient_0
        copy_(parameter_0, new_0)
        new_1 = parameter_1 - rate * gradient_1
        copy_(parameter_1, new_1)
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from refcompiler import torch_internals as internals
from refcompiler.ir.ops import FLOATS, HALVES, compute_dtype
from refcompiler.optimizers.cohorts import CLIP, FOUND_INF, SCALE, Form, NoRuleApplies
from refcompiler.optimizers.rules import GRADIENT, PARAMETER, STEP, Tensors
from refcompiler.options import Options

aten = torch.ops.aten

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]  # as Dynamo calls one

_IS_AN_UPDATE = "is_an_optimizers_update"
WRITES_AT_ONCE = "writes_at_once"  # marks a `copy_` to an input that no later node reads


class Operand(NamedTuple):
    """What a graph is specialized to, of one tensor. A sharded one is described by this rank's part."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    sharding: Any = None

    @classmethod
    def of(cls, x: Tensor) -> Operand:
        local = internals.local_part(x)
        if not internals.is_plain(local) or internals.is_fake(local) or internals.is_zero_tensor(local):
            raise NoRuleApplies("a tensor is sparse, of a subclass, or has no data")
        if local.dtype not in FLOATS | HALVES:
            raise NoRuleApplies(f"a tensor is of {local.dtype}")
        return cls(tuple(local.shape), local.stride(), local.dtype, local.device, internals.sharding_of(x))


def is_an_update(graph: fx.GraphModule) -> bool:
    """Whether a back end was given one of these graphs, and not one of Dynamo's."""
    return _IS_AN_UPDATE in graph.meta


def written_names(form: Form) -> list[str]:
    """The gradient is written only by a step that unscales or clips it."""
    scales = any(name in (SCALE, CLIP) for name, _ in form.numbers)
    return [name for name in form.names if name != GRADIENT or scales]


def update_graph(forms: Sequence[Form], operands: Sequence[Operand], options: Options) -> fx.GraphModule:
    """`operands` describes the tensors of all cohorts, in their order."""
    with internals.tracing_alone():
        return _module_of(_Writer(options).write(forms, iter(operands)))


def norm_graph(operands: Sequence[Operand]) -> fx.GraphModule:
    """From gradients to the 2-norm of them all."""

    def total_norm(*gradients: Tensor) -> list[Tensor]:
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in gradients))
        wide = (x.to(compute_dtype(dtype)) for x in gradients)
        return [functools.reduce(torch.add, ((x * x).sum() for x in wide)).sqrt().to(dtype)]

    with internals.tracing_alone():
        return _module_of(internals.trace_function(total_norm, list(map(_example, operands)), {}).graph)


def _module_of(graph: fx.Graph) -> fx.GraphModule:
    module = fx.GraphModule({}, graph)
    module.meta[_IS_AN_UPDATE] = True
    return module


def _update(form: Form, number_dtype: torch.dtype, numbers: Tensors, tensors: Tensors) -> Tensors:
    """The new values of one parameter's tensors: its rule, and what is the same around every rule."""
    rule, dtype = form.rule, compute_dtype(tensors[PARAMETER].dtype)
    numbers, new = dict(numbers), {}
    scale, found_inf, clip = (numbers.pop(name, None) for name in (SCALE, FOUND_INF, CLIP))
    if STEP in tensors:
        new[STEP] = numbers[STEP] = tensors[STEP] + 1
    if form.derives_numbers:
        given = {name: x.reshape(()).to(number_dtype) for name, x in numbers.items()}
        numbers = rule.numbers(given, given.pop(STEP))
    numbers = {name: x.to(dtype) for name, x in numbers.items() if name != STEP}

    old = {name: x.to(dtype) for name, x in tensors.items() if name != STEP}
    if scale is not None:
        old[GRADIENT] = new[GRADIENT] = old[GRADIENT] / scale.reshape(()).to(dtype)
    if clip is not None:
        new[GRADIENT] = (old[GRADIENT] * clip.to(dtype)).to(tensors[GRADIENT].dtype)
        old[GRADIENT] = new[GRADIENT].to(dtype)
    old[GRADIENT] = internals.sharded_like(old[GRADIENT], old[PARAMETER])
    if rule.maximize:
        old[GRADIENT] = -old[GRADIENT]
    new |= rule.update(old, numbers)

    new = {name: internals.sharded_like(x.to(tensors[name].dtype), tensors[name]) for name, x in new.items()}
    if found_inf is not None:
        new = {name: torch.where(found_inf.reshape(()) != 0, tensors[name], x) for name, x in new.items()}
    return new


class _Writer:
    def __init__(self, options: Options) -> None:
        self.options, self.graph = options, fx.Graph()
        self.traced = functools.cache(self._trace)
        self.as_tensor = functools.cache(self._as_tensor)

    def write(self, forms: Sequence[Form], operands: Iterator[Operand]) -> fx.Graph:
        numbers = [[self._number(f"{name}_{k}", kind) for name, kind in form.numbers] for k, form in enumerate(forms)]
        members = [(form, given) for form, given in zip(forms, numbers, strict=True) for _ in range(form.members)]
        rows = [{name: next(operands) for name in form.names} for form, _ in members]
        inputs = [{name: self._tensor(f"{name}_{k}", x) for name, x in row.items()} for k, row in enumerate(rows)]
        counts = []  # they may be on the host, where their launches would keep an accelerator's from being fused
        for (form, given), row, nodes in zip(members, rows, inputs, strict=True):
            for name, new in self._add_member(form, given, row, nodes).items():
                if name == STEP and not form.derives_numbers:
                    counts.append((nodes[name], new))
                else:
                    self._overwrite(nodes[name], new)
        for old, new in counts:
            self._overwrite(old, new)
        self.graph.output(())
        for node in reversed(self.graph.nodes):  # a rule may leave some of its numbers unused
            if node.target is aten.scalar_tensor.default and not node.users:
                self.graph.erase_node(node)
        return self.graph

    def _add_member(
        self, form: Form, given: list[fx.Node], row: dict[str, Operand], nodes: dict[str, fx.Node]
    ) -> dict[str, fx.Node]:
        """Returns the new values of the tensors that it writes."""
        dtype, device = self._number_dtype(form, row[PARAMETER]), row[PARAMETER].device
        numbers = [self.as_tensor(node, dtype, device) for node in given]
        rule = self.traced(form._replace(members=1), tuple(row.values())).graph
        copies = dict(zip(rule.find_nodes(op="placeholder"), [*numbers, *nodes.values()], strict=True))
        results: Any = self.graph.graph_copy(rule, copies)
        return dict(zip(written_names(form), results, strict=True))

    def _overwrite(self, old: fx.Node, new: fx.Node) -> None:
        """At once, and not at the graph's end: what a parameter's update needs is then freed before the next begins."""
        self._call(aten.copy_.default, old, new).meta |= {"stack_trace": new.meta["stack_trace"], WRITES_AT_ONCE: True}

    def _number_dtype(self, form: Form, parameter: Operand) -> torch.dtype:
        """To derive numbers takes float64 where there is any: in float32, 1 - 0.999 has only four right digits."""
        target = self.options.target(parameter.device)
        if form.derives_numbers and (target is None or torch.float64 in target.capabilities.dtypes):
            return torch.float64
        return compute_dtype(parameter.dtype)

    def _trace(self, form: Form, row: tuple[Operand, ...]) -> fx.GraphModule:
        """A graph from a member's numbers and tensors to the new values of those that it writes."""
        dtype, device = self._number_dtype(form, row[0]), row[0].device
        number_names = [name for name, _ in form.numbers]

        def update(*inputs: Tensor) -> list[Tensor]:
            numbers = dict(zip(number_names, inputs, strict=False))
            parts = zip(form.names, inputs[len(numbers) :], row, strict=True)
            tensors = {name: internals.as_shard(local, operand.sharding) for name, local, operand in parts}
            new = _update(form, dtype, numbers, tensors)
            return [internals.local_part(new[name]) for name in written_names(form)]

        examples = [_example_number(kind or (dtype, device, ())) for _, kind in form.numbers]
        decompositions = {op: entry for op, entry in self.options.extensions.decompositions.items() if entry}
        traced = internals.trace_function(update, [*examples, *map(_example, row)], decompositions)
        for node in traced.graph.nodes:
            node.meta["stack_trace"] = _place_of(type(form.rule).update)
        return traced

    def _number(self, name: str, kind: Any) -> fx.Node:
        node = self.graph.placeholder(name)
        node.meta["val"] = 1.0 if kind is None else _example_number(kind)  # a float input is never specialized
        return node

    def _tensor(self, name: str, operand: Operand) -> fx.Node:
        node = self.graph.placeholder(name)
        node.meta["val"] = _example(operand)
        return node

    def _as_tensor(self, number: fx.Node, dtype: torch.dtype, device: torch.device) -> fx.Node:
        """Inlining turns this back into an argument of the kernels."""
        if isinstance(number.meta["val"], Tensor):
            return number
        return self._call(aten.scalar_tensor.default, number, dtype=dtype, device=device)

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.call_function(op, args, kwargs)
        node.meta["val"] = op(*internals.example(args), **kwargs)
        return node


def _example(operand: Operand) -> Tensor:
    return torch.empty_strided(operand.shape, operand.strides, dtype=operand.dtype, device=operand.device)


def _example_number(kind: Any) -> Tensor:
    dtype, device, shape = kind
    return torch.empty(shape, dtype=dtype, device=device)


@functools.cache
def _place_of(function: Any) -> str:
    """A stack trace of one frame, so that reports lead to the rule."""
    lines, first = inspect.getsourcelines(function)
    return f'File "{inspect.getsourcefile(function)}", line {first}, in {function.__qualname__}\n{lines[0]}'
