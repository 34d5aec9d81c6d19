"""Calls a random program through `refcompiler.compile`, in one of the ways that ordinary tests leave out.

wrong shape       one input has another size or rank, so that eager may refuse the call
unusual tensors   inputs and incoming gradients are negated views, zero tensors, broadcast or spread out
changed outputs   the caller overwrites or scales the results before the backward, and then calls again
warm rerun        the program is compiled again, from the cache that it left
"""

import contextlib
import random

import torch

import refcompiler
from tests.fuzz.generator import AGREES, UPSTREAM, Generator, layout_of, overlaps

REFUSED = "refused as in eager"
_OVERWRITTEN = "modified by an inplace operation"


def _spread(x):
    return x.new_full((*x.shape, 3), 1)[..., 1].copy_(x)


def _broadcast(x):
    return x[:1].expand(x.shape) if x.dim() else x


def _negated_view(x):
    return torch._neg_view(-x) if x.dtype.is_signed else x


def _zero_tensor(x):
    return torch._efficientzerotensor(x.shape, dtype=x.dtype) if x.is_floating_point() else x


def _reversed_dims(x):
    return torch.empty_permuted(x.shape, list(range(x.dim()))[::-1], dtype=x.dtype).copy_(x)


def _misshapen(x, draw):
    if not x.dim() or not x.numel() or draw.random() < 0.1:
        return torch.stack([x, x])
    if draw.random() < 0.1:
        return x[0].clone()
    size = x.shape[dim := draw.randrange(x.dim())]
    return x.index_select(dim, torch.arange(draw.choice([1, size - 1, size + 1, size * 40])) % size)


class Scenario:
    """Each method yields what a caller sees. It makes the same draws whatever `wrap` compiles with."""

    KINDS = ("wrong_shape", "unusual_tensors", "changed_outputs", "warm_rerun")

    def __init__(self, seed):
        self.seed, self.program = seed, Generator(seed).program()
        self.kind = self.KINDS[seed % len(self.KINDS)]
        self.trains = self.program.is_smooth and self.kind != "wrong_shape" and seed // len(self.KINDS) % 3 > 0

    def play(self, wrap):
        torch.compiler.reset()
        self.draw, self.numbers, seen = random.Random(self.seed), torch.Generator().manual_seed(self.seed), []
        self.compile = lambda: wrap(self.program.function(), dynamic=self.program.dynamic)
        try:
            seen.extend(getattr(self, self.kind)(self.compile()))
        except Exception as error:
            seen.append(error)
        return seen

    def wrong_shape(self, fn):
        inputs = [x.clone() for x in self.program.inputs]
        if self.program.dynamic:  # so that the wrong sizes meet code that was compiled for the right ones
            yield from self.call(fn, [x.clone() for x in inputs])
        # The later inputs are the masks, indices and updates.
        position = max(self.draw.randrange(len(inputs)) for _ in range(2))
        inputs[position] = _misshapen(inputs[position], self.draw)
        yield from self.call(fn, inputs)

    def unusual_tensors(self, fn):
        def unusual(x, is_written=False):
            ways = [torch.clone, _spread, _reversed_dims, _negated_view]
            if x.is_floating_point() and not is_written:
                ways += [_broadcast, _zero_tensor]
            return self.draw.choice(ways)(x.clone())

        if self.draw.random() < 0.5:
            yield from self.call(fn, [x.clone() for x in self.program.inputs])
        is_written = "_(" in self.program.source
        yield from self.call(fn, [unusual(x, is_written) for x in self.program.inputs], unusual)

    def changed_outputs(self, fn):
        for _ in range(2):
            yield from self.call(fn, [x.clone() for x in self.program.inputs], overwrites=True)

    def warm_rerun(self, fn):
        yield from self.call(fn, [x.clone() for x in self.program.inputs])
        torch.compiler.reset()
        yield from self.call(self.compile(), [x.clone() for x in self.program.inputs])

    def call(self, fn, inputs, as_gradient=torch.clone, overwrites=False):
        leaves = [x for x in inputs if self.trains and x.dtype in (torch.float32, torch.float64)]
        is_written = "_(" in self.program.source
        inputs = [x.requires_grad_().clone() if is_written and any(x is y for y in leaves) else x for x in inputs]
        leaves = [x.requires_grad_() for x in leaves]
        outputs = fn(*inputs)
        yield "values", _copies([*outputs, *inputs])
        if not any(x._is_zerotensor() for x in inputs):  # those have no memory to share
            yield "layout", layout_of([*outputs, *inputs])
        for x in outputs if overwrites else ():
            if self.draw.random() < 0.5 and layout_of([x, *inputs])[0].count(0) == 1:
                with contextlib.suppress(RuntimeError):  # its elements overlap
                    x.detach().zero_()
            elif self.draw.random() < 0.5 and "chunk" not in self.program.source and _may_be_scaled(x, inputs):
                x.mul_(2)
        if live := [x for x in outputs if x.requires_grad]:
            incoming = [as_gradient(torch.randint(-2, 3, x.shape, generator=self.numbers).to(x.dtype)) for x in live]
            try:
                found = torch.autograd.grad(live, leaves, incoming, materialize_grads=True)
            except RuntimeError as error:
                if _OVERWRITTEN not in str(error):
                    raise
                found = None
            yield "gradients", found and _copies(found)
        yield "values afterwards", _copies([*outputs, *inputs])


def _may_be_scaled(x, inputs):
    """In autograd's sight, so that all that shares its memory has other gradients. Eager refuses a chunk."""
    return x.grad_fn is not None and layout_of([x, *inputs])[0].count(0) == 1 and not overlaps(x)


def _copies(tensors):
    return [torch.empty(x.shape, dtype=x.dtype).copy_(x.detach()) for x in tensors]


def _compare(scenario, got, want):
    for ours, eagers in zip(got, want, strict=False):
        if isinstance(eagers, Exception):
            return _compare_refusals(ours, eagers)
        if isinstance(ours, Exception):
            if _OVERWRITTEN in str(ours) and any(x[1] is None for x in want if type(x) is tuple):
                return REFUSED  # we trace the backward, and so refuse it, at the forward call
            raise ours
        assert ours[0] == eagers[0], f"we give {ours[0]} where eager gives {eagers[0]}"
        (what, ours), (_, eagers) = ours, eagers
        if what == "layout":
            assert ours == eagers, f"storage sharing and strides are {ours}, and in eager {eagers}"
        elif what == "gradients" and (ours is None or eagers is None):
            # Autograd may refuse after a change to what was saved, and we save other values than eager.
            assert eagers is None or scenario.kind == "changed_outputs", "the backward refuses to run"
        else:
            for x, y in zip(ours, eagers, strict=True):
                torch.testing.assert_close(
                    x, y, equal_nan=True, **_tolerance(scenario, what, y), msg=f"{what}: {{}}".format
                )
    return AGREES


def _tolerance(scenario, what, x):
    """Gradients are not whole numbers, and may have been rounded to half precision on their way."""
    if what == "gradients":
        step = 2e-2 if scenario.program.has_halves else 1e-4
        return {"rtol": step, "atol": step * max(10, float(x.abs().nan_to_num().max()) if x.numel() else 0)}
    inexact = x.dtype in (torch.float32, torch.float64)
    return {"rtol": 1e-4 * inexact, "atol": 1e-3 * inexact}


def _compare_refusals(ours, eagers):
    if not isinstance(ours, Exception):
        # An index that nothing uses is not checked.
        assert "out of bounds" in str(eagers) or "out of range" in str(eagers), f"eager raises {eagers!r}"
    elif isinstance(ours, refcompiler.RefcompilerError) and "stage '" in str(ours) and "functionalize" not in str(ours):
        raise ours
    assert "IR is invalid" not in str(ours), ours
    return REFUSED


def check(seed):
    """Raises if a value differs from eager's, or anything else does where `aot_eager`'s does not."""
    scenario = Scenario(seed)
    want = scenario.play(lambda fn, dynamic: fn)
    try:
        return _compare(scenario, scenario.play(refcompiler.compile), want)
    except Exception as error:
        try:
            _compare(scenario, scenario.play(_aot_eager), want)
        except Exception as shared:
            is_shared = str(shared)[:40] == str(error)[:40] or "Compile" in type(shared).__name__
            if is_shared and not str(error).startswith(("values", "gradients")):
                return UPSTREAM
        raise AssertionError(f"seed {seed} fails with {scenario.kind} {scenario.program}\n{error}") from error


def _aot_eager(fn, dynamic):
    return torch.compile(fn, backend="aot_eager", dynamic=dynamic)
