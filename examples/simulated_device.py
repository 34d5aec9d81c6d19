"""A device from outside the package: it writes each kernel as Python loops, for the accelerator "sim".

python examples/simulated_device.py
PYTHONPATH=examples refcompiler conformance --import simulated_device --device sim --quick
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import simulated_accelerator
import torch

import refcompiler
from refcompiler import extend as ir

# NumPy's scalars play the accelerator's registers. It has no bfloat16, so ops on that are left to the library.
NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
TYPES = {getattr(torch, name): "np.bool_" if name == "bool" else f"np.{name}" for name in NAMES}
# An op that is not here has the same name in NumPy.
INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
OPS = {name: f"{{}} {sign} {{}}" for name, sign in (INFIX | {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}).items()}
OPS |= {name: f"np.arc{name[1:]}({{}})" for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")}
OPS |= {name: f"torch.tensor({{}}).{name}().numpy()[()]" for name in ("erf", "erfc", "lgamma")}
OPS |= {"neg": "-{}", "not": "~{}", "where": "{1} if {0} else {2}", "round": "np.rint({})", "pow": "np.power({}, {})"}
OPS |= {"min": "np.minimum({}, {})", "max": "np.maximum({}, {})", "atan2": "np.arctan2({}, {})"}
OPS |= {"idiv": "({0} - np.fmod({0}, {1})) // {1}", "irem": "np.fmod({}, {})"}
OPS |= {"fma": "(np.longdouble({0}) * {1} + {2}).astype({0}.dtype)"}
RUNTIME = {"np": numpy, "torch": torch, "inf": numpy.inf, "nan": numpy.nan, "min_index": min, "max_index": max}
RUNTIME |= {"floor_div": lambda a, b: a // b, "floor_mod": lambda a, b: a % b}


class Block:
    """Lines at one depth. Expressions share their parts, so each is computed once and then known by a name."""

    def __init__(self, lines: list[str], depth: int, known: dict[ir.Expr, str]) -> None:
        self.lines, self.depth, self.known = lines, depth, known

    def add(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    def under(self, header: str) -> "Block":
        self.add(header)
        return Block(self.lines, self.depth + 1, dict(self.known))

    def loops(self, extents: Sequence[Any], first_axis: int) -> "Block":
        block = Block(self.lines, self.depth, {})  # a new phase may see other values in memory
        for axis, extent in enumerate(extents, first_axis):
            block = block.under(f"for i{axis} in range({self.index(extent)}):")
        return block

    def index(self, index: Any) -> str:
        return ir.format_index(index, self.value)

    def value(self, node: ir.Expr) -> str:
        if node not in self.known:
            text = self.compute(node)
            self.known[node] = text if text.isidentifier() else f"t{len(self.lines)}"
            if not text.isidentifier():
                self.add(f"{self.known[node]} = {text}")
        return self.known[node]

    def compute(self, node: ir.Expr) -> str:
        match node:
            case ir.Const(value) | ir.Scalar(value):
                return f"{TYPES[node.dtype]}({value})"
            case ir.Var(name):
                return name
            case ir.IndexValue(index):
                return f"{TYPES[node.dtype]}({self.index(index)})"
            case ir.NonNegative(index):
                return f"np.bool_({self.index(index)} >= 0)"
            case ir.Load(buffer, (address,)):
                return f"{buffer.name}[{self.index(address)}]"
            case ir.Op(name, args):
                return OPS.get(name, f"np.{name}({', '.join(['{}'] * len(args))})").format(*map(self.value, args))
            case ir.Cast(operand):
                return f"{self.value(operand)}.astype({TYPES[node.dtype]})"
            case ir.Bitcast(operand):
                return f"{self.value(operand)}.view({TYPES[node.dtype]})"
            case ir.Guarded(condition, value, otherwise):
                test, result = self.value(condition), f"chosen{len(self.lines)}"
                for header, side in ((f"if {test}:", value), ("else:", otherwise)):
                    branch = self.under(header)
                    branch.add(f"{result} = {branch.value(side)}")
                return result
            case ir.Checked(condition, value, fallback, fault):
                self.add(f"if not {self.value(condition)}: fault |= {int(fault)}")
                return f"{self.value(value)} if {self.value(condition)} else {self.value(fallback)}"
        raise NotImplementedError(f"{type(node).__name__} expressions")

    def phase(self, phase: Any, first_axis: int) -> None:
        folds = [s for s in phase.statements if isinstance(s, ir.Fold)]
        totals = {var: ir.Var(f"total_{var.name}", var.dtype) for fold in folds for var in fold.vars}
        for fold in folds:
            for var, start in zip(fold.vars, fold.combiner.identity, strict=True):
                # A float32 sum that is added up in order would lose more digits than eager's does.
                self.add(f"{totals[var].name} = {self.compute(start).replace('float32', 'float64')}")
        body, stores = self.loops(phase.inner, first_axis), []
        for statement in phase.statements:
            match statement:
                case ir.Let(var, value):
                    body.add(f"{var.name} = {body.value(value)}")
                case ir.Store(buffer, address, value):
                    stores.append(f"{buffer.name}[{body.index(address)}] = {body.value(value)}")
                case ir.Fold(variables, combiner, state):
                    combined = [body.value(x) for x in combiner.combine([totals[var] for var in variables], state)]
                    for var, text in zip(variables, combined, strict=True):
                        body.add(f"{totals[var].name}, {var.name} = {text}, {TYPES[var.dtype]}({text})")
                case ir.Update(buffer, address, value, condition, combiner):
                    chosen = body.under(f"if {body.value(condition)}:")
                    if combiner:
                        (value,) = combiner.combine([ir.Cast(ir.Load(buffer, (address,)), value.dtype)], [value])
                    chosen.add(f"{buffer.name}[{chosen.index(address)}] = {chosen.value(value)}")
        for line in stores:  # last, because a load means what was there before the phase stored
            body.add(line)
        for var, total in totals.items():
            self.add(f"{var.name} = {TYPES[var.dtype]}({total.name})")


class Simulated(ir.Device):
    name = "sim"
    capabilities = ir.Capabilities(dtypes=frozenset(TYPES))
    # The accelerator's library is PyTorch's CPU kernels, so eager rounds as it does on the CPU.
    eager = ir.EagerTraits(
        wide_accumulation=True,
        rounds_scalars=True,
        narrow_intermediates=True,
        stacked_uniques=True,
        channels_last_group_norm=True,
    )

    def fingerprint(self) -> str:
        return f"NumPy {numpy.__version__}"

    def emit(self, name: str, kernel: ir.Kernel) -> ir.KernelSource:
        parameters = [buffer.name for buffer in kernel.buffers] + [str(scalar) for scalar in kernel.scalars]
        function = Block([], 0, {}).under(f"def {name}({', '.join(parameters)}):")
        function.add("fault = 0")
        row = function.loops(kernel.outer, 0)
        for phase in kernel.phases:
            row.phase(phase, len(kernel.outer))
        function.add("return fault")
        return ir.KernelSource(name, "\n".join(function.lines) + "\n")

    def build(self, sources: Sequence[ir.KernelSource], options: ir.BuildOptions) -> list[Callable[..., int]]:
        return [launcher(source) for source in sources]


def launcher(source: ir.KernelSource) -> Callable[..., int]:
    scope = dict(RUNTIME)
    exec(compile(source.text, f"<sim {source.name}>", "exec"), scope)

    def launch(*args: Any) -> int:
        with numpy.errstate(all="ignore"):
            return scope[source.name](*(simulated_accelerator.memory(x) if torch.is_tensor(x) else x for x in args))

    return launch


refcompiler.register_device(Simulated())

if __name__ == "__main__":
    x = torch.randn(4, 8, device="sim")
    report = refcompiler.explain(lambda x: (x * 2).softmax(-1), device="sim")(x)
    torch.testing.assert_close(report.result.cpu(), (x * 2).softmax(-1).cpu())
    print(report.kernels[0].source)
