"""What a captured call writes to is read from its operator's schema, whatever its name looks like."""

import operator

import pytest
import torch
import torch.nn.functional as F
from torch import fx

from refcompiler import torch_internals as internals
from tests.harness import CPU

aten = torch.ops.aten


@torch.library.custom_op("test_writes::store", mutates_args=["into"])
def store(x: torch.Tensor, into: torch.Tensor) -> None:
    into.copy_(x)


@pytest.mark.parametrize(
    ("target", "args", "kwargs", "written"),
    [
        ("__eq__", "xy", {}, ""),
        ("__and__", "xy", {}, ""),
        ("__getitem__", "xy", {}, ""),
        ("sort", "x", {}, ""),
        (torch.add, "xy", {}, ""),
        (F.relu, "x", {}, ""),
        ("add_", "xy", {}, "x"),
        ("__iand__", "xy", {}, "x"),
        ("__iadd__", "xy", {}, "x"),
        ("__setitem__", "xyz", {}, "x"),
        (operator.imul, "xy", {}, "x"),
        (torch.relu_, "", {"input": "y"}, "y"),
        (torch.add, "xy", {"out": "z"}, "z"),
        (aten.mul_.Tensor, "xy", {}, "x"),
        (F.relu, ["x", True], {}, "x"),
        (F.relu, "x", {"inplace": True}, "x"),
        (torch.ops.test_writes.store.default, "xy", {}, "y"),
    ],
)
def test_what_a_call_writes(target, args, kwargs, written):
    graph = fx.Graph()
    nodes = {name: graph.placeholder(name) for name in "xyz"}
    call = graph.call_method if isinstance(target, str) else graph.call_function
    node = call(target, tuple(nodes.get(x, x) for x in args), {key: nodes.get(x, x) for key, x in kwargs.items()})
    assert "".join(x.name for x in internals.written_by(node)) == written


def test_operators_under_a_default_device():
    """The device's mode hands them to the graph as methods, whose names end in an underscore."""

    def f(x, mask):
        wide = mask.expand(2, 3)
        return x.masked_fill(x == 0, 1.0), wide.__and__(x != 1), wide.__or__(x < 2)

    with torch.device("cpu"):
        CPU.check(f, torch.arange(3.0), torch.tensor([True, False, True]))
