"""What a user's lowering can say: products, slices, gathers, scans, scatters, joins and comparisons."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import refcompiler
from refcompiler import extend
from tests.harness import CPU
from tests.tiles import passes

CASES = {}


def case(name, eager, lowering):
    """Both take x, floats of shape [n, 7], and i, integers of shape [n, 3] in range(7)."""
    op = torch.library.custom_op(
        f"refcompiler_lowerings::{name}",
        lambda x, i: eager(x, i).clone(),
        mutates_args=(),
        schema="(Tensor x, Tensor i) -> Tensor",
    )
    op.register_fake(lambda x, i: eager(x, i).clone())
    CASES[name] = getattr(torch.ops.refcompiler_lowerings, name), lowering


def same(name, formula):
    case(name, formula, lambda b, x, i: formula(x, i))


same("slices", lambda x, i: x[1:, -5::2] * x[-1, None, :3] + x[:-1, ..., 0, None])
same("halves", lambda x, i: x[: x.shape[0] // 2] - x[x.shape[0] - x.shape[0] // 2 : 99])
same("views", lambda x, i: x.permute([-1, 0]).reshape([-1])[None].expand([2, -1]))
same("equality", lambda x, i: (i == 0) | (i[:, :1] != i) & (x[:, :3] != x[:, :3]))
case("last_axis", lambda x, i: x - x.sum(-1, True), lambda b, x, i: x - b.reduce("sum", x, [-1]))
case("scan", lambda x, i: x.cumsum(-1).cummax(0)[0], lambda b, x, i: b.scan("max", b.scan("sum", x, -1), 0))
case("gather", lambda x, i: x.gather(1, i), lambda b, x, i: b.gather(x, [None, i - 7]))
case("columns", lambda x, i: x[:, i[0]], lambda b, x, i: b.gather(x, [None, i[0]]))
case("scatter", lambda x, i: x.scatter_add(1, i, x[:, :3]), lambda b, x, i: b.scatter(x, [None, i], x[:, :3], "sum"))
case("product", lambda x, i: x[:, None] @ x.T, lambda b, x, i: b.product(x[:, None], x.permute([1, 0])))
case("join", lambda x, i: x.roll(2, 1), lambda b, x, i: extend.concatenate([x[:, -2:], x[:, :-2]], -1))
case(
    "triangle",
    lambda x, i: x.tril(),
    lambda b, x, i: extend.where(b.arange(x.shape[0])[:, None] >= b.arange(x.shape[1]), x, 0),
)


def arguments(rows=6):
    return torch.randn(rows, 7), torch.randint(7, (rows, 3))


def test_each_operation_gives_eagers_answer(one_target):
    report = one_target.check(every_case, *arguments(), options={"lowerings": dict(CASES.values())})
    assert {call.op for call in report.library_calls} <= {"aten.bmm.default"}


def every_case(x, i):
    return [op(x, i) for op, _ in CASES.values()]


def test_they_take_symbolic_sizes():
    options = {"lowerings": dict(CASES.values())}
    report = CPU.check(every_case, *arguments(9), options=options, dynamic=True)
    assert {call.op for call in report.library_calls} <= {"aten.bmm.default"}


def test_a_users_attention_gets_the_loops_of_ours():
    def loops(fn, **keywords):
        report = CPU.check(fn, *torch.randn(3, 2, 2, 100, 24), tolerance=1e-5, **keywords)
        if any("attention_for_cpu" in call.op for call in report.library_calls):
            pytest.skip("this processor leaves attention to the library")
        (kernel,) = report.graphs[0].plan.kernels.values()
        phases = [(phase.inner, list(map(type, phase.statements))) for phase in kernel.phases]
        return report.library_calls, kernel.outer, phases, [x.shape for x in kernel.scratch], passes(report)

    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_attention.py"))
    ours = loops(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.2))
    assert "trim" in ours[-1]
    assert loops(lambda *qkv: example["causal_attention"](*qkv, 0.2), options=example["OPTIONS"]) == ours


@pytest.mark.parametrize("name", ["gather", "scatter"])
def test_a_position_out_of_range_is_an_error(name):
    (op, lowering), (x, i) = CASES[name], arguments()
    with pytest.raises(IndexError):
        refcompiler.compile(lambda x, i: op(x, i), options={"lowerings": {op: lowering}})(x, i + 14)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x, i: b.reduce("sum", x, [2]), "no dimension 2"),
        (lambda b, x, i: b.reduce("sum", x, [1, -1]), "repeated"),
        (lambda b, x, i: b.reduce("mean", x, [1]), "'mean' is not one of"),
        (lambda b, x, i: x if x == 0 else -x, "no truth value"),
        (lambda b, x, i: x[6], "outside a dimension"),
        (lambda b, x, i: x[::-1], "step"),
        (lambda b, x, i: x[i], "b.gather"),
        (lambda b, x, i: x.permute([0]), "no order"),
        (lambda b, x, i: b.gather(x, [i]), "takes 2 positions"),
        (lambda b, x, i: b.product(x, x[:1]), "cannot be multiplied"),
        (lambda b, x, i: b.product(x[0], x), "two matrices"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    op, _ = CASES["last_axis"]
    with pytest.raises(refcompiler.RefcompilerError, match=message):
        refcompiler.compile(lambda x, i: op(x, i), options={"lowerings": {op: mistake}})(*arguments())
