"""Loop-invariant code motion: what is the same in every iteration of a serial loop is computed once, before it.

    for r < n by 64:                                    t = exp(s[x]) if n > 0 else 0
        out[n*x + r] = in[n*x + r] * exp(s[x])    ->    for r < n by 64:
                                                            out[n*x + r] = in[n*x + r] * t

The compilers below us do that for arithmetic, but not for a load, which they cannot prove safe to move.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder


def hoist(function: tl.Function) -> tl.Function:
    if not any(_repeats(s, function.kernel) for s in tl.walk(function.body)):
        return function
    b = Builder(function)

    def in_body(body: tl.Body) -> Iterator[tl.Statement]:
        for s in body:
            yield from _Hoister(b, s).run() if isinstance(s, tl.Loop) and _repeats(s, b.kernel) else [s]

    return b.finish(tl.each_body(function.body, in_body))


def _repeats(s: tl.Statement, kernel: Kernel) -> bool:
    """A loop that can end early usually does so at once, and values that wait before it would only take registers.

    So does one over the rows of a product, which takes a few blocks of one group.
    """
    if not isinstance(s, tl.Loop) or s.parallel or s.until is not None:
        return False
    return not (kernel.row_group and any(isinstance(x, tl.Dot) and x.rows == s.axis for x in tl.walk(s.body)))


def stays_in_bounds(load: ex.Load, extents: ix.Shape) -> bool:
    """Whether a load is safe at every position of its axes, whatever conditions it stands under."""
    size = load.value.numel
    return type(size) is int and not load.children and ix.proves_within(load.at[0], size, extents)


class _Hoister(ex.Rewriter):
    def __init__(self, b: Builder, loop: tl.Loop, shared: _Hoister | None = None) -> None:
        """With `shared`, it is for the branches of a lazy choice, and moves only what is safe anywhere."""
        super().__init__(extents=b.extents)
        self.b, self.loop, self.is_lazy = b, loop, shared is not None
        self.before: list[tl.Statement] = shared.before if shared else []
        self.moved: dict[ex.Expr, ex.Expr] = shared.moved if shared else {}
        self.changing: set[tl.Name] = shared.changing if shared else self._defined_inside(loop)
        self._varies: dict[ex.Expr, bool] = shared._varies if shared else {}
        self.lazy: _Hoister = self if shared else _Hoister(b, loop, self)

    @staticmethod
    def _defined_inside(loop: tl.Loop) -> set[tl.Name]:
        found = set(loop.declared).union(*(s.writes for s in tl.walk(loop.body)))
        found.update(name for s in tl.walk(loop.body) if isinstance(s, tl.Compound) for name in s.declared)
        return found.union(s.twin.symbol for s in tl.walk(loop.body) if isinstance(s, tl.Dot) and not s.sums_rows)

    def run(self) -> list[tl.Statement]:
        body: list[tl.Statement] = []
        for s in self.loop.body:
            if isinstance(s, tl.Let) and not self.varies(s.value):
                value = ex.Rewriter(known=self.moved)(s.value)
                self.moved[s.var] = value if isinstance(value, tl.Tile) else self._moved(value, s.var.name)
                self._varies[s.var] = False
            elif isinstance(s, tl.Dot) and self.b.config.packs_operands:
                body.append(self._around_operands(s))
            elif isinstance(s, tl.Update | tl.Compound):
                # These may not evaluate their expressions at all.
                body.append(s.rewritten(self.lazy if isinstance(s, tl.Update) else ex.Rewriter(known=self.moved)))
            else:
                body.append(s.rewritten(self))
        carries = tuple(each._replace(next=self(each.next)) for each in self.loop.carries)
        return [*self.before, replace(self.loop, body=tuple(body), carries=carries)]

    def _around_operands(self, dot: tl.Dot) -> tl.Dot:
        """The device reads a matrix in memory where it lies, and computes a right operand as it packs it."""
        if dot.sums_rows:
            return dot.rewritten(self)
        addend = None if dot.addend is None else self(dot.addend)
        return replace(dot, left=dot.left if isinstance(dot.left, ex.Load) else self(dot.left), addend=addend)

    def varies(self, node: ex.Expr) -> bool:
        if node not in self._varies:
            name = node.value if isinstance(node, ex.Load) else node
            is_changed = name in self.changing or not self.changing.isdisjoint(node.symbols)
            self._varies[node] = is_changed or any(map(self.varies, node.children))
        return self._varies[node]

    def _is_safe(self, node: ex.Expr) -> bool:
        return not any(
            isinstance(x, ex.Checked) or (isinstance(x, ex.Load) and not stays_in_bounds(x, self.b.extents))
            for x in ex.walk([node])
        )

    def _moved(self, value: ex.Expr, stem: str = "fixed") -> ex.Expr:
        if value not in self.moved:
            # If an extent is 0, the tensors under it may have no memory at all.
            not_empty = ex.TRUE if self._is_safe(value) else ex.non_negative(ix.add(self.loop.axis.extent, -1))
            self.moved[value] = self.b.let(self.before, stem, ex.guarded(not_empty, value, ex.const(0, value.dtype)))
        return self.moved[value]

    def _rewrite(self, node: ex.Expr) -> ex.Expr:
        if isinstance(node, ex.Var | ex.Const | ex.Scalar):
            return self.moved.get(node, node)
        if not self.varies(node) and (not self.is_lazy or self._is_safe(node)):
            return self._moved(ex.Rewriter(known=self.moved)(node))
        if isinstance(node, ex.Guarded):
            return ex.guarded(self(node.condition), self.lazy(node.value), self.lazy(node.otherwise))
        return super()._rewrite(node)
