"""Each family of lowerings gives eager's values and gradients, with no library call.

A table's ops are compiled as one function, since a compile costs more than an op. Sizes are odd, to leave vector tails.
"""

import math
import re
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import special

from refcompiler.ir.errors import IndexFault, RefcompilerError
from tests.harness import CPU, IS_TORCH_2_11, leaf

aten = torch.ops.aten

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
HALVES = [torch.float16, torch.bfloat16]
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.0, 1e-30, 60.0, -60.0, math.inf, -math.inf, math.nan]


def named(namespace, names):
    return [getattr(namespace, name) for name in names.split()]


def check(target, ops, *args, library=(), **keywords):
    """If there are gradients, each op gets its own copy of the arguments, so that no gradient hides another."""

    def run_all(copies):
        return [op(*copies[k % len(copies)]) for k, op in enumerate(ops)]

    count = len(ops) if any(x.requires_grad for x in args) else 1
    report = target.check(run_all, [args] * count, fullgraph=True, **keywords)
    assert {call.op.split(".")[1] for call in report.library_calls} == set(library)


def with_edges(dtype=torch.float32, scale=3):
    return torch.cat([torch.tensor(EDGES), torch.randn(24) * scale]).to(dtype)


def integers(*shape, dtype=torch.int64, low=-100, high=100):
    return torch.randint(low, high, shape).to(dtype)


# Pointwise

UNARY = named(torch, "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh")
UNARY += named(torch, "acosh atanh erf erfc lgamma neg abs floor ceil trunc round frac reciprocal sign signbit angle")
UNARY += named(torch, "deg2rad isnan isinf isposinf isneginf nan_to_num logit sinc frexp logical_not")
UNARY += [lambda x, n=n: x**n for n in (2, 3, -1, 0.5, -0.5, 1.7)]
BINARY = named(torch, "add sub mul maximum minimum eq ne lt le gt ge logical_and logical_or logical_xor")
FLOAT_BINARY = named(torch, "div fmod remainder atan2 hypot copysign fmax fmin xlogy logaddexp pow ldexp heaviside")
ACTIVATIONS = named(F, "relu relu6 silu mish gelu elu selu celu softplus logsigmoid leaky_relu hardtanh hardsigmoid")
ACTIVATIONS += [*named(F, "hardswish hardshrink softshrink sigmoid tanh"), partial(F.gelu, approximate="tanh")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *HALVES], ids=str)
def test_pointwise_at_the_edges(one_target, dtype):
    x = with_edges(dtype)
    has_angle = dtype not in HALVES or one_target.tensors == "cpu"  # a GPU's eager mode has none for halves
    unary = [op for op in UNARY if has_angle or op is not torch.angle]
    check(one_target, unary, x, library=["logit"] * (dtype in HALVES))
    check(one_target, BINARY + FLOAT_BINARY, x[:, None], x[:19], library=["xlogy"] * (dtype in HALVES))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_roundings_inside_eagers_kernels_are_followed(dtype):
    ops = [lambda x, y: (x**3, x**-2, x + 0.3, x * 0.3, aten.sigmoid_backward(x, y), x.log_softmax(1), x.logsumexp(0))]
    ops += [partial(F.mse_loss, reduction="none"), lambda x, y: aten.mse_loss_backward(y[0, 0], x, y, 1)]
    if dtype == torch.float16:  # in bf16, eager also rounds while it sums the variance
        ops += [lambda x, y: F.batch_norm(x, None, None, y[0], y[1], training=True)]
    check(CPU, ops, torch.randn(5, 19).to(dtype), torch.randn(5, 19).to(dtype), tolerance=0)


def test_activations_and_their_gradients(target):
    check(target, [*ACTIVATIONS, lambda x: F.glu(x, 0), lambda x: F.prelu(x, x[0])], leaf(4, 19))


def test_activations_at_the_edges(target):
    x = with_edges()
    check(target, ACTIVATIONS, x[~x.isinf()])  # at infinity, eager's own answer depends on the processor


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_arithmetic_wraps_and_floors(one_target, dtype):
    ops = BINARY + named(torch, "floor_divide remainder fmod true_divide bitwise_and bitwise_xor bitwise_left_shift")
    ops += [torch.bitwise_right_shift, partial(torch.div, rounding_mode="trunc"), lambda x, y: (~x, -x, x.abs(), x**3)]
    ops += [lambda x, y: (x.sum(), x.amax(), x.argmin(), x.cumsum(0), x.prod(), x.float(), x.bool(), x.to(torch.int8))]
    x, y = integers(37, dtype=dtype), integers(37, dtype=dtype, low=-9, high=9)
    x[0], y[0], y[y == 0] = torch.iinfo(dtype).max, 2, 3
    check(one_target, ops, x, y)


def test_booleans(target):
    ops = named(torch, "add mul maximum lt bitwise_or logical_xor")
    ops += [lambda x, y: (~x, x.sum(), x.any(0), x.all(1), x.max(1), x.cumsum(1), torch.where(x, y, ~y))]
    check(target, ops, torch.rand(3, 19) > 0.5, torch.rand(3, 19) > 0.5)


@pytest.mark.parametrize(
    "op", [lambda x: x.masked_fill(x > 0, -1e9), lambda x: x.clamp(max=1e9), lambda x: F.pad(x, (1, 1), value=1e9)]
)
def test_a_number_that_overflows_the_dtype_is_refused_as_in_eager(op):
    for fn in (op, CPU.compile(op)):
        with pytest.raises(RuntimeError, match="overflow"):
            fn(torch.ones(3, dtype=torch.float16))


SPECIAL = named(special, "i0 i0e i1 i1e erfcx log_ndtr digamma spherical_bessel_j0 bessel_j0 bessel_j1 bessel_y0")
SPECIAL += named(special, "bessel_y1 modified_bessel_k0 modified_bessel_k1 scaled_modified_bessel_k0")
SPECIAL += [
    special.scaled_modified_bessel_k1,
    partial(torch.mvlgamma, p=3),
    *[partial(torch.polygamma, n) for n in (2, 3)],
]
SPECIAL += [
    lambda x: torch.polygamma(1, x.abs()),
    lambda x: special.ndtri(x / 4),
    lambda x: special.zeta(x, x.flip(0)),
    partial(special.zeta, 3),
    lambda x: (x / 2.875).erfinv(),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-7)], ids=str)
def test_special_functions(one_target, dtype, tolerance):
    x = torch.cat([torch.tensor(EDGES), torch.linspace(-2.87, 2.87, 24), torch.tensor([4.9, 5.1, 7.9, 8.1, 20])])
    check(one_target, SPECIAL, x.to(dtype), tolerance=tolerance)


# Reductions and normalizations

REDUCTIONS = named(torch, "sum mean prod amax amin max min var std logsumexp nansum cumsum cumprod cummax")
REDUCTIONS += named(torch, "logcumsumexp softmax log_softmax")
NORMS = [lambda x, dim, p=p: torch.linalg.vector_norm(x, p, dim) for p in (0, 1, 2, 3, math.inf)]


@pytest.mark.parametrize("dim", [0, 1])
def test_reductions_with_nan_and_infinity(one_target, dim):
    x = torch.randn(7, 19)
    x[0, 3], x[1, 18], x[2, 5], x[3] = math.nan, math.inf, -math.inf, 1
    check(one_target, [partial(op, dim=dim) for op in [*REDUCTIONS, *NORMS, torch.argmax, torch.argmin]], x)


def test_gradients_of_reductions(target):
    ops = named(torch, "sum mean amax max var_mean std logsumexp cumsum cummin softmax log_softmax") + NORMS[1:]
    check(target, [partial(op, dim=1) for op in ops], leaf(3, 19))


@pytest.mark.parametrize("dtype", [torch.float64, *HALVES], ids=str)
def test_reductions_in_other_floats(one_target, dtype):
    x, ops = torch.randn(3, 37).to(dtype), named(torch, "sum mean amax min var softmax")
    check(one_target, [partial(op, dim=1) for op in ops], x)
    # A GPU's eager scan rounds its partial sums to half precision, so the CPU's is the reference.
    running = one_target.compile(lambda x: x.cumsum(1))(one_target.copy(x))
    torch.testing.assert_close(running.cpu(), x.cumsum(1))


def test_normalizations(target):
    ops = [
        lambda x, w, s: F.layer_norm(x, (6,), w, w * 2),
        lambda x, w, s: F.rms_norm(x, (6,), w),
        lambda x, w, s: F.group_norm(x, 2, w, w * 2),
        lambda x, w, s: F.batch_norm(x, s[0], s[1], w, training=True),
        lambda x, w, s: F.batch_norm(x, s[0], s[1], w, w * 2),
        lambda x, w, s: F.instance_norm(x),
    ]
    check(target, ops, leaf(3, 6, 6), leaf(6), torch.rand(2, 6) + 0.5)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_float32_parameters_keep_the_statistics_in_float32(dtype):
    ops = [
        lambda x, w: torch.native_layer_norm(x, (6,), w, None, 1e-5),
        lambda x, w: torch.native_group_norm(x.detach(), w, None, 3, 6, 6, 2, 1e-5),
        lambda x, w: torch.native_batch_norm(x, w, None, torch.zeros(6), torch.ones(6), True, 0.1, 1e-5),
    ]
    check(CPU, ops, leaf(3, 6, 6, dtype=dtype), torch.randn(6))


def test_batch_norm_updates_bfloat16_statistics(target):
    x, statistics = torch.randn(3, 6, 6).bfloat16(), torch.rand(2, 6).bfloat16()
    check(target, [lambda x, s: F.batch_norm(x, s[0], s[1], training=True)], x, statistics)


def test_losses_and_distances(one_target):
    ops = named(F, "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy_with_logits")
    ops += [torch.dist, F.pairwise_distance, *[partial(torch.cdist, p=p) for p in (1, 2, 3, math.inf)]]
    ops += [lambda x, y: F.binary_cross_entropy(x.sigmoid(), y, reduction="none")]
    ops += [lambda x, y: F.cross_entropy(x, y.argmax(1), y[0], ignore_index=2), lambda x, y: x.renorm(2, 0, 4)]
    ops += [lambda x, y: (F.pdist(y), F.pdist(y[1:], 1))]
    check(one_target, ops, leaf(6, 19), torch.rand(6, 19))


def test_only_tiny_matrix_products_are_generated(target):
    ops = [
        lambda x, y: (x @ y, x[0] @ y[0], x[0] @ y[0, :, 0], x[0, 0] @ y[0, :, 0]),
        lambda x, y: (torch.baddbmm(y[:, :1], x, y, beta=2, alpha=3), torch.addbmm(y[0, 0], x, y)),
        lambda x, y: torch.addmm(torch.full_like(y[0, 0], math.nan), x[0], y[0], beta=0),
        lambda x, y: torch.linalg.cross(x, y.mT[:, :1]),
        lambda x, y: F.bilinear(x[0], x[1], y[..., :3]),
    ]
    check(target, ops, leaf(7, 4, 3), leaf(7, 3, 5))
    check(target, [torch.mm], torch.randn(8, 8), torch.randn(8, 4), library=["mm"])


# Positions

MOVES = [
    lambda x: x.permute(2, 0, 1).reshape(7, -1) * 2,
    lambda x: x[1, 1::2, -5:] * 2,
    lambda x: x.diagonal(1, 1, 2) * 2,
    lambda x: x.unfold(2, 3, 2) * 2,
    lambda x: torch.cat([x, x[:, :2].flip(2)], 1),
    lambda x: torch.stack(x.unbind(1)[::2], 2),
    lambda x: x.roll((1, -9), (0, 2)).repeat(2, 1, 1, 2),
    lambda x: (x.narrow if IS_TORCH_2_11 else x.narrow_copy)(2, -4, 3).triu(1),  # 2.11 cannot differentiate the copy
    lambda x: torch.block_diag(x[0], x[1, :2]),
    lambda x: x.slice_scatter(x[..., :3], 2, 1, None, 2).select_scatter(x[0], 0, -1),
    *[partial(F.pad, pad=(2, 1, 0, 3), mode=mode) for mode in ("constant", "reflect", "replicate", "circular")],
]


def test_views_joins_and_padding(target):
    check(target, MOVES, leaf(3, 5, 7))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16], ids=str)
def test_moves_in_narrow_dtypes(one_target, dtype):
    check(one_target, MOVES[:-3], integers(3, 5, 7, low=-2, high=3, dtype=dtype))


def test_gathers_and_scatters(one_target):
    ops = [
        lambda x, i: (x[i - 5], x[:, i[:, None]], x[i, i], x[[0, 3]]),
        lambda x, i: (x.gather(1, i.expand(5, 6)), x.index_select(1, i), x.take(-i)),
        lambda x, i: F.embedding(i, x, padding_idx=1),
        lambda x, i: x.index_put((i,), x[0], accumulate=True),
        lambda x, i: (x.index_add(1, i, x[:, :6], alpha=2), x.index_fill(0, i, 7), x.index_copy(0, i[:3], x[:3])),
        lambda x, i: (
            x.scatter_add(1, i[None], x[:1, :6]),
            x.scatter(1, i[None], 2),
            x.put(i, x[0, :6], accumulate=True),
        ),
        lambda x, i: x.detach().scatter_reduce(1, i[None], x.detach(), "amax", include_self=False),
        lambda x, i: x.detach().index_reduce(1, i, x[:, :6].detach(), "mean"),
        lambda x, i: x.detach().index_put((x[:, 0] > 0,), x[0].detach(), accumulate=True),
        lambda x, i: x.masked_scatter(x > 0, x * 2),
        lambda x, i: torch.nonzero_static(x > 1, size=20),
    ]
    check(one_target, ops, leaf(5, 19), torch.tensor([4, 1, 0, 1, 3, 4]))


def test_a_source_that_is_too_short_for_its_mask_raises(target):
    x = torch.randn(9, device=target.tensors)
    with pytest.raises(IndexFault):
        for _ in range(2):  # an accelerator raises at the next call
            target.compile(lambda x: x.masked_scatter(x.isfinite(), x[:8]))(x).cpu()


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.masked_scatter(x.byte(), x),
        lambda x: x.index_add(0, torch.arange(2), x[0]),
        lambda x: torch.bucketize(x, x),
    ],
)
def test_what_tracing_does_not_check_is_refused_as_in_eager(op):
    with pytest.raises(RuntimeError) as eager:
        op(torch.ones(2, 2))
    # A release whose tracing does check the mask spells its dtype in Python's way.
    with pytest.raises(RuntimeError, match=re.escape(str(eager.value).removesuffix("Byte"))):
        CPU.compile(op)(torch.ones(2, 2))


def test_searches(target):
    ops = [partial(torch.searchsorted, right=right) for right in (False, True)]
    ops += [lambda s, x: torch.bucketize(x, s[:5], out_int32=True), lambda s, x: torch.isin(x, s[:9], invert=True)]
    ops += [
        lambda s, x: torch.searchsorted(
            s.flip(0)[None], x[None], sorter=torch.arange(36, -1, -1, device=x.device)[None]
        )
    ]
    x = with_edges()
    check(target, ops, x.sort().values, x)


def test_bins_and_segments(one_target):
    ops = [lambda x, n: (x.histc(7, -1, 2), x.histc(5), x[0, :1].histc(3))]
    ops += [lambda x, n, how=how: torch.segment_reduce(x, how, lengths=n) for how in ("mean", "max", "prod")]
    ops += [lambda x, n: torch.segment_reduce(x, "mean", offsets=n.cumsum(0)[:-1], initial=2)]
    ops += [lambda x, n: F.embedding(n, x.clone(), max_norm=4)]
    check(one_target, ops, torch.randn(9, 19), torch.tensor([2, 0, 3, 3, 1]))


def test_layouts_of_ldexp_and_of_zeroing():
    ops = [torch.ldexp, lambda x, n: torch.ldexp(x[..., ::2], n[:, :3]), lambda x, n: (x * 2).zero_()]
    check(CPU, ops, torch.randn(5, 1, 10).permute(2, 1, 0), torch.randn(5, 10).T)


def test_unique_rows_along_the_last_dimension(whole_graphs):
    ops = [partial(op, return_counts=True, dim=-1) for op in (torch.unique, torch.unique_consecutive)]
    run = partial(check, CPU, ops, library=["unique_dim", "unique_consecutive"])
    run(torch.tensor([[1, 1, 2], [3, 3, 4]]))
    with pytest.raises(RefcompilerError, match=r"traced as torch\.float32") if IS_TORCH_2_11 else nullcontext():
        run(torch.tensor([[1.0, 1, 2], [3, 3, 4]]))


def test_layouts_that_meta_functions_get_wrong():
    ops = [lambda x: aten.native_dropout_backward(x, x > 0, 2.0), lambda x: x.div(x.max(), rounding_mode="floor")]
    ops += [lambda x: x.index_fill(0, torch.tensor([1]), x.max())]
    ops += [lambda x: F.nll_loss(x[:, None].exp(), (x > 9).long(), reduction="none")]
    ops += [lambda x, on=on: F.batch_norm(x, torch.zeros(5), torch.ones(5), training=on) for on in (False, True)]
    check(CPU, ops, torch.randn(2, 3, 5).mT)


def test_creation(target):
    def make(x):
        on = {"device": x.device}
        ranges = torch.arange(3, 40, 2, **on), torch.arange(0.1, 2, 0.3, **on), torch.linspace(-1, x[0], 19, **on)
        return ranges, torch.logspace(-1, 2, 7, **on), torch.eye(3, 5, **on), x.new_full((3,), 2), torch.ones_like(x)

    check(target, [make, lambda x: x.clone().copy_(0.3)], torch.randn(3))


# Images


def test_pooling_and_patches(one_target):
    ops = [
        partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True, return_indices=True),
        partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, count_include_pad=False),
        partial(F.adaptive_avg_pool2d, output_size=(3, 4)),
        partial(F.adaptive_max_pool2d, output_size=(2, 4)),
        partial(F.max_pool3d, kernel_size=2),
        partial(F.avg_pool3d, kernel_size=2, ceil_mode=True),
        partial(F.unfold, kernel_size=(2, 3), dilation=(2, 1), padding=1, stride=(1, 2)),
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(7, 9)),
    ]
    check(one_target, ops, leaf(2, 3, 7, 9))


def test_max_pooling_points_at_the_first_maximum_and_the_last_nan(target):
    x = torch.tensor([[[math.nan, 1, 2, 2, -math.inf], [0, math.nan, 2, 1, -math.inf]]])
    check(target, [partial(F.max_pool2d, kernel_size=2, ceil_mode=True, return_indices=True)], x)


def test_unpooling_keeps_channels_last():
    x = torch.randn(2, 3, 4, 6).contiguous(memory_format=torch.channels_last)
    check(CPU, [partial(F.max_unpool2d, kernel_size=2)], *F.max_pool2d(x, 2, return_indices=True))


def test_upsampling(one_target):
    ops = [partial(F.interpolate, scale_factor=1.5, mode=mode) for mode in ("nearest", "bilinear", "bicubic")]
    check(one_target, ops, leaf(1, 2, 5, 7))


@pytest.mark.parametrize(
    ("rank", "mode", "padding", "aligned"),
    [(2, "bilinear", "reflection", False), (2, "nearest", "border", True), (2, "bicubic", "zeros", True),
     (3, "bilinear", "border", False)],
)  # fmt: skip
def test_grid_sampling(one_target, rank, mode, padding, aligned):
    op = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=aligned)
    check(one_target, [op], leaf(2, 3, *(4, 5, 3)[:rank]), leaf(2, *(3, 7, 2)[:rank], rank))


# Degenerate shapes


def test_empty_tensors_need_no_library(target):
    ops = [torch.exp, lambda x: x.softmax(1), lambda x: (x.sum(0), x.mean(0), x.prod(), x.all()), lambda x: x.T @ x]
    check(target, [*ops, lambda x: F.pad(x, (0, 0, 1, 1), value=2)], torch.randn(0, 3))


def test_tensors_with_no_dimensions(target):
    ops = [partial(op, dim=0) for op in named(torch, "sum max cumsum logcumsumexp cummax softmax")]
    check(target, [*ops, lambda x: x.log_softmax(0, dtype=torch.float64)], leaf())


def test_a_normal_sample_is_contiguous_whatever_its_parameters_are(target):
    def fn(mean, std):
        return torch.normal(mean, std), torch.normal(mean, 2.0), torch.normal(1.0, std)

    target.check(fn, torch.randn(5, 4).T, torch.rand(5, 4).T)


def test_istft_spreads_one_envelope_over_the_batch(target):
    def fn(x, window):
        return torch.istft(x, n_fft=10, window=window, center=False)

    target.check(fn, torch.randn(3, 6, 7, dtype=torch.complex64), torch.rand(10) + 0.5)
