"""Runs a user's pass over the loop IR, and checks what it returns."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from refcompiler.ir import program as pg
from refcompiler.ir.errors import blaming
from refcompiler.ir.expr import Value
from refcompiler.ir.verify import verify_program
from refcompiler.options import Function


def run_loop_pass(function: Function, program: pg.Program) -> pg.Program:
    """The bodies of control flow go through it first, each as a program of its own."""

    def visit(step: pg.Step) -> pg.Step:
        if not isinstance(step, pg.Extern) or not step.bodies:
            return step
        return step.with_arguments(lambda x: run_loop_pass(function, x) if isinstance(x, pg.Program) else x)

    program = replace(program, steps=tuple(map(visit, program.steps)))
    with blaming("loop pass", function, f" on {program.name}"):
        if not isinstance(result := function(program), pg.Program):
            raise TypeError(f"it must return a Program, and returned {result!r}")
        verify_program(result, "pass")
        if result.inputs != program.inputs or _interface(result) != _interface(program):
            raise TypeError("it changed the program's inputs, or the number, dtypes, shapes or strides of its outputs")
        if any(isinstance(step, pg.Loop) and not step.origins for step in result.steps):
            raise TypeError("each loop needs `origins`, which tie it to the source: give it those of one it replaces")
    return replace(result, steps=tuple(result.steps))


def _interface(program: pg.Program) -> Any:
    def layout(x: Any) -> Any:
        return (x.value.dtype, x.shape, x.at, program.strides.get(x.value)) if isinstance(x, pg.Ref) else x

    given = [program.strides.get(x) for x in program.inputs if isinstance(x, Value)]
    return given, pg.map_tree(layout, program.outputs)
