"""Programs and kernels as text, for people to read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir import program as pg
from refcompiler.ir.combiner import Combiner, Recurrence
from refcompiler.ir.ops import dtype_name

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}


class ExprWriter:
    """Writes expressions. One that is used twice is named where it first appears, as in (t0 := a + b) * t0."""

    def __init__(self, roots: Iterable[ex.Expr]) -> None:
        uses = Counter(child for node in ex.walk(roots) for child in node.children)
        self._shared = {node for node, count in uses.items() if count > 1 and node.children}
        self._names: dict[ex.Expr, str] = {}

    def index(self, index: ix.Index) -> str:
        return ix.render(index, self._atom)

    def _atom(self, atom: ix.Atom) -> str:
        return self.expr(atom.expr, True) if isinstance(atom, ix.Indirect) else ix.spell_python(atom, self._atom)

    def element(self, value: ex.Value, at: ix.Shape) -> str:
        return f"{value.name}[{', '.join(map(self.index, at))}]"

    def exprs(self, nodes: Iterable[ex.Expr]) -> str:
        return ", ".join(map(self.expr, nodes))

    def expr(self, node: ex.Expr, nested: bool = False) -> str:
        if node in self._names:
            return self._names[node]
        text, loose = self._text(node)
        if node in self._shared:
            self._names[node] = f"t{len(self._names)}"
            return f"({self._names[node]} := {text})"
        return f"({text})" if nested and loose else text

    def _text(self, node: ex.Expr) -> tuple[str, bool]:
        match node:
            case ex.Const(value, _):
                return (f"{value:.9g}" if isinstance(value, float) else str(value)), False
            case ex.Scalar(symbol):
                return str(symbol), False
            case ex.Var(name, _):
                return name, False
            case ex.IndexValue(index, dtype):
                return f"{dtype_name(dtype)}({self.index(index)})", False
            case ex.NonNegative(index):
                return f"{self.index(index)} >= 0", True
            case ex.Load(value, at):
                return self.element(value, at), False
            case ex.Op(name, (a, b)) if name in _INFIX:
                return f"{self.expr(a, True)} {_INFIX[name]} {self.expr(b, True)}", True
            case ex.Op(name, _):
                function = name
            case ex.Cast(_, dtype):
                function = dtype_name(dtype)
            case ex.Bitcast(_, dtype):
                function = f"bits_as_{dtype_name(dtype)}"
            case _:
                function = type(node).__name__.lower()
        return f"{function}({self.exprs(node.operands)})", False


def format_expr(node: ex.Expr) -> str:
    return ExprWriter([node]).expr(node)


def declaration(value: ex.Value) -> str:
    return f"{value.name}: {dtype_name(value.dtype)}[{', '.join(map(ix.render, value.shape))}]"


def _loops(extents: ix.Shape, start: int = 0) -> str:
    return ", ".join(f"i{start + k} < {ix.render(extent)}" for k, extent in enumerate(extents))


def _combiner(combiner: Combiner) -> str:
    if not isinstance(combiner, Recurrence):
        return combiner.name
    w = ExprWriter(combiner.update)
    parameters = [w.exprs(combiner.previous), "first", *map(w.expr, combiner.inputs)]
    return f"({', '.join(parameters)} -> {w.exprs(combiner.update)})"


def _argument(x: Any) -> str:
    match x:
        case pg.Ref(value, shape, at, _):
            return value.name if x.is_whole else f"view({ExprWriter([]).element(value, at)} for {_loops(shape)})"
        case pg.Into(value):
            return f"into({value.name})"
        case pg.Constant(name) | pg.Operator(name) | pg.Program(name):
            return name
        case list() | tuple():
            return f"[{', '.join(map(_argument, x))}]"
    return ix.render(x) if ix.is_symbolic(x) else repr(x)


def _factors(product: pg.Product | kn.Dot, w: ExprWriter) -> str:
    text = w.exprs((product.left, product.right))
    if product.terms:
        text += ", for terms from {} to {}".format(*map(w.expr, product.terms))
    if product.group:
        group = pg.RowGroup(*product.group)
        text += f", in groups of rows from {w.expr(group.first)} to {w.expr(group.end)}"
    return text


def format_step(step: pg.Step) -> str:
    targets = ", ".join([*map(declaration, step.writes), *map(str, step.binds)]) or "_"
    w = ExprWriter(step.exprs if isinstance(step, pg.Loop) else [])
    match step:
        case pg.Map():
            return f"{targets} = {w.expr(step.body)}"
        case pg.Reduce() | pg.LastState():
            loops = _loops(step.reduced, len(step.extents) - len(step.reduced))
            how = "partial " * isinstance(step, pg.SplitReduce) + _combiner(step.combiner)
            return f"{targets} = {how} over {loops} of {w.exprs(step.body)}"
        case pg.Product():
            loops = _loops(step.reduced, len(step.output.shape))
            return f"{targets} = dot{' by rows' * step.by_rows} over {loops} of {_factors(step, w)}"
        case pg.Scan():
            way = f"{'back ' * step.reverse}along i{step.dim}"
            return f"{targets} = running {_combiner(step.combiner)} {way} of {w.exprs(step.body)}"
        case pg.Scatter():
            update = f"[{', '.join(map(w.index, step.at))}] {step.combiner.name if step.combiner else ''}="
            condition = "" if step.condition is ex.TRUE else f" if {w.expr(step.condition)}"
            return f"{targets} = {step.base} with {update} {w.expr(step.update)} for {_loops(step.domain)}{condition}"
        case pg.Extern():
            arguments = [*map(_argument, step.args), *(f"{k}={_argument(v)}" for k, v in step.kwargs.items())]
            return f"{targets} = call {step.op.path}({', '.join(arguments)})"
        case pg.Formula():
            text = step.formula.format(*map(_argument, step.operands))
            return f"{targets} = {text}" if isinstance(step, pg.Bind) else f"check {text}"
    raise TypeError(f"unknown step {type(step).__name__}")


def format_program(program: pg.Program) -> str:
    inputs = (declaration(x) if isinstance(x, ex.Value) else str(x or "_") for x in program.inputs)
    lines, bodies, shown = [f"program {program.name}({', '.join(inputs)}):"], list[str](), None
    for step in program.steps:
        if step.origins and step.origins[-1].code and step.origins[-1].code != shown:
            shown = step.origins[-1].code
            lines.append(f"    # {shown}")
        overwritten = [program.storage[value].name for value in step.writes if value in program.storage]
        lines.append(f"    {format_step(step)}" + "".join(f"  (in place of {name})" for name in overwritten))
        if isinstance(step, pg.Extern):
            bodies += map(format_program, step.bodies)
    lines.append(f"    return {', '.join(map(_argument, program.outputs))}")
    return "\n\n".join([*bodies, "\n".join(lines)])


def _statement(statement: kn.Statement) -> str:
    w = ExprWriter(statement.exprs)
    match statement:
        case kn.Let(var, value):
            return f"{var.name} = {w.expr(value)}"
        case kn.Store(buffer, address, value):
            return f"{w.element(buffer, (address,))} = {w.expr(value)}"
        case kn.Fold(names, combiner, state, running):
            return f"{w.exprs(names)} = {'scan' if running else 'fold'} {_combiner(combiner)}({w.exprs(state)})"
        case kn.Dot(ex.Value() as buffer, address=address) if statement.crosses_rows:
            return f"{w.element(buffer, (address,))} = across rows dot({w.exprs(statement.exprs)})"
        case kn.Dot(result):
            return f"{result.name}{'[:]' * isinstance(result, ex.Value)} = dot({_factors(statement, w)})"
        case kn.Accumulate(buffers, address, combiner, state):
            targets = ", ".join(w.element(buffer, (address,)) for buffer in buffers)
            return f"{targets} = across rows {combiner.name}({w.exprs(state)})"
        case kn.Update(buffer, address, value, condition, how):
            text = f"{w.element(buffer, (address,))} {how.name if how else ''}= {w.expr(value)}"
            return text if condition is ex.TRUE else f"{text} if {w.expr(condition)}"


def format_kernel(kernel: kn.Kernel, name: str = "") -> str:
    lines = [f"kernel {name}({', '.join([*map(declaration, kernel.buffers), *map(str, kernel.scalars)])}):"]
    lines.append(f"    parallel for {_loops(kernel.outer)}:" if kernel.outer else "    once:")
    lines[-1] += f"  # split in {kernel.splits}" if kernel.splits else "  # all side by side" * kernel.is_horizontal
    lines += [f"        scratch {declaration(value)}" for value in kernel.scratch]
    for phase in kernel.phases:
        if phase.inner:
            lines.append(f"        for {_loops(phase.inner, len(kernel.outer))}:")
        lines += [" " * (12 if phase.inner else 8) + _statement(statement) for statement in phase.statements]
    return "\n".join(lines)
