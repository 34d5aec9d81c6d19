"""Two suites that vary the inputs of PyTorch's own samples, to find where a meta function parts from its kernel.

misfits    one operand has another shape or dtype, so that eager refuses the call
traces     the operands are transposed, channels-last or of half precision, in OpInfo's entries and module_db's

Compiling every variant would take hours. Each is first run on fake tensors, which takes a millisecond, and only those
where tracing disagrees with eager are compiled. A case with no such variant counts as skipped.
"""

import contextlib
import copy
import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from refcompiler import torch_internals as internals
from refcompiler.conformance import opinfo, torch_testing
from refcompiler.conformance.observe import observe
from refcompiler.conformance.records import HOST, Case, Program, Target
from refcompiler.conformance.torch_testing import map_leaves, tree_leaves
from refcompiler.functionalize import decompositions
from refcompiler.ir.ops import dtype_name
from refcompiler.options import NONE

SUITES = ("misfits", "traces")
_MODULES = "module."
# Eager's own kernels for these read and write outside operands that do not fit.
_TRUSTING = ("_segment_reduce", "_native_batch_norm_legit", "lu_unpack", "linalg.ldl_solve")

Change = Callable[[torch.Tensor], torch.Tensor]


def cases(suite: str, target: Target) -> Iterator[Case]:
    yield from (replace(case, suite=suite) for case in opinfo.cases("opinfo", target))
    if suite == "traces":
        for name in torch_testing.module_entries():
            yield from (Case(suite, _MODULES + name, dtype) for dtype in ("float32", "float16", "bfloat16"))


def programs(case: Case, target: Target) -> list[Program]:
    if case.suite == "misfits":
        samples = opinfo.programs(replace(case, suite="opinfo"), target)
        variants = [replace(x, invalid=True) for sample in samples for x in _misfits(sample)]
        variants = [] if case.op.startswith(_TRUSTING) else variants
        is_suspect = _only_eager_refuses
    else:
        variants = [x for sample in _samples(case, target) for x in _relaid(sample)]
        is_suspect = _has_an_untrue_trace
    random.shuffle(variants)
    suspects = (variant for variant in variants if is_suspect(variant, target))
    return [suspect for _, suspect in zip(range(target.samples or len(variants)), suspects, strict=False)]


def _changed(program: Program, change: Change, positions: Any, words: str) -> Program:
    """With some of its tensors changed, counted in the order of the arguments."""
    numbers = {id(x): number for number, x in enumerate(_tensors(program))}

    def leaf(x: Any) -> Any:
        return change(x.detach()).requires_grad_(x.requires_grad) if numbers.get(id(x)) in positions else x

    args, kwargs = map_leaves(torch.Tensor, leaf, (program.args, program.kwargs))
    return replace(program, args=args, kwargs=kwargs, label=f"{program.label}; {words}")


def _tensors(program: Program) -> list[torch.Tensor]:
    leaves = tree_leaves((program.args, program.kwargs))
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.layout == torch.strided]


# Misfits


def _resized(dim: int, size: int, x: torch.Tensor) -> torch.Tensor:
    return x.index_select(dim, torch.arange(size, device=x.device) % x.shape[dim])


def _misfits(program: Program) -> Iterator[Program]:
    for number, x in enumerate(_tensors(program)[:4]):
        other = torch.int64 if x.is_floating_point() else torch.float32
        changes: dict[str, Change] = {"a dimension more": lambda x: torch.stack([x, x])}
        changes |= {
            dtype_name(dtype): functools.partial(torch.Tensor.to, dtype=dtype) for dtype in (other, torch.double)
        }
        if x.numel() and x.dim():
            changes["a dimension less"] = lambda x: x[0].clone()
            for dim in {0, min(1, x.dim() - 1), x.dim() - 1}:
                for size in {1, x.shape[dim] - 1, x.shape[dim] + 1} - {x.shape[dim]}:
                    changes[f"size {size} in dimension {dim}"] = functools.partial(_resized, dim, size)
        yield from (
            _changed(program, change, {number}, f"tensor {number} with {how}") for how, change in changes.items()
        )


def _raises(run: Callable[[], Any]) -> bool:
    try:
        run()
    except Exception:
        return True
    return False


def _only_eager_refuses(program: Program, target: Target) -> bool:
    in_eager = functools.partial(observe, program, program.fn, target.tensor_device)
    traced = functools.partial(torch_testing.on_fake_tensors, program.fn, program.args, program.kwargs)
    return _raises(in_eager) and not _raises(traced)


# Traces


def _samples(case: Case, target: Target) -> list[Program]:
    if not case.op.startswith(_MODULES):
        has_gradients = replace(case, suite="gradients") in _gradient_cases(target)
        return opinfo.programs(replace(case, suite="gradients" if has_gradients else "opinfo"), target)
    entry, dtype = torch_testing.module_entries()[case.op.removeprefix(_MODULES)], getattr(torch, case.dtype)
    found = []
    with contextlib.suppress(RuntimeError):  # the inputs cannot be made in this dtype
        inputs = [x for x in entry.module_inputs_func(entry, str(HOST), dtype, True, True) if x.forward_input]
        for number in opinfo.spread(len(inputs), target.samples):
            made, call = inputs[number].constructor_input, inputs[number].forward_input
            module = entry.module_cls(*made.args, **made.kwargs).train(number % 2 == 0)
            # A norm's parameters often stay in float32.
            module = module if "Norm" in case.op and number % 4 < 2 else module.to(dtype)
            if not any(map(torch.nn.parameter.is_lazy, (state := module.state_dict(keep_vars=True)).values())):
                run = functools.partial(_with_state, copy.deepcopy(module))
                found.append(Program(run, (state, call.args, call.kwargs), label=f"sample {number}", grad=True))
    return found


@functools.cache
def _gradient_cases(target: Target) -> frozenset[Case]:
    return frozenset(opinfo.cases("gradients", target))


def _with_state(module: torch.nn.Module, state: Any, args: Any, kwargs: Any) -> Any:
    return torch.func.functional_call(module, state, tuple(args), kwargs)


def _in_order(order: Callable[[int], list[int]], x: torch.Tensor) -> torch.Tensor:
    return torch.empty_permuted(x.shape, order(x.dim()), dtype=x.dtype, device=x.device).copy_(x)


def _relaid(program: Program) -> Iterator[Program]:
    transposed = functools.partial(_in_order, lambda rank: list(range(rank))[::-1])
    channels_last = functools.partial(_in_order, lambda rank: sorted(range(rank), key=lambda dim: dim == 1))
    yield program
    matrices = [number for number, x in enumerate(_tensors(program)) if sum(size > 1 for size in x.shape) > 1]
    for positions in dict.fromkeys(map(tuple, [matrices, matrices[:1], matrices[1:]])):
        if positions:
            yield _changed(program, transposed, positions, f"tensors {positions} transposed")
        if any(_tensors(program)[number].dim() > 2 for number in positions):
            yield _changed(program, channels_last, positions, f"tensors {positions} channels-last")


def _facts(x: Any) -> Any:
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
        return x is None
    return x.dtype, x.shape, [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def _has_an_untrue_trace(program: Program, target: Target) -> bool:
    """Whether PyTorch's meta function, or our decomposition, gives other results than the kernel for any op of it."""
    table, untrue = decompositions.table(NONE), list[Any]()

    def watch(op: Any, args: Any, kwargs: Any) -> Any:
        results = op(*args, **kwargs)
        if not untrue and not op.is_view and torch.Tag.dynamic_output_shape not in op.tags:
            for function in filter(None, (op, table.get(op))):
                with contextlib.suppress(Exception):
                    traced = torch_testing.on_fake_tensors(function, args, kwargs)
                    facts = [list(map(_facts, tree_leaves(x))) for x in (traced, results)]
                    untrue.extend([op] if traced is not NotImplemented and facts[0] != facts[1] else [])
        return results

    around = internals.OpWatcher(watch)
    return not _raises(lambda: observe(program, program.fn, target.tensor_device, around=around)) and bool(untrue)
