"""A sweep never times eager under our name, and a function that recompiles at every call is stopped aloud."""

import pytest
import torch
from torch._dynamo.utils import counters

import refcompiler
from refcompiler.torch_internals import variants


def scale(x, name):
    """Gives 0 in eager mode."""
    return x * (len(name) * torch.compiler.is_compiling())


def through_torch(fn, **keywords):
    return torch.compile(fn, backend="refcompiler", **keywords)


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    monkeypatch.setattr(variants, "PATIENCE", 2)
    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=3):
        yield


either_way = pytest.mark.parametrize("compile", [refcompiler.compile, through_torch])
ONE = torch.ones(1)


@either_way
@pytest.mark.parametrize("fullgraph", [False, True])
def test_each_set_of_options_compiles_and_so_does_a_peer(compile, fullgraph):
    seen = []
    for number in range(5):
        options = {"passes": [lambda aten, number=number: seen.append(number)]}
        assert compile(scale, fullgraph=fullgraph, options=options)(ONE, "a") == 1
    assert seen == list(range(5))
    assert torch.compile(scale, backend="eager")(ONE, "a") == 1
    assert (torch._dynamo.config.recompile_limit, torch._dynamo.config.accumulated_recompile_limit) == (2, 3)


@either_way
def test_each_argument_and_shape_compiles(compile, caplog):
    compiled = compile(scale, dynamic=False)
    assert [compiled(ONE, "a" * n).item() for n in range(1, 8)] == list(range(1, 8))
    assert [compiled(torch.ones(n), "a").sum().item() for n in range(2, 8)] == list(range(2, 8))
    assert caplog.text.count("TORCH_LOGS=recompiles") == 1


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo gives up a function for all back ends at once")
def test_a_peer_keeps_its_limit_and_does_not_pass_it_on():
    peer = torch.compile(scale, backend="eager")
    assert [peer(ONE, name).item() for name in "abc"] == [1, 1, 0]
    assert refcompiler.compile(scale)(ONE, "d") == 1


@either_way
def test_recompiling_to_the_same_graph_ends_with_a_warning(compile, caplog):
    compiled = compile(scale)
    assert [compiled(ONE, name).item() for name in "abcdefga"] == [1, 1, 1, 1, 1, 0, 0, 1]
    assert caplog.text.count("now run eagerly") == 1
    assert compile(scale)(ONE, "h") == 1
    torch.compiler.reset()
    assert compiled(ONE, "i") == 1


def test_it_ends_with_an_error_under_fullgraph():
    compiled = refcompiler.compile(scale, fullgraph=True)
    assert all(compiled(ONE, name) for name in "abcde")
    for name in "fg":
        with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
            compiled(ONE, name)


def test_limits_that_are_asked_to_fail_do():
    compiled = refcompiler.compile(scale)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        assert all(compiled(ONE, name) for name in "ab")
        with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
            compiled(ONE, "c")


@either_way
def test_a_variant_with_no_ops_does_not_stop_the_next(compile):
    def repeat(x, times):
        for _ in range(times):
            x = x + torch.compiler.is_compiling()
        return x

    assert [compile(repeat)(ONE, times).item() for times in (0, 1, 2)] == [1, 2, 3]


@pytest.mark.parametrize("compile", [refcompiler.compile, through_torch, lambda f: torch.compile(f, backend="eager")])
def test_a_function_may_be_disabled_without_its_callees(compile):
    def middle(x):
        return scale(x, "a") + 10 * torch.compiler.is_compiling()

    disabled = torch.compiler.disable(middle, recursive=False)
    assert compile(lambda x: disabled(x + 0))(ONE) == 1


def test_graphs_that_differ_only_in_a_constant_end_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(variants, "MOST_OF_ONE_FORM", 3)
    compiled = refcompiler.compile(scale)
    assert [compiled(ONE, "a" * n).item() for n in (1, 2, 3, 4, 5, 6, 4)] == [1, 2, 3, 4, 0, 0, 4]
    assert caplog.text.count("differ only in their constants") == 1


def test_new_graphs_end_at_the_last_limit(monkeypatch, caplog):
    monkeypatch.setattr(variants, "MOST_OF_ONE_FORM", 2)
    monkeypatch.setattr(variants, "MOST_COMPILES", 5)
    compiled = refcompiler.compile(scale, dynamic=False)
    assert [compiled(torch.ones(n), "a").sum().item() for n in range(1, 8)] == [1, 2, 3, 4, 5, 0, 0]
    assert caplog.text.count("now run eagerly") == 1


@either_way
def test_a_break_in_one_built_in_module_leaves_others_of_its_class_compiled(compile):
    class Breaks(torch.nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x + 1

    broken, whole = compile(torch.nn.Sequential(torch.nn.ReLU(), Breaks())), torch.nn.Sequential(torch.nn.Tanh())
    assert broken(ONE) == 2
    before = counters["stats"]["unique_graphs"]
    compile(whole)(ONE)
    assert counters["stats"]["unique_graphs"] == before + 1
    with torch.compiler.set_stance("fail_on_recompile"):
        assert broken(ONE) == 2
