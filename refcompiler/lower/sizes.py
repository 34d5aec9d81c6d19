"""Translates PyTorch's symbolic sizes into indices. It only reads them, so lowering never adds a guard."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import sympy

from refcompiler import torch_internals as internals
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index, Symbol
from refcompiler.ir.program import Bind


class UnboundSize(Exception):
    """A size mentions a symbol to which no input or earlier step gives a value."""


class Sizes:
    def __init__(self, emit: Callable[[Bind], None], fresh_name: Callable[[str], str]) -> None:
        self.hints: dict[Symbol, int] = {}
        self._emit, self._fresh_name = emit, fresh_name
        self._known: dict[sympy.Expr, Index] = {}

    def __call__(self, x: Any) -> Index:
        """The index for an int or a SymInt."""
        if isinstance(x, int):
            return x
        return 1 if internals.is_guarded_to_one(x) else self._translate(internals.sympy_of(x), x)

    def shape(self, sizes: Any) -> ix.Shape:
        return tuple(map(self, sizes))

    @contextlib.contextmanager
    def forgetting(self) -> Iterator[None]:
        """What is learned meanwhile is unknown again afterwards."""
        known = dict(self._known)
        try:
            yield
        finally:
            self._known = known

    def learn(self, x: Any) -> tuple[Symbol, str] | None:
        """Given that the value of x will be at hand, defines a symbol for it, unless it can be computed already.

        Returns the symbol, and what to append to the text for x to compute it.
        """
        expr = sympy.S.Zero if isinstance(x, int) else internals.sympy_of(x)
        if self._is_computable(expr):
            return None
        offset, term = expr.as_coeff_Add()
        factor, rest = term.as_coeff_Mul()
        if not (offset.is_Integer and factor.is_Integer and offset % factor == 0):
            offset, factor, rest = 0, 1, expr
        symbol = self._known[rest] = self._new_symbol(rest.name if rest.is_Symbol else "n", rest, x)
        return symbol, (f" // {factor}" if factor != 1 else "") + (f" - {offset // factor}" if offset else "")

    def _is_computable(self, expr: sympy.Expr) -> bool:
        return expr in self._known or (not expr.is_Symbol and all(map(self._is_computable, expr.args)))

    def _new_symbol(self, name: str, expr: sympy.Expr, source: Any) -> Symbol:
        symbol = ix.size_symbol(self._fresh_name(name), internals.lower_bound(expr, source))
        if (hint := internals.traced_value(expr, source)) is not None:
            self.hints[symbol] = hint
        return symbol

    def _translate(self, expr: sympy.Expr, source: Any) -> Index:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._known:
            if not self._is_computable(expr):
                raise UnboundSize(f"nothing in the graph gives a value to the size {expr}")
            found = self._by_algebra(expr, source)
            self._known[expr] = self._on_host(expr, source) if found is None else found
        return self._known[expr]

    def _by_algebra(self, expr: sympy.Expr, source: Any) -> Index | None:
        kind = type(expr).__name__
        if not expr.args or not all(argument.is_integer for argument in expr.args):
            return None
        args = [self._translate(argument, source) for argument in expr.args]
        if kind in ("Add", "Mul"):
            return (ix.add if kind == "Add" else ix.mul)(*args)
        if kind in ("Pow", "PowByNatural") and type(args[1]) is int and args[1] >= 0:
            return ix.mul(*[args[0]] * args[1])
        if kind in ("Min", "Max"):
            return functools.reduce(ix.minimum if kind == "Min" else ix.maximum, args)
        if kind in ("FloorDiv", "CleanDiv", "Mod", "PythonMod") and ix.proves_le(1, args[1]):
            return (ix.mod if "Mod" in kind else ix.floordiv)(*args)
        return None

    def _on_host(self, expr: sympy.Expr, source: Any) -> Symbol:
        """Whatever is not integer arithmetic, such as int(1.5 * s0), is computed in Python and gets a name."""
        symbols = list(dict.fromkeys(part for part in sympy.preorder_traversal(expr) if part in self._known))
        fields = {s: sympy.Symbol(f"{{{k}}}", integer=True) for k, s in enumerate(symbols)}
        symbol = self._new_symbol("n", expr, source)
        self._emit(Bind(internals.python_text(expr.xreplace(fields)), tuple(self._known[s] for s in symbols), symbol))
        return symbol
