"""Asks eager's own kernel about a traced call, by running it on small blank tensors that are laid out alike.

Tracing knows an op by its meta function, which checks less than the kernel does and sometimes predicts another result.

    addmm([4096], [512, 768], [768, 1])      is asked as      addmm([10], [6, 8], [8, 1]), which eager refuses

A miniature keeps the order of sizes and of strides, and which are equal, even, or below five. A call that needs more
than that, as a reshape into groups does, is refused in miniature and then asked at its own size.
"""

from __future__ import annotations

import contextlib
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from refcompiler.ir.layout import Layout
from refcompiler.ir.program import flat, map_tree
from refcompiler.torch_internals.values import sympy_of, traced_value

__all__ = ["REFUSED", "ask_eager", "correcting_fake_results", "device_of", "is_aten", "is_row_major", "layout_of"]

_LARGEST_KEPT = 4
_ASKED_AS_IT_IS, _NEVER_ASKED_AS_IT_IS = 1 << 12, 1 << 22  # elements, of operands and results together
_MOST_ANSWERS = 1 << 12

REFUSED = "refused"


@dataclass(frozen=True)
class _Operand(Layout):
    is_conj: bool
    is_neg: bool


Answer = list[Layout | None] | str | None  # a layout for each result, REFUSED, or None if eager cannot be asked

_answers: dict[tuple[Any, ...], Answer] = {}


class _NoExample(Exception):
    """An argument has no value that a real call could take."""


def is_aten(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"


def ask_eager(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], traced: Any, full_size: bool = False) -> Answer:
    """What the host's kernel makes of a call on fake tensors. The sizes in its answer may be the miniature's.

    With `full_size`, a miniature stands in only for a call that is too large to make.
    """
    if not is_aten(op) or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    # Products with packed or grouped weights need rows of whole vectors, and some crash on others.
    if any(name in op.__name__ for name in ("pack_mm", "grouped_mm")):
        return None
    try:
        call, results = _described([list(args), dict(kwargs)]), _described(traced)
    except _NoExample:
        return None
    layouts = [x for x in flat([call, results]) if type(x) is _Operand]
    elements = sum(max(x.numel, x.extent) for x in layouts)
    if elements <= (_NEVER_ASKED_AS_IT_IS if full_size else _ASKED_AS_IT_IS):
        return _answer(op, call)
    numbers = {x for x in flat(call) if type(x) is int and x > _LARGEST_KEPT}
    small, last = {}, _LARGEST_KEPT
    for size in sorted(numbers.union(size for x in layouts for size in x.shape if size > _LARGEST_KEPT)):
        last = small[size] = last + 2 - (size - last) % 2
    # The kernel of a gradient trusts its sizes, so it gets no miniature that may be inconsistent.
    answer = REFUSED if numbers and "backward" in op.__name__ else _answer(op, _shrunk(call, small))
    if answer is REFUSED and elements <= _NEVER_ASKED_AS_IT_IS:
        return _answer(op, call)
    return None if answer is REFUSED and (numbers or "backward" in op.__name__) else answer


def layout_of(x: torch.Tensor) -> Layout:
    """With the sizes that were seen while tracing. Reading them adds no guard."""
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        raise _NoExample
    return _Operand(tuple(map(_example, x.shape)), tuple(map(_example, x.stride())), x.dtype, x.is_conj(), x.is_neg())


def is_row_major(x: torch.Tensor) -> bool:
    """`is_contiguous`, with no guard. It is also true of a tensor that eager cannot be asked about."""
    try:
        shape, strides = (layout := layout_of(x)).shape, layout.strides
    except _NoExample:
        return True
    return all(size == 1 or strides[dim] == math.prod(shape[dim + 1 :]) for dim, size in enumerate(shape))


def device_of(x: torch.Tensor) -> torch.device:
    """A fake tensor's own `device` is an op, which takes long."""
    return getattr(x, "fake_device", None) or x.device


@contextlib.contextmanager
def correcting_fake_results(
    correct: Callable[[Any, Any, Any, Any], Any], metas: Mapping[Any, Callable[..., Any]]
) -> Iterator[None]:
    """In this thread, `correct(op, args, kwargs, results)` has the last word on each op that runs on fake tensors.

    An op's entry in `metas` has the first word, and leaves a call to PyTorch by returning NotImplemented.
    """
    dispatch, thread, depth = FakeTensorMode.dispatch, threading.get_ident(), 0

    def corrected(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        nonlocal depth
        if depth or threading.get_ident() != thread:  # a meta function's own steps are no call of eager's
            return dispatch(mode, op, types, args, kwargs)
        depth += 1
        try:
            if op in metas and (results := metas[op](*args, **(kwargs or {}))) is not NotImplemented:
                return results
            results = dispatch(mode, op, types, args, kwargs)
            if type(results) is not FakeTensor and not isinstance(results, list | tuple):
                return results
            return correct(op, args, kwargs or {}, results)
        finally:
            depth -= 1

    with mock.patch.object(FakeTensorMode, "dispatch", corrected):
        yield


def _example(size: int | torch.SymInt) -> int:
    if (value := size if type(size) is int else traced_value(sympy_of(size), size)) is None:  # type: ignore[arg-type]
        raise _NoExample
    return value


def _described(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return layout_of(x)
    if isinstance(x, list | tuple):
        return [_described(item) for item in x]
    if isinstance(x, dict):
        return {key: _described(item) for key, item in x.items() if key != "device"}
    if isinstance(x, torch.SymFloat | torch.SymBool):
        raise _NoExample
    return _example(x) if isinstance(x, torch.SymInt) else x


def _shrunk(call: Any, small: Mapping[int, int]) -> Any:
    def shrink(x: Any) -> Any:
        if type(x) is not _Operand:
            return small.get(x, x) if type(x) is int else x
        shape, strides = tuple(small.get(size, size) for size in x.shape), [0] * len(x.shape)
        span = full_span = 1
        for dim in reversed(x.order):
            if x.strides[dim]:
                strides[dim] = span + (x.strides[dim] != full_span)  # a gap stays a gap
                if shape[dim] > 1:
                    span, full_span = strides[dim] * shape[dim], x.strides[dim] * x.shape[dim]
        return replace(x, shape=shape, strides=tuple(strides))

    return map_tree(shrink, call)


def _answer(op: Any, call: Any) -> Answer:
    key = op, repr(call), torch.get_default_dtype()
    if key not in _answers:
        if len(_answers) >= _MOST_ANSWERS:
            _answers.clear()
        with (
            _disable_current_modes(),
            no_python_dispatcher(),
            torch._C._DisableAutocast(),
            torch._C._DisableFuncTorch(),
            torch._C.DisableTorchFunction(),
            warnings.catch_warnings(action="ignore"),
        ):
            # Zeros are valid indices and ones are valid divisors. A call is refused only if both are.
            answer = _run(op, call, 0)
            _answers[key] = _run(op, call, 1) if answer is REFUSED else answer
    return _answers[key]


def _run(op: Any, call: Any, filler: int) -> Answer:
    def blank(x: Any) -> Any:
        if type(x) is not _Operand:
            return x
        made = torch.full((x.extent,), filler, dtype=x.dtype, device="cpu").as_strided(x.shape, x.strides)
        made = made.conj() if x.is_conj else made
        return torch._neg_view(made) if x.is_neg else made

    try:
        args, kwargs = map_tree(blank, call)
    except RuntimeError:  # a dtype that cannot be filled
        return None
    try:
        results = op(*args, **kwargs)
    except Exception as error:
        return None if str(error).startswith("Could not run") else REFUSED  # it has no kernel for the host
    try:
        return [layout_of(x) if isinstance(x, torch.Tensor) else None for x in flat(results)]
    except _NoExample:
        return None
