"""The suites drawn from OpInfo, PyTorch's own database of operators and sample inputs."""

import random
from collections.abc import Iterator
from typing import Any

import torch

from refcompiler.conformance.records import Case, Program, Target
from refcompiler.conformance.torch_testing import map_leaves, opinfo_entries
from refcompiler.ir.ops import dtype_name

SUITES = (
    "opinfo",  # the samples as they come
    "gradients",  # with a backward pass
    "strided",  # on non-contiguous inputs
    "dynamic",  # with symbolic sizes
    "inplace",  # the op's in-place variant
    "invalid",  # the calls that the op must refuse
)
# Entries whose results hold memory that was never written. OpInfo marks them itself, but not in PyTorch 2.11.
_UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
_UNINITIALIZED |= {f"torch.ops.aten._{kind}_attention_forward" for kind in ("flash", "efficient")}
# Entries with several right answers: factors whose signs, order or pivots are free, and orders that are left open.
_FACTORIZATIONS = ("svd", "eig", "eigh", "eigvals", "qr", "ldl_factor", "ldl_factor_ex")
_MANY_ANSWERS = {"svd", "qr", "geqrf", "topk", "unique", *(f"linalg.{name}" for name in _FACTORIZATIONS)}
_ANY_INDEX_OF_A_TIE = {"sort", "argsort", "kthvalue", "median", "nanmedian", "mode"}


def cases(suite: str, target: Target) -> Iterator[Case]:
    device = target.tensor_device.type
    for name, entry in opinfo_entries().items():
        if suite == "invalid":
            if entry.error_inputs_func:
                yield Case(suite, name)
        elif suite != "inplace" or entry.inplace_variant:
            dtypes = set(entry.supported_dtypes(device))
            if suite == "gradients":
                dtypes &= entry.supported_backward_dtypes(device)
            yield from (Case(suite, name, dtype) for dtype in sorted(map(dtype_name, dtypes)))


def programs(case: Case, target: Target) -> list[Program]:
    entry, device = opinfo_entries()[case.op], str(target.tensor_device)
    grad = case.suite == "gradients"
    try:
        if case.suite == "invalid":
            samples = [error.sample_input for error in entry.error_inputs_func(entry, device)]
        else:
            samples = list(entry.sample_inputs_func(entry, device, getattr(torch, case.dtype), grad))
    except NotImplementedError:  # eager cannot make the inputs here, as on a device with no sparse tensors
        return []
    if case.suite == "inplace":
        samples = [sample for sample in samples if not sample.broadcasts_input]
    chosen = []
    for number in spread(len(samples), target.samples):
        sample = samples[number]
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        if case.suite == "strided":
            args, kwargs = map_leaves(torch.Tensor, _non_contiguous, (args, kwargs))
        program = Program(
            entry.inplace_variant if case.suite == "inplace" else entry.op,
            args,
            kwargs,
            label=f"sample {number}: {_describe(args, kwargs)}",
            grad=grad,
            dynamic=case.suite == "dynamic",
            invalid=case.suite == "invalid",
            uninitialized=case.op in _UNINITIALIZED or getattr(entry, "has_nondeterministic_output", False),
            has_one_answer=case.op not in _MANY_ANSWERS,
            breaks_ties_freely=case.op in _ANY_INDEX_OF_A_TIE,
        )
        chosen.append(program)
    return chosen


def spread(total: int, count: int) -> list[int]:
    """One index from each of `count` equal parts. A fixed step would fall in time with the loops that make samples."""
    if not 0 < count < total:
        return list(range(total))
    return [random.randrange(part * total // count, (part + 1) * total // count) for part in range(count)]


def _non_contiguous(tensor: torch.Tensor) -> torch.Tensor:
    """The same values at an offset, in reversed dimension order, with a gap after each that shows if it is read."""
    if tensor.layout != torch.strided or not tensor.is_contiguous():
        return tensor
    filler = torch.nan if tensor.is_floating_point() or tensor.is_complex() else 1
    padded = tensor.new_full((*reversed(tensor.shape), 2), filler)
    return padded[..., 1].permute(tuple(reversed(range(tensor.ndim)))).copy_(tensor)


def _describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    args, kwargs = map_leaves(
        torch.Tensor, lambda tensor: f"{dtype_name(tensor.dtype)}{list(tensor.shape)}", (args, kwargs)
    )
    return ", ".join([*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())])[:200]
