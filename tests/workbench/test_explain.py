"""What `explain` reports, and that the user's text stays text in generated code."""

import ast
import copy
import json
import linecache
import re

import pytest
import torch

import refcompiler
from refcompiler.runtime import printer
from refcompiler.workbench.explain import stopwatch
from refcompiler.workbench.explain.dataflow import fused_graph

HOSTILE = "*/ #error out\n''' \"\"\" \\ {0} {} </script> \u2028 \u00e9"


def layer(x, w):
    hidden = (x @ w).relu()
    scaled = hidden / hidden.sum()
    return scaled.softmax(-1)


def line_of(fn, offset):
    return __file__, fn.__code__.co_firstlineno + offset


@pytest.fixture(scope="module")
def report():
    return refcompiler.explain(layer)(torch.randn(8, 16), torch.randn(16, 300, requires_grad=True))


@pytest.mark.parametrize(
    ("name", "kind", "text"),
    [
        ("captured", "GraphModule", "= relu(matmul)"),
        ("aten", "GraphModule", "mm: float32[8, 300] = aten.mm.default(x, w)"),
        ("lowered", "Program", "relu: float32[8, 300] = "),
        ("scheduled", "Program", "sum over i0 < 8, i1 < 300"),
        ("loops", "dict", "fold max("),
        ("source", "list", "for ("),
        ("host", "Plan", "def run_forward(args):"),
    ],
)
def test_each_stage_is_a_value_and_a_text(report, name, kind, text):
    stage = report.stage(name)
    assert kind in type(stage.value).__name__
    assert text in stage.text == str(stage)
    assert (report.stage(name, 1).text == stage.text) == (name == "captured")


def test_a_stage_or_graph_that_is_not_there_is_an_error(report):
    with pytest.raises(refcompiler.RefcompilerError, match="captured, aten, lowered"):
        report.stage("lower")
    with pytest.raises(refcompiler.RefcompilerError, match="has 2 graphs"):
        report.stage("aten", 2)


def test_decisions_come_with_reasons_and_lines(report):
    (softmax,) = (k for k in report.kernels if k.graph == "forward" and "softmax" in k.name)
    assert line_of(layer, 3) in [(origin.file, origin.line) for origin in softmax.origins]
    assert softmax.loops.startswith(f"kernel {softmax.name}(")
    refusal = next(r for r in report.refusals if (r.graph, r.first.op) == ("forward", "aten.sum.default"))
    assert refusal.first.line == line_of(layer, 2)[1] and "axes" in refusal.reason
    assert f"{refusal.reason}\n      {__file__}:{refusal.first.line}: scaled = hidden" in str(report)
    assert f"matmul is a library call\n      {__file__}:{line_of(layer, 1)[1]}: hidden =" in str(report)


def test_every_stage_is_timed(report):
    assert list(report.seconds) == ["capture", "functionalize", "lower", "schedule", "emit", "build"]
    assert all(seconds > 0 for seconds in report.seconds.values())
    assert report.seconds["lower"] == sum(graph.seconds["lower"] for graph in report.graphs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_bytes_count_each_element_once_for_each_launch(dynamic):
    def fn(x, bias):
        for _ in range(3):
            x = (x + bias).softmax(-1).sort().values
        return x

    report = refcompiler.explain(fn, dynamic=dynamic)(torch.randn(10, 64), torch.randn(64))
    (kernel,) = report.kernels
    assert (kernel.launches, kernel.bytes_moved) == (3, 4 * (640 + 64 + 640))
    assert report.bytes_moved == 3 * kernel.bytes_moved
    assert "moves 5.38 kB, launched 3 times" in str(report)


def test_graph_breaks_are_told_once_each_even_after_dynamo_gave_up():
    def noisy(x):
        for _ in range(2):
            print(end="")
        return x

    def fn(x):
        x = noisy(x.sin())
        if x.sum() > -100:
            x = x.cos()
        return x

    torch.compile(fn, backend="eager")(torch.ones(4))
    report = refcompiler.explain(fn)(torch.ones(4))
    in_loop, branch = report.graph_breaks
    assert (in_loop.file, in_loop.line, in_loop.code) == (*line_of(noisy, 2), 'print(end="")')
    assert "`print`" in in_loop.reason and "loop" in in_loop.reason
    assert (branch.file, branch.line) == line_of(fn, 2) and "Data-dependent" in branch.reason
    assert "2 graph breaks" in str(report) and branch.reason in str(report)
    assert refcompiler.explain(fn)(torch.ones(4)).graph_breaks == report.graph_breaks


def test_one_report_does_not_make_the_next_ones_sizes_symbolic():
    explain = refcompiler.explain(lambda x: x.sin(), device="cpu")
    assert all(f"float32[{n}]" in explain(torch.ones(n)).stage("aten").text for n in (5, 6))


@pytest.mark.parametrize("device", ["cuda", "xpu"])
def test_a_device_that_is_not_there(device):
    pytest.importorskip("triton")
    if getattr(torch, device).is_available():
        pytest.skip(f"needs a machine with no {device} device")
    x, w = torch.randn(8, 16), torch.randn(16, 12, requires_grad=True)
    report = refcompiler.explain(layer, device=device, mode="reduce-overhead")(x, w)
    assert {(k.device, k.graph, "tl." in k.source) for k in report.kernels} == {
        (device, "forward", True),
        (device, "backward", True),
    }
    assert "neither built nor run" in report.absent and report.absent in str(report)
    torch.testing.assert_close(report.result, layer(x, w))


def test_the_fused_graph_follows_data_through_calls_numbers_and_updates(whole_graphs):
    def fn(x, w, total):
        product = x.sin() @ w
        total.add_(product.sort().values)
        return x.flatten()[:3].cos() * product.argmax().item()

    report = refcompiler.explain(fn, fullgraph=True)(*torch.randn(2, 40, 40).unbind(), torch.zeros(40, 40))
    graph = fused_graph(report.graphs[0].plan)
    names = [work.instruction.origins[-1].op.split(".")[1] for work in graph]
    edges = {(names[earlier], name) for name, work in zip(names, graph, strict=True) for earlier in work.after}
    assert edges == {("sin", "mm"), ("mm", "sort"), ("sort", "copy_"), ("mm", "argmax"), ("argmax", "mul")}
    update = graph[names.index("copy_")]
    assert (graph[names.index("mm")].inputs, update.inputs, update.outputs) == (["w"], ["total"], ["total"])


@torch.library.custom_op("explain_tests::labelled", mutates_args=())
def labelled(x: torch.Tensor, label: str) -> torch.Tensor:
    return x * (2 if label == HOSTILE else 0)


labelled.register_fake(lambda x, label: torch.empty_like(x))


def test_the_users_text_stays_text_in_generated_code(one_target, monkeypatch):
    file, comment = "/no/*/such''' \"\"\"\\{0}.py", HOSTILE.replace("\n", " ").replace("\u2028", "") + " \\"
    source = (
        "def fn(table, \u00e9t\u00e9, fault, options):\n"
        f"    rows = table[HOSTILE][\u00e9t\u00e9] + fault * options  # {comment}\n"
        "    return labelled(rows, HOSTILE).softmax(-1)\n"
    )
    monkeypatch.setitem(linecache.cache, file, (len(source), None, source.splitlines(keepends=True), file))
    scope = {"HOSTILE": HOSTILE, "labelled": labelled, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    table, index = torch.randn(5, 8, device=one_target.tensors), torch.tensor([4, 0], device=one_target.tensors)
    args = {HOSTILE: table}, index, table[0] + 1, table[1] + 1
    report = one_target.explain(scope["fn"], fullgraph=True)(*args)
    torch.testing.assert_close(report.result, scope["fn"](*args))
    assert not any(re.search("#error|</script>|such", kernel.source) for kernel in report.kernels)

    python = printer.functions(report.graphs[0].plan)
    strings = [node.value for node in ast.walk(ast.parse(python)) if isinstance(node, ast.Constant)]
    assert HOSTILE in strings and any(file in str(text) and comment in str(text) for text in strings)


def test_a_kernel_tells_its_programs_and_what_it_reads_again():
    def kernel(shape, device):
        centre = refcompiler.explain(lambda x: x - x.mean(-1, keepdim=True), device=device, dynamic=False)
        return max(centre(torch.randn(shape)).kernels, key=lambda each: each.bytes_moved)

    held, looped = kernel((4096, 64), "cuda"), kernel((600, 40000), "cuda")
    assert (held.bytes_moved, held.bytes_written, held.bytes_reread) == (8 * 4096 * 64, 4 * 4096 * 64, 0)
    assert 132 <= held.programs <= 4096
    assert (looped.bytes_reread, looped.programs) == (4 * 600 * 40000, 600)
    assert kernel((8, 64), "cpu").programs is None


def test_attention_counts_what_its_mask_leaves_and_each_block_of_rows_reads_the_keys():
    def causal(q, k, v):
        position = torch.arange(q.shape[-2])
        return (q @ k.mT).masked_fill(position[:, None] < position, -torch.inf).softmax(-1) @ v

    q, k, v = torch.randn(3, 2, 512, 64)
    _, kernel = refcompiler.explain(causal, device="cuda")(q, k, v).kernels
    assert (kernel.bytes_moved, kernel.bytes_written) == (4 * q.nbytes, q.nbytes)
    assert kernel.flops == pytest.approx(2 * 2 * q.numel() * 512 / 2, rel=0.05)
    assert kernel.bytes_reread == pytest.approx((kernel.programs / 2 / 2 - 1) * (k.nbytes + v.nbytes), rel=0.05)


def training_step(model, x, scale):
    hidden = torch.nn.functional.dropout(model(x)).sin()
    torch._dynamo.graph_break()
    return torch.cond(x.sum() > 1e9, lambda h: h.exp(), lambda h: (h * scale).sort().values.clone(), (hidden,)).sin()


def test_measuring_times_all_that_runs_and_leaves_the_effects_of_one_call(monkeypatch):
    monkeypatch.setattr(stopwatch, "BUDGET_SECONDS", 0)
    monkeypatch.setattr(stopwatch, "_gemm_rate", lambda device, dtype: 1e9)
    monkeypatch.setattr(stopwatch, "_bandwidth", lambda size, device: 1e9)
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(48, 40), torch.nn.BatchNorm1d(40)).double(),
        torch.randn(32, 48).double(),
    )
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    report = refcompiler.explain(training_step, measure=True)(model, x, scale=2)
    torch.manual_seed(1)
    torch.testing.assert_close((report.result, model.state_dict()), (training_step(twin, x, 2), twin.state_dict()))
    assert model[0].weight.grad is None and [graph.role for graph in report.graphs] == ["forward", "backward"] * 2

    work = [*report.kernels, *report.library_calls]
    assert {each.graph for each in work if each.seconds} == {"forward", "backward"}
    assert all("exp" in each.name for each in report.kernels if each.seconds is None) and None in (
        x.seconds for x in work
    )
    for each in filter(lambda each: each.seconds, work):
        assert each.share == pytest.approx(max(each.flops or 0, each.bytes_moved) / 1e9 / each.seconds)
    product = next(each for each in work if "addmm" in each.origins[0].op)
    assert product.bound == "arithmetic" and 0 <= product.flops - 2 * 32 * 48 * 40 <= 32 * 40
    assert "of the arithmetic rate" in str(report) or "of the bandwidth" in str(report)

    saved = json.loads(report.to_json())
    assert (saved["schema"], saved["version"], saved["run_seconds"]) == ("refcompiler.report", 1, report.run_seconds)
    assert [(k["name"], k["seconds"], k["origins"][0]["line"]) for k in saved["kernels"]] == [
        (k.name, k.seconds, k.origins[0].line) for k in report.kernels
    ]


def test_an_emulated_device_cannot_be_measured():
    pytest.importorskip("triton")
    with pytest.raises(refcompiler.RefcompilerError, match="needs the device itself"):
        refcompiler.explain(layer, device="cuda", emulate=True, measure=True)


def test_no_kernel_of_a_backward_has_the_name_of_a_forwards():
    names = [kernel.name for kernel in refcompiler.explain(lambda x: x * 2)(torch.ones(3, requires_grad=True)).kernels]
    assert names == ["kernel0_mul", "kernel0_bwd_mul"]
