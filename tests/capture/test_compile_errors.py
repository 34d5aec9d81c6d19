"""What a user sees when a compile fails: our own error, with the op, their line and a way round."""

import pickle

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed

import refcompiler
from refcompiler.lower import registry
from tests.harness import leaf

FRONT_DOORS = pytest.mark.parametrize(
    "compile_fn", [refcompiler.compile, torch.compile(backend="refcompiler")], ids=["ours", "torch"]
)


def break_lowering(monkeypatch, op, error):
    def broken(*_):
        raise error

    monkeypatch.setitem(registry.LOWERINGS, op, registry.Lowering(broken, False, False))


@FRONT_DOORS
@pytest.mark.parametrize("error", [KeyError("x"), IndexError("x"), NotImplementedError("x")], ids=repr)
def test_a_fault_of_ours_is_never_a_return_to_eager(monkeypatch, compile_fn, error):
    break_lowering(monkeypatch, torch.ops.aten.tanh.default, error)
    with pytest.raises(refcompiler.RefcompilerError) as caught:
        compile_fn(lambda x: x.tanh() + 1)(torch.ones(2))
    assert isinstance(caught.value, BackendCompilerFailed)
    for part in ("'lower'", "aten.tanh", "test_compile_errors.py", "x.tanh() + 1", "torch.compiler.disable"):
        assert part in str(caught.value)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, refcompiler.RefcompilerError) and str(copy) == str(caught.value)


def test_a_fault_in_the_backward_names_the_forward_line(monkeypatch):
    break_lowering(monkeypatch, torch.ops.aten.tanh_backward.default, KeyError("x"))
    result = refcompiler.compile(lambda x: x.tanh().sum())(leaf(2))
    with pytest.raises(refcompiler.RefcompilerError, match=r"tanh_backward.*x\.tanh\(\)\.sum"):
        result.backward()


def test_a_fault_under_compiled_autograd_names_the_autograd_node(monkeypatch):
    break_lowering(monkeypatch, torch.ops.aten.tanh_backward.default, KeyError("x"))
    loss = leaf(2).tanh().sum()
    with (
        pytest.raises(refcompiler.RefcompilerError, match=r"TanhBackward0.*loss\.backward\(\)"),
        torch._dynamo.compiled_autograd._enable(torch.compile(backend="refcompiler")),
    ):
        loss.backward()


@FRONT_DOORS
@pytest.mark.filterwarnings("ignore:Error detected in")
def test_a_missing_derivative_and_the_way_round_it(compile_fn):
    def zeta(x):
        return torch.special.zeta(x, 2)

    x = leaf(3)
    with pytest.raises(refcompiler.RefcompilerError, match=r"(?s)ZetaBackward.*torch\.special\.zeta\(x, 2\).*disable"):
        compile_fn(lambda x: zeta(x.exp() + 1) * 2)(x)
    in_eager = torch.compiler.disable(zeta)
    torch.testing.assert_close(compile_fn(lambda x: in_eager(x.exp() + 1))(x), zeta(x.exp() + 1))


def test_a_failure_of_the_whole_graph_names_the_call():
    x, compiled = torch.ones(4), refcompiler.compile(lambda a, b: a.add_(1) + b)
    with pytest.raises(refcompiler.RefcompilerError, match=r"(?s)compiled\(x, x\.view.*different dtypes"):
        compiled(x, x.view(torch.int32))


def test_a_bad_option_keeps_its_type_through_torch_compile():
    with pytest.raises(ValueError, match="Did you mean 'numerics'") as caught:
        torch.compile(torch.sin, backend="refcompiler", options={"numeric": "fast"})(torch.ones(2))
    assert isinstance(caught.value, refcompiler.RefcompilerError)


def test_a_failed_compile_leaves_dynamo_as_it_was(monkeypatch):
    def habits():
        region = torch._dynamo.variables.higher_order_ops._hop_name_to_variable_class["invoke_subgraph"]
        rule = torch._dynamo.trace_rules.get_torch_obj_rule_map()[torch.backends.mha.get_fastpath_enabled]
        return dict(vars(region)), rule, torch.fx.traceback.set_stack_trace, torch._functorch.config.cse

    before = habits()
    break_lowering(monkeypatch, torch.ops.aten.tanh.default, KeyError("x"))
    with pytest.raises(refcompiler.RefcompilerError):
        refcompiler.compile(torch.tanh)(torch.ones(2))
    assert habits() == before
