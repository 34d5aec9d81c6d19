"""Reads from an optimizer what one step has to update, as cohorts: parameters that share their numbers.

A group is one cohort, unless some of its parameters have had no gradient at times, and so have taken fewer steps.
This runs at every step, so it touches each parameter only a few times.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from refcompiler.optimizers.rules import GRADIENT, PARAMETER, RULES, STEP, Group, Rule

# A gradient scaler sets these on a fused optimizer, and leaves it to unscale the gradients or to skip the step.
SCALE, FOUND_INF = "grad_scale", "found_inf"
CLIP = "clipping_factor"


class NoRuleApplies(Exception):
    """Says why PyTorch's own `step` has to be traced."""


class Form(NamedTuple):
    """All that decides the graph for a cohort, but for the layouts of its parameters' tensors."""

    rule: Rule
    names: tuple[str, ...]  # of each parameter's tensors
    members: int
    # For each number, its name, and None for a float or the dtype, device and shape of a tensor.
    numbers: tuple[tuple[str, Any], ...]
    # Whether those are still the hyperparameters, from which the graph derives the rule's numbers. The count of steps
    # may be on an accelerator then, and the host would have to wait to read it.
    derives_numbers: bool


class Cohort(NamedTuple):
    form: Form
    numbers: list[float | Tensor]
    tensors: list[Tensor]  # for one parameter after another, those that the form names

    def singly(self) -> list[Cohort]:
        """A cohort for each of its parameters."""
        form, width = self.form._replace(members=1), len(self.form.names)
        return [Cohort(form, self.numbers, self.tensors[k : k + width]) for k in range(0, len(self.tensors), width)]


class Work(NamedTuple):
    cohorts: list[Cohort]
    new_states: list[tuple[Tensor, dict[str, Tensor]]]  # by parameter; the optimizer does not have them yet


def scalers_numbers(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    return {name: x for name in (SCALE, FOUND_INF) if (x := getattr(optimizer, name, None)) is not None}


def read_work(optimizer: torch.optim.Optimizer, shared: dict[str, Tensor]) -> Work:
    """Every cohort gets the `shared` numbers beside its own."""
    work = Work([], [])
    for group in optimizer.param_groups:
        if group.get("differentiable"):
            raise NoRuleApplies("it is differentiable")
        _read_group(optimizer, group, shared, work)
    return work


def _read_group(optimizer: torch.optim.Optimizer, group: Group, shared: dict[str, Tensor], work: Work) -> None:
    rule = RULES[type(optimizer)].of(group)
    derives_numbers = bool(group.get("fused") or group.get("capturable"))
    found: dict[tuple[tuple[str, ...], float | None], list[Tensor]] = {}
    state_of = optimizer.state.get
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        names = rule.state_names(parameter)
        state: Any = state_of(parameter) if names else {}
        count: float | None = 2.0
        if names and (not state or state.get(names[0]) is None):
            state, count = _new_state(rule, group, parameter, gradient), 1.0
            work.new_states.append((parameter, state))
        try:
            row = [parameter, gradient, *map(state.__getitem__, names)]
        except KeyError as missing:
            raise NoRuleApplies(f"a parameter's state has no {missing}") from None
        if STEP in names:
            count = None if derives_numbers else state[STEP].item() + 1
        found.setdefault((names, count), []).extend(row)

    for (names, count), tensors in found.items():
        numbers = _numbers(rule, group, count, derives_numbers) | shared
        kinds = tuple((name, _kind(number)) for name, number in numbers.items())
        form = Form(rule, (PARAMETER, GRADIENT, *names), len(tensors) // (2 + len(names)), kinds, derives_numbers)
        work.cohorts.append(Cohort(form, list(numbers.values()), tensors))


def _new_state(rule: Rule, group: Group, parameter: Tensor, gradient: Tensor) -> dict[str, Tensor]:
    if gradient.layout != torch.strided:
        raise NoRuleApplies("a gradient is sparse")
    return {
        name: _new_count(group, parameter) if name == STEP else rule.new_state(name, parameter, gradient)
        for name in rule.state_names(parameter)
    }


def _new_count(group: Group, parameter: Tensor) -> Tensor:
    is_double = torch.get_default_dtype() == torch.float64 and not group.get("fused")
    device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
    return torch.zeros((), dtype=torch.float64 if is_double else torch.float32, device=device)


def _numbers(rule: Rule, group: Group, count: float | None, derives_numbers: bool) -> dict[str, Any]:
    given = rule.hyperparameters(group)
    if not derives_numbers:
        return rule.numbers({name: float(x) for name, x in given.items()}, count)
    numbers = {name: x if isinstance(x, Tensor) else float(x) for name, x in given.items()}
    return numbers if count is None else numbers | {STEP: count}


def _kind(number: float | Tensor) -> Any:
    return (number.dtype, number.device, number.shape) if isinstance(number, Tensor) else None
