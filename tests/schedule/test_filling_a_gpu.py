"""The schedules that keep a GPU busy: split reductions and scans, one-pass combiners, and horizontal fusion."""

import math

import pytest
import torch
import torch.nn.functional as F

from refcompiler.backends.triton.spec import LaunchSpec, program_count
from refcompiler.ir.plan import Launch
from tests.harness import CPU, Target, leaf
from tools import cubins

pytest.importorskip("triton")

GPU = Target("cuda", emulate=True)


def launches(report, graph=0):
    plan = report.graphs[graph].plan
    return [plan.kernels[launch.kernel] for launch in plan.instructions if isinstance(launch, Launch)]


def programs(kernel):
    spec = LaunchSpec.from_text(kernel.source)
    return program_count(spec.main, spec.main.configs[0], spec.hints)


def passes(kernel):
    return sum(bool(phase.inner) for phase in kernel.phases)


def whole_numbers(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.mark.parametrize("shape", [(2051, 96), (300, 4100)])
def test_column_sums_fill_the_card(shape):
    report = GPU.check(lambda x: x.sum(0), whole_numbers(*shape), tolerance=0)
    assert programs(report.kernels[0]) >= 132


def test_columns_are_shared_out_too_where_no_row_is_needed_whole():
    def gradients(g, y):
        masked = torch.where(y > 0, g, 0)
        return masked, masked.sum(0), (masked * y).sum(0)

    report = GPU.check(gradients, whole_numbers(301, 1000), whole_numbers(301, 1000), tolerance=0)
    first, finishing = report.kernels
    assert first.programs >= 132 and 10 * finishing.bytes_moved < first.bytes_moved


def test_tiles_of_halves_are_a_cache_line_wide():
    report = GPU.check(lambda x: x.amax(1), whole_numbers(3, 40, 300, dtype=torch.bfloat16))
    assert LaunchSpec.from_text(report.kernels[0].source).main.configs[0]["XBLOCK"] >= 64


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_norms_three_gradients_share_a_kernel(dynamic):
    operands = leaf(3, 301, 96), leaf(96), leaf(96)
    report = GPU.check(lambda x, w, b: F.layer_norm(x, (96,), w, b), *operands, tolerance=2e-4, dynamic=dynamic)
    first, finishing = launches(report, 1)
    assert first.splits >= 132 and len(first.written) == 3 and len(finishing.written) == 2
    assert cubins.build(report.kernels[1].source, 90).problems == []


def test_shares_keep_positions():
    GPU.check(lambda x: x.max(0), whole_numbers(1000, 70))


def test_a_long_softmax_takes_its_statistics_in_one_pass():
    x = torch.randn(140, 8300) * 30
    x[0], x[1, 5], x[2, :8000], x[3, 7] = -math.inf, math.inf, -math.inf, math.nan
    report = GPU.check(lambda x: (x.softmax(-1), (2 * x).logsumexp(-1)), x)
    assert "fold max" not in "".join(map(str, launches(report))) and passes(launches(report)[0]) == 2


def test_a_long_variance_takes_one_pass_far_from_zero():
    x = torch.randn(140, 8300) + 1000
    report = GPU.explain(lambda x: F.layer_norm(x, (8300,)))(x)
    torch.testing.assert_close(report.result.double(), F.layer_norm(x.double(), (8300,)), atol=3e-4, rtol=0)
    assert [passes(kernel) for kernel in launches(report)] == [2]


def test_cross_entropy_of_halves_stores_no_log_probabilities():
    report = GPU.check(F.cross_entropy, leaf(140, 8300, dtype=torch.bfloat16), torch.randint(8300, (140,)))
    assert max(buffer.numel for kernel in launches(report) for buffer in kernel.written) <= 140
    assert not any(map(passes, launches(report, 1)))


@pytest.mark.parametrize("fn", [torch.cumsum, torch.cummax])
@pytest.mark.parametrize("shape", [(1 << 15,), (33013,), (4703, 7)])
def test_long_scans_are_split(fn, shape):
    assert len(launches(GPU.check(lambda x: fn(x, 0), whole_numbers(*shape), tolerance=0))) > 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_independent_updates_share_a_launch(dynamic):
    def step(weights, gradients, counts):
        for weight, gradient, count in zip(weights, gradients, counts, strict=True):
            count += 1
            weight -= gradient / count.exp()

    def tensors():
        return [torch.randn(3 + 100 * k, 5) for k in range(6)]

    report = GPU.check(step, tensors(), tensors(), [torch.tensor(float(k)) for k in range(6)], dynamic=dynamic)
    assert len(launches(report)) <= 3
    assert cubins.build(report.kernels[-1].source, 90).problems == []


@pytest.mark.parametrize("dynamic", [False, True])
def test_kernels_with_several_axes_share_a_launch_unless_they_transpose(dynamic):
    def fn(q, k, scale):
        return q[..., 1:] * scale[1:], k[:, ::2] + scale, k.mT.contiguous()

    report = GPU.check(fn, torch.randn(3, 9, 16), torch.randn(2, 11, 16), torch.randn(16), dynamic=dynamic)
    assert sorted(kernel.is_horizontal for kernel in launches(report)) == [False, True]


def test_sizes_have_two_patterns_of_multiples():
    report = GPU.explain(lambda x: x.permute(2, 0, 1).contiguous(), dynamic=True)(torch.randn(16, 32, 5))
    spec = LaunchSpec.from_text(report.kernels[0].source)
    sizes = [dict(zip(spec.hints, (16 + k % 2, 16 + k // 2 % 2, 16 + k // 4), strict=True)) for k in range(8)]
    assert len(set(map(spec.variant, sizes))) == 2


def test_siblings_do_not_pile_up_in_memory():
    report = CPU.explain(lambda x, w: sum((x * (k + 2)).sin() @ w for k in range(8)))(
        torch.randn(1024, 1024), torch.randn(1024, 8)
    )
    large = [sum(buffer.numel == 1 << 20 for buffer in kernel.written) for kernel in launches(report)]
    assert max(large) <= 2


def test_finishing_a_column_sum_takes_no_large_consumer_down_to_its_few_programs():
    report = GPU.check(lambda x: x - x.sum(0), whole_numbers(600, 1024), tolerance=0)
    assert programs(report.kernels[-1]) >= 132
