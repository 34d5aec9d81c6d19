"""The ops that the sweep times. A parameter's name says which input it gets: see `INPUTS` in forms.py."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import special

Ops = dict[str, Callable[..., Any]]


def _each(module: Any, names: str, call: Callable[[Any], Callable[..., Any]]) -> Ops:
    return {name: call(getattr(module, name)) for name in names.split()}


MATH: Ops = {
    **_each(torch, "exp exp2 expm1 sin cos tan atan sinh cosh tanh asinh erf erfc sinc", lambda f: lambda x: f(x)),
    **_each(torch, "log log2 log10 log1p sqrt rsqrt reciprocal lgamma digamma", lambda f: lambda plus: f(plus)),
    **_each(torch, "asin acos atanh erfinv logit", lambda f: lambda unit: f(unit)),
    **_each(torch, "atan2 hypot logaddexp logaddexp2 nextafter", lambda f: lambda x, y: f(x, y)),
    "acosh": lambda plus: torch.acosh(plus + 1),
    "pow": lambda plus, y: plus**y,
    "pow_of_relu": lambda x: x.relu() ** 1.7,
    "fourth_power": lambda x: x**4,
    "power_of_number": lambda x: 10000.0**x,
    "xlogy": lambda x, plus: torch.xlogy(x, plus),
    "trigamma": lambda plus: torch.polygamma(1, plus),
    "mvlgamma": lambda plus: torch.mvlgamma(plus + 1, 2),
    "zeta": lambda plus: special.zeta(plus.detach() + 1.5, plus),
    **_each(special, "i0 i0e i1 i1e erfcx log_ndtr bessel_j0 bessel_j1 spherical_bessel_j0", lambda f: lambda x: f(x)),
    **_each(special, "entr bessel_y0 bessel_y1 modified_bessel_k0 modified_bessel_k1", lambda f: lambda plus: f(plus)),
    "ndtri": lambda unit: special.ndtri(unit),
}

ARITHMETIC: Ops = {
    **_each(torch, "abs neg sign floor ceil round trunc frac nan_to_num isnan signbit", lambda f: lambda x: f(x)),
    **_each(torch, "add mul div maximum fmax copysign lt heaviside ldexp", lambda f: lambda x, y: f(x, y)),
    **_each(torch, "fmod remainder floor_divide", lambda f: lambda x, plus: f(x, plus)),
    **_each(F, "relu sigmoid silu gelu elu celu mish softplus logsigmoid leaky_relu glu", lambda f: lambda x: f(x)),
    **_each(F, "hardtanh hardsigmoid hardswish hardshrink softshrink", lambda f: lambda x: f(x)),
    "bias": lambda x, row: x + row,
    "scale_rows": lambda x, column: x * column,
    "clamp": lambda x: x.clamp(-1, 1),
    "lerp": lambda x, y, unit: torch.lerp(x, y, unit),
    "addcmul": lambda x, y, plus: torch.addcmul(x, y, plus),
    "where": lambda mask, x, y: torch.where(mask, x, y),
    "masked_fill": lambda x, mask: x.masked_fill(mask, 0),
    "frexp": lambda x: torch.frexp(x),
    "to_half": lambda x: x.half(),
    "to_integer": lambda x: x.long(),
    "from_integer": lambda places, x: places * x,
    "integer_division": lambda places: places // 3,
    "integer_remainder": lambda places: places % 7,
    "bits": lambda places: (places << 3) ^ (places >> 1),
    "dropout": lambda x: F.dropout(x, 0.1),
    "prelu": lambda image, channel: F.prelu(image, channel),
}

REDUCTIONS: Ops = {
    **_each(torch, "sum mean prod amax argmax max var logsumexp nansum", lambda f: lambda x: f(x, -1)),
    **_each(torch, "cumsum cumprod cummax logcumsumexp softmax log_softmax", lambda f: lambda x: f(x, -1)),
    **{f"{name}_down": op for name, op in _each(torch, "sum amax argmax var", lambda f: lambda x: f(x, 0)).items()},
    **{f"{name}_down": op for name, op in _each(torch, "cumsum softmax", lambda f: lambda x: f(x, 0)).items()},
    **{f"{name}_all": op for name, op in _each(torch, "sum amax argmax std", lambda f: lambda x: f(x)).items()},
    "aminmax": lambda x: tuple(torch.aminmax(x, dim=-1)),
    "any": lambda mask: mask.any(-1),
    "count_nonzero": lambda x: x.count_nonzero(-1),
    "norm": lambda x: x.norm(dim=-1),
    "norm_3": lambda x: x.norm(3, dim=-1),
    "normalize": lambda x: F.normalize(x, dim=-1),
    "renorm": lambda x: x.renorm(2, 0, 1.0),
    "dot": lambda x, y: x.flatten() @ y.flatten(),
    "layer_norm": lambda x, row: F.layer_norm(x, row.shape, row, row),
    "rms_norm": lambda x, row: F.rms_norm(x, row.shape, row),
    "group_norm": lambda image, channel: F.group_norm(image, 8, channel, channel),
    "instance_norm": lambda image: F.instance_norm(image),
    "batch_norm": lambda image, channel: F.batch_norm(image, None, None, channel, channel, training=True),
    "batch_norm_eval": lambda image, channel: F.batch_norm(image, channel.detach(), channel.detach().exp(), channel),
    "channel_softmax": lambda image: image.softmax(1),
    "spatial_mean": lambda image: image.mean((2, 3)),
    **_each(F, "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss", lambda f: lambda x, y: f(x, y.detach())),
    "binary_cross_entropy": lambda unit, mask: F.binary_cross_entropy(unit, mask.to(unit.dtype)),
    "bce_with_logits": lambda x, mask: F.binary_cross_entropy_with_logits(x, mask.to(x.dtype)),
    "nll_loss": lambda x, labels: F.nll_loss(x, labels),
    "cross_entropy": lambda x, labels: F.cross_entropy(x, labels),
    "pixel_cross_entropy": lambda image, pixel_labels: F.cross_entropy(image, pixel_labels),
    "cdist": lambda x, y: torch.cdist(x[:128], y[:128], 1.0),
    "pdist": lambda x: F.pdist(x[:256]),
    "cross": lambda points, arrows: torch.linalg.cross(points, arrows),
}

MOVES: Ops = {
    "clone": lambda x: x.clone(),
    "transpose": lambda x: x.T.clone(memory_format=torch.contiguous_format),
    "add_transposed": lambda x, across: x + across.T,
    "to_channels_last": lambda image: image.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format),
    "cat": lambda x, y: torch.cat([x, y], -1),
    "cat_down": lambda x, y: torch.cat([x, y[1:]]),
    "cat_channels": lambda image: torch.cat([image, image[:, :16]], 1),
    "stack": lambda x, y: torch.stack([x, y], -1),
    "flip": lambda x: x.flip(-1),
    "roll": lambda x: x.roll(1, -1),
    "repeat": lambda x: x.repeat(1, 2),
    "repeat_interleave": lambda x: x.repeat_interleave(2, -1),
    "every_other": lambda x: x[:, ::2] * 2,
    "slice_scatter": lambda x, y: x.slice_scatter(y[:, 1:], -1, 1),
    "select_scatter": lambda x, row: x.select_scatter(row, 0, 1),
    "unfold": lambda x: x.unfold(-1, 3, 1).contiguous(),
    "tril": lambda x: x.tril(),
    "diag_embed": lambda x: x.flatten()[:200_000].view(-1, 16).diag_embed(),
    "full": lambda x: torch.full_like(x, 2.0),
    "arange": lambda x: torch.arange(x.numel(), dtype=x.dtype),
    "linspace": lambda x: torch.linspace(0, 1, x.numel(), dtype=x.dtype),
    "one_hot": lambda labels, row: F.one_hot(labels, row.shape[0]),
    "pad": lambda image: F.pad(image, (1, 1, 1, 1)),
    "pad_reflect": lambda image: F.pad(image, (2, 2, 2, 2), "reflect"),
    "pad_replicate": lambda image: F.pad(image, (2, 2, 2, 2), "replicate"),
    "pixel_shuffle": lambda image: F.pixel_shuffle(image, 2),
    "channel_shuffle": lambda image: F.channel_shuffle(image, 4),
}

INDEXING: Ops = {
    "embedding": lambda x, ids: F.embedding(ids, x),
    "index_select": lambda x, ids: x.index_select(0, ids),
    "index": lambda x, ids: x[ids],
    "index_columns": lambda x, places: x[:, places[0]],
    "gather": lambda x, places: x.gather(1, places),
    "gather_rows": lambda x, ids: x.gather(0, ids[:, None].expand_as(x)),
    "take": lambda x, places: x.take(places),
    "index_add": lambda x, ids, y: x.index_add(0, ids, y),
    "index_copy": lambda x, order, y: x.index_copy(0, order, y),
    "index_fill": lambda x, ids: x.index_fill(0, ids[:100], 1.0),
    "index_put": lambda x, ids, y: x.index_put((ids,), y, accumulate=True),
    "scatter_add": lambda x, places, y: x.scatter_add(1, places, y),
    "scatter_add_rows": lambda x, ids, y: x.scatter_add(0, ids[:, None].expand_as(y), y),
    "scatter_max_rows": lambda x, ids, y: x.scatter_reduce(0, ids[:, None].expand_as(y), y, "amax", include_self=False),
    "scatter_mean_rows": lambda x, ids, y: x.scatter_reduce(0, ids[:, None].expand_as(y), y, "mean"),
    "masked_scatter": lambda x, mask, y: x.masked_scatter(mask, y),
    "bucketize": lambda x: torch.bucketize(x, (torch.arange(100) - 50).to(x.dtype) / 16),
    "isin": lambda places: torch.isin(places, places[0, :4]),
    "histc": lambda x: x.histc(64, -3, 3),
    "sort": lambda x: x.sort(-1).values,
    "argsort": lambda x: x.argsort(-1),
    "topk": lambda x: tuple(x.topk(2)),
}

IMAGES: Ops = {
    "max_pool": lambda image: F.max_pool2d(image, 2),
    "max_pool_overlapping": lambda image: F.max_pool2d(image, 3, 2, 1),
    "avg_pool": lambda image: F.avg_pool2d(image, 2),
    "avg_pool_overlapping": lambda image: F.avg_pool2d(image, 3, 1, 1),
    "adaptive_avg_pool": lambda image: F.adaptive_avg_pool2d(image, 5),
    "adaptive_max_pool": lambda image: F.adaptive_max_pool2d(image, 5),
    "max_pool3d": lambda image: F.max_pool3d(image.unflatten(1, (-1, 8)), 2),
    "avg_pool3d": lambda image: F.avg_pool3d(image.unflatten(1, (-1, 8)).float(), 2),
    "nearest": lambda image: F.interpolate(image, scale_factor=2),
    "bilinear": lambda image: F.interpolate(image, scale_factor=2, mode="bilinear"),
    "bilinear_aligned": lambda image: F.interpolate(image, (77, 91), mode="bilinear", align_corners=True),
    "bilinear_smaller": lambda image: F.interpolate(image, scale_factor=0.6, mode="bilinear"),
    "bicubic": lambda image: F.interpolate(image, scale_factor=2, mode="bicubic"),
    "grid_sample": lambda image, grid: F.grid_sample(image, grid, align_corners=False),
    "im2col": lambda image: F.unfold(image[:, :16], 3, padding=1),
    "col2im": lambda image: F.fold(image[:, :63].flatten(2), image.shape[2:], 3, padding=1),
}

CONVOLUTIONS: Ops = {
    "depthwise": lambda image, depthwise: F.conv2d(image, depthwise[..., :3, :3], None, 1, 1, 1, 64),
    "depthwise_strided": lambda image, depthwise: F.conv2d(image, depthwise[..., :3, :3], None, 2, 1, 1, 64),
    "depthwise_dilated": lambda image, depthwise: F.conv2d(image, depthwise[..., :3, :3], None, 1, 2, 2, 64),
    "depthwise_5": lambda image, depthwise: F.conv2d(image, depthwise[..., :5, :5], None, 1, 2, 1, 64),
    "depthwise_7": lambda image, depthwise, channel: F.conv2d(image, depthwise, channel, 1, 3, 1, 64),
    "depthwise_1d": lambda image, depthwise: F.conv1d(image.flatten(2), depthwise[:, :, 0, :4], None, 1, 3, 1, 64),
    "conv": lambda image, filters: F.conv2d(image, filters, None, 1, 1),
    "conv_grouped": lambda image, filters: F.conv2d(image, filters[:, :16], None, 1, 1, 1, 4),
    "conv_dilated": lambda image, filters: F.conv2d(image, filters, None, 1, 2, 2),
    "conv_1d": lambda image, filters: F.conv1d(image.flatten(2), filters[:, :, 0], None, 1, 1),
    "conv_transposed": lambda image, filters: F.conv_transpose2d(image, filters[..., :2, :2], None, 2),
}


def _pairs(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())


COMPLEX: Ops = {
    "complex_rotation": lambda x, row: torch.view_as_real(_pairs(x) * _pairs(row)).flatten(-2).to(x.dtype),
    "complex_abs": lambda x, y: (_pairs(x) * _pairs(y).conj() + 1).abs(),
    "complex_polar": lambda plus, x: torch.view_as_real(torch.polar(plus.float(), x.float())),
}

FAMILIES: dict[str, Ops] = {
    "math": MATH,
    "arithmetic": ARITHMETIC,
    "reductions": REDUCTIONS,
    "moves": MOVES,
    "indexing": INDEXING,
    "images": IMAGES,
    "convolutions": CONVOLUTIONS,
    "complex": COMPLEX,
}
OPS: Ops = {name: op for family in FAMILIES.values() for name, op in family.items()}
