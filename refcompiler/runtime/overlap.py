"""Checks at each call that the inputs which a graph writes to overlap others just as they did when it was traced.

    def f(a, b): a.add_(1); return b * 2

Traced on separate tensors, this reads b before it writes a. No guard of Dynamo's stops f(x[:4], x[2:]) from running
that code, and getting a different answer from eager's.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from refcompiler import torch_internals as internals

log = logging.getLogger("refcompiler")

# Groups of inputs whose memory ranges meet, each as its members' numbers and first bytes within their storage.
Overlaps = set[frozenset[tuple[int, int]]]


def _has_memory(x: object) -> bool:
    plain = type(x) in (torch.Tensor, torch.nn.Parameter) or internals.is_fake(x)
    return plain and x.layout == torch.strided and not x.is_nested  # type: ignore[attr-defined]


def _overlaps(tensors: dict[int, torch.Tensor], written: set[int]) -> Overlaps:
    spans = []
    for number, x in tensors.items():
        if not internals.is_fake(x) and x.numel():
            extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
            start = int(x.storage_offset()) * x.itemsize
            spans.append((internals.storage_id(x), start, start + extent * x.itemsize, number))
    groups: list[list[tuple[int, int]]] = []
    reach = (0, 0)
    for storage, start, end, number in sorted(spans):
        if (storage, start) >= reach:
            groups.append([])
        groups[-1].append((number, start))
        reach = max(reach, (storage, end))
    return {frozenset(group) for group in groups if len(group) > 1 and any(number in written for number, _ in group)}


def guard_overlap(
    compiled: Callable[..., Any], eager: Callable[..., Any], inputs: Sequence[Any], written: set[int]
) -> Callable[..., Any]:
    """`compiled`, except that a call whose inputs overlap in a new way goes to `eager`, with a warning."""
    # Weights that are only read are left out: they are most of a model's inputs, and each would cost time.
    checked = (n for n, x in enumerate(inputs) if n in written or not isinstance(x, torch.nn.Parameter))
    numbers = [number for number in checked if _has_memory(inputs[number])]
    if written.isdisjoint(numbers) or len(numbers) < 2:
        return compiled
    traced = _overlaps({number: inputs[number] for number in numbers}, written)
    pick, storage_of, warned = operator.itemgetter(*numbers), torch.Tensor.untyped_storage, False

    def call(*args: Any) -> Any:
        nonlocal warned
        apart = not traced and len(set(map(storage_of, pick(args)))) == len(numbers)
        if apart or _overlaps({number: args[number] for number in numbers}, written) == traced:
            return compiled(*args)
        if not warned:
            warned = True
            log.warning(
                "a compiled graph writes to an input that overlaps another, and not as it did when it was compiled, so "
                "such calls run in eager mode; to compile them, pass the whole tensor and take its views inside"
            )
        return eager(*args)

    return call
