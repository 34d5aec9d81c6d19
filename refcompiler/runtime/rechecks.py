"""An op of our own: it gives a generated factorization the library's results for matrices that are nearly singular.

Whether such a matrix fails depends on how each step rounds, so only the library can say what eager would.
"""

from collections.abc import Sequence

import torch

from refcompiler.ir.evaluate import find_operator


def _recheck(
    doubtful: torch.Tensor,
    results: Sequence[torch.Tensor],
    which: Sequence[int],
    path: str,
    operands: Sequence[torch.Tensor],
    switch: str,
    is_on: bool,
    broadcasts: bool,
) -> list[torch.Tensor]:
    """`results` are those of the op's that `which` numbers. `switch` names its one bool keyword, if it has any."""
    results = [x.clone() for x in results]
    if doubtful.any():
        chosen = ... if broadcasts or not doubtful.dim() else doubtful
        given = [_laid_out_like(x[chosen], x) for x in operands]
        true = find_operator(path)(*given, **({switch: is_on} if switch else {}))
        for result, number in zip(results, which, strict=True):
            result[chosen] = true[number]
    return results


def _laid_out_like(some: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """Some ops factorize the transpose of a contiguous matrix, and the matrix itself otherwise."""
    return some.contiguous() if whole.is_contiguous() or some.dim() < 2 else some.mT.contiguous().mT


_library = torch.library.Library("refcompiler", "FRAGMENT")
_library.define(
    "recheck(Tensor doubtful, Tensor[] results, int[] which, str path, Tensor[] operands, str switch, bool is_on, "
    "bool broadcasts) -> Tensor[]"
)
_library.impl("recheck", _recheck, "CompositeExplicitAutograd")
