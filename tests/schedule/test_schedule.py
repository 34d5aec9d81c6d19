"""What the scheduler makes of programs: kernel counts, memory, order. Each result is checked against eager too."""

import pytest
import torch
import torch.nn.functional as F

from refcompiler.ir.plan import Allocate, Launch
from tests.harness import CPU, leaf


def count(report, kind, graph=0):
    return sum(isinstance(instruction, kind) for instruction in report.graphs[graph].plan.instructions)


def written_out_softmax(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


ROW_PROGRAMS = {
    "softmax": lambda x: x.softmax(-1),
    "written_out_softmax": written_out_softmax,
    "softmax_over_a_middle_axis": lambda x: x.softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "norm_across_a_reshape": lambda x: F.layer_norm(x.flatten(0, 1) * 2, x.shape[-1:]).view(x.shape).relu(),
    "log_softmax_of_a_norm": lambda x: F.rms_norm(x, x.shape[-1:]).log_softmax(-1),
}


@pytest.mark.parametrize("name", ROW_PROGRAMS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_row_programs_are_one_kernel(target, name, dynamic):
    report = target.check(ROW_PROGRAMS[name], torch.randn(3, 20, 37), dynamic=dynamic)
    assert (count(report, Launch), count(report, Allocate)) == (1, 1)


def test_weights_laid_out_across_a_channels_last_image_are_turned_once():
    def fn(x, w):
        return (x * w).sum((1, 2, 3)), torch.empty_like(w).copy_(x.square().sum(0)), x.amax(0)

    report = CPU.check(fn, torch.randn(17, 9, 9, 24).permute(0, 3, 1, 2), torch.randn(24, 9, 9), tolerance=1e-4)
    assert not any("81*" in line for kernel in report.kernels for line in kernel.loops.splitlines() if "fold" in line)
    layers = torch.nn.Conv2d(2, 16, 1), torch.nn.LayerNorm([16, 8, 8]), torch.nn.Conv2d(16, 2, 1)
    CPU.check(torch.nn.Sequential(*layers), torch.randn(16, 2, 8, 8), tolerance=1e-3)


def test_a_norms_three_gradients_take_one_pass():
    report = CPU.check(
        lambda x, w, b: F.layer_norm(x, (70,), w, b), leaf(4, 50, 70), leaf(70), leaf(70), tolerance=1e-4
    )
    assert count(report, Launch, graph=1) == 1


def test_group_norm_splits_the_channel_axis():
    report = CPU.check(lambda x, w: F.silu(F.group_norm(x, 4, w)), torch.randn(2, 12, 5, 7), torch.randn(12))
    assert count(report, Launch) == 1


@pytest.mark.parametrize(
    ("shape", "layout"), [((2, 12, 5, 7), torch.channels_last), ((2, 12, 3, 5, 2), torch.channels_last_3d)]
)
def test_group_norm_keeps_channels_last(one_target, shape, layout):
    x = torch.randn(shape).contiguous(memory_format=layout).requires_grad_()
    assert not one_target.check(lambda x, w: F.group_norm(x, 4, w, w), x, leaf(12), tolerance=1e-4).library_calls


def test_an_optimizer_step_updates_in_place_in_one_kernel(target):
    def step(weight, gradient, mean):
        mean.lerp_(gradient, 0.1)
        weight.sub_(mean / (mean.abs() + 1))

    report = target.check(step, *(torch.randn(9, 31) for _ in range(3)))
    assert (count(report, Launch), count(report, Allocate)) == (1, 0)


def test_a_cache_is_updated_without_a_copy(target):
    def append(cache, key, position):
        cache.index_copy_(1, position, key)
        cache[:, :1] = key
        return cache.sum(1)

    report = target.check(append, torch.randn(2, 9, 16), torch.randn(2, 1, 16), torch.tensor([4]))
    assert count(report, Allocate) == 1


def test_inputs_are_read_before_they_are_overwritten(target):
    def shuffle(a, b, c):
        old = a.clone()
        a.copy_(b.T)
        b.copy_(old)
        c.copy_(c.flip(0) + c.sum(1, keepdim=True))
        return old.T + 1

    target.check(shuffle, torch.randn(20, 20), torch.randn(20, 20), torch.randn(6, 33))


def test_equal_outputs_keep_their_own_memory(target):
    target.check(lambda x: (x + 1, x + 1, x.clone(), x.sum(0), x.sum(0)), torch.randn(4, 5))


def test_repeated_layers_share_a_kernel_and_reuse_memory():
    def layers(x, w):
        for _ in range(6):
            x = (x @ w).softmax(-1)
        return x

    report = CPU.check(layers, torch.randn(8, 16).double(), torch.randn(16, 16).double())
    assert [kernel.launches for kernel in report.kernels] == [6]
    allocations = [i for i in report.graphs[0].plan.instructions if isinstance(i, Allocate)]
    assert sum(allocation.reuses is None for allocation in allocations) == 2


def test_a_refusal_says_why():
    report = CPU.check(lambda x: x - x.mean(0), torch.randn(100, 40))
    assert any("outer axes" in r.reason or "all rows" in r.reason for r in report.graphs[0].schedule.refusals)
    assert "not fused" in str(report)


def test_deep_chains_and_diamonds_stay_small():
    def chain(x):
        for _ in range(300):
            x = x * 0.5 + 1
        for _ in range(30):
            x = x[1:] * 0.5 + x[:-1] * 0.5
        return x

    report = CPU.check(chain, torch.randn(100))
    assert max(len(kernel.nodes) for kernel in report.graphs[0].plan.kernels.values()) < 2000


@pytest.mark.parametrize("shape", [(3_000_000,), (2, 1_500_000), (400_000, 8)])
def test_long_sums_do_not_drift(shape):
    x = torch.full(shape, 0.1)
    dim = shape.index(max(shape))
    torch.testing.assert_close(CPU.compile(lambda x: x.sum(dim))(x), x.double().sum(dim).float(), rtol=2e-5, atol=0)


def test_fast_numerics_skip_rounding_between_ops_but_not_explicit_casts():
    def fn(x):
        return (x + 256) - 256, x.float().mul(1.001).bfloat16().float()

    x = torch.tensor([0.25, 0.5] * 10).bfloat16()
    CPU.check(fn, x, tolerance=0)
    kept, cast = CPU.compile(fn, options={"numerics": "fast"})(x)
    assert torch.equal(kept, x)
    assert torch.equal(cast, fn(x)[1])


def test_fast_numerics_draw_inside_the_kernel(target):
    def fn(x):
        return F.dropout(x, 0.25), torch.randn_like(x), torch.rand_like(x)

    compiled, x = target.compile(fn, options={"numerics": "fast"}), torch.ones(20_000, device=target.tensors)
    torch.manual_seed(3)
    dropped, normal, uniform = first = compiled(x)
    moments = [(dropped == 0).float().mean(), dropped.mean(), normal.mean(), normal.std(), uniform.mean()]
    torch.testing.assert_close(torch.stack(moments).cpu(), torch.tensor([0.25, 1, 0, 1, 0.5]), rtol=0, atol=0.025)
    assert torch.corrcoef(torch.stack([*first, uniform.roll(1)])).fill_diagonal_(0).abs().max() < 0.03
    assert not torch.equal(compiled(x)[2], uniform)
    torch.manual_seed(3)
    assert torch.equal(compiled(x)[2], uniform)


@pytest.mark.parametrize("dynamic", [False, True])
def test_long_reductions_with_few_results_are_split(target, dynamic):
    x = torch.randint(-3, 4, (3, 2, 71, 101)).float()
    report = target.check(lambda x: (x.sum((0, 2, 3)), x.transpose(0, 3).argmax()), x, dynamic=dynamic, tolerance=0)
    assert target.name == "cpu" or "_partial" in str(report.graphs[0].schedule.programs[-1])


def test_readers_whose_axes_have_no_common_refinement_stay_apart(target):
    report = target.check(lambda x, a, b: (x.view(6, 4) + a, x.view(4, 6) + b), *map(torch.randn, (24, 4, 6)))
    assert sum(len(kernel.phases) for kernel in report.graphs[0].plan.kernels.values()) == 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("count", "dim"), [(2, -1), (3, -1), (4, 0)])
def test_equal_pieces_of_a_cat_are_computed_side_by_side(one_target, count, dim, dynamic):
    def fn(x):
        return torch.cat([x.sin() * k for k in range(1, count + 1)], dim) + 1

    report = one_target.check(fn, torch.randn(5, 37), dynamic=dynamic)
    assert len(report.kernels) == 1 and "guarded" not in report.kernels[0].loops


def test_unequal_pieces_and_updates_in_place_keep_their_tests():
    CPU.check(lambda x: torch.cat([x[:, 20:], -x[:, :20]], 1), torch.randn(3, 64))
    CPU.check(lambda x, y: y.add_(torch.cat([x, -x], 1)) * 2, torch.randn(3, 32), torch.randn(3, 64))


@pytest.mark.parametrize("dynamic", [False, True])
def test_cross_entropy_saves_its_input_and_numbers_for_each_row(one_target, dynamic):
    labels = torch.randint(3000, (40,)).index_fill(0, torch.tensor([3]), -100)
    report = one_target.check(lambda x, y: F.cross_entropy(x, y), leaf(40, 3000), labels, dynamic=dynamic)
    assert all(len(i.shape) < 2 or 1 in i.shape for i in report.graphs[0].plan.instructions if isinstance(i, Allocate))
    assert dynamic or not any("sum" in kernel.loops for kernel in report.kernels if kernel.graph == "backward")


def test_a_one_hot_sum_is_zero_where_no_position_is_chosen():
    def fn(chosen, weights):
        return torch.where(torch.arange(5000) == chosen, weights, 0).sum(1)

    report = CPU.check(fn, torch.tensor([[-1], [0], [4999], [5000]]), torch.randn(4, 1), tolerance=0)
    assert "fold" not in report.kernels[0].loops


def test_a_tied_embeddings_gradient_is_accumulated_in_place(one_target):
    def tied(ids, table):
        return (F.embedding(ids, table) + F.embedding(ids.flip(0), table)).tanh() @ table.T

    report = one_target.check(tied, torch.tensor([1, 7, 7, 2]), leaf(50, 24), tolerance=1e-4)
    allocations = [i for i in report.graphs[1].plan.instructions if isinstance(i, Allocate)]
    assert [i.shape for i in allocations].count((50, 24)) == 1


def test_a_sparse_term_that_is_needed_again_is_kept():
    def fn(x, ids, updates):
        sparse, other = (torch.zeros_like(x).index_add(0, ids, updates * k) for k in (1, 2))
        return x + sparse, sparse, other * 2 + other, x + torch.ones_like(x).index_add(0, ids, updates)

    CPU.check(fn, torch.randn(6, 9), torch.tensor([1, 1, 4]), torch.randn(3, 9))


def test_small_work_moves_out_of_the_way_of_a_merge():
    """The variance's shift comes after the mean's division, which needs the first sum."""
    x = torch.randn(300, 70)
    report = CPU.check(lambda x: (x - x.mean(0)) / x.std(0), x)
    assert report.bytes_moved < 3.5 * x.nbytes
