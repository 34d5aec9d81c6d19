"""PyTorch features that reach a back end as more than plain ATen ops on plain tensors."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import while_loop
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import refcompiler
from refcompiler.ir.plan import Allocate
from tests.harness import CPU, Counted, leaf, traced


def library_ops(report):
    return {call.op for call in report.library_calls}


# Sizes and numbers read from data


def kept_rows(x, keep):
    rows = x[keep.nonzero().squeeze(1)]
    return (rows * 2).softmax(-1), rows.sum(0)


def masked(x, keep):
    return x[keep].tanh().sum() + torch.masked_select(x, x > 0).exp().sum()


def joined(x, keep):
    both = torch.cat([x[keep], x[~keep].sin(), x])
    return both.cumsum(0), both.reshape(-1) + 1


def prefix(x, keep):
    n = keep.sum().item()
    return x[:n].exp(), x[n - 4 :].sum(0), torch.arange(n, device=x.device) * n, x * torch.sym_max(n, 2)


def pieces(x, keep):
    first, second = x.split(torch.stack([keep.sum(), (~keep).sum()]).tolist())
    return first.sum(0) - second.cos().sum(0)


def float_item(x, keep):
    scale = (keep.sum() / 4).item()
    return x * scale + (scale + 1) ** 0.5


def repeated(x, keep):
    return x.repeat_interleave(keep.long() * 2, 0).relu(), torch.unique(keep.long()) + 1


@pytest.mark.parametrize("fn", [kept_rows, masked, joined, prefix, pieces, float_item, repeated])
def test_one_compile_serves_every_size_read_from_data(one_target, whole_graphs, fn):
    compiled = Counted(one_target, fn, fullgraph=True)
    for count in (3, 0, 1, 6):
        compiled.check(leaf(6, 4), torch.arange(6) < count)
    assert compiled.graphs == ["forward", "backward"]


@pytest.mark.parametrize(
    "promise", [lambda n: n == 4, lambda n: n % 2 == 0, lambda n: n * 3 == 12, lambda n: n < 5], ids=list("abcd")
)
def test_a_broken_promise_about_a_size_raises(whole_graphs, promise):
    def fn(x, count):
        n = count.sum().item()
        torch._check(promise(n))
        return x.new_ones(n).view(2, -1) + x

    compiled = CPU.compile(fn, fullgraph=True)
    torch.testing.assert_close(compiled(torch.ones(1), torch.tensor(4)), torch.full((2, 2), 2.0))
    with pytest.raises(refcompiler.RefcompilerError, match=r"test_features\.py"):
        compiled(torch.ones(1), torch.tensor(5))


@pytest.mark.parametrize("pick", [torch.max, torch.argmin, lambda x: x.amax(0), lambda x: x[0]])
def test_picking_from_an_empty_selection_raises(whole_graphs, pick):
    compiled = CPU.compile(lambda x: pick(x[x > 0]) + 1, fullgraph=True)
    x = torch.tensor([2.0, -1.0, 3.0])
    torch.testing.assert_close(compiled(x), pick(x[x > 0]) + 1)
    with pytest.raises((RuntimeError, IndexError)):
        compiled(-x.abs())


def test_python_floats_and_ints_stay_dynamic(one_target):
    compiled = Counted(one_target, lambda x, rate, n: (x * rate + 1 / rate)[:n] - n, dynamic=True)
    for rate, n in (0.3, 3), (1e-3, 4), (7.5, 2):
        compiled.check(leaf(9, 5), rate, n)
    assert compiled.graphs == ["forward", "backward"]


def test_sizes_that_are_expressions_cross_graph_breaks(one_target):
    def fn(x):
        y = torch.cat([x, x[1:]]).sin()
        half = y[: y.size(0) // 2].flatten()
        torch._dynamo.graph_break()
        return half.cos() * y.sum(), F.interpolate(y[None], scale_factor=1.5).exp(), y.size(0) * 2

    compiled = Counted(one_target, fn, dynamic=True)
    for rows, columns in (6, 4), (9, 7):
        compiled.check(leaf(rows, columns))
    assert len(compiled.graphs) == 4


# Higher-order ops


def test_cond_compiles_both_branches(target):
    def fn(x, w):
        return torch.cond(x.sum() > 0, lambda x: (x @ w).relu() * 2, lambda x: (x.sin() @ w).exp(), (x,)) + 1

    compiled = Counted(target, fn, fullgraph=True)
    for shift in (3, -3):
        compiled.check((torch.randn(3, 4) + shift).requires_grad_(), leaf(4, 4), tolerance=1e-4)
    assert compiled.graphs == ["forward", "backward"]
    assert compiled.library_ops <= {"higher_order.cond", "aten.mm.out"}


def test_cond_on_a_size_with_branches_of_different_shapes():
    def fn(x):
        return torch.cond(x.size(0) > 4, lambda x: x[:2].sin(), lambda x: x.cos(), (x,)).T * 2

    compiled = Counted(CPU, fn, fullgraph=True, dynamic=True)
    for rows in (6, 3):
        compiled.check(torch.randn(rows, 5))
    assert compiled.graphs == ["inference"]


def test_while_loop_trains(one_target):
    def fn(x, w, steps):
        body = lambda i, h: (i + 1, (h @ w).tanh())  # noqa: E731
        return while_loop(lambda i, h: i < steps, body, (torch.zeros_like(steps), x))[1] * 2

    def unrolled(x, w, steps):
        for _ in range(steps):
            x = (x @ w).tanh()
        return x * 2

    compiled = Counted(one_target, fn, fullgraph=True)
    for steps in (3, 1):
        compiled.check(leaf(2, 4), leaf(4, 4), torch.tensor(steps), eager=unrolled)
    assert compiled.graphs == ["forward", "backward"]
    assert not {"aten.tanh.default", "aten.tanh_backward.default"} & compiled.library_ops


def test_while_loop_carries_an_int_and_may_not_run(whole_graphs):
    def fn(x, limit):
        count, y = while_loop(lambda n, y: y.sum() < limit, lambda n, y: (n + 1, y * 2 + n), (0, x))
        return y + count

    def plain(x, limit):
        count = 0
        while x.sum() < limit:
            count, x = count + 1, x * 2 + count
        return x + count

    compiled = Counted(CPU, fn, fullgraph=True)
    for limit in (100.0, 0.0):
        compiled.check(torch.rand(3, 2).T, torch.tensor(limit), eager=plain)


def test_scan_and_map_run_as_library_calls():
    from torch._higher_order_ops import map as map_op
    from torch._higher_order_ops import scan

    def fn(h, xs):
        last, ys = scan(lambda h, x: ((h + x).tanh(), h * x), h, xs)
        return last + 1, map_op(lambda y: y.sin() * h, ys) * 2

    def plain(h, xs):
        state, ys = h, []
        for x in xs:
            state, ys = (state + x).tanh(), [*ys, state * x]
        return state + 1, torch.stack(ys).sin() * h * 2

    Counted(CPU, fn, fullgraph=True).check(leaf(3), leaf(4, 3), eager=plain)


def test_checkpoint_replays_its_dropout(target):
    def fn(x, w):
        block = lambda h: F.dropout((h @ w).sigmoid(), 0.5) * h  # noqa: E731
        return checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=False) + torch.rand_like(x)

    target.check(fn, leaf(5, 6), leaf(6, 6), fullgraph=True)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(one_target):
    blocks = create_block_mask(lambda b, h, q, k: q >= k, None, None, 16, 16, device=one_target.tensors)

    def fn(q, k, v, slope):
        bias = lambda score, b, h, i, j: score - slope[h] * (i - j)  # noqa: E731
        return flex_attention(q * 2, k, v, bias, blocks) + 1

    report = one_target.check(fn, *torch.randn(3, 1, 2, 16, 16), torch.rand(2), fullgraph=True, tolerance=1e-5)
    assert not library_ops(report)


# Optimizers


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
        (torch.optim.AdamW, {"foreach": True, "amsgrad": True}),
        (torch.optim.Adam, {"foreach": False}),
        (torch.optim.RMSprop, {"foreach": True, "centered": True}),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_an_optimizer_updates_in_place(one_target, kind, settings):
    ours = nn.Linear(6, 5).to(one_target.tensors)
    theirs = copy.deepcopy(ours)
    optimizer, eager = (traced(kind)(model.parameters(), lr=0.1, **settings) for model in (ours, theirs))
    step = Counted(one_target, lambda: optimizer.step())
    for _ in range(3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        step.compiled()
        eager.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    last = step.seen[-1].plan
    assert last.mutated and not step.library_ops
    assert [i for i in last.instructions if isinstance(i, Allocate) and i.shape] == []


# Custom ops and exported programs


@torch.library.custom_op("features::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    return (x * factor).contiguous()


scaled.register_fake(lambda x, factor: x.new_empty(x.shape))
scaled.register_autograd(
    lambda ctx, g: (scaled(g, ctx.factor), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1]),
)


@torch.library.custom_op("features::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, parts: list[torch.Tensor]) -> None:
    total += sum(parts)


@torch.library.custom_op("features::positives", mutates_args=())
def positives(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    return x[x > 0], int((x < 0).sum())


@positives.register_fake
def _(x):
    context = torch.library.get_ctx()
    return x.new_empty(context.new_dynamic_size()), context.new_dynamic_size()


def test_custom_ops(one_target, whole_graphs):
    def fn(x, total):
        before = total * 1
        accumulate(total[1:], [x.detach()[0] * 2, x.detach()[1]])
        kept, negatives = positives(total)
        return scaled(x.T.sin(), 3.0) + 1, before, kept * negatives

    one_target.check(fn, leaf(2, 3), torch.randn(4), fullgraph=True)


def test_autograd_function_and_ops_with_effects(one_target):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(ctx, g):
            return -g * ctx.saved_tensors[0]

    def fn(x):
        return torch.linalg.inv(Reverse.apply(x) + 9 * torch.eye(3, device=x.device)) * 2

    one_target.check(fn, leaf(3, 3), fullgraph=True)


def test_an_exported_module(one_target):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.GELU())

        def forward(self, x):
            return self.layers(x) * torch.tensor([1.0, 2, 3, 4, 5, 6], device=x.device)

    example = torch.randn(5, 4, device=one_target.tensors)
    exported = torch.export.export(Net().to(example.device), (example,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    assert one_target.check(exported.module(), torch.randn(7, 4), tolerance=1e-4).kernels


# Tensors that only the library takes


def test_complex_tensors(one_target):
    def fn(x, z, state):
        turned = torch.view_as_complex((x * 2).view(3, 2, 2)) * z.conj()
        state.mul_(1j).add_(z.detach())
        return torch.view_as_real(turned).flatten(1).relu(), torch.fft.rfft(x).abs() + 1, z.mT.conj(), z.imag * 2

    z = torch.randn(3, 2, dtype=torch.complex64)
    one_target.check(fn, leaf(3, 4), z.clone().requires_grad_(), z, fullgraph=True)


def test_sparse_tensors(one_target):
    def fn(x, table, ids):
        sparse = (x * 2).relu().to_sparse()
        return torch.sparse.mm(sparse, x.T.cos()) + 1, F.embedding(ids, table, sparse=True).sin()

    one_target.check(fn, torch.randn(3, 4), leaf(5, 2), torch.tensor([4, 1, 1]))


def test_jagged_tensors():
    def fn(x):
        return (x.sin() * 2).softmax(-1).values()

    compiled = Counted(CPU, fn, fullgraph=True)
    for lengths in (2, 3), (4, 1):
        x = torch.nested.nested_tensor([torch.randn(n, 3) for n in lengths], layout=torch.jagged)
        torch.testing.assert_close(compiled.compiled(x), fn(x))
    assert compiled.seen[0].plan.kernels


# Inputs that alias each other


def bump(a, b):
    a.add_(1)
    return b * 2


def assert_bumps_as_eager(compiled, target, views):
    ours = torch.arange(12.0, device=target.tensors)
    theirs = ours.clone()
    torch.testing.assert_close((compiled(*views(ours)), ours), (bump(*views(theirs)), theirs))


@pytest.mark.parametrize(
    "views",
    [lambda x: (x, x), lambda x: (x[:6], x[3:9]), lambda x: (x[::2], x[1::2]), lambda x: (x[2:], x.view(3, 4).T)],
    ids=["same", "shifted", "interleaved", "reshaped"],
)
def test_inputs_that_overlap(one_target, views, caplog):
    compiled = Counted(one_target, bump)
    for _ in range(2):
        assert_bumps_as_eager(compiled.compiled, one_target, views)
    assert compiled.graphs == ["inference"] and "overlaps" not in caplog.text


def test_inputs_that_overlap_in_a_new_way(caplog):
    compiled = CPU.compile(bump)
    with caplog.at_level(logging.WARNING, "refcompiler"):
        assert_bumps_as_eager(compiled, CPU, lambda x: (x[:6], x.clone()[:6]))
        assert_bumps_as_eager(compiled, CPU, lambda x: (x[6:], x[:6]))
        assert "overlaps" not in caplog.text
        assert_bumps_as_eager(compiled, CPU, lambda x: (x[:6], x[3:9]))
        assert_bumps_as_eager(compiled, CPU, lambda x: (x[2:8], x[:6]))
    assert caplog.text.count("overlaps another") == 1


def test_inputs_that_overlap_through_numpy():
    def run(fn):
        memory = torch.arange(12.0).numpy()
        return fn(torch.from_numpy(memory[:6]), torch.from_numpy(memory[3:9])), memory

    torch.testing.assert_close(run(CPU.compile(bump)), run(bump))


# Odd graphs


def test_two_forwards_then_backwards_with_the_graph_retained(one_target):
    def gradients(fn):
        torch.manual_seed(0)
        w = one_target.copy(leaf(4, 4))
        first, second = (fn(torch.randn(3, 4).to(w.device), w).sum() for _ in range(2))
        return [torch.autograd.grad(loss, w, retain_graph=True) for loss in (first, second, first)]

    fn = lambda x, w: F.layer_norm((x @ w).exp(), (4,)).sin()  # noqa: E731
    torch.testing.assert_close(gradients(one_target.compile(fn)), gradients(fn), rtol=1e-4, atol=1e-4)


def test_the_backward_sees_an_input_as_it_was_before_the_forward_changed_it(one_target):
    def fn(x, scale, other):
        y = x * (scale + 1) * (other.T[1] * 2)
        scale.mul_(2)
        other.zero_()
        return y

    def across_a_break(x, scale, other):
        scale = scale * x  # now autograd must see the change
        torch._dynamo.graph_break()
        return fn(x, scale, other), scale

    for program in fn, across_a_break:
        one_target.check(program, leaf(2, 3), torch.randn(2, 3), torch.randn(3, 2))


def test_experts_take_the_rows_routed_to_them(whole_graphs):
    def fn(x, weights, scores):
        out = torch.zeros_like(x)
        for expert, w in enumerate(weights):
            (rows,) = torch.where(scores.argmax(1) == expert)
            out = out.index_add(0, rows, F.gelu(x[rows] @ w) * scores[rows, expert, None])
        return out

    compiled = Counted(CPU, fn, fullgraph=True)
    for bias in (0.0, 9.0):  # the second leaves one expert with no rows
        compiled.check(leaf(6, 4), leaf(2, 4, 4), torch.randn(6, 2) + torch.tensor([bias, 0]), tolerance=1e-4)
    assert compiled.graphs == ["forward", "backward"]


def test_inputs_change_their_shape_or_storage():
    def fn(a, b, c):
        a.t_().mul_(2)
        b.set_(c * 3)
        torch.add(c, 1, out=c)
        return a + 1, b + c

    CPU.check(fn, torch.randn(2, 3), torch.randn(4), torch.randn(4))


def test_inputs_named_like_generated_code():
    def fn(args, view, torch_, i0, constants, fault, _, max):
        return args + view * torch_ - i0 + constants * fault + _ + max.flip(0)

    CPU.check(fn, *torch.randn(8, 3).clone(), dynamic=True)
