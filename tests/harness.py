"""Runs a program compiled and in eager mode, and compares all that a caller can observe."""

import copy
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import refcompiler
from refcompiler import pipeline
from refcompiler.capture.backend import capture
from refcompiler.ir.plan import Call
from refcompiler.options import parse
from refcompiler.torch_internals import Copier

IS_TORCH_2_11 = torch.__version__.startswith("2.11.")
FROM_TORCH_2_16 = torch.__version__ >= "2.16"


@dataclass(frozen=True)
class Target:
    name: str = "cpu"
    emulate: bool = False

    @property
    def tensors(self):
        """The device that holds the tensors."""
        return "cpu" if self.emulate else self.name

    def compile(self, fn, **keywords):
        return refcompiler.compile(fn, device=self.name, emulate=self.emulate, **keywords)

    def explain(self, fn, **keywords):
        return refcompiler.explain(fn, device=self.name, emulate=self.emulate, **keywords)

    def copy(self, x):
        """A fresh leaf on this target, with the same strides and offset."""
        return Copier()(x, self.tensors).requires_grad_(x.requires_grad)

    def check(self, fn, *args, tolerance=None, **keywords):
        """Compares outputs, their layout, inputs afterwards and gradients with eager's. Returns the report."""
        reports = []

        def compiled(fn):
            def call(*args):
                reports.append(self.explain(fn, **keywords)(*args))
                return reports[0].result

            return call

        want, got = self._observe(fn, args, lambda fn: fn), self._observe(fn, args, compiled)
        assert reports[0].graphs, "nothing was compiled"
        torch.testing.assert_close(got, want, equal_nan=True, rtol=tolerance, atol=tolerance)
        assert _layout(got) == _layout(want)
        return reports[0]

    def _observe(self, fn, args, wrap):
        is_module = isinstance(fn, torch.nn.Module)
        fn = copy.deepcopy(fn).to(self.tensors) if is_module else fn
        args = tree_map_only(torch.Tensor, self.copy, args)
        state = [*fn.parameters(), *fn.buffers()] if is_module else []
        torch.manual_seed(1)
        outputs = tree_leaves(wrap(fn)(*args))
        live = [x for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]
        torch.manual_seed(2)
        torch.autograd.backward(live, [torch.randn(x.shape).to(x) for x in live])
        inputs = [x for x in tree_leaves(args) + state if isinstance(x, torch.Tensor)]
        return {"outputs": outputs, "inputs": inputs, "gradients": [x.grad for x in inputs if x.requires_grad]}


class Counted:
    """A function compiled once for many calls, with a record of the graphs that it took."""

    def __init__(self, target, fn, dynamic=None, fullgraph=False, mode=None):
        self.target, self.fn, self.seen = target, fn, []
        backend = pipeline.backend(parse(target.name, target.emulate, mode), self.seen.append)
        self.compiled = capture(fn, backend, dynamic, fullgraph)

    @property
    def graphs(self):
        return [graph.role for graph in self.seen]

    @property
    def library_ops(self):
        plans = [plan for graph in self.seen for plan in graph.plan.with_bodies()]
        return {call.op.path for plan in plans for call in plan.instructions if isinstance(call, Call)}

    def check(self, *args, eager=None, tolerance=None):
        """One call, compared as `Target.check` does. `eager` stands in where the function itself is no reference."""
        want, got = (self.target._observe(fn, args, lambda fn: fn) for fn in (eager or self.fn, self.compiled))
        assert self.seen, "nothing was compiled"
        torch.testing.assert_close(got, want, equal_nan=True, rtol=tolerance, atol=tolerance)
        assert _layout(got) == _layout(want)


def _layout(seen):
    """Each tensor's strides, and the first tensor whose storage it shares."""
    tensors = [x for x in seen["inputs"] + seen["outputs"] if isinstance(x, torch.Tensor) and x.numel()]
    tensors = [x for x in tensors if x.layout == torch.strided]
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    strides = [[stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1] for x in tensors]
    return [(storages.index(storage), kept) for storage, kept in zip(storages, strides, strict=True)]


CPU = Target()


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def traced(optimizer_class):
    """A subclass has no rule of ours, so Dynamo traces PyTorch's code for its step."""
    return type(optimizer_class.__name__, (optimizer_class,), {})
