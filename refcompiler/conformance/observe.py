"""Run a program on fresh copies of its arguments, and record all that a caller can see afterwards."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from refcompiler import torch_internals as internals
from refcompiler.conformance.records import HOST, Program
from refcompiler.conformance.torch_testing import map_leaves, tree_leaves

Observation = dict[str, Any]  # by place: "input 0", "output 2", "gradient 1"


def observe(
    program: Program, fn: Callable[..., Any], device: torch.device, widen: bool = False, around: Any = None
) -> Observation:
    """Run `fn` in place of `program.fn`, within the context `around`. With `widen`, in float64 and without autocast."""
    args, kwargs = copy_arguments((program.args, program.kwargs), device, widen)
    args = tuple(
        copy_arguments(program.args[k], HOST, widen) if k in program.host_args else x for k, x in enumerate(args)
    )
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    torch.manual_seed(0)
    with around or nullcontext():
        with torch.autocast(device.type, program.autocast) if program.autocast and not widen else nullcontext():
            outputs = tree_leaves(program.script(fn, *args) if program.script else fn(*args, **kwargs))
        gradients = _gradients(outputs, inputs) if program.grad else []
    groups = {"input": inputs, "output": outputs, "gradient": gradients}
    return {f"{kind} {number}": value for kind, values in groups.items() for number, value in enumerate(values)}


def observe_in_float64(program: Program) -> Observation:
    """The judge of rounding, or nothing if there is none. It runs on the host, as some devices have no float64."""
    try:
        return observe(program, program.fn, HOST, widen=True) if program.judged else {}
    except Exception:
        return {}


def _gradients(outputs: list[Any], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    roots = [output for output in outputs if isinstance(output, torch.Tensor) and output.requires_grad]
    leaves = [tensor for tensor in inputs if tensor.requires_grad and tensor.is_leaf]
    if not roots or not leaves:
        return []
    generator = torch.Generator().manual_seed(0)

    def cotangent(root: torch.Tensor) -> torch.Tensor:
        # Rounded to bfloat16, so that a run in any dtype starts from the same numbers.
        real, imaginary = torch.randn(2, *root.shape, generator=generator).bfloat16().float()
        return (torch.complex(real, imaginary) if root.is_complex() else real).to(root.device, root.dtype)

    gradients = torch.autograd.grad(roots, leaves, [cotangent(root) for root in roots], allow_unused=True)
    # AOTAutograd gives zeros where eager gives None, for an input that is only used by another output.
    return [torch.zeros_like(leaf) if grad is None else grad for leaf, grad in zip(leaves, gradients, strict=True)]


def copy_arguments(tree: Any, device: torch.device, widen: bool = False) -> Any:
    """Copy each tensor with its strides, offset and `requires_grad`. Tensors that share storage still do."""
    copier, copies = internals.Copier(widen), dict[int, torch.Tensor]()

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, torch.dtype) and widen:
            return internals.widened(leaf)
        if isinstance(leaf, torch.Tensor) and id(leaf) not in copies:
            # On an accelerator, host tensors among OpInfo's arguments are there on purpose.
            copies[id(leaf)] = copier.leaf(leaf, HOST if leaf.device == HOST and already_placed else device)
        return copies.get(id(leaf), leaf)

    already_placed = any(isinstance(leaf, torch.Tensor) and leaf.device != HOST for leaf in tree_leaves(tree))
    return map_leaves((torch.Tensor, torch.dtype), copy, tree)
