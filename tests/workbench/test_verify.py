"""`verify` and `minify`: quiet on what is right, and to the point on faults planted in each stage."""

import copy
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refcompiler
from refcompiler import extend, schedule
from refcompiler.backends.c import spelling
from refcompiler.ir import expr as ex
from refcompiler.ir.program import Map
from refcompiler.runtime import batches
from tests.harness import leaf

aten = torch.ops.aten


class Deep(nn.Module):
    """Over 200 ATen nodes, with one softplus in the middle."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(24, 24) for _ in range(26))

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            x = F.layer_norm(x + F.gelu(layer(x)) * 0.5, [24])
            if number == 13:
                x = F.softplus(x.transpose(0, 1)).transpose(0, 1)
        return x


def off_by_a_little(x, beta=1, threshold=20):
    return extend.apply("log1p", extend.apply("exp", x)) * 1.05


def wrong_slope(g, x, beta, threshold):
    return g / (1.1 + extend.apply("exp", -x))


WRONG = {"lowerings": {aten.softplus: extend.pointwise(off_by_a_little)}}
WRONG_BACKWARD = {"lowerings": {aten.softplus_backward: extend.pointwise(wrong_slope, operands=2)}}


def a_bit_of_everything(x, ids, cache, image, filters):
    cache[ids] = x[:3].detach() * 2
    y = F.dropout(F.layer_norm(x, [33]), 0.3).softmax(1)
    edges = (y == y.amax(1, keepdim=True)), (y * 33).floor(), (y - y.mean(0)).sum(0), y.argmax(1)
    pooled = F.max_pool2d(F.conv2d(image, filters, padding=1).relu(), 2)
    return y.cumsum(0), x[ids].T.sort().values, edges, pooled, F.gelu(x - 6), cache.sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_right_compile_passes_and_the_call_has_its_usual_effects(one_target, dtype):
    floats = [leaf(*shape, dtype=dtype) for shape in [(9, 33), (2, 3, 8, 8), (4, 3, 3, 3)]]
    args = [one_target.copy(x) for x in (floats[0], torch.tensor([4, 0, 2]), torch.zeros(5, 33).to(dtype), *floats[1:])]
    eager_args = list(map(one_target.copy, args))
    torch.manual_seed(3)
    found = refcompiler.verify(a_bit_of_everything, device=one_target.name, emulate=one_target.emulate)(*args)
    draw = torch.rand(2, device=one_target.tensors)
    assert found.ok and found.graphs == 2 and found.kernels > 4, str(found)
    torch.manual_seed(3)
    a_bit_of_everything(*eager_args)
    torch.testing.assert_close((args, draw), (eager_args, torch.rand(2, device=one_target.tensors)))
    assert args[0].grad is None


@pytest.mark.parametrize("options", [{}, {"numerics": "fast"}, {"freeze": True}])
def test_a_model_with_state_and_generated_products_passes(options):
    convolutions = nn.Conv2d(16, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.Dropout()
    model = nn.Sequential(*convolutions, nn.Flatten(2), nn.Linear(256, 128)).train("freeze" not in options)
    twin, x = copy.deepcopy(model), torch.randn(2, 16, 16, 16)
    with torch.set_grad_enabled(model.training):
        found = refcompiler.verify(model, options=options)(x)
    assert found.ok, str(found)
    twin(x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_graph_breaks_control_flow_and_graph_trees_pass():
    def fn(x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
        torch._dynamo.graph_break()
        return y.softmax(0) * y.size(0)

    found = refcompiler.verify(fn, dynamic=True, device="cuda", emulate=True, mode="reduce-overhead")(torch.randn(9))
    assert found.ok and found.graphs == 2, str(found)


def test_the_programs_own_error_is_raised():
    with pytest.raises(IndexError):
        refcompiler.verify(lambda x, ids: x[ids] + 1)(torch.ones(3), torch.tensor([5]))


def run_script(path):
    return subprocess.run([sys.executable, path], capture_output=True, text=True, cwd=path.parent)


@pytest.mark.parametrize("setting", ["inference", "autocast", "backward", "item"])
def test_a_wrong_lowering_in_a_large_model_is_named_and_shrunk(setting, tmp_path, whole_graphs):
    model, x = Deep(), torch.randn(3, 5, 24)
    fn, options, op = model, WRONG, "aten.softplus.default"
    if setting == "backward":
        options, op = WRONG_BACKWARD, "aten.softplus_backward.default"
    if setting == "item":
        op = "aten.rsub.Scalar"
        options = {"lowerings": {aten.rsub: extend.pointwise(lambda x, y: y + x, operands=2)}}

        def fn(x):
            return model(torch.rsub(model.layers[0](x), (x > 0).sum().item() + 2))

    with torch.set_grad_enabled(setting == "backward"), torch.autocast("cpu", enabled=setting == "autocast"):
        small = refcompiler.minify(fn, x, path=tmp_path / "a folder" / "repro.py", options=options)
    found, text = small.verification, small.path.read_text()
    assert (found.stage, found.op) == ("lower", op), str(small)
    assert found.graph == ("backward" if setting == "backward" else "inference")
    assert found.kernel.startswith("kernel") and "test_verify.py" in str(found)
    assert small.reproduced and small.nodes <= 3 and small.original_nodes >= 200, str(small)
    assert ("torch.autocast('cpu', torch.bfloat16)" in text) == (setting == "autocast")
    assert (".item()" in text.partition("def reproduce")[0]) == (setting == "item")


def test_a_script_keeps_the_strides_and_symbolic_sizes_that_the_fault_needs(tmp_path):
    def wrong_if_symbolic(b, x):
        return extend.apply("sin", x) * (1 if isinstance(x.shape[1], int) else 2)

    options = {"lowerings": {aten.sin: wrong_if_symbolic}}
    x = torch.randn(6, 20)[:, 3::2]
    small = refcompiler.minify(lambda x: x.T.sin().exp(), x, path=tmp_path / "r.py", dynamic=True, options=options)
    assert small.reproduced and small.nodes == 1, str(small)
    assert "[9, 6] [2, 20]" in small.path.read_text()
    alone = tmp_path / "elsewhere" / "r.py"
    alone.parent.mkdir()
    ran = run_script(small.path.rename(alone))
    assert (ran.returncode, ran.stdout.splitlines()[0]) == (1, "Stage 'lower' is wrong in aten.sin.default.")


def test_a_crash_that_takes_two_nodes_is_shrunk_to_them(tmp_path):
    def allergic(first, second):
        if {"aten.erf.default", "aten.amax.default"} <= {*first.ops, *second.ops}:
            raise KeyError("erf meets amax")
        return True

    def fn(x):
        for number in range(12):
            x = x.erf().amax(1, keepdim=True) + x if number == 7 else x.cos() * 2
        return x

    options = {"fusion_policy": allergic, "inlining": False}
    small = refcompiler.minify(fn, torch.randn(8, 30), path=tmp_path / "r.py", options=options)
    assert (small.verification.stage, small.verification.error) == ("schedule", "KeyError")
    assert small.reproduced and small.nodes == 2, str(small)


def test_a_wrong_decomposition_is_named_and_shrunk_under_autocast(tmp_path):
    def fn(x, w):
        with torch.autocast("cpu"):
            y = (x @ w).tanh()
        return y.float().exp() + x

    options = {"decompositions": {aten.tanh: lambda x: x.clamp(-1, 1) if x.dtype == torch.bfloat16 else NotImplemented}}
    small = refcompiler.minify(fn, leaf(8, 8), leaf(8, 8), path=tmp_path / "r.py", options=options)
    assert (small.verification.stage, small.verification.op) == ("functionalize", "aten.tanh.default")
    assert small.reproduced and small.nodes == 1, str(small)
    assert "with torch.autocast('cpu', torch.bfloat16):" in small.path.read_text()


def test_a_wrong_pass_is_named():
    def harmless(graph):
        graph.graph.eliminate_dead_code()

    def sine_as_cosine(graph):
        for node in graph.graph.find_nodes(op="call_function", target=aten.sin.default):
            node.target = aten.cos.default

    found = refcompiler.verify(lambda x: x.exp().sin(), options={"passes": [harmless, sine_as_cosine]})(torch.randn(9))
    assert (found.stage, found.op, found.origins[0].op) == ("pass", "sine_as_cosine", "aten.sin.default")


def three_kernels(x):
    return (x.exp().T.softmax(1).T.cumsum(1).T.flip(0).sort().values - x.T).sort().values * 2


def test_a_scheduling_fault_is_blamed_on_its_kernel(monkeypatch):
    def swap_subtraction(program, *_):
        def swapped(step):
            is_it = isinstance(step, Map) and step.origins[-1].op == "aten.sub.Tensor"
            return replace(step, body=ex.op("neg", step.body)) if is_it else step

        return replace(program, steps=tuple(map(swapped, program.steps)))

    monkeypatch.setattr(schedule, "split_long_reductions", swap_subtraction)
    found = refcompiler.verify(three_kernels)(torch.randn(40, 30))
    assert found.stage == "schedule" and found.kernel.endswith("sub"), str(found)


def test_an_emitter_fault_is_blamed_on_emit_and_is_said_not_to_reproduce_without_it(monkeypatch, tmp_path):
    monkeypatch.setitem(spelling._INFIX, "div", "*")
    small = refcompiler.minify(three_kernels, torch.randn(20, 30), path=tmp_path / "r.py")
    assert small.verification.stage == "emit" and "softmax" in small.verification.kernel, str(small)
    assert small.nodes == 1 and not small.reproduced and "does NOT reproduce" in str(small)


def test_a_fault_of_the_runtime_is_blamed_on_run(monkeypatch):
    def all_in_one_place(*args, place=batches._place):
        offsets, size = place(*args)
        return dict.fromkeys(offsets, 0), size

    monkeypatch.setattr(batches, "_place", all_in_one_place)
    found = refcompiler.verify(lambda x: x.softmax(0).softmax(1).T.cumsum(1) + x.sum(0))(torch.randn(40, 40))
    assert found.stage == "run", str(found)


def test_with_no_fault_nothing_is_written(tmp_path):
    small = refcompiler.minify(torch.exp, torch.randn(3), path=tmp_path / "r.py")
    assert small.verification.ok and not small.reproduced and not list(tmp_path.iterdir())


def test_ops_with_effects_pass():
    def fn(x):
        aten._print("checked")
        return torch.linalg.inv(x.sin()).relu()

    found = refcompiler.verify(fn)(leaf(6, 6))
    assert found.ok and found.graphs == 2, str(found)


def test_rounding_in_a_function_that_then_cancels_is_no_fault():
    """gelu's tail is 1 + erf(x), of which few digits are left. A tiny operand nearby must not make that count."""
    found = refcompiler.verify(lambda x, tiny: F.gelu(x - 6) + tiny)(torch.rand(500) * 2, torch.full([500], 1e-20))
    assert found.ok, str(found)
