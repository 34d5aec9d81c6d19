"""The public interface."""

import inspect
import subprocess
import sys

import pytest
import torch
from torch import nn

import refcompiler
from refcompiler import cli, conformance, extend
from refcompiler.ir.program import Origin
from refcompiler.lower.builder import Builder
from refcompiler.workbench.compare import table
from refcompiler.workbench.explain import report
from refcompiler.workbench.minify.shrink import Minified
from refcompiler.workbench.verify.call import Verification
from tests.harness import CPU, leaf


def double(x):
    return x * 2


KEYWORDS = "device=None, emulate=False, dynamic=None, fullgraph=False, mode=None, options=None"
SIGNATURES = {
    "compile": f"(fn_or_module=None, *, {KEYWORDS})",
    "explain": f"(fn_or_module, *, {KEYWORDS}, measure=False)",
    "verify": f"(fn_or_module, *, {KEYWORDS})",
    "minify": f"(fn_or_module, *args, path='repro.py', {KEYWORDS})",
    "compare": f"(fn_or_module, *args, {KEYWORDS})",
    "register_device": "(device)",
}
EXTEND = """
    Array Choice FusionCandidate Unsupported apply concatenate pointwise where BuildOptions Capabilities Device
    EagerTraits KernelSource format_index Fold Kernel Let Store Update Bitcast Cast Checked Const Expr Guarded
    IndexValue Load NonNegative Op Scalar Var
"""
ATTRIBUTES = {
    report.Report: "kernels library_calls refusals graph_breaks bytes_moved seconds absent result graphs stage "
    "hotspots save_html to_json run_seconds rates peak_bytes saved_bytes collectives",
    report.Collective: "op graph bytes overlaps origins",
    report.KernelReport: "name device source loops launches bytes_moved bytes_written bytes_reread programs "
    "origins graph flops seconds share bound choices",
    report.TakenChoice: "kind pick options about",
    report.LibraryCall: "op reason advice origins graph flops bytes_moved seconds share bound",
    report.RefusedFusion: "first second reason graph",
    report.GraphBreak: "reason advice file line code",
    report.Hotspot: "what graph share seconds advice origins",
    Origin: "op file line code",
    Verification: "ok graphs kernels stage graph op kernel origins problem error",
    Minified: "reproduced path nodes original_nodes verification output",
    table.Comparison: "rows reference notes to_json",
    table.Row: "error run_seconds compile_seconds cache kernels library_calls peak_bytes failure",
    extend.Array: "shape rank dtype dim eq ne min max to widen expand permute reshape",
    Builder: "product reduce scan gather scatter arange store shape dtype",
    extend.Choice: "kind options device ops shape inner dtype reads writes cost repeats phase loops",
    extend.FusionCandidate: "ops reductions reads writes",
    extend.Device: "name emit build fingerprint capabilities eager unavailable context emulator",
    extend.Capabilities: "dtypes parallel_rows narrowest_tile shortest_split shortest_piece fewest_pieces "
    "splits_scans longest_held_row most_loops most_tensors",
    extend.BuildOptions: "index cache autotune",
    extend.Kernel: "buffers scalars outer phases",
}


def test_the_public_names():
    assert set(refcompiler.__all__) == {"RefcompilerError", *SIGNATURES}
    assert set(extend.__all__) == set(EXTEND.split())
    assert set(conformance.__all__) == {"Case", "Outcome", "Result", "Target", "list_cases", "run_case", "run_cases"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_public_signature(name):
    parameters = inspect.signature(getattr(refcompiler, name)).parameters.values()
    assert str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])) == SIGNATURES[name]


@pytest.mark.parametrize("kind", ATTRIBUTES, ids=lambda kind: kind.__name__)
def test_the_public_attributes(kind):
    assert set(ATTRIBUTES[kind].split()) <= {*dir(kind), *inspect.get_annotations(kind)}


def test_the_public_options_modes_and_commands(capsys):
    switches = dict.fromkeys(["freeze", "inlining", "fusion", "buffer_reuse"], False)
    extensions = {"decompositions": {}, "passes": [], "lowerings": {}, "fusion_policy": None}
    extensions |= {"loop_passes": [], "schedule_policy": None}
    options = {"device": "cpu", "emulate": False, "numerics": "fast", **switches, **extensions}
    options |= {"merge_collectives": True, "overlap_bytes": 0}
    for mode in ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"):
        assert refcompiler.compile(double, mode=mode, options=options)(torch.ones(1)) == 2
    for command in (["doctor"], ["conformance"], ["cache", "info"], ["cache", "clear"]):
        with pytest.raises(SystemExit, match="0"):
            cli.main([*command, "--help"])
        assert "usage" in capsys.readouterr().out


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
assert "refcompiler.workbench" not in sys.modules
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

    found = refcompiler.explain(fn)(leaf(8, 16), leaf(16, 40))
    assert [graph.role for graph in found.graphs] == ["forward", "backward"]
    kernel = found.kernels[0]
    assert (kernel.device, kernel.name in kernel.source) == ("cpu", True)
    reasons = {call.op: call.reason for call in found.library_calls}
    assert reasons["aten.sort.default"] == "its rows may be longer than 32"
    assert "matmul" in reasons["aten.mm.default"]
    assert "return torch.sort((x @ w).softmax(-1)).values" in str(found)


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
