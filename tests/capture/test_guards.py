"""The guards that stand in for Dynamo's notice all that those do."""

import dataclasses

import pytest
import torch
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch.testing import assert_close

import refcompiler


@dataclasses.dataclass
class Rounding:
    decimals: int = 2


class Scaled(torch.Tensor):
    """Flattens as torchao's weights do."""

    def __new__(cls, values, *_, **__):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)

    def __init__(self, values, shift, scales, rounding):
        self.values, self.shift, self.scales, self.rounding = values, shift, scales, rounding

    def __tensor_flatten__(self):
        return ["values"] + ["shift"] * (self.shift is not None), {"scales": self.scales, "rounding": self.rounding}

    @staticmethod
    def __tensor_unflatten__(parts, context, *_):
        return Scaled(parts["values"], parts.get("shift"), **context)

    def __repr__(self):
        return "Scaled"

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        w = args[-1]
        if op is torch.ops.aten.detach.default:
            return Scaled(w.values, w.shift, w.scales, w.rounding)
        values = w.values.round(decimals=w.rounding.decimals) * w.scales[0]
        return op(args[0], values if w.shift is None else values + w.shift)


CHANGES = {
    "list": lambda w: w.scales.__setitem__(0, 5.0),
    "dataclass": lambda w: setattr(w.rounding, "decimals", 0),
    "optional part": lambda w: setattr(w, "shift", torch.ones(4)),
    "part": lambda w: setattr(w, "values", torch.randn(8)[::2]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_weight_of_a_subclass_is_noticed(change):
    def fn(x, w):
        return torch.mul(x, w)

    x, w = torch.randn(4), nn.Parameter(Scaled(torch.randn(4), None, [2.0], Rounding()), requires_grad=False)
    compiled = refcompiler.compile(fn, fullgraph=True)
    assert_close(compiled(x, w), fn(x, w))
    (entry,) = _debug_get_cache_entry_list(fn.__code__)
    assert "flatten" not in str(entry.guard_manager) and "check_metadata" not in str(entry.guard_manager)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x, w)
    CHANGES[change](w)
    assert_close(compiled(x, w), fn(x, w))


def test_a_hook_that_takes_keywords_is_noticed():
    network, x = nn.Sequential(nn.Tanh()), torch.randn(4)
    compiled = refcompiler.compile(network)
    for hook, keywords in (lambda m, args, y: y + 1, False), (lambda m, args, kwargs, y: y + 2, True):
        compiled(x)
        with network[0].register_forward_hook(hook, with_kwargs=keywords):
            assert_close(compiled(x), network(x))


def test_a_method_that_is_passed_as_a_function_is_guarded():
    compiled, x = refcompiler.compile(lambda activation, x: activation(x) * 2), torch.randn(4)
    for activation in torch.Tensor.tanh, torch.Tensor.sigmoid:
        assert_close(compiled(activation, x), activation(x) * 2)
