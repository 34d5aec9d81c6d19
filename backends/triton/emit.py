"""Turns a kernel into a self-contained Python file of Triton, by way of the tile IR.

    parallel for i0 < 64:             x = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:, None]
        for i1 < 8:                   r = tl.arange(0, 8)[None, :]
            v0 = in0[8*i0 + i1]       v0 = tl.load(in0 + (8*x + r), x < 64)
            v1 = fold sum(v0)         v1 = tl.sum(v0, 1, keep_dims=True)
        out0[i0] = v1                 tl.store(out0 + x, v1, x < 64)

The file has the helpers that it calls, the kernel's function, a second one if a scatter needs a deterministic form, and
the table that spec.py describes.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch

from refcompiler.backends.device import KernelSource
from refcompiler.backends.triton import passes, spelling
from refcompiler.backends.triton.expressions import Code
from refcompiler.backends.triton.printer import Printer, size_of
from refcompiler.backends.triton.spec import FAULTS, INT32_REACH, LaunchSpec, Size
from refcompiler.backends.triton.target import Target
from refcompiler.backends.triton.tiling import GpuConfig
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.errors import CompileError
from refcompiler.ir.index import Index, Symbol
from refcompiler.ir.kernel import Accumulate, Kernel, Store, Update


def emit(name: str, kernel: Kernel, config: GpuConfig, target: Target) -> KernelSource:
    arguments, floats = _arguments(kernel)
    if not target.fp64 and _computes_in_float64(kernel, arguments):
        raise CompileError(
            f"kernel {name} computes in float64, which this GPU lacks. Use float32, or run it on the CPU."
        )
    functions = [passes.for_printing(kernel, each) for each in (config, config.ordered) if each]
    printers = [Printer(function, target, list(arguments), floats) for function in functions]
    identifier = re.sub(r"\W|^(?=\d)", "_", name)
    texts, entries = zip(*map(Printer.print, printers, [identifier, f"{identifier}_ordered"]), strict=True)
    spec = LaunchSpec(
        arguments,
        [buffer.name for buffer in kernel.buffers if buffer in kernel.written],
        _reach(kernel),
        {symbol.name: ix.estimate(symbol, kernel.hints) for symbol in kernel.scalars if symbol.is_integer},
        *entries,
    )
    helpers = {helper: text for printer in printers for helper, text in printer.body.helpers.items()}
    code = "\n".join([*helpers.values(), *texts])
    imports = "import triton\nimport triton.language as tl\n"
    if "libdevice." in code:
        imports += "from triton.language.extra import libdevice\n"
    return KernelSource(name, f"{imports}\n{code}\n{spec.to_text()}", {"has_dots": True} if kernel.dots else {})


def _arguments(kernel: Kernel) -> tuple[dict[str, str], dict[ex.Expr, Code]]:
    """The type of each argument, and the expressions that the float arguments stand for."""
    types = {buffer.name: spelling.POINTER_TYPES[buffer.dtype] for buffer in kernel.buffers}
    floats: dict[ex.Expr, Code] = {}
    for symbol in kernel.scalars:
        if symbol.is_integer:
            types[symbol.name] = "index"
        elif _needs_float64(kernel, symbol):
            types[symbol.name], floats[ex.Scalar(symbol)] = "fp64", Code(symbol.name)
        else:  # the host rounds it, which spares a GPU that may have no float64
            types[symbol.name], floats[ex.Cast(ex.Scalar(symbol), torch.float32)] = "fp32", Code(symbol.name)
    if kernel.can_fault:
        types[FAULTS] = "i64"  # not a pointer, because some of Intel's launchers refuse pointers to host memory
    return types, floats


def _needs_float64(kernel: Kernel, symbol: Symbol) -> bool:
    scalar = ex.Scalar(symbol)
    users = [node for node in kernel.nodes if scalar in node.children]
    is_used_bare = any(scalar in statement.exprs for statement in kernel.statements)
    return is_used_bare or any(user is not ex.Cast(scalar, torch.float32) for user in users)


def _computes_in_float64(kernel: Kernel, arguments: dict[str, str]) -> bool:
    computed = any(node.dtype == torch.float64 and not isinstance(node, ex.Scalar) for node in kernel.nodes)
    return computed or "fp64" in arguments.values()


def _reach(kernel: Kernel) -> list[Size]:
    """Bounds on the magnitude of every index that must not wrap, less those that are below another."""
    kept: list[Index] = []
    for bound in dict.fromkeys(_index_bounds(kernel)):
        if not any(ix.proves_le(bound, other) for other in kept):
            kept = [other for other in kept if not ix.proves_le(other, bound)] + [bound]
    return [size_of(bound) for bound in kept]


def _index_bounds(kernel: Kernel) -> Iterator[Index]:
    # A sum or a product may wrap on its way to a result that fits, so only results count. An address is bounded by
    # its buffer. What is compared, divided, or used as a number is bounded by the loops.
    yield 0
    yield from (buffer.numel for buffer in kernel.buffers)
    for phase in kernel.phases:
        extents = kernel.outer + phase.inner
        is_flattened = any(isinstance(statement, Update) for statement in phase.statements)
        lanes = phase.inner if kernel.dots else [ix.mul(*phase.inner)]
        yield from [ix.mul(*extents)] if is_flattened else [ix.mul(*kernel.outer), *lanes]
        nodes = list(ex.walk(phase.exprs))
        exact = [index for node in nodes if not isinstance(node, ex.Load) for index in node.indices]
        addresses = [node.at[0] for node in nodes if isinstance(node, ex.Load)]
        addresses += [
            statement.address for statement in phase.statements if isinstance(statement, Store | Update | Accumulate)
        ]
        for atom in {atom: None for index in exact + addresses for atom in ix.atoms(index)}:
            exact += ix.operands(atom)
        for index in dict.fromkeys(exact):
            low, high = ix.bounds(index, extents)
            yield from [INT32_REACH] if low is None or high is None else [high, ix.mul(low, -1)]
