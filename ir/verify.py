"""The verifier: rejects a program or kernel that breaks the rules of the IR, and names the user's line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir import program as pg
from refcompiler.ir.bounds import Need, SizeCheck, needs_of
from refcompiler.ir.errors import CompileError, OperandError
from refcompiler.ir.ops import DTYPES, FLOAT8S, HALVES, OPS, compute_dtype

# Library calls whose leading tensor operands, this many, must have one dtype.
_UNIFORM_OPERANDS = {"mm": 2, "bmm": 2, "addmm": 3, "baddbmm": 3, "mv": 2, "dot": 2, "convolution": 3}


def expr_problems(nodes: Iterable[ex.Expr], rank: int) -> Iterator[str]:
    for node in nodes:
        dtypes = [operand.dtype for operand in node.operands]
        if node.dtype not in DTYPES and (node.dtype not in FLOAT8S or isinstance(node, ex.Op)):
            yield f"{node.dtype} has no arithmetic in generated code"
        if isinstance(node, ex.Guarded | ex.Checked) or (isinstance(node, ex.Op) and node.name == "where"):
            if dtypes[0] != torch.bool or dtypes[1] != dtypes[2]:
                yield f"a choice needs a bool and two operands of one dtype, and has {dtypes}"
        elif isinstance(node, ex.Op):
            if len(dtypes) != OPS[node.name].arity or len(set(dtypes)) != 1:
                yield f"{node.name} has operands {dtypes}"
            elif dtypes[0] not in OPS[node.name].dtypes:
                yield f"{node.name} is not defined on {dtypes[0]}"
        elif isinstance(node, ex.Cast):
            if (HALVES | FLOAT8S) & (pair := {node.dtype, dtypes[0]}) and torch.float32 not in pair:
                yield f"a cast from {dtypes[0]} to {node.dtype} must go through float32"
        elif isinstance(node, ex.Load) and len(node.at) != len(node.value.shape):
            yield f"{node} has the wrong number of indices"
        for leaf in (leaf for index in node.indices for leaf in ix.leaves(index)):
            if not leaf.is_integer or (isinstance(leaf, ix.Indirect) and leaf.expr.dtype != torch.int64):
                yield f"an index uses {leaf}, which is not an int64"
            elif (ix.axis_number(leaf) or 0) >= max(rank, 1):
                yield f"{leaf} is not an axis of this loop"


def _require_one_dtype(step: pg.Extern) -> None:
    """Eager refuses such a call too, so this is the user's mistake, which tracing lets through."""
    count = _UNIFORM_OPERANDS.get(step.op.path.split(".")[1], 0) if step.op.path.startswith("aten.") else 0
    if len(dtypes := {arg.value.dtype for arg in step.args[:count] if isinstance(arg, pg.Ref)}) > 1:
        mistake = f"the operands must have the same dtype, and this call mixes {' and '.join(sorted(map(str, dtypes)))}"
        raise OperandError("\n  in ".join([mistake, *map(str, step.origins[-1:])]), origins=step.origins[-1:])


def _step_problems(step: pg.Step, program: pg.Program) -> Iterator[str]:
    if not isinstance(step, pg.Loop):
        return
    yield from expr_problems(ex.walk(step.exprs), len(step.extents))
    if any(value.device != step.device or value not in program.strides for value in step.reads):
        yield "it reads a tensor that is opaque or on another device"
    wanted = [value.dtype for value in step.writes]
    if isinstance(step, pg.Scatter):
        wanted = [compute_dtype(wanted[0]) if step.combiner else wanted[0]]
        if program.root(step.output) is not program.root(step.base):
            yield "a scatter must share its base's storage"
    if isinstance(step, pg.Folding) and list(step.combiner.dtypes) != wanted:
        yield f"it combines {step.combiner.dtypes} into {wanted}"
    if isinstance(step, pg.Folding):
        wanted = list(step.combiner.element_dtypes)
    if (found := [expr.dtype for expr in step.exprs[: len(wanted)]]) != wanted:
        yield f"it computes {found} where {wanted} is needed"


def verify_program(program: pg.Program, stage: str = "lower", outside: Iterable[Need] = ()) -> None:
    """Accesses are proved in range after lowering. Scheduling only moves them, and composes their indices.

    A body may rely on the checks that were made `outside` it.
    """
    known = {*program.inputs, *(value for value in program.strides if value.name in program.constants)}
    checked = set(outside)
    for step in program.steps:
        problems = list(_step_problems(step, program))
        problems += [f"{x} is used before it is defined" for x in (*step.reads, *step.symbols) if x not in known]
        problems += [f"{x} is defined twice" for x in (*step.writes, *step.binds) if x in known]
        if isinstance(step, SizeCheck):
            checked.add(step.need)
        elif stage != "schedule" and not problems and needs_of(step) - checked:
            problems.append("it may reach outside a tensor")
        if problems:
            place = f"\n  in {step.origins[-1]}" if step.origins else ""
            raise CompileError(
                f"the IR is invalid after stage '{stage}': {problems[0]}{place}", origins=step.origins[-1:]
            )
        known.update(step.writes, step.binds)
        if isinstance(step, pg.Extern):
            _require_one_dtype(step)
            for body in step.bodies:
                verify_program(body, stage, checked)
    names = Counter(x.name for x in known if x is not None)
    if twice := [name for name, count in names.items() if count > 1]:
        raise CompileError(f"the IR is invalid after stage '{stage}': two values are named {twice[0]}")
    for x in (*program.returned, *pg.symbols_in(program.outputs)):
        if x not in known:
            raise CompileError(f"the IR is invalid after stage '{stage}': the output {x} is never defined")


def _kernel_problems(kernel: kn.Kernel) -> Iterator[str]:
    row: set[object] = {*kernel.buffers, *kernel.scratch, *kernel.scalars}
    for phase in kernel.phases:
        rank = len(kernel.outer) + len(phase.inner)
        known = row | set(ix.axes(rank))
        for statement in phase.statements:
            nodes = list(ex.walk(statement.exprs))
            yield from expr_problems(nodes, rank)
            used = {
                node.value if isinstance(node, ex.Load) else node for node in nodes if type(node) in (ex.Load, ex.Var)
            }
            for name in used.union(*(expr.symbols for expr in statement.exprs)) - known:
                yield f"{name} is not in scope"
            if isinstance(statement, kn.Store) and statement.buffer.dtype != statement.value.dtype:
                yield f"a {statement.value.dtype} is stored in {statement.buffer}"
            if isinstance(statement, kn.Let):
                known.add(statement.var)
                row.update(() if phase.inner else [statement.var])
            elif isinstance(statement, kn.Fold):
                (known if statement.running else row).update(statement.vars)
            elif isinstance(statement, kn.Dot):
                row.add(statement.result)
                column = ix.axis(len(kernel.outer) - isinstance(statement.result, ex.Var))
                if len(phase.statements) > 1 or column in statement.left.symbols:
                    yield "a Dot must be alone in its phase, with a left operand that all columns share"


def verify_kernel(kernel: kn.Kernel, origins: Iterable[pg.Origin] = ()) -> None:
    for problem in _kernel_problems(kernel):
        places = "".join(f"\n  in {origin}" for origin in origins)
        raise CompileError(f"the IR is invalid after stage 'schedule': {problem}{places}")
