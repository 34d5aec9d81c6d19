"""How far one result is from another: element by element, and in the 2-norm.

Equal infinities and two NaNs are at no distance, and any other pair with one of those is infinitely far apart.
`verify`, the conformance suite and the benchmark each say only how much they allow. It imports nothing of ours,
because the benchmark loads it alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_CHUNK = 1 << 20  # widening all of a model's gradients at once would take longer than computing them


def _real(x: Any, device: torch.device | str = "cpu") -> Tensor:
    if not isinstance(x, Tensor):
        x = torch.tensor(x, dtype={float: torch.float64, complex: torch.complex128}.get(type(x)), device="cpu")
    x = x.detach().to(device).to_dense()
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).flatten()


def numbers(x: Any) -> Tensor:
    """A real vector on the host, in the widest dtype of its kind."""
    x = _real(x)
    return x.to(torch.float64 if x.is_floating_point() else torch.int64)


def distance(a: Tensor, b: Tensor) -> Tensor:
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).double().abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def mismatch(got: Any, want: Any, excuses: Callable[[Tensor, Tensor], Iterable[Tensor]]) -> str | None:
    """What is wrong with `got`. `excuses` takes the `numbers` of both, and gives masks of elements that may differ.

    It is asked for the next only while some element has none, so the dearest should come last.
    """
    ours, right = numbers(got), numbers(want)
    apart = distance(ours, right)
    wrong = apart > 0
    for excused in excuses(ours, right) if wrong.any() else ():
        if not (wrong := wrong & ~excused).any():
            break
    if not wrong.any():
        return None
    worst, like = int(apart.where(wrong, -1).argmax()), torch.as_tensor(want)
    place = [int(k) for k in torch.unravel_index(torch.tensor(worst // (1 + like.is_complex())), like.shape or (1,))]
    values = (f"{x[worst].item():{'.9g' if x.is_floating_point() else ''}}" for x in (ours, right))
    return "{} of {} elements differ: at {} it is {}, and should be {}".format(
        int(wrong.sum()), len(right), place, *values
    )


def relative_error(
    actual: Tensor | Sequence[Tensor], expected: Tensor | Sequence[Tensor], device: torch.device | str = "cpu"
) -> float:
    """|actual - expected| / |expected| in the 2-norm, over all the tensors as one. Infinite if a shape differs.

    It is computed on `device`, in float64.
    """
    actual, expected = ([x] if isinstance(x, Tensor) else x for x in (actual, expected))
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return math.inf
    distances, scales = [], []
    for pair in zip(actual, expected, strict=True):
        if pair[0].is_complex() != pair[1].is_complex():
            return math.inf
        for own, other in zip(*(_real(x, device).split(_CHUNK) for x in pair), strict=True):
            own, other = own.double(), other.double()
            apart, scale = (own - other).norm().item(), other.norm().item()
            if not math.isfinite(apart):
                apart, scale = distance(own, other).norm().item(), other.nan_to_num(0, 0, 0).norm().item()
            distances.append(apart)
            scales.append(scale)
    apart, scale = math.hypot(*distances), math.hypot(*scales)
    return 0.0 if apart == 0 else apart / scale if scale > 0 else math.inf
