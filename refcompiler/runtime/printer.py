"""Prints a plan as Python.

For example:

    def forward(args):
        x, = args
        args.clear()
        softmax = empty_cpu((64, 8), (8, 1), torch.float32)
        kernel0_softmax(x, softmax)
        del x
        return (softmax,)
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from refcompiler.backends.registry import HOST
from refcompiler.ir import index as ix
from refcompiler.ir import plan as pl
from refcompiler.ir import program as pg
from refcompiler.ir.errors import EARLIER_KERNEL


def identifier(*parts: object) -> str:
    return re.sub(r"\W", "_", "_".join(map(str, parts)))


def op_name(op: pg.Operator) -> str:
    return identifier("op", op.path.removeprefix("aten.").removesuffix(".default"))


def kernel_name(name: str, device: torch.device) -> str:
    return identifier(name, device.index) if device.index else name


def place_of(launch: pl.Launch, plan: pl.Plan) -> str:
    """The user's lines to blame if a launch faults."""
    can_fault = launch.origins and plan.kernels[launch.kernel].can_fault
    doubt = "" if launch.device.type == HOST else f"\n  or in {EARLIER_KERNEL}"
    return "\n  in ".join(dict.fromkeys(map(str, launch.origins))) + doubt if can_fault else ""


def operators(plan: pl.Plan) -> list[pg.Operator]:
    leaves = pg.flat([(call.op, call.arguments) for call in plan.every(pl.Call)])
    return list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, pg.Operator)))


def allocating_devices(plan: pl.Plan) -> list[torch.device]:
    return list(dict.fromkeys(allocation.device for allocation in plan.every(pl.Allocate)))


def literal(x: Any, text: Callable[[Any], str]) -> str | None:
    """Python for a container, whose items `text` writes, or for a plain value. None for anything else."""
    match x:
        case list():
            return f"[{', '.join(map(text, x))}]"
        case tuple():
            return f"({', '.join(map(text, x))}{',' * (len(x) == 1)})"
        case dict():
            return f"{{{', '.join(f'{text(key)}: {text(item)}' for key, item in x.items())}}}"
        case slice():
            return f"slice{text((x.start, x.stop, x.step))}"
        case torch.device():
            return f"torch.device({str(x)!r})"
        case float() if not math.isfinite(x):
            return f"float('{x}')"
        case complex():
            return f"complex({text(x.real)}, {text(x.imag)})"
    is_plain = isinstance(x, int | float | str | None | torch.dtype | torch.layout | torch.memory_format) or x is ...
    return repr(x) if is_plain else None


def arguments_of(args: Sequence[Any], kwargs: Mapping[str, Any], text: Callable[[Any], str]) -> list[str]:
    if all(key.isidentifier() and key != "from" for key in kwargs):
        return [*map(text, args), *(f"{key}={text(x)}" for key, x in kwargs.items())]
    return [*map(text, args), f"**{text(dict(kwargs))}"]


class _FunctionPrinter:
    def __init__(self, plan: pl.Plan) -> None:
        self.plan = plan
        self.layouts: dict[str, tuple[ix.Shape, ix.Shape]] = {}

    def value(self, x: Any, viewer: str = "view") -> str:
        match x:
            case pl.View(name, None):
                return name
            case pl.View(name, shape, strides, offset):
                return f"{viewer}({name}, {self.value(shape)}, {self.value(strides)}, {self.value(offset)})"
            case pg.Constant(name):
                return name
            case pl.Plan():
                return identifier("run", x.name)
            case pg.Operator():
                return op_name(x)
        return literal(x, self.value) or ix.render(x)

    def target(self, x: Any) -> str:
        if isinstance(x, list | tuple):
            return f"[{', '.join(map(self.target, x))}]"
        return "_" if x is None else str(x)

    def formula(self, formula: str, operands: Sequence[Any]) -> str:
        texts = ((self.value(x), isinstance(x, pl.View)) for x in operands)
        return formula.format(*(x if is_view and x.endswith(")") else ix.parenthesize(x) for x, is_view in texts))

    def instruction(self, i: pl.Instruction) -> Iterator[str]:
        match i:
            case pl.Allocate():
                layout = self.layouts[i.tensor] = i.shape, i.strides
                shape, strides = map(self.value, layout)
                if i.reuses is None:
                    yield f"{i.tensor} = {identifier('empty', i.device)}({shape}, {strides}, {i.dtype})"
                else:
                    same = self.layouts.get(i.reuses) == layout
                    yield f"{i.tensor} = {i.reuses if same else f'view({i.reuses}, {shape}, {strides}, 0)'}"
                    yield f"del {i.reuses}"
            case pl.Launch():
                call = f"{kernel_name(i.kernel, i.device)}({', '.join([*i.tensors, *map(str, i.scalars)])})"
                # Scratch may fail to be allocated, and an accelerator reports an earlier kernel's fault at any launch.
                yield f"if fault := {call}: host.fail(fault, {place_of(i, self.plan)!r})"
            case pl.Call():
                arguments = arguments_of(i.args, i.kwargs, self.value)
                assignment = "" if i.results is None else f"{self.target(i.results)} = "
                yield f"{assignment}{op_name(i.op)}({', '.join(arguments)})"
                if i.results is not None and None in pg.flat(i.results):
                    yield "del _"
            case pl.Conform():
                shape, strides = self.value(i.shape), self.value(i.strides)
                yield f"{i.tensor} = host.conform({i.tensor}, {shape}, {strides}, {i.dtype})"
            case pg.Bind():
                yield f"{i.symbol} = {self.formula(i.formula, i.operands)}"
            case pg.Check():
                yield f"if not ({self.formula(i.formula, i.operands)}): host.reject({i.message!r})"
            case pl.Free():
                yield f"del {', '.join(i.tensors)}"

    def function(self) -> str:
        plan = self.plan
        lines = [f"{self.target(list(plan.inputs))} = args", "args.clear()"]
        lines += [f"{name} = constants[{plan.name!r}][{name!r}]" for name in plan.constants]
        lines += [line for instruction in plan.instructions for line in self.instruction(instruction)]
        inputs = set(plan.inputs) - {None}
        outputs = (
            self.value(x, "host.tracked_view" if getattr(x, "tensor", None) in inputs else "view") for x in plan.outputs
        )
        lines.append(f"return [{', '.join(outputs)}]")
        return "\n    ".join([f"def {self.value(plan)}(args):", *lines]) + "\n"


def functions(plan: pl.Plan) -> str:
    """`run_<name>` for the plan and for each body in it. They take a list of inputs, and empty it."""
    return "\n\n".join(_FunctionPrinter(part).function() for part in plan.with_bodies())


def call_on_line(plan: pl.Plan, number: int) -> pl.Call | None:
    """The library call that is printed on a line of `functions(plan)`, counting from 1."""
    lines = (k for k, line in enumerate(functions(plan).splitlines(), 1) if re.match(r" +([^=]* = )?op_\w+\(", line))
    return dict(zip(lines, plan.every(pl.Call), strict=True)).get(number)
