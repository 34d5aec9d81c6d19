"""Equal layers are traced once, and give the graph that tracing each of them gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import refcompiler
from refcompiler import pipeline
from refcompiler.functionalize import layers
from refcompiler.options import parse
from refcompiler.torch_internals import repeats, storage_id


def plain(x, w, state):
    return x + F.relu(F.linear(x, w).view(len(x), 2, -1), inplace=True).softmax(-1).flatten(1) * x.shape[0] + state


def updates_its_state(x, w, state):
    y = (x @ w).sin().t().cos()
    state[:4].add_(y[:4, 0])
    return (y.t() * state).tanh().neg().exp() + x


def updates_unannounced(x, w, state):
    return F.batch_norm(x @ w, state, state.abs() + 1, training=True).sin().cos() + x


def draws(x, w, state):
    torch.rand(3)
    return F.dropout(x @ w, 0.5).sin() * torch.tensor(2.0) + torch.rand_like(x)


def has_effects(x, w, state):
    return (x @ torch.linalg.inv(w + 9 * torch.eye(8))).sin().cos()


def under_autocast(x, w, state):
    with torch.autocast("cpu"):
        return (x @ w).sin().cos().neg().float() + x


def returns_views(x, w, state):
    y = (x @ w).sin().cos().repeat(1, 2)[:, ::2]
    y.mul_(2)
    return y.t().t()


def stack(layer):
    def network(x, weights, states):
        for w, state in zip(weights, states, strict=True):
            x = layer(x, w, state)
        return x

    return network


def arguments():
    torch.manual_seed(0)
    return torch.randn(5, 8), [torch.randn(8, 8) / 3 for _ in range(4)], [torch.randn(8) for _ in range(4)]


@pytest.fixture
def copies(monkeypatch):
    made, repeat = [], repeats._Runner._repeat
    monkeypatch.setattr(repeats._Runner, "_repeat", lambda self, *args: made.append(args[1]) or repeat(self, *args))
    return made


def traced(fn, args, dynamic=False):
    """The result, and each ATen node that has a tensor, with its operands and whose memory it shares."""
    graphs, numbers, storages = [], {}, {}

    def build(graph, role, boundary):
        graphs.append(graph)
        return torch.fx.Interpreter(graph).boxed_run, ()

    torch.compiler.reset()
    torch.manual_seed(1)
    backend = lambda graph, inputs: pipeline.compile_captured(graph, inputs, parse(), build=build)  # noqa: E731
    result, nodes = torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)(*args), []
    for node in (node for graph in graphs for node in graph.graph.nodes):
        x = node.meta.get("val")
        numbers[node] = str(x) if isinstance(x, torch.SymInt) else len(nodes)
        if node.op == "call_function" and isinstance(x, torch.Tensor):
            layout = str([x.dtype, x.shape, x.stride(), x.storage_offset()])
            operands = torch.fx.node.map_arg((node.args, node.kwargs), numbers.get)
            sharing = storages.setdefault(storage_id(x), len(storages))
            source = (
                None if getattr(node.target, "is_view", False) else (node.stack_trace, node.meta.get("nn_module_stack"))
            )
            nodes.append((node.target, operands, layout, sharing, source))
    return result, nodes


@pytest.mark.parametrize(
    ("layer", "dynamic", "is_copied"),
    [
        (plain, False, True),
        (plain, True, True),
        (updates_its_state, False, True),
        (updates_unannounced, False, False),
        (draws, False, True),
        (has_effects, False, None),
        (under_autocast, False, True),
        (returns_views, False, None),
    ],
)
def test_the_graph_is_the_same(layer, dynamic, is_copied, copies, monkeypatch):
    got, nodes = traced(stack(layer), ours := arguments(), dynamic)
    assert is_copied in (None, bool(copies))
    monkeypatch.setattr(layers, "repeated_layers", lambda _: [])
    want, one_by_one = traced(stack(layer), theirs := arguments(), dynamic)
    assert nodes == one_by_one
    assert_close((got, ours), (want, theirs), rtol=0, atol=0)


@torch.no_grad()
def test_a_layer_with_other_operands_is_traced_anew(copies):
    x, weights, states = arguments()
    weights[1], states[2] = weights[1].t(), states[2].double().float()[:1]
    network = stack(plain)
    assert_close(refcompiler.compile(network)(x, weights, states), network(x, weights, states))
    assert len(copies) == 2  # the last layer, in each of AOTAutograd's two runs


def test_weights_of_a_subclass(copies):
    def layer(x, w, state):
        y = (w * 2).sin().cos()
        return x @ (y.a + y.b)

    x, weights, states = arguments()
    weights = [TwoTensor(w, w + 1) for w in weights]
    assert_close(refcompiler.compile(stack(layer))(x, weights, states), stack(layer)(x, weights, states))


def test_frozen_layers_under_a_trained_head(copies):
    body = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 8, 0.0) for _ in range(3))).requires_grad_(False)
    network, x = nn.Sequential(body, nn.Linear(8, 1)), torch.randn(5, 2, 8)
    got, want = (torch.autograd.grad(fn(x).sum(), network[1].weight) for fn in (refcompiler.compile(network), network))
    assert_close(got, want)
    assert copies
