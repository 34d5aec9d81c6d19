"""Walks an ATen graph, and gives each node to its lowering or to the library."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.backends.device import Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.errors import CompileError, RefcompilerError
from refcompiler.lower import library, registry, scalars
from refcompiler.lower.array import Array, as_array
from refcompiler.lower.builder import Builder
from refcompiler.lower.registry import Unsupported, aten
from refcompiler.lower.sizes import UnboundSize
from refcompiler.options import Options
from refcompiler.origins import input_name, origin_of

_LITERALS = (int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_SETTLED_BY_TRACING = (aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
# Higher-order ops that simply call their bodies. The others read or trace theirs, and get them as they are.
_CALLS_ITS_BODY = ("cond", "while_loop", "while_loop_stack_output", "invoke_subgraph")


def lower(module: fx.GraphModule, name: str, targets: Targets, options: Options) -> pg.Program:
    return _GraphLowering(module, name, targets, options).run()


def _traced(x: Any) -> Any:
    return fx.node.map_arg(x, lambda node: node.meta.get("val"))


class _GraphLowering:
    def __init__(self, module: fx.GraphModule, name: str, targets: Targets, options: Options) -> None:
        self.module, self.name, self.targets = module, name, targets
        self.b = Builder(options)
        self.env: dict[fx.Node, Any] = {}
        copies = [node for node in module.graph.nodes if node.target is aten.copy_.default]
        self.mutated = {node.args[0] for node in copies}
        self.write_backs: dict[ex.Value, tuple[Array, pg.Origin]] = {}

    def run(self) -> pg.Program:
        b = self.b
        inputs = self._inputs(list(self.module.graph.find_nodes(op="placeholder")))
        for node in self.module.graph.nodes:
            if node.op in ("get_attr", "call_function"):
                b.origin = origin_of(node)
                try:
                    self.env[node] = self._attribute(node) if node.op == "get_attr" else self._call(node)
                except RefcompilerError:
                    raise
                except Exception as error:
                    raise CompileError(
                        f"stage 'lower' failed in {b.origin}\n  {type(error).__name__}: {error}"
                    ) from error
        # The graph is functional: no node sees an input change. So all the changes come last.
        for old, (new, b.origin) in self.write_backs.items():
            b.emit(pg.Map(b.new_version(old), new.expr))
        returned = self.module.graph.output_node().args[0]
        outputs = tuple(self._for_host(list(returned) if isinstance(returned, list | tuple) else [returned]))
        return pg.Program(self.name, inputs, tuple(b.steps), outputs, b.strides, b.storage, b.constants, b.sizes.hints)

    def _inputs(self, nodes: list[fx.Node]) -> tuple[Any, ...]:
        b, inputs = self.b, {}
        # Numbers come first, since a tensor's size may be an expression of them.
        for node in sorted(nodes, key=lambda node: isinstance(node.meta.get("val"), torch.Tensor)):
            traced = node.meta.get("val")
            if isinstance(traced, torch.Tensor):
                inputs[node], reveals = library.describe(b, traced, input_name(node))
                b.steps += [pg.Bind(f"{{0}}.{how}", (pg.Ref.whole(v, None),), symbol) for symbol, v, how in reveals]
                self.env[node] = Array.of(inputs[node])
            elif (
                isinstance(traced, torch.SymInt)
                and internals.sympy_of(traced).is_Symbol
                and (new := b.sizes.learn(traced))
            ):
                inputs[node] = self.env[node] = new[0]
            else:
                integer = isinstance(traced, int | torch.SymInt | torch.SymBool)
                symbol = (ix.size_symbol if integer else ix.host_symbol)(b.fresh_name(node.name))
                inputs[node] = self.env[node] = symbol
        for node in nodes:
            if isinstance(traced := node.meta.get("val"), torch.SymInt) and not internals.sympy_of(traced).is_Symbol:
                if learned := b.sizes.learn(traced):
                    b.steps.insert(0, pg.Bind(f"{{0}}{learned[1]}", (inputs[node],), learned[0]))
            if isinstance(traced, torch.SymInt) and not internals.depends_on_data(traced):
                try:
                    self.env[node] = b.sizes(traced)
                except UnboundSize:
                    continue
        return tuple(inputs[node] for node in nodes)

    def _attribute(self, node: fx.Node) -> Any:
        b, found = self.b, operator.attrgetter(str(node.target))(self.module)
        if isinstance(found, fx.GraphModule) and all(
            getattr(u.target, "__name__", "") in _CALLS_ITS_BODY for u in node.users
        ):
            return lower(found, f"{self.name}_{node.name}", self.targets, b.options)
        if not isinstance(found, torch.Tensor):
            return self._constant(found)
        value, _ = library.describe(b, found, "constant")
        b.constants[value.name] = found
        return Array.of(value)

    def _constant(self, x: object) -> pg.Constant:
        name = self.b.fresh_name("constant")
        self.b.constants[name] = x
        return pg.Constant(name)

    def _for_host(self, tree: Any) -> Any:
        """Arguments as Python code takes them: real tensors, laid out as traced."""

        def convert(x: Any, traced: Any) -> Any:
            if isinstance(x, list | tuple):
                return type(x)(convert(item, t) for item, t in zip(x, traced, strict=True))
            if not isinstance(x, Array):
                return x
            assert isinstance(x.expr, ex.Load), "between nodes, an array is a view of a value"
            if x.expr.value not in self.b.strides or traced is None:
                return pg.Ref.whole(x.expr.value, self.b.strides.get(x.expr.value))
            return pg.Ref(x.expr.value, x.shape, x.expr.at, self.b.sizes.shape(traced.stride()))

        def leaf(x: Any) -> Any:
            if isinstance(x, fx.Node):
                return convert(self.env[x], x.meta.get("val"))
            if isinstance(x, torch.SymInt):
                return self.b.sizes(x)
            if internals.is_operator(x):
                return pg.Operator(internals.op_path(x))
            return x if isinstance(x, _LITERALS) else self._constant(x)

        return pg.map_tree(leaf, tree)

    def _call(self, node: fx.Node) -> Any:
        b, op, traced = self.b, node.target, node.meta.get("val")
        if op is operator.getitem:
            return self.env[node.args[0]][node.args[1]]  # type: ignore[index]
        if op in _SETTLED_BY_TRACING:
            return None
        if op is aten._assert_scalar.default:
            return b.emit(pg.Check("{0}", self._for_host(node.args[:1]), str(node.args[1])))
        if scalars.is_scalar_op(op, traced):
            return scalars.lower_scalar(b, op, self._for_host(node.args), traced)
        given = [x for x in pg.flat(_traced([node.args, node.kwargs])) if isinstance(x, torch.Tensor)]
        if traced is None and node.users and op is not aten.copy_.default:
            traced = internals.retrace(op, _traced(node.args), _traced(node.kwargs))
        mark = len(b.steps)
        try:
            if op is aten.copy_.default:
                return self._write_back(node, given)
            return self._generate(node, given, traced)
        except (Unsupported, UnboundSize) as refusal:
            b.steps[mark:] = [step for step in b.steps[mark:] if isinstance(step, pg.Bind)]
            reason = "the size of its result depends on data" if isinstance(refusal, UnboundSize) else str(refusal)
        args, kwargs = self._for_host((node.args, dict(node.kwargs)))
        return library.call(b, op, args, kwargs, given, traced, reason)

    def _enter(self, node: fx.Node, given: list[torch.Tensor], results: list[Any], is_view: bool = False) -> None:
        """Points the builder at a node, or raises Unsupported if no kernel could take its tensors."""
        b = self.b
        made = [x for x in results if isinstance(x, torch.Tensor)]
        if not made or not all(map(library.is_plain, given + made)):
            raise Unsupported("a tensor is sparse, nested, conjugated or has no data")
        b.traced, b.device = results, made[0].device
        for x in made:
            b.sizes.shape((*x.shape, *x.stride()))
        if is_view:
            return
        if (target := self.targets(b.device)) is None:
            raise Unsupported(f"no back end is registered for {b.device.type}")
        b.target = target
        scalar_types = {type(x) for x in pg.flat([node.args, node.kwargs])}
        for x in given + made:
            on_host = x.device != b.device and x.is_cpu and x.dim() == 0
            if x.device != b.device and not on_host:
                raise Unsupported("it copies between devices")
            if x.is_complex() or complex in scalar_types or not (on_host or x.dtype in target.capabilities.dtypes):
                raise Unsupported(
                    f"{target.name} kernels have no {'complex numbers' if complex in scalar_types else x.dtype}"
                )

    def _operands(self, node: fx.Node) -> Any:
        def operand(source: fx.Node) -> Any:
            x, traced = self.env[source], source.meta.get("val")
            if not isinstance(x, Array) or traced is None or traced.device == self.b.device:
                return x
            # A 0-d CPU tensor in an accelerator's op travels as a kernel argument.
            integer = not x.dtype.is_floating_point
            return as_array(self.b.bind("number", integer, "{0}.item()", self._for_host(source)), x.dtype)

        return fx.node.map_arg((node.args, node.kwargs), operand)

    def _generate(self, node: fx.Node, given: list[torch.Tensor], traced: Any) -> Any:
        b, lowering = self.b, registry.find(node.target)
        if lowering is None or internals.mutates_arguments(node.target):
            raise Unsupported(library.reason_without_lowering(node.target))
        many = isinstance(traced, list | tuple)
        self._enter(node, given, list(traced) if many else [traced], lowering.is_view)
        if not lowering.takes_empty and any(0 in b.sizes.shape(x.shape) for x in given):
            raise Unsupported("an argument is empty")
        base = node
        while base.args and isinstance(base.args[0], fx.Node) and str(base.target).split(".")[1].endswith("_scatter"):
            base = base.args[0]
            if base.op != "call_function" or not internals.is_operator(base.target):
                break
        b.updates_input = base in self.mutated
        args, kwargs = self._operands(node)
        mark = len(b.steps)
        lowered = lowering.function(b, *args, **kwargs)
        if lowering.is_view:
            return lowered
        made = {value for step in b.steps[mark:] for value in step.writes}
        stored = [self._store(x, t, made) for x, t in zip(lowered if many else [lowered], b.traced, strict=True)]
        return stored if many else stored[0]

    def _store(self, x: Array | None, traced: torch.Tensor | None, made: set[ex.Value]) -> Array | None:
        if traced is None:
            return None
        b = self.b
        shape, strides = b.sizes.shape(traced.shape), b.sizes.shape(traced.stride())
        if 0 in shape or x is None:
            x = as_array(0, traced.dtype)
        if any(stride == 0 and size != 1 for size, stride in zip(shape, strides, strict=True)) and 0 not in shape:
            raise Unsupported("its result overlaps itself")
        x = (x.reshape(shape) if x.rank > len(shape) else x.expand(shape)).to(traced.dtype)
        if self._adopt(x, strides, made):
            return x
        value = b.new_value(traced.dtype, shape, strides)
        b.emit(pg.Map(value, x.expr))
        return Array.of(value)

    def _adopt(self, x: Array, strides: ix.Shape, made: set[ex.Value]) -> bool:
        """Whether a result is simply a value that its lowering made, laid out as traced, and so needs no copy."""
        if not isinstance(x.expr, ex.Load) or (value := x.expr.value) not in made:
            return False
        dims = [dim for dim, size in enumerate(x.shape) if size != 1]
        own = [(i, size) for i, size in zip(x.expr.at, value.shape, strict=True) if size != 1]
        if own != [(ix.axis(dim), x.shape[dim]) for dim in dims]:
            return False
        wanted = {ix.axis(dim): strides[dim] for dim in dims}
        layout = tuple(wanted.get(i, stride) for i, stride in zip(x.expr.at, self.b.strides[value], strict=True))
        if layout != self.b.strides[value]:
            return False
        made.remove(value)
        return True

    def _write_back(self, node: fx.Node, given: list[torch.Tensor]) -> Array:
        destination = node.args[0]
        if not isinstance(destination, fx.Node) or destination.op != "placeholder":
            raise Unsupported("it writes to a tensor that is not an input")
        self._enter(node, given, given[:1])
        (old, new, *_), _ = self._operands(node)
        new = new.expand(old.shape).to(old.dtype)
        self.write_backs[old.expr.value] = self.b.store(new), self.b.origin
        is_returned = any(user.op == "output" for user in node.users)
        return old if is_returned else self.write_backs[old.expr.value][0]
