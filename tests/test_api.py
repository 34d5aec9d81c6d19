"""The public interface."""

import inspect
import subprocess
import sys

import pytest
import torch
from torch import nn

import refcompiler
from tests.harness import CPU, leaf


def double(x):
    return x * 2


def test_the_public_surface():
    assert sorted(refcompiler.__all__) == ["RefcompilerError", "compile", "explain"]
    keywords = ["device", "emulate", "dynamic", "fullgraph", "mode", "options"]
    for function in (refcompiler.compile, refcompiler.explain):
        assert list(inspect.signature(function).parameters) == ["fn_or_module", *keywords]


def test_functions_decorators_and_modules():
    x, model = torch.randn(3, 4), nn.Sequential(nn.Linear(4, 2), nn.Tanh())
    for compiled in (refcompiler.compile(double), refcompiler.compile(device=torch.device("cpu"))(double)):
        torch.testing.assert_close(compiled(x), x * 2)
    compiled = refcompiler.compile(model, mode="max-autotune")
    torch.testing.assert_close(compiled(x), model(x))
    assert list(map(id, compiled.parameters())) == list(map(id, model.parameters()))


def test_the_entry_point_needs_no_import():
    script = """
import sys, torch
assert "refcompiler" not in sys.modules
compiled = torch.compile(lambda x: x.cos() + 1, backend="refcompiler", options={"device": "cpu", "numerics": "fast"})
assert compiled(torch.zeros(2)).tolist() == [2, 2] and "refcompiler.pipeline" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"device": "cdua"}, "Did you mean 'cuda'"),
        ({"device": "cuda:first"}, "device must be"),
        ({"mode": "reduce_overhead"}, "Did you mean 'reduce-overhead'"),
        ({"options": {"numeric": "fast"}}, "Did you mean 'numerics'"),
        ({"options": {"numerics": "exact"}}, "eager, fast"),
        ({"device": "cpu", "options": {"device": "xpu"}}, "given twice"),
        ({"emulate": True}, "needs a device to emulate"),
    ],
)
def test_bad_arguments_are_errors_at_once(keywords, message):
    with pytest.raises(refcompiler.RefcompilerError, match=message):
        refcompiler.compile(double, **keywords)


@pytest.mark.parametrize("name", ["cuda", "xpu"])
def test_a_missing_device_names_the_cause_and_the_emulator(name):
    if getattr(torch, name).is_available():
        pytest.skip("the device is there")
    with pytest.raises(refcompiler.RefcompilerError, match=r"PyTorch.*emulate=True"):
        refcompiler.compile(double, device=name)


def test_a_call_that_never_touches_its_device_is_warned_of(caplog):
    refcompiler.compile(double, device="cpu")(torch.ones(2, device="meta"))
    assert "never touches" in caplog.text


def test_explain():
    def fn(x, w):
        return torch.sort((x @ w).softmax(-1)).values

    report = refcompiler.explain(fn)(leaf(8, 16), leaf(16, 12))
    assert [graph.role for graph in report.graphs] == ["forward", "backward"]
    kernel = report.kernels[0]
    assert (kernel.device, kernel.name in kernel.source) == ("cpu", True)
    reasons = {call.op: call.reason for call in report.library_calls}
    assert reasons["aten.sort.default"] == "it has no lowering"
    assert "matmul" in reasons["aten.mm.default"]
    assert "return torch.sort((x @ w).softmax(-1)).values" in str(report)


def test_explain_does_not_use_up_the_recompile_limit():
    for size in range(2, 14):
        assert refcompiler.explain(double, dynamic=False)(torch.ones(2)[:1].expand(size)).kernels


def test_one_kernel_serves_all_sizes(target):
    def fn(x, w):
        return (x[:, 1:] * w).softmax(1).flatten(1)

    compiled, w = target.compile(fn, dynamic=True), torch.randn(5, device=target.tensors)
    for call, (batch, length) in enumerate([(2, 9), (3, 40), (7, 130)]):
        x = torch.randn(batch, length, 5, device=target.tensors)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            torch.testing.assert_close(compiled(x, w), fn(x, w))


@pytest.mark.parametrize(
    "narrow", [lambda x: x.diagonal(-1), lambda x: x[1:], lambda x: x[::2], lambda x: x[: x.size(0) // 2].T.T]
)
def test_a_symbolic_size_that_is_one_broadcasts(narrow):
    def fn(x, y):
        return narrow(x) + y, y * narrow(x), narrow(x).expand_as(y).sum(0)

    CPU.check(fn, leaf(2, 48), leaf(5, 48), dynamic=True)
