"""Gradient clipping as a part of the step, so that the gradients are scaled in the pass that applies them.

A step calls its closure first and returns the result. So in eager mode too, this clips and then updates:

    norm = optimizer.step(functools.partial(clip_grad_norm_, parameters, 1.0))

Unlike other closures, that one can be read without being run. Only its norm is then computed beforehand.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

from refcompiler import torch_internals as internals
from refcompiler.optimizers.cohorts import NoRuleApplies
from refcompiler.optimizers.graph import Backend, Operand, norm_graph
from refcompiler.options import Options

MOST_NORM_GRAPHS = 4  # the library takes any further sets of gradients

_SIGNATURE = inspect.signature(clip_grad_norm_)
_EPS = 1e-6  # what PyTorch adds to the norm that it divides by


class Clipping(NamedTuple):
    """The arguments of `clip_grad_norm_`."""

    parameters: list[Tensor]
    max_norm: float
    norm_type: float = 2.0
    error_if_nonfinite: bool = False
    foreach: bool | None = None

    @classmethod
    def of(cls, closure: Any, optimizer: torch.optim.Optimizer) -> Clipping | None:
        """None unless the closure does nothing but clip the gradients of just this optimizer's parameters."""
        if type(closure) is not functools.partial or closure.func is not clip_grad_norm_:
            return None
        arguments = _SIGNATURE.bind(*closure.args, **closure.keywords).arguments
        if not (arguments.keys() <= set(cls._fields) and isinstance(arguments["parameters"], list | tuple)):
            return None
        updated = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
        return cls(**arguments) if sorted(map(id, arguments["parameters"])) == sorted(updated) else None

    def factor(self, norm: Tensor) -> Tensor:
        """What the gradients are to be multiplied by."""
        return internals.local_part(internals.gathered((float(self.max_norm) / (norm + _EPS)).clamp(max=1.0)))

    def apply(self, norm: Tensor) -> None:
        """Scales the gradients in a pass of their own, for a step that cannot."""
        clip_grads_with_norm_(self.parameters, self.max_norm, norm, self.foreach)


class Norms:
    """Computes the norm of all gradients."""

    def __init__(self, backend: Backend, options: Options) -> None:
        self._backend, self._options = backend, options
        self._graphs: list[tuple[Callable[[list[Tensor]], bool], Callable[..., Any]]] = []  # each with its guard

    @torch.no_grad()
    def __call__(self, clipping: Clipping) -> Tensor:
        gradients = [gradient for parameter in clipping.parameters if (gradient := parameter.grad) is not None]
        is_usual = float(clipping.norm_type) == 2 and not clipping.error_if_nonfinite
        if is_usual and gradients and (graph := self._graph(gradients)):
            return graph(*gradients)[0]
        return get_total_norm(gradients, clipping.norm_type, clipping.error_if_nonfinite, clipping.foreach)

    def _graph(self, gradients: list[Tensor]) -> Callable[..., Any] | None:
        """None if the library does better. On a GPU it takes many tensors in a launch, and each of our sums is one."""
        for fits, graph in self._graphs:
            if fits(gradients):
                return graph
        target = self._options.target(gradients[0].device)
        if len(self._graphs) == MOST_NORM_GRAPHS or not (target and target.capabilities.batches):
            return None
        try:
            operands = list(map(Operand.of, gradients))
        except NoRuleApplies:
            return None
        if any(operand.sharding or operand.device != operands[0].device for operand in operands):
            return None
        graph = self._backend(norm_graph(operands), gradients)
        self._graphs.append((internals.layout_guard(gradients), graph))
        return graph
