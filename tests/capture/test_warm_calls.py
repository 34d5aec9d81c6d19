"""A call of what is compiled already goes round Dynamo's wrapper, and must still do all that the wrapper does."""

import contextlib
import sys

import pytest
import torch
from torch import fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

import refcompiler
from refcompiler.capture.backend import Backend, capture
from refcompiler.options import parse
from tests.harness import IS_TORCH_2_11

X = torch.ones(3)


class Graphs:
    """Compiles with our capture, and runs each graph in eager mode plus 100, which shows that it was the graph."""

    def __init__(self):
        self.seen = []

    def warm(self, fn, *args, dynamic=None, fullgraph=False):
        compiled = capture(fn, Backend(parse(), self.compile, self), dynamic, fullgraph)
        compiled(*args)
        return compiled

    def compile(self, graph, inputs, *_):
        self.seen.append(graph.print_readable(print_output=False))
        if "tan(" in graph.code:
            raise refcompiler.RefcompilerError("no tangents")
        return lambda *args: [x + 100 for x in graph(*args)]


@pytest.fixture
def graphs():
    return Graphs()


def frames_of(call):
    seen = []
    sys.setprofile(lambda frame, event, _: seen.append(frame.f_code) if event == "call" else None)
    try:
        call()
    finally:
        sys.setprofile(None)
    return seen


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("make", [lambda: lambda x: x.sin(), nn.SiLU], ids=["function", "module"])
def test_a_warm_call_goes_round_dynamos_wrappers(make, fullgraph):
    compiled = refcompiler.compile(make(), fullgraph=fullgraph)
    compiled(X)
    names = {code.co_name for code in frames_of(lambda: compiled(X))}
    assert "run_inference" in names and names.isdisjoint({"compile_wrapper", "_fn", "top_saved_tensors_hooks"})


@pytest.mark.parametrize(("dynamic", "symbolic"), [(None, [0, 0, 1]), (False, [0, 0, 0]), (True, [1, 1])])
def test_a_failed_guard_compiles_again_with_the_same_settings(graphs, dynamic, symbolic):
    compiled = graphs.warm(lambda x: x * 2, X, dynamic=dynamic)
    for x in (X.double(), torch.ones(5)):
        assert compiled(x).equal(x * 2 + 100)
    assert ["Sym(" in text for text in graphs.seen] == symbolic


def test_a_later_compile_fails_as_a_first_one_does_and_leaves_dynamo_off(graphs):
    compiled = graphs.warm(
        lambda x: x.tan() if x.dim() == 2 else x[print() or 0] if x.dim() else x + 1, X[0], fullgraph=True
    )
    with pytest.raises(refcompiler.RefcompilerError, match="no tangents"):
        compiled(X[None])
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(X)
    assert (lambda x: x + 1)(X).equal(X + 1) and compiled(X[0]) == 102


def test_stances_hold(graphs):
    compiled = graphs.warm(lambda x: x * 2, X)
    with torch.compiler.set_stance("force_eager"):
        assert compiled(X).equal(X * 2)
    with torch.compiler.set_stance(force_backend="eager"):
        assert compiled(X.double()).equal(X.double() * 2)
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="recompile"):
        compiled(X.int())
    assert compiled(X).equal(X * 2 + 100)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_other_tracers_are_refused_or_see_the_original(graphs):
    compiled = graphs.warm(lambda x: x * 2, X)
    with pytest.raises(RuntimeError, match="FX to symbolically trace"):
        fx.symbolic_trace(lambda x: compiled(x))
    if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has dropped it
        with pytest.raises(RuntimeError, match=r"torch\.jit\.trace"):
            torch.jit.trace(lambda x: compiled(x), X)
    assert torch.compile(lambda x: compiled(x) + 1, backend="eager", fullgraph=True)(X).equal(X * 2 + 1)


def test_a_call_from_the_eager_part_of_another_leaves_that_one_compiling(graphs):
    inner = graphs.warm(lambda x: x * 2, X)
    opaque = torch.compiler.disable(lambda x: inner(x), recursive=False)
    assert graphs.warm(lambda x: opaque(x + 1) * 3, X)(X).equal(((X + 101) * 2 + 100) * 3 + 100)


@pytest.mark.skipif(IS_TORCH_2_11, reason="it does not notice")
@pytest.mark.parametrize("how", ["mode", "skipped"])
def test_fullgraph_never_runs_eagerly_in_silence(graphs, how):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    def fn(x):
        return x * 2

    compiled = graphs.warm(fn, X, fullgraph=True)
    turned_off = Watching() if how == "mode" else torch._dynamo.config.patch(disable=True)
    with turned_off, pytest.raises(RuntimeError, match="fullgraph=True"):
        compiled(X.double())


@pytest.mark.parametrize("as_graph", [False, True])
def test_saved_tensor_hooks_that_come_later_are_obeyed(as_graph):
    def gradient(fn, hooks):
        x = torch.tensor([0.3, 1.7], requires_grad=True)
        with hooks:
            return torch.autograd.grad(fn(x).sum(), x)[0]

    pack, unpack = (fx.symbolic_trace(fn) if as_graph else fn for fn in (lambda x: x.round(), lambda x: x + 0))
    compiled = refcompiler.compile(lambda x: x.sin())
    for hooks in (contextlib.nullcontext(), torch.autograd.graph.saved_tensors_hooks(pack, unpack)) * 2:
        torch.testing.assert_close(gradient(compiled, hooks), gradient(torch.sin, hooks))


def test_symbolic_sizes_stay_so_after_a_graph_break():
    def fn(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    torch._dynamo.mark_dynamic(x := torch.ones(5), 0)
    assert "float32[s" in refcompiler.explain(fn)(x).stage("aten", 1).text
