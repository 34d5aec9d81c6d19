"""A user's decompositions, passes, lowerings and fusion policies, and the switches for ablation."""

import pytest
import torch
import torch.nn.functional as F

import refcompiler
from refcompiler import extend
from refcompiler.ir.plan import Allocate
from tests.harness import CPU, leaf

aten = torch.ops.aten
SCALE = {"now": 1.0}


def squash(x):
    return x.tanh() + 1


def scaled_tanh(x):
    return extend.apply("tanh", x) * SCALE["now"]


def scaling_pass(graph):
    for node in graph.graph.find_nodes(op="call_function", target=aten.tanh.default):
        with graph.graph.inserting_after(node):
            scaled = graph.graph.call_function(aten.mul.Tensor, (node, SCALE["now"]))
        node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)


@pytest.mark.parametrize(
    "options",
    [
        {"lowerings": {aten.tanh: extend.pointwise(scaled_tanh)}},
        {"decompositions": {aten.tanh.default: lambda x: (2 * torch.sigmoid(2 * x) - 1) * SCALE["now"]}},
        {"passes": [scaling_pass]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_changed_extension_changes_the_result_with_a_warm_cache(options, monkeypatch):
    x = torch.randn(37)
    torch.testing.assert_close(refcompiler.compile(squash)(x), squash(x))
    for scale in (2.0, 3.0, 2.0):  # the same function objects each time
        monkeypatch.setitem(SCALE, "now", scale)
        torch.testing.assert_close(refcompiler.compile(squash, options=options)(x), x.tanh() * scale + 1)
        torch.compiler.reset() if scale == 3 else None
    torch.testing.assert_close(refcompiler.compile(squash)(x), squash(x))


def test_a_changed_policy_changes_the_kernels_with_a_warm_cache():
    asked, x = [], torch.randn(9, 33)
    for _ in range(2):
        asked.clear()
        compiled = refcompiler.compile(
            lambda x: x.softmax(1), options={"fusion_policy": lambda *a: not asked.append(a)}
        )
        torch.testing.assert_close(compiled(x), x.softmax(1))
        assert asked


def test_a_lowering_takes_a_library_call_into_a_kernel(target):
    def largest(b, x, k, dim=-1, largest=True, ordered=True):
        if k != 1 or not largest:
            raise extend.Unsupported("only the largest element is lowered")
        return b.reduce("max", x, [x.dim(dim)]), None

    options = {"lowerings": {aten.topk: largest}}
    assert not target.check(lambda x: x.topk(1).values + 1, torch.randn(5, 40), options=options).library_calls
    (call,) = target.check(lambda x: x.topk(2).values + 1, torch.randn(5, 40), options=options).library_calls
    assert call.reason == "only the largest element is lowered"


@torch.library.custom_op("refcompiler_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x * x * x


cube.register_fake(torch.empty_like)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_custom_op_can_be_lowered_or_decomposed(dtype):
    op, x = torch.ops.refcompiler_tests.cube, torch.arange(50).to(dtype)
    for options in (
        {"lowerings": {op: extend.pointwise(lambda x: x * x * x)}},
        {"decompositions": {op: lambda x: x**3}},
    ):
        report = CPU.check(lambda x: cube(x) + 1, x, options=options)
        assert (len(report.kernels), report.library_calls) == (1, [])


def test_a_lowering_wins_over_our_decomposition_and_none_removes_ours():
    x = torch.randn(1, 4, 3, 3)
    for key in ("lowerings", "decompositions"):
        report = CPU.check(lambda x: F.pixel_shuffle(x, 2) + 1, x, options={key: {aten.pixel_shuffle: None}})
        assert [call.op for call in report.library_calls] == ["aten.pixel_shuffle.default"]


def test_a_pass_sees_each_graph_and_its_new_nodes_are_traced():
    roles = []

    def relu_as_product(graph):
        roles.append(graph.meta["role"])
        for node in graph.graph.find_nodes(op="call_function", target=aten.relu.default):
            with graph.graph.inserting_before(node):
                ones = graph.graph.call_function(aten.ones.default, ([7],))
                positive = graph.graph.call_function(aten.gt.Scalar, (node.args[0], 0))
                scale = graph.graph.call_function(aten.mul.Tensor, (positive, ones))
            node.target, node.args = aten.mul.Tensor, (node.args[0], scale)

    report = CPU.check(lambda x: x.relu().sum(1), leaf(5, 7), options={"passes": [relu_as_product]})
    assert roles == ["forward", "backward"]
    assert "relu.default" not in report.graphs[0].aten.code


def test_a_policy_sees_both_sides_and_its_reason_is_reported():
    seen = []

    def one_reduction_each(first, second):
        seen.append((first, second))
        return first.reductions + second.reductions < 2 or "two reductions"

    report = CPU.check(lambda x: x.softmax(1), torch.randn(64, 100), options={"fusion_policy": one_reduction_each})
    assert len(report.kernels) == 2 and "two reductions" in str(report)
    assert seen[0][0].ops == ("aten._softmax.default",) and seen[0][0].reads == {"x": 25_600}


def block(x, w):
    for _ in range(3):
        x = F.layer_norm(F.gelu(x @ w) + x, [48]).softmax(0) * 9
    return x


@pytest.mark.parametrize("switch", ["inlining", "fusion", "buffer_reuse"])
def test_an_ablation_gives_the_same_answer_with_more_work(switch, one_target):
    def effort(report):
        steps = sum(len(graph.schedule.programs[-1].steps) for graph in report.graphs)
        allocations = [i for graph in report.graphs for i in graph.plan.instructions if isinstance(i, Allocate)]
        launches = sum(kernel.launches for kernel in report.kernels)
        return {"inlining": steps, "fusion": launches, "buffer_reuse": sum(not i.reuses for i in allocations)}[switch]

    args = leaf(20, 48), leaf(48, 48)
    without = one_target.check(block, *args, options={switch: False}, tolerance=2e-3)
    assert effort(without) > effort(one_target.explain(block)(*map(one_target.copy, args)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lowering": {}}, "Did you mean 'lowerings'"),
        ({"lowerings": [scaled_tanh]}, "must be a dict"),
        ({"lowerings": {torch.tanh: scaled_tanh}}, "must be operators"),
        ({"lowerings": {aten.tanh: 3}}, "must be a function"),
        ({"lowerings": {aten.softmax: scaled_tanh}}, "never reaches"),
        ({"decompositions": {aten.tanh_.default: scaled_tanh}}, "never reaches"),
        ({"lowerings": {aten.tanh: scaled_tanh}, "decompositions": {aten.tanh: scaled_tanh}}, "never be used"),
        ({"passes": scaling_pass}, "must be a list"),
        ({"fusion_policy": "greedy"}, "must be a function"),
    ],
)
def test_a_bad_extension_is_refused_at_once(options, message):
    with pytest.raises(refcompiler.RefcompilerError, match=message):
        refcompiler.compile(squash, options=options)


def to_double(graph):
    (node,) = graph.graph.find_nodes(op="call_function", target=aten.tanh.default)
    node.target, node.kwargs = aten._to_copy.default, {"dtype": torch.float64}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lowerings": {aten.tanh: lambda b, x: 1 / 0}}, r"(?s)'lower'.*x\.tanh\(\).*ZeroDivisionError"),
        ({"lowerings": {aten.tanh: lambda b, x: None}}, "must return an Array"),
        ({"lowerings": {aten.tanh: lambda b, x: extend.apply("tahn", x)}}, "no op named 'tahn'"),
        ({"lowerings": {aten.tanh: lambda b, x: x + x.to(torch.int32)}}, r"(?s)invalid.*x\.tanh\(\)"),
        ({"decompositions": {aten.tanh: lambda x: 1 / 0}}, r"(?s)'functionalize'.*x\.tanh\(\)"),
        ({"passes": [to_double]}, r"(?s)to_double failed.*changed"),
        ({"fusion_policy": lambda *_: None}, "must return True, False or a reason"),
    ],
)
def test_an_extension_that_fails_is_named(options, message):
    with pytest.raises(refcompiler.RefcompilerError, match=message):
        refcompiler.compile(lambda x: x.tanh().softmax(1), options=options)(torch.randn(30, 40))
