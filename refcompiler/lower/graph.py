"""Walks an ATen graph, and gives each node to its lowering or to the library."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.backends.device import Targets
from refcompiler.capture.origins import failure, input_name, origin_of
from refcompiler.ir import expr as ex
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.errors import RefcompilerError
from refcompiler.lower import generate, library, loops, safety, scalars
from refcompiler.lower.builder import Builder
from refcompiler.lower.registry import Unsupported, aten
from refcompiler.lower.sizes import UnboundSize
from refcompiler.lower.user_kernels import UserKernels
from refcompiler.optimizers.graph import WRITES_AT_ONCE
from refcompiler.options import Options

_SETTLED_BY_TRACING = (aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
# Higher-order ops that simply call their bodies. The others read or trace theirs, and get them as they are.
_CALLS_ITS_BODY = ("cond", "while_loop", "while_loop_stack_output", "invoke_subgraph")


Declined = Mapping[pg.Origin, str]


class Lowered(NamedTuple):
    program: pg.Program
    nodes: Mapping[fx.Node, Any]  # what each of the graph's nodes became


def lower(
    module: fx.GraphModule, name: str, targets: Targets, options: Options, declined: Declined | None = None
) -> Lowered:
    """The nodes that are `declined` become library calls, each with its reason."""
    lowering = _GraphLowering(module, name, targets, Builder(options, name), declined or {})
    return Lowered(lowering.run(), lowering.env)


def _calls_its_body(node: fx.Node) -> bool:
    """If a body writes to an operand, its op is wrapped in one that hands it a copy."""
    op = node.args[0] if getattr(node.target, "__name__", "") == "auto_functionalized_v2" else node.target
    return getattr(op, "__name__", "") in _CALLS_ITS_BODY


class _GraphLowering:
    def __init__(self, module: fx.GraphModule, name: str, targets: Targets, b: Builder, declined: Declined) -> None:
        self.module, self.name, self.targets, self.declined = module, name, targets, declined
        self.env: generate.Env = {}
        self.b = b
        self.user_kernels = UserKernels(self.b, self.env)
        self.write_backs: dict[ex.Value, tuple[Array, pg.Origin]] = {}

    def run(self) -> pg.Program:
        b = self.b
        inputs = self._inputs(list(self.module.graph.find_nodes(op="placeholder")))
        self._nodes()
        # The graph is functional: no node sees an input change. So all the changes come last.
        for old, (new, b.origin) in self.write_backs.items():
            b.emit(pg.Map(b.new_version(old), new.expr))
        returned = self.module.graph.output_node().args[0]
        outputs = library.for_host(b, self.env, tuple(returned) if isinstance(returned, list | tuple) else (returned,))
        steps = safety.with_size_checks_first(b.steps)
        return pg.Program(self.name, inputs, steps, outputs, b.strides, b.storage, b.constants, b.sizes.hints)

    def _nodes(self) -> None:
        b = self.b
        for node in self.module.graph.nodes:
            if node.op in ("get_attr", "call_function"):
                b.origin = origin_of(node)
                try:
                    self.env[node] = self._attribute(node) if node.op == "get_attr" else self._call(node)
                except RefcompilerError:
                    raise
                except Exception as error:
                    raise failure("lower", b.origin, error) from error

    def _in_line(self, module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
        """Lowers the step of a loop with this graph's builder, so that its steps can move into this graph."""
        inner = _GraphLowering(module, self.b.fresh_name(self.name), self.targets, self.b, self.declined)
        inner.env.update(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        inner._nodes()
        return [inner.env[node] for node in pg.flat(module.graph.output_node().args[0])]

    def _is_a_generated_loop(self, node: fx.Node) -> bool:
        if node.target is not internals.LOOP and not loops.is_a_while_loop(node):
            return False
        tensors = [x for x in pg.flat(internals.example([node.args[1:], node])) if isinstance(x, torch.Tensor)]
        targets = [(self.targets(x.device), x) for x in tensors]
        is_taken = all(
            target and library.is_plain(x) and x.dtype in target.capabilities.dtypes for target, x in targets
        )
        return is_taken and origin_of(node) not in self.declined

    def _inputs(self, nodes: list[fx.Node]) -> tuple[Any, ...]:
        def rank(node: fx.Node) -> int:
            """A size may be an expression of other inputs, so plain symbols come first and tensors last."""
            traced = node.meta.get("val")
            if isinstance(traced, torch.SymInt):
                return 0 if internals.sympy_of(traced).is_Symbol else 1
            return 2

        inputs = {node: self._input(node, node.meta.get("val")) for node in sorted(nodes, key=rank)}
        # Having no origin marks these steps as the ones that the inputs' layouts are written in.
        self.b.steps[:] = [replace(step, origins=()) for step in self.b.steps]
        return tuple(inputs[node] for node in nodes)

    def _input(self, node: fx.Node, traced: Any) -> Any:
        b = self.b
        if isinstance(traced, torch.Tensor):
            position = len(b.steps)
            value, reveals = library.describe(b, traced, input_name(node))
            as_given = pg.Ref(value, (), (), None)  # its shape is what is about to be read
            b.steps[position:position] = [pg.Bind(f"{{0}}.{how}", (as_given,), symbol) for symbol, _, how in reveals]
            self.env[node] = Array.of(value)
            return value
        learned = b.sizes.learn(traced) if isinstance(traced, torch.SymInt) else None
        if learned and not learned[1]:
            symbol = learned[0]
        else:
            symbol = b.new_symbol(node.name, scalars.is_integer(traced))
            if learned:
                b.steps.append(pg.Bind(f"{{0}}{learned[1]}", (symbol,), learned[0]))
        # A number that was read from data stays itself, for the graph's assertions to test.
        is_size = isinstance(traced, torch.SymInt) and not internals.depends_on_data(traced)
        self.env[node] = b.sizes(traced) if is_size else symbol
        return symbol

    def _attribute(self, node: fx.Node) -> Any:
        b, found = self.b, operator.attrgetter(str(node.target))(self.module)
        if isinstance(found, fx.GraphModule) and all(map(self._is_a_generated_loop, node.users)):
            return found
        if isinstance(found, fx.GraphModule) and all(map(_calls_its_body, node.users)):
            return lower(found, f"{self.name}_{node.name}", self.targets, b.options, self.declined).program
        if not isinstance(found, torch.Tensor):
            return b.constant(found)
        node.meta.setdefault("val", found)
        value, _ = library.describe(b, found, "constant")
        b.constants[value.name] = found
        return Array.of(value)

    def _call(self, node: fx.Node) -> Any:
        b, env, op = self.b, self.env, node.target
        if op in _SETTLED_BY_TRACING:
            return None
        if node.meta.get("val") is None and node.users:
            node.meta["val"] = internals.retrace(op, internals.example(node.args), internals.example(node.kwargs))
        traced = node.meta.get("val")
        if op is operator.getitem:
            return env[node.args[0]][node.args[1]]  # type: ignore[index]
        if self._is_a_generated_loop(node):
            devices = (self.targets(x.device) for x in pg.flat(traced))
            scans = all(device and device.capabilities.recurrences for device in devices)
            return loops.lower_loop(b, self._in_line, node, fx.node.map_arg(node.args, env.__getitem__), scans)
        if op is internals.USER_KERNEL_ON_COPIES:
            return self.user_kernels.launch(node)
        if (whole := self.user_kernels.put_back(node)) is not None:
            return whole
        if op is aten._assert_scalar.default:
            return b.check("{0}", library.for_host(b, env, node.args[0]), message=str(node.args[1]))
        if scalars.is_scalar_op(op, traced):
            return scalars.lower_scalar(b, op, library.for_host(b, env, node.args), traced)
        given = [x for x in pg.flat(internals.example([node.args, node.kwargs])) if isinstance(x, torch.Tensor)]
        mark = len(b.steps)
        try:
            if b.origin in self.declined:
                raise Unsupported(self.declined[b.origin])
            if op is aten.copy_.default:
                return self._write_back(node, given)
            return generate.generate(b, self.targets, env, node, given, traced)
        except (Unsupported, UnboundSize) as refusal:
            b.take_back(mark)
            reason = "the size of its result depends on data" if isinstance(refusal, UnboundSize) else str(refusal)
        if library.has_out_variant(op) and safety.eager_refuses(node):
            reason = safety.REFUSED
        args, kwargs = library.for_host(b, env, (node.args, dict(node.kwargs)))
        return library.call(b, op, args, kwargs, given, traced, reason, stays=b.origin in self.declined)

    def _write_back(self, node: fx.Node, given: list[torch.Tensor]) -> Array:
        b, destination = self.b, node.args[0]
        if not isinstance(destination, fx.Node) or destination.op != "placeholder":
            raise Unsupported("it writes to a tensor that is not an input")
        generate.enter(b, given, given[:1])
        generate.choose_target(b, self.targets, node, given)
        (old, new, *_), _ = generate.operands(b, self.env, node)
        stored = generate.within_bounds(b, lambda *_: b.store(new.expand(old.shape).to(old.dtype)), (), {}, given)
        if WRITES_AT_ONCE in node.meta:
            b.emit(pg.Map(b.new_version(old.expr.value), stored.expr))
        else:
            self.write_backs[old.expr.value] = stored, b.origin
        return old if any(user.op == "output" for user in node.users) else stored
