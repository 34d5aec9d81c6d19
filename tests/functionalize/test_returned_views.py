"""A function that updates an input, and returns a view of it."""

import sys

import pytest
import torch

import refcompiler
from refcompiler.functionalize import updates

LAYOUTS = {
    "offset": lambda base: base[7:31].view(4, 6),
    "transposed": lambda base: base[:24].view(6, 4).T,
    "with gaps": lambda base: base[3:51:2].view(4, 6),
}


def through_a_view(x):
    view = x.unflatten(1, (2, -1))
    view.masked_fill_(view > 9, 0)
    return view, view + 1


def several_views(x):
    lower = x[x.shape[0] // 2 :]
    x.tril_().mul_(3)
    return lower, x.T, x.unfold(1, 2, 2)


@pytest.mark.parametrize("fn", [through_a_view, several_views])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("trains", [False, True])
def test_it_lies_where_eagers_does_with_symbolic_sizes(fn, layout, trains):
    def observe(fn):
        base = (leaf := torch.arange(60.0, requires_grad=trains)).clone()
        results = fn(LAYOUTS[layout](base))
        gradients = torch.autograd.grad(sum(x.square().sum() for x in results), leaf) if trains else ()
        views = [(x.stride(), x.storage_offset()) for x in results if x.untyped_storage() is base.untyped_storage()]
        return results, base, gradients, views

    torch.testing.assert_close(observe(refcompiler.compile(fn, dynamic=True)), observe(fn), rtol=0, atol=0)


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x.chunk(2, 1)[-1],
        lambda x: torch.split(x, [1, 2, 1])[1].T,
        lambda x: x.split(4, dim=-1)[1],
        lambda x: x.unbind(1)[2],
    ],
)
@pytest.mark.parametrize("of_input", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_piece_is_returned_after_its_base_has_changed(cut, of_input, dynamic):
    def fn(x):
        base = x if of_input else x * 2
        piece = cut(base)
        return piece, base.mul_(3)

    def observe(fn):
        piece, base = fn((leaf := torch.arange(24.0, requires_grad=True)).view(4, 6).clone())
        assert piece.untyped_storage() is base.untyped_storage()
        return piece.data, piece.stride(), piece.storage_offset(), torch.autograd.grad(base.square().sum(), leaf)

    torch.testing.assert_close(observe(refcompiler.compile(fn, dynamic=dynamic)), observe(fn), rtol=0, atol=0)


def test_a_piece_of_what_changed_only_before_the_cut_is_still_refused():
    def fn(x):
        base = (x * 2).add_(1)
        return base, base[1:].chunk(2)[1], base[2:]

    _, piece, _ = refcompiler.compile(fn)(torch.ones(5, requires_grad=True))
    with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
        piece.mul_(2)


def test_a_view_of_an_updated_input_may_be_deeper_than_the_stack(monkeypatch):
    """The graph is built by hand, since PyTorch takes many minutes to functionalize so long a chain of views."""
    graph = torch.fx.Graph()
    old = graph.placeholder("x")
    view = new = graph.call_function(torch.ops.aten.tril.default, (old,))
    for _ in range(2 * sys.getrecursionlimit()):
        view = graph.call_function(torch.ops.aten.t.default, (view,))
    graph.output((view,))
    old.meta["val"] = x = torch.randn(3, 4)
    traced = torch.fx.GraphModule({}, graph)
    monkeypatch.setattr(updates.internals, "views_of_updated_inputs", lambda *_: [(0, old, new)])
    updates.view_inputs_themselves(traced, None)
    assert traced(x)[0].data_ptr() == x.data_ptr()
