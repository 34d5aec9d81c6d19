"""Lowers the nodes that compute Python numbers: sizes, `.item()`, arithmetic on them, and run-time assertions."""

from __future__ import annotations

import operator
from typing import Any

import torch

from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.lower.builder import Builder
from refcompiler.lower.registry import aten

SCALAR_TYPES = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)

_ALGEBRA = {operator.add: ix.add, operator.sub: ix.sub, operator.mul: ix.mul}
_INFIX = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and_": "&", "or_": "|"}
_INFIX |= {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_METADATA = {aten.sym_size: "size", aten.sym_stride: "stride", aten.sym_numel: "numel"}
_METADATA[aten.sym_storage_offset] = "storage_offset"


def is_integer(traced: Any) -> bool:
    return isinstance(traced, int | torch.SymInt | torch.SymBool)


def is_scalar_op(op: Any, traced: Any) -> bool:
    packet = getattr(op, "overloadpacket", None)
    if packet is not None:
        return packet in _METADATA or packet in (aten._local_scalar_dense, aten.item)
    return isinstance(traced, SCALAR_TYPES) and not hasattr(op, "namespace")


def lower_scalar(b: Builder, op: Any, args: tuple[Any, ...], traced: Any) -> Any:
    """On numbers read from data, this follows the graph's own arithmetic.

    What was traced for those has the graph's assertions folded in, so it could not test them.
    """
    integer, packet = is_integer(traced), getattr(op, "overloadpacket", None)
    if packet is None and isinstance(traced, torch.SymInt) and pg.symbols_in(args) <= b.sizes.hints.keys():
        return b.sizes(traced)
    if packet in _METADATA:
        ref = args[0]
        if ref.strides is not None and packet is not aten.sym_storage_offset:
            return (
                ix.mul(*ref.shape)
                if packet is aten.sym_numel
                else (ref.shape if packet is aten.sym_size else ref.strides)[args[1]]
            )
        formula = f"{{0}}.{_METADATA[packet]}({'{1}' if args[1:] else ''})"
    elif packet is not None:
        formula = "{0}.item()"
    elif op in _ALGEBRA and isinstance(traced, int | torch.SymInt) and not any(isinstance(x, bool) for x in args):
        return _ALGEBRA[op](*args)
    elif op in (operator.floordiv, operator.mod) and integer and ix.proves_le(1, args[1]):
        return (ix.mod if op is operator.mod else ix.floordiv)(*args)
    elif op.__module__ == "_operator" and op.__name__ in _INFIX:
        formula = f"{{0}} {_INFIX[op.__name__]} {{1}}"
    else:
        module = {"builtins": "", "_operator": "operator.", "math": "math."}.get(op.__module__, "torch.")
        name = op.__name__ if module != "torch." or hasattr(torch, op.__name__) else f"_{op.__name__}"
        formula = f"{module}{name}({', '.join(f'{{{k}}}' for k in range(len(args)))})"
    if isinstance(traced, torch.SymInt) and (learned := b.sizes.learn(traced)):
        if not learned[1]:
            b.emit(pg.Bind(formula, args, learned[0]))
            return learned[0]
        # Tracing knows it as a multiple of another symbol, which an assertion has yet to prove.
        number = b.bind(b.origin.node, integer, formula, *args)
        b.emit(pg.Bind(f"{{0}}{learned[1]}", (number,), learned[0]))
        return number
    return b.bind(b.origin.node, integer, formula, *args)
