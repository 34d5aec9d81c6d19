"""The evaluator: runs the IR as it stands, a whole loop at a time, with PyTorch's own arithmetic.

It is the oracle between stages. If a program evaluates wrongly the fault is in lowering; if only its kernels do, it
is in scheduling; and if they are right here and wrong on the device, it is in the emitter.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir import program as pg
from refcompiler.ir.combiner import Combiner, Recurrence
from refcompiler.ir.errors import RefcompilerError, raise_fault

Tensor = torch.Tensor


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "min": torch.minimum,
    "max": torch.maximum,
    "idiv": functools.partial(torch.div, rounding_mode="trunc"),
    "irem": torch.fmod,
    "fma": lambda a, b, c: (a.double() * b.double() + c.double()).to(a.dtype),
}


def arithmetic(node: ex.Expr, value_of: Callable[[ex.Expr], Tensor]) -> Tensor:
    """The nodes whose value follows from those of their operands alone."""
    match node:
        case ex.Const(value, dtype):
            return torch.tensor(value, dtype=dtype)
        case ex.Op(name, args):
            return (FUNCTIONS.get(name) or getattr(torch, name))(*map(value_of, args))
        case ex.Cast(operand, dtype):
            return value_of(operand).to(dtype)
        case ex.Bitcast(operand, dtype):
            return value_of(operand).contiguous().view(dtype)
    raise TypeError(f"unknown expression {type(node).__name__}")


class _Grid:
    """Evaluates expressions at every point of some loops at once. Only `active` points load or report faults."""

    def __init__(self, shape: Sequence[int], known: dict[Any, Any], faults: list[int], active: Any = True) -> None:
        self.shape, self.known, self.faults = tuple(shape), known, faults
        self.active = torch.as_tensor(active)
        self._done: dict[ex.Expr, Tensor] = {}

    def index(self, index: ix.Index) -> Tensor:
        def value_of(atom: ix.Atom) -> Any:
            if isinstance(atom, ix.Indirect):
                return self(atom.expr)
            if (number := ix.axis_number(atom)) is None:
                return self.known[atom]
            return torch.arange(self.shape[number]).reshape(-1, *[1] * (len(self.shape) - number - 1))

        return torch.as_tensor(ix.evaluate(index, value_of), dtype=torch.int64).expand(self.shape)

    def __call__(self, node: ex.Expr) -> Tensor:
        if node not in self._done:
            self._done[node] = self._evaluate(node).expand(self.shape)
        return self._done[node]

    def where(self, condition: Tensor) -> _Grid:
        return _Grid(self.shape, self.known, self.faults, self.active & condition)

    def _evaluate(self, node: ex.Expr) -> Tensor:
        match node:
            case ex.Scalar(symbol):
                return torch.tensor(self.known[symbol], dtype=torch.float64)
            case ex.Var():
                found = self.known[node]
                return found.reshape(found.shape + (1,) * (len(self.shape) - found.dim()))
            case ex.IndexValue(index, dtype):
                return self.index(index).to(dtype)
            case ex.NonNegative(index):
                return self.index(index) >= 0
            case ex.Load(value, at):
                return self._load(value, at)
            case ex.Guarded(condition, value, otherwise):
                holds = self(condition)
                return torch.where(holds, self.where(holds)(value), self.where(~holds)(otherwise))
            case ex.Checked(condition, value, fallback, fault):
                if (self.active & ~self(condition)).any():
                    self.faults.append(fault)
                return torch.where(self(condition), self(value), self(fallback))
        return arithmetic(node, self)

    def _active(self, values: Tensor) -> Tensor:
        values = values.expand(self.shape)
        return values.flatten() if self.active.all() else values[self.active.expand(self.shape)]

    def positions(self, value: ex.Value, at: ix.Shape) -> tuple[Tensor, ...]:
        """The active points' positions in a tensor. A scratch array has the row's position in front."""
        tensor = self.known[value]
        found = tuple(self._active(self.index(index)) for index in (*ix.axes(tensor.dim() - len(at)), *at))
        if any(((position < 0) | (position >= size)).any() for position, size in zip(found, tensor.shape, strict=True)):
            raise RefcompilerError(f"the IR reaches outside {value.name}, at {list(at)}")
        return found

    def _load(self, value: ex.Value, at: ix.Shape) -> Tensor:
        found = self.known[value][self.positions(value, at)]
        if self.active.all():
            return found.view(self.shape) if found.dim() else found.clone()
        result = torch.zeros(self.shape, dtype=value.dtype)
        result[self.active.expand(self.shape)] = found
        return result

    def store(self, target: ex.Value, at: ix.Shape, values: Tensor, combiner: Combiner | None = None) -> None:
        tensor, positions = self.known[target], self.positions(target, at)
        values = self._active(values)
        place = sum(
            map(operator.mul, positions, ix.dense_strides(tuple(tensor.shape))),
            torch.zeros_like(values, dtype=torch.int64),
        )
        result = tensor.flatten().clone()
        scatter(result, place, values, combiner)
        tensor.copy_(result.view(tensor.shape))


def scatter(result: Tensor, place: Tensor, values: Tensor, combiner: Combiner | None) -> None:
    """Updates a flat tensor. Values that meet at a place take turns, in order."""
    while len(place):
        first = torch.full(result.shape, len(place)).scatter_reduce(0, place, torch.arange(len(place)), "amin")
        now = first[place] == torch.arange(len(place))
        old = [result[place[now]].to(values.dtype)]
        new = combine(combiner, old, [values[now]])[0] if combiner else values[now]
        result[place[now]] = new.to(result.dtype)
        place, values = place[~now], values[~now]


def combine(combiner: Combiner, a: Sequence[Tensor], b: Sequence[Tensor]) -> list[Tensor]:
    names = [[ex.Var(f"{name}{k}", x.dtype) for k, x in enumerate(side)] for name, side in (("a", a), ("b", b))]
    grid = _Grid(a[0].shape, dict(zip(names[0] + names[1], [*a, *b], strict=True)), [])
    return [grid(expr) for expr in combiner.combine(*names)]


def reduce(combiner: Combiner, state: Sequence[Tensor], kept: int) -> list[Tensor]:
    """Folds all dimensions from number `kept` on, pairwise."""
    if isinstance(combiner, Recurrence):
        return [x[..., -1] for x in scan(combiner, state, kept)]
    shape = state[0].shape[:kept]
    state = [x.reshape(*shape, math.prod(x.shape[kept:])) for x in state]
    idle = [_Grid((*shape, 1), {}, [])(value) for value in combiner.identity]
    while (length := state[0].shape[-1]) != 1:
        if length % 2 or not length:
            state = [torch.cat(pair, -1) for pair in zip(state, idle, strict=True)]
        else:
            state = combine(combiner, [x[..., ::2] for x in state], [x[..., 1::2] for x in state])
    return [x[..., 0] for x in state]


def _contract(grid: _Grid, factors: Sequence[ex.Expr], kept: Sequence[int]) -> Tensor:
    """Each factor is evaluated along its own axes alone."""
    operands: list[Any] = []
    for factor in factors:
        # Variables and scratch arrays differ from row to row, though they name no outer axis.
        rows = [grid.known[node].dim() for node in ex.walk([factor]) if isinstance(node, ex.Var)]
        rows += [grid.known[load.value].dim() - len(load.at) for load in ex.loads([factor])]
        outer = max(rows, default=0)
        shape = [size if k < outer or ix.axis(k) in factor.symbols else 1 for k, size in enumerate(grid.shape)]
        operands += [_Grid(shape, grid.known, grid.faults)(factor), list(range(len(shape)))]
    covered = torch.broadcast_shapes(*(x.shape for x in operands[::2]))
    repeats = math.prod(size for k, size in enumerate(grid.shape) if k not in kept and covered[k] != size)
    return (torch.einsum(*operands, list(kept)) * repeats).expand([grid.shape[k] for k in kept])


def _multiply(grid: _Grid, product: pg.Product | kn.Dot, rank: int) -> Tensor:
    """The sums over all the axes after the first `rank`."""

    def sums(rewrite: Callable[[ex.Expr], ex.Expr]) -> Tensor:
        factors = [rewrite(product.left), rewrite(product.right)]
        if product.terms:
            first, end = (ex.as_index(rewrite(x)) for x in product.terms)
            counts = ex.in_range(ix.sub(ix.axis(rank), first), ix.sub(end, first))
            factors = [ex.guarded(counts, x, ex.const(0, x.dtype)) for x in factors]
        return _contract(grid, factors, range(rank))

    if not product.group:
        return sums(lambda x: x)
    # One group at a time, so that no matrix is repeated for each row.
    number = ex.as_index(pg.RowGroup(*product.group).number)
    numbers = _Grid(grid.shape[:rank], grid.known, grid.faults).index(number)
    result = torch.zeros(numbers.shape, dtype=product.left.dtype)
    for each in numbers.unique().tolist():
        result = torch.where(numbers == each, sums(ex.Rewriter({number: each})), result)
    return result


def scan(combiner: Combiner, state: Sequence[Tensor], dim: int) -> list[Tensor]:
    if isinstance(combiner, Recurrence):
        first = [torch.zeros_like(state[0].select(dim, 0), dtype=dtype) for dtype in combiner.dtypes]
        elements = zip(*(x.unbind(dim) for x in state), strict=True)
        _, *states = itertools.accumulate(elements, functools.partial(combine, combiner), initial=first)
        return [torch.stack(history, dim) for history in zip(*states, strict=True)]
    state, reach = [x.movedim(dim, -1) for x in state], 1
    while reach < state[0].shape[-1]:
        later = combine(combiner, [x[..., :-reach] for x in state], [x[..., reach:] for x in state])
        state, reach = [torch.cat([x[..., :reach], y], -1) for x, y in zip(state, later, strict=True)], 2 * reach
    return [x.movedim(-1, dim) for x in state]


def _sizes(shape: ix.Shape, known: dict[Any, Any]) -> list[int]:
    return [ix.evaluate(size, known.__getitem__) for size in shape]


def flat_buffers(kernel: kn.Kernel, args: Sequence[Any], known: dict[Any, Any]) -> dict[ex.Value, Tensor]:
    """The memory behind each of a launch's tensors, as the kernel sees it."""
    return {
        buffer: tensor.detach().as_strided(_sizes(buffer.shape, known) if tensor.numel() else [0], [1])
        for buffer, tensor in zip(kernel.buffers, args, strict=False)
    }


def evaluate_kernel(kernel: kn.Kernel, *args: Any) -> int:
    """Runs a kernel as its launcher would, and returns its faults."""
    known: dict[Any, Any] = dict(zip(kernel.scalars, args[len(kernel.buffers) :], strict=True))
    memory = flat_buffers(kernel, args, known)
    known |= {buffer: tensor.cpu() for buffer, tensor in memory.items()}
    outer, faults = _sizes(kernel.outer, known), list[int]()
    known |= {array: torch.zeros(outer + _sizes(array.shape, known), dtype=array.dtype) for array in kernel.scratch}
    for phase in kernel.phases:
        grid = _Grid(outer + _sizes(phase.inner, known), known, faults)
        for statement in phase.statements:
            _execute(statement, grid, len(outer), kernel.splits)
    for buffer in kernel.written & memory.keys():
        memory[buffer].copy_(known[buffer])
    return functools.reduce(operator.or_, faults, 0)


def _execute(statement: kn.Statement, grid: _Grid, outer: int, splits: int) -> None:
    match statement:
        case kn.Let(var, value):
            grid.known[var] = grid(value)
        case kn.Store(buffer, address, value):
            grid.store(buffer, (address,), grid(value))
        case kn.Dot(ex.Value() as buffer, address=address) if statement.crosses_rows:
            kept = [k for k in range(len(grid.shape)) if ix.axis(k) in ix.symbols(address)]
            sums = _contract(grid, statement.exprs, kept)
            place = ix.substitute(address, dict(zip(map(ix.axis, kept), ix.axes(len(kept)), strict=True)))
            _Grid(sums.shape, grid.known, grid.faults).store(buffer, (place,), sums)
        case kn.Dot(result):
            grid.known[result] = _multiply(grid, statement, outer + isinstance(result, ex.Value))
        case kn.Fold(variables, combiner, state, running):
            grid.known.update(
                zip(variables, (scan if running else reduce)(combiner, list(map(grid, state)), outer), strict=True)
            )
        case kn.Update(buffer, address, value, condition, how):
            chosen = grid.where(grid(condition))
            chosen.store(buffer, (address,), chosen(value), how)
        case kn.Accumulate():
            _accumulate(statement, grid, outer, splits or 1)


def _in_parts(combiner: Combiner, state: Sequence[Tensor], outer: int, splits: int) -> list[Tensor]:
    """Makes the first `outer` dimensions into two: a run of rows, and the place in it."""
    rows, rest = math.prod(state[0].shape[:outer]), state[0].shape[outer:]
    run = -(-rows // splits)
    idle = (_Grid((run * splits - rows, *rest), {}, [])(value) for value in combiner.identity)
    padded = (torch.cat([x.reshape(rows, *rest), fill]) for x, fill in zip(state, idle, strict=True))
    return [x.view(splits, run, *rest) for x in padded]


def _accumulate(statement: kn.Accumulate, grid: _Grid, outer: int, splits: int) -> None:
    inner = range(outer, len(grid.shape))
    kept = [k for k in inner if ix.axis(k) in ix.symbols(statement.address)]
    order = [*range(outer), *kept, *(k for k in inner if k not in kept)]
    state = _in_parts(statement.combiner, [grid(expr).permute(order) for expr in statement.state], outer, splits)
    totals = reduce(statement.combiner, [x.movedim(1, -1) for x in state], 1 + len(kept))
    results = _Grid(totals[0].shape, grid.known, grid.faults)
    address = ix.substitute(statement.address, dict(zip(map(ix.axis, kept), ix.axes(len(kept), 1), strict=True)))
    for buffer, total in zip(statement.buffers, totals, strict=True):
        results.store(buffer, (ix.add(address, ix.mul(ix.axis(0), len(grid.known[buffer]) // splits)),), total)


def find_operator(path: str) -> Callable[..., Any]:
    return functools.reduce(getattr, path.split("."), torch.ops)  # type: ignore[return-value]


def evaluate_program(
    program: pg.Program, inputs: Sequence[Any], resolve: Callable[[str], Callable[..., Any]] = find_operator
) -> list[Any]:
    """Runs a program and updates its mutated inputs. `resolve` finds library ops; bodies reach them as functions."""
    machine = Machine(program, inputs, resolve)
    with torch.no_grad():
        for step in program.steps:
            machine.run(step)
        return machine.finish()


class Machine:
    """Runs a program a step at a time. `known` keeps every value and symbol."""

    def __init__(
        self, program: pg.Program, inputs: Sequence[Any], resolve: Callable[[str], Callable[..., Any]]
    ) -> None:
        self.program, self.resolve = program, resolve
        self.known: dict[Any, Any] = dict(zip(program.inputs, inputs, strict=True))
        for name, constant in program.constants.items():
            self.known.update((value, constant) for value in program.strides if value.name == name)

    def finish(self) -> list[Any]:
        """Updates the mutated inputs, and returns the outputs."""
        for version, root in self.program.storage.items():
            if root in self.program.inputs and version in self.known:
                self.known[version] = self.known[root].copy_(self.known[version])
        return list(pg.map_tree(self.argument, self.program.outputs))

    def conform(self, value: ex.Value) -> Tensor:
        """Gives a tensor that we did not make its traced strides."""
        found = self.known[value]
        if value in self.program.strides and found is not None:
            strides = _sizes(self.program.strides[value], self.known)
            if any(size > 1 and a != b for size, a, b in zip(found.shape, found.stride(), strides, strict=True)):
                distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
                self._new(value)[distinct] = found[distinct]
        return self.known[value]

    def elements(self, shape: ix.Shape, expr: ex.Expr) -> Tensor:
        """The array whose element [i0, i1, ...] is the expression, on the host."""
        symbols = {symbol: self.known[symbol] for symbol in pg.symbols_in([shape, list(expr.symbols)])}
        tensors = {load.value: self.known[load.value].cpu() for load in ex.loads([expr])}
        return _Grid(_sizes(shape, self.known), symbols | tensors, [])(expr)

    def _new(self, value: ex.Value) -> Tensor:
        shape, strides = _sizes(value.shape, self.known), _sizes(self.program.strides[value], self.known)
        self.known[value] = torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
        return self.known[value]

    def argument(self, x: Any) -> Any:
        match x:
            case pg.Ref(value, shape, at, strides):
                base = self.known[value]
                if base is None or strides is None or value not in self.program.strides:
                    return base
                first = [ix.evaluate(index, lambda atom: self.known.get(atom, 0)) for index in at]
                offset = base.storage_offset() + sum(map(operator.mul, first, base.stride()))
                return base.as_strided(_sizes(shape, self.known), _sizes(strides, self.known), offset)
            case pg.Into(value):
                return self._new(value)
            case pg.Constant(name):
                return self.program.constants[name]
            case pg.Operator(path):
                return self.resolve(path)
            case pg.Program():
                return functools.partial(evaluate_program, x, resolve=self.resolve)
        if ix.is_symbolic(x):
            return self.known[x] if ix.is_symbol(x) else ix.evaluate(x, self.known.__getitem__)
        return x

    def _formula(self, formula: str, operands: Sequence[Any]) -> Any:
        scope = {f"x{k}": pg.map_tree(self.argument, operand) for k, operand in enumerate(operands)}
        return eval(formula.format(*scope), {"math": math, "operator": operator, "torch": torch, **scope})

    def run(self, step: pg.Step) -> None:
        if isinstance(step, pg.Loop):
            self._loop(step)
        elif isinstance(step, pg.Bind):
            self.known[step.symbol] = self._formula(step.formula, step.operands)
        elif isinstance(step, pg.Check) and not self._formula(step.formula, step.operands):
            raise RefcompilerError(step.message)
        elif isinstance(step, pg.Extern):
            for new, old in step.updates:
                self._new(new).copy_(0 if old is None else self.known[old])  # type: ignore[arg-type]
            args, kwargs = pg.map_tree(self.argument, step.arguments)
            results = self.resolve(step.op.path)(*args, **kwargs)
            if step.results is not None:
                self.known.update(zip(pg.flat(step.results), pg.flat(results), strict=True))
            self.known.update(
                (symbol, self._formula(f"{{0}}.{how}", [self.known[v]])) for symbol, v, how in step.reveals
            )
            for value in step.writes:
                self.conform(value)

    def _loop(self, step: pg.Loop) -> None:
        known = {symbol: self.known[symbol] for symbol in step.symbols} | {v: self.known[v].cpu() for v in step.reads}
        faults: list[int] = []
        grid = _Grid(_sizes(step.extents, self.known), known, faults)
        if isinstance(step, pg.Scatter):
            known[step.output] = known[step.base].clone()
            chosen = grid.where(grid(step.condition))
            chosen.store(step.output, step.at, chosen(step.update), step.combiner)
            results = [known[step.output]]
        elif isinstance(step, pg.Product):
            results = [_multiply(grid, step, len(step.output.shape))]
        else:
            results = list(map(grid, step.exprs))
        if isinstance(step, pg.Reduce | pg.LastState):
            results = reduce(step.combiner, results, len(step.extents) - len(step.reduced))
            if isinstance(step, pg.SplitReduce):  # the first partial result takes every term
                splits = _in_parts(step.combiner, [x[None] for x in results], 1, step.outputs[0].shape[0])
                results = [x[:, 0] for x in splits]
        elif isinstance(step, pg.Scan):
            flipped = [step.dim] * step.reverse
            results = [x.flip(flipped) for x in scan(step.combiner, [x.flip(flipped) for x in results], step.dim)]
        if faults:
            raise_fault(functools.reduce(operator.or_, faults), str(step.origins[-1]) if step.origins else "")
        for value, result in zip(step.writes, results, strict=True):
            self._new(value).copy_(result)
