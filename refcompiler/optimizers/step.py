"""What is called in place of `optimizer.step`: it finds or compiles the graph for this step's work, and runs it."""

from __future__ import annotations

import functools
import logging
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from refcompiler import progress
from refcompiler import torch_internals as internals
from refcompiler.ir.layout import Layout
from refcompiler.optimizers.clipping import Clipping, Norms
from refcompiler.optimizers.cohorts import CLIP, Cohort, Form, NoRuleApplies, read_work, scalers_numbers
from refcompiler.optimizers.graph import Backend, Operand, update_graph, written_names
from refcompiler.optimizers.rules import RULES
from refcompiler.options import Options

log = logging.getLogger("refcompiler")

# If other parameters have gradients at each step, as under layer drop, there is no end of sets to compile for. Past
# this many, each parameter is updated by a graph of its own, which all of its layout share.
MOST_WHOLE_GRAPHS = 4

_IS_OURS = "is_refcompilers_step"


def stock_optimizer(step: Any) -> Optimizer | None:
    """The optimizer whose `step` this is, if it has a rule and nobody has changed what that method does."""
    function, optimizer = internals.as_method(step)
    rule = RULES.get(type(optimizer))
    if rule is None or not rule.implements(optimizer.defaults):
        return None
    is_unchanged = function is type(optimizer).step and internals.is_stock_step(function)
    return optimizer if is_unchanged or getattr(function, _IS_OURS, None) is function else None


@dataclass
class _History:
    """Of one optimizer."""

    whole_graphs: int = 0
    forms: tuple[Form, ...] = ()  # of the last step, as are the next two
    shardings: list[Any] | None = None
    operands: _Operands | None = None
    reasons: set[str] = field(default_factory=set)  # those that it has logged


class Stepper:
    """The steps of any optimizers, under one call of `compile`. `trace` hands a function to Dynamo."""

    def __init__(self, backend: Backend, options: Options, trace: Callable[[Any], Any]) -> None:
        self._backend, self._options, self._trace = backend, options, functools.cache(trace)
        self._graphs: dict[object, Callable[..., Any]] = {}
        self._norms = Norms(backend, options)
        self._histories: weakref.WeakKeyDictionary[Optimizer, _History] = weakref.WeakKeyDictionary()

    def bound_to(self, optimizer: Optimizer) -> Any:
        """It is a method, so that it can be assigned to `optimizer.step` and then be wrapped by a scheduler."""
        method = self._method()
        internals.stand_in_for_step(method, optimizer)
        return types.MethodType(method, optimizer)

    def step_of(self, optimizer: Optimizer) -> Callable[..., Any] | None:
        """What a traced function is to call with an optimizer, in place of its `step`. None leaves that to Dynamo."""
        return self._diverted if stock_optimizer(optimizer.step) else None

    @functools.cached_property
    def _diverted(self) -> Callable[..., Any]:
        ours = self._method()

        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if stock_optimizer(optimizer.step):  # no guard watches that attribute
                return ours(optimizer, *args, **kwargs)
            return optimizer.step(*args, **kwargs)

        return torch.compiler.disable(step, reason="an optimizer's step is compiled as a graph of its own")

    def _method(self) -> Any:
        def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            return self._step(optimizer, closure)

        method = internals.not_traced(Optimizer.profile_hook_step(step))  # which runs the optimizer's hooks
        setattr(method, _IS_OURS, method)  # `functools.wraps` would copy a mere flag to someone else's wrapper
        return method

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        internals.note_step(optimizer)
        pytorchs = internals.step_without_hooks(optimizer)
        if internals.compiling_is_off():
            return pytorchs(optimizer, closure)
        shared = scalers_numbers(optimizer)
        clipping = None if shared else Clipping.of(closure, optimizer)
        result: Any = None
        if clipping:
            result = self._norms(clipping)
        elif closure is not None:
            with torch.enable_grad():
                result = self._trace(_call)(closure)
        history = self._histories.get(optimizer) or self._histories.setdefault(optimizer, _History())
        try:
            with torch.no_grad():
                self._update(optimizer, {CLIP: clipping.factor(result)} if clipping else shared, history)
            return result
        except NoRuleApplies as reason:  # nothing has been changed yet
            if str(reason) not in history.reasons:
                history.reasons.add(str(reason))
                log.info("%s.step is traced as any other function, since %s", type(optimizer).__name__, reason)
        if clipping:
            clipping.apply(result)
        self._trace(pytorchs)(optimizer)
        return result

    def _update(self, optimizer: Optimizer, shared: dict[str, Tensor], history: _History) -> None:
        cohorts, new_states = read_work(optimizer, shared)
        if not cohorts:
            return
        forms = tuple(cohort.form for cohort in cohorts)
        given = [x for cohort in cohorts for x in cohort.tensors]
        tensors, shardings = internals.local_parts(given)
        operands = history.operands
        if not (operands and forms == history.forms and shardings == history.shardings and operands.fit(tensors)):
            operands = _Operands(forms, given, tensors)
            if CLIP in shared and any(x.device != shared[CLIP].device for x in tensors if x.dim()):
                raise NoRuleApplies("it clips gradients that are on several devices")
            history.forms, history.shardings, history.operands = forms, shardings, operands
        operands.require_apart(tensors)

        # Ranks must agree on their collectives, and so on whether a step is one graph. With shards it always is.
        may_compile = history.whole_graphs < MOST_WHOLE_GRAPHS or shardings is not None
        if operands.graph is None and (may_compile or (forms, operands.described) in self._graphs):
            history.whole_graphs += (forms, operands.described) not in self._graphs
            operands.graph = self._graph(cohorts, operands.described, tensors)
        if operands.graph:
            operands.graph(*_numbers_of(cohorts), *tensors)
        else:
            singles = [single for cohort in cohorts for single in cohort.singly()]
            graphs = [self._graph([each], tuple(map(Operand.of, each.tensors)), each.tensors) for each in singles]
            for graph, single in zip(graphs, singles, strict=True):
                graph(*single.numbers, *single.tensors)

        for parameter, state in new_states:
            optimizer.state[parameter].update(state)
        internals.bump_versions([given[k] for k in operands.written])

    def _graph(self, cohorts: list[Cohort], described: tuple[Operand, ...], tensors: list[Tensor]) -> Any:
        forms = tuple(cohort.form for cohort in cohorts)
        if (forms, described) not in self._graphs:
            with progress.showing(f"compiling {type(forms[0].rule).__name__}.step"):
                aten = update_graph(forms, described, self._options)
                self._graphs[forms, described] = self._backend(aten, [*_numbers_of(cohorts), *tensors])
        return self._graphs[forms, described]


def _call(closure: Callable[[], Any]) -> Any:
    return closure()


def _numbers_of(cohorts: list[Cohort]) -> list[Any]:
    return [number for cohort in cohorts for number in cohort.numbers]


class _Operands:
    """The layouts of one step's tensors, and quick tests of whether those of a later step can take their place."""

    def __init__(self, forms: tuple[Form, ...], given: list[Tensor], tensors: list[Tensor]) -> None:
        self.described = tuple(map(Operand.of, given))
        self.fit = internals.layout_guard(tensors)
        self.graph: Callable[..., Any] | None = None
        is_written = [name in written_names(form) for form in forms for name in form.names * form.members]
        self.written = [k for k, flag in enumerate(is_written) if flag]
        layouts = [Layout.of(x) for x in tensors]
        if any(layouts[k].overlaps for k in self.written):
            raise NoRuleApplies("the elements of a tensor share memory")
        self._lengths = np.array([layout.nbytes for layout in layouts], dtype=np.uint64)
        self._addresses: list[int] = []

    def require_apart(self, tensors: list[Tensor]) -> None:
        """A graph reads every old value before it writes, and eager updates one parameter after another."""
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses == self._addresses:
            return
        has_elements = self._lengths > 0
        starts, lengths = np.array(addresses, dtype=np.uint64)[has_elements], self._lengths[has_elements]
        if not starts.all():
            raise NoRuleApplies("a tensor's memory has been freed")
        order = starts.argsort()
        if (np.diff(starts[order]) < lengths[order][:-1]).any():
            raise NoRuleApplies("two of its tensors share memory")
        self._addresses = addresses
