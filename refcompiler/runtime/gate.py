"""Decides which tensors a kernel can take: those that are no more than an address and strides.

Dynamo's guards say so of most inputs. The rest are asked here, as are gradients, saved values and library results.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from refcompiler import torch_internals as internals
from refcompiler.ir.errors import RefcompilerError
from refcompiler.ir.layout import Layout
from refcompiler.torch_internals import Boxed

log = logging.getLogger("refcompiler")

TRANSFORMED = "is batched, has a forward-mode tangent or is of a subclass that was not traced"


def conform(x: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """The same values, in memory, and laid out as traced."""
    try:
        is_as_traced = x.stride() == strides and x.shape == shape and x.dtype is dtype
        if is_as_traced and x.data_ptr() and not (x.is_neg() or x.is_conj()):
            return x
    except RuntimeError:
        pass  # it has no strides, or no memory
    x = internals.resolved(x)
    if x.shape != shape or x.dtype != dtype:
        raise RefcompilerError(
            f"a library call returned {x.dtype}{list(x.shape)} where it was traced as {dtype}{list(shape)}: "
            "a size check failed, or the op's fake implementation is wrong"
        )
    if not x.numel():
        return x
    if internals.is_transformed(x):
        raise RefcompilerError(f"a library call or a saved-tensor hook returned a tensor that {TRANSFORMED}")
    if not (internals.is_fake(x) or x.is_meta or x.data_ptr()):
        raise RefcompilerError("a tensor's memory has been freed, and a compiled graph needs its values")
    if all(size == 1 or a == b for size, a, b in zip(shape, x.stride(), strides, strict=True)):
        return x
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=x.device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[distinct] = x[distinct]
    return copy


# Groups of inputs whose memory ranges meet, each as its members' numbers and first bytes within their storage.
Overlaps = frozenset[frozenset[tuple[int, int]]]


class Operands(NamedTuple):
    """What holds for the inputs of every call of a captured graph, by their numbers. Saved functions hold these."""

    tensors: tuple[int, ...]
    resident: tuple[int, ...]  # parameters and buffers
    strided: tuple[int, ...]
    zeros: tuple[int, ...]  # autograd's zero tensors, which have no memory
    written: frozenset[int]
    may_overlap: tuple[int, ...]
    overlaps: Overlaps  # as they were when traced


def describe(inputs: Sequence[Any], written: frozenset[int]) -> Operands:
    tensors = {k: x for k, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
    strided = {k: x for k, x in tensors.items() if internals.is_strided(x)}
    zeros = tuple(k for k, x in strided.items() if internals.is_zero_tensor(x))
    compared = {k: x for k, x in strided.items() if k not in zeros}
    may_overlap = tuple(compared) if len(compared) > 1 and not written.isdisjoint(compared) else ()
    # Tracing knows that two tensors share memory only if they share a storage.
    overlaps = _overlaps(compared, written, lambda x: internals.storage_id(x) << 64) if may_overlap else frozenset()
    resident = tuple(k for k, x in tensors.items() if internals.stays_in_place(x))
    return Operands(tuple(tensors), resident, tuple(strided), zeros, written, may_overlap, overlaps)


def _overlaps(tensors: dict[int, torch.Tensor], written: Collection[int], base: Callable[[Any], int]) -> Overlaps:
    spans = []
    for number, x in tensors.items():
        if not internals.is_fake(x) and x.numel():
            offset = int(x.storage_offset()) * x.itemsize
            spans.append((base(x) + offset, Layout.of(x).nbytes, number, offset))
    groups: list[list[tuple[int, int]]] = []
    reach = -1
    for start, length, number, offset in sorted(spans):
        if start >= reach:
            groups.append([])
        groups[-1].append((number, offset))
        reach = max(reach, start + length)
    return frozenset(frozenset(group) for group in groups if len(group) > 1 and any(k in written for k, _ in group))


def _picker(numbers: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter`, which gives a sequence only for two numbers or more."""
    return operator.itemgetter(*numbers) if len(numbers) > 1 else lambda args: [args[k] for k in numbers]


def _overlap_check(operands: Operands) -> Callable[[Sequence[Any]], bool]:
    """Whether the inputs that a graph writes to overlap others just as they did when it was traced.

        def f(a, b): a.add_(1); return b * 2

    Traced on separate tensors, this reads b before it writes a. No guard stops f(x[:4], x[2:]) from running that code.
    """
    numbers, traced = operands.may_overlap, operands.overlaps
    pick_written = _picker([k for k in numbers if k in operands.written])
    pick_read = _picker([k for k in numbers if k not in operands.written])
    storage_id, storage_of = internals.storage_id, torch.Tensor.untyped_storage
    owns_its_memory = torch.UntypedStorage.resizable

    def are_apart(written: Sequence[torch.Tensor], read: Sequence[torch.Tensor]) -> bool:
        """A quick test, since most of a model's weights are among those read."""
        storages = set(map(storage_id, written))
        if len(storages) < len(written) or not storages.isdisjoint(map(storage_id, read)):
            return False
        # Two storages can have memory in common only if NumPy, say, has a share in both.
        return all(map(owns_its_memory, map(storage_of, written)))

    def is_as_traced(args: Sequence[Any]) -> bool:
        if not traced and are_apart(pick_written(args), pick_read(args)):
            return True
        return _overlaps({k: args[k] for k in numbers}, operands.written, internals.storage_address) == traced

    return is_as_traced


def guarded(compiled: Boxed, eager: Callable[..., Any], operands: Operands) -> Boxed:
    """Calls `compiled`. What no kernel can take goes to `eager`, with a warning."""
    is_as_traced = _overlap_check(operands) if operands.may_overlap else None
    zeros, transforms_active, warned = operands.zeros, internals.transforms_active, set[str]()

    def call(args: list[Any]) -> Any:
        if transforms_active() and any(internals.is_transformed(args[k]) for k in operands.strided):
            why = f"an input {TRANSFORMED}; to compile that, apply torch.func.jvp or vmap inside the compiled function"
        elif is_as_traced and not is_as_traced(args):
            why = (
                "it writes to an input that overlaps another, and not as it did when it was compiled; to compile that, "
                "pass the whole tensor and take its views inside"
            )
        else:
            for k in zeros:
                args[k] = internals.resolved(args[k])
            return compiled(args)
        if why not in warned:
            warned.add(why)
            log.warning("a call of a compiled graph runs in eager mode, since %s", why)
        with internals.dispatch_keys_kept():  # an error would leave the graph's autocast or inference mode on
            return eager(*args)

    return call
