"""Short programs of the kinds that people run on GPUs, for the traffic suite to count beside Inductor's.

Each entry of `GPU_PROGRAMS` is called as those of `PROGRAMS` are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.programs import Maker, Program
from benchmarks.workload import Workload

BF16 = torch.bfloat16


def _workload(make: Maker, function: Callable[..., Any], *inputs: Tensor, random: bool = False) -> Workload:
    """With a gradient for the first result, if there is a backward pass."""
    if not make.backward:
        return Workload(function, inputs, random=random)
    with torch.no_grad():
        result = function(*inputs)
    result = result if isinstance(result, Tensor) else result[0]
    return Workload(function, inputs, torch.empty_like(result).copy_(make.constant(*result.shape)), random)


def _images(make: Maker, *full: int, channels_last: bool = False) -> Tensor:
    count, channels, side = make.sizes_anywhere(*full, small=(2, 16, 10))
    if channels_last:
        return make.constant(count, side, side, channels).permute(0, 3, 1, 2).requires_grad_(make.backward)
    return make.variable(count, channels, side, side)


# Norms and softmaxes


def _softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    """As transformers writes it."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _built_in_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def over_rows(function: Callable[..., Tensor], rows: int, width: int, make: Maker, symbolic: bool = False) -> Workload:
    rows, width = make.sizes_anywhere(rows, width, small=(67, min(width, 40 + width % 7)))
    inputs = make.variable(rows, width), *(make.variable(width) for _ in range(function.__code__.co_argcount - 1))
    for x in inputs if symbolic else ():
        torch._dynamo.mark_dynamic(x, list(range(x.dim())))
    return _workload(make, function, *inputs)


def group_norm(channels_last: bool, make: Maker) -> Workload:
    def program(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.silu(F.group_norm(x, x.shape[1] // 8, weight, bias))

    x = _images(make, 16, 256, 64, channels_last=channels_last)
    return _workload(make, program, x, make.variable(x.shape[1]), make.variable(x.shape[1]))


def batch_norm_relu(make: Maker) -> Workload:
    def program(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, weight, bias, training=True).relu()

    x = _images(make, 64, 128, 56)
    return _workload(make, program, x, make.variable(x.shape[1]), make.variable(x.shape[1]))


def dropout_layer_norm(make: Maker) -> Workload:
    def program(x: Tensor, shift: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return _layer_norm(F.dropout(x + shift, 0.1) + residual, weight, bias)

    rows, width = make.sizes_anywhere(16384, 1024, small=(9, 48))
    shapes = (rows, width), (width,), (rows, width), (width,), (width,)
    return _workload(make, program, *(make.variable(*shape) for shape in shapes), random=True)


def masked_softmax(make: Maker) -> Workload:
    def program(scores: Tensor, lengths: Tensor) -> Tensor:
        padding = torch.arange(scores.shape[-1], device=scores.device) > lengths[:, None, None, None]
        return (scores * 0.125).masked_fill(padding, -torch.inf).softmax(-1)

    batch, heads, length = make.sizes_anywhere(32, 12, 197, small=(2, 3, 19))
    return _workload(make, program, make.variable(batch, heads, length, length), make.integers(batch, below=length))


# Rotary embeddings and transposes


def rotary_halves(make: Maker) -> Workload:
    def program(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = _rms_norm(x, weight).transpose(1, 2)
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    shape = _, length, _, width = make.sizes_anywhere(4, 2048, 32, 128, small=(2, 5, 3, 16))
    tables = make.constant(length, width), make.constant(length, width)
    return _workload(make, program, make.variable(*shape), make.variable(width), *tables)


def rotary_pairs(make: Maker) -> Workload:
    def program(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2).to(x.dtype)

    shape = _, length, _, width = make.sizes_anywhere(4, 2048, 32, 128, small=(2, 5, 3, 16))
    return _workload(
        make, program, make.variable(*shape), *(make.constant(length, 1, width // 2).float() for _ in "cs")
    )


def transpose(make: Maker) -> Workload:
    return _workload(
        make, lambda x: x.t().contiguous(), make.constant(*make.sizes_anywhere(8192, 4096, small=(37, 24)))
    )


def to_channels_last(channels: int, make: Maker) -> Workload:
    def program(x: Tensor) -> Tensor:
        return (x * 2 - 1).contiguous(memory_format=torch.channels_last)

    side = 10 if make.small else 224 if channels < 8 else 56
    return _workload(make, program, make.constant(2 if make.small else 64, channels, side, side))


def shifted_windows(make: Maker) -> Workload:
    def program(x: Tensor) -> Tensor:
        count, side, _, channels = x.shape
        windows = x.roll((-3, -3), (1, 2)).view(count, side // 7, 7, side // 7, 7, channels)
        return windows.transpose(2, 3).reshape(-1, 49, channels)

    return _workload(make, program, make.constant(*make.sizes_anywhere(64, 56, 56, 96, small=(2, 14, 14, 8))))


def pixel_shuffle(make: Maker) -> Workload:
    return _workload(make, lambda x: F.pixel_shuffle(x, 2).relu(), _images(make, 16, 256, 64))


def repeat_heads(make: Maker) -> Workload:
    shape = make.sizes_anywhere(4, 8, 2048, 128, small=(2, 2, 5, 16))
    return _workload(make, lambda x: x.repeat_interleave(4, 1), make.variable(*shape))


# Gathers and scatters


def embeddings(make: Maker) -> Workload:
    def program(tokens: Tensor, table: Tensor, positions: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return _layer_norm(F.embedding(tokens, table) + positions, weight, bias)

    batch, length, words, width = make.sizes_anywhere(32, 512, 30522, 768, small=(2, 7, 50, 24))
    parameters = make.variable(words, width), make.variable(length, width), make.variable(width), make.variable(width)
    return _workload(make, program, make.integers(batch, length, below=words), *parameters)


def gather_rows(width: int, make: Maker) -> Workload:
    rows, picks = make.sizes_anywhere(100_000, (1 << 25) // width, small=(30, 45))
    return _workload(make, lambda x, at: x[at], make.constant(rows, width), make.integers(picks, below=rows))


def gather_columns(make: Maker) -> Workload:
    rows, width = make.sizes_anywhere(8192, 4096, small=(7, 40))
    return _workload(make, lambda x, at: x[:, at], make.constant(rows, width), make.integers(width // 2, below=width))


def pooled_embeddings(make: Maker) -> Workload:
    bags, each, rows, width = make.sizes_anywhere(16384, 20, 1_000_000, 128, small=(5, 3, 40, 16))
    inputs = make.integers(bags, each, below=rows), make.constant(rows, width)
    return _workload(make, lambda at, table: F.embedding(at, table).mean(1), *inputs)


def token_log_probabilities(make: Maker) -> Workload:
    def program(logits: Tensor, tokens: Tensor) -> Tensor:
        return logits.float().log_softmax(-1).gather(-1, tokens[:, None])

    rows, words = make.sizes_anywhere(2048, 128256, small=(6, 101))
    return _workload(make, program, make.variable(rows, words), make.integers(rows, below=words))


def graph_messages(how: str, width: int, make: Maker) -> Workload:
    def program(x: Tensor, start: Tensor, to: Tensor) -> Tensor:
        if how == "sum":
            return torch.zeros_like(x).index_add(0, to, x[start])
        return torch.zeros_like(x).scatter_reduce(0, to[:, None].expand(-1, width), x[start], how, include_self=False)

    nodes, edges = make.sizes_anywhere(100_000, 1_000_000, small=(20, 70))
    return _workload(make, program, make.variable(nodes, width), *(make.integers(edges, below=nodes) for _ in "st"))


def combine_experts(make: Maker) -> Workload:
    def program(x: Tensor, results: Tensor, weights: Tensor, tokens: Tensor) -> Tensor:
        return x.index_add(0, tokens, results * weights[:, None])

    rows, width = make.sizes_anywhere(8192, 4096, small=(10, 24))
    inputs = make.variable(rows, width), make.variable(2 * rows, width), make.variable(2 * rows)
    return _workload(make, program, *inputs, make.integers(2 * rows, below=rows))


def count_tokens(make: Maker) -> Workload:
    def program(counts: Tensor, tokens: Tensor) -> Tensor:
        return counts.scatter_add(1, tokens, torch.ones_like(tokens, dtype=counts.dtype))

    batch, words, length = make.sizes_anywhere(256, 32000, 4096, small=(3, 30, 11))
    return _workload(make, program, make.constant(batch, words), make.integers(batch, length, below=words))


# Routing and sampling


def route(make: Maker) -> Workload:
    def program(logits: Tensor) -> tuple[Tensor, Tensor]:
        weights, experts = logits.softmax(-1).topk(2)
        return weights / weights.sum(-1, keepdim=True), experts

    return _workload(make, program, make.constant(*make.sizes_anywhere(65536, 64, small=(9, 8))))


def balance_loss(make: Maker) -> Workload:
    def program(logits: Tensor, experts: Tensor) -> Tensor:
        load = F.one_hot(experts, logits.shape[-1]).float().mean((0, 1))
        return (load * logits.softmax(-1).mean(0)).sum()

    tokens, experts = make.sizes_anywhere(65536, 64, small=(33, 8))
    return _workload(make, program, make.variable(tokens, experts), make.integers(tokens, 2, below=experts))


def sample(make: Maker) -> Workload:
    def program(logits: Tensor, temperature: Tensor, noise: Tensor) -> Tensor:
        return ((logits / temperature).softmax(-1) / noise).argmax(-1)

    batch, words = make.sizes_anywhere(64, 128256, small=(3, 101))
    return _workload(make, program, make.constant(batch, words), *(make.constant(batch, n).exp() for n in (1, words)))


def nucleus(make: Maker) -> Workload:
    def program(ordered: Tensor) -> Tensor:
        return ordered.masked_fill(ordered.softmax(-1).cumsum(-1) <= 0.1, -torch.inf)

    return _workload(make, program, make.constant(*make.sizes_anywhere(256, 32000, small=(3, 101))))


# Pooling and resizing


def on_images(
    function: Callable[[Tensor], Tensor], *full: int, channels_last: bool = False
) -> Callable[[Maker], Workload]:
    return lambda make: _workload(make, function, _images(make, *full, channels_last=channels_last))


def _max_pool(x: Tensor) -> Tensor:
    return F.max_pool2d(x.relu(), 3, 2, 1)


def _squeeze_and_excite(x: Tensor) -> Tensor:
    return x * F.adaptive_avg_pool2d(x, 1).sigmoid()


def _doubled(mode: str) -> Callable[[Tensor], Tensor]:
    return lambda x: F.interpolate(x, scale_factor=2, mode=mode)


# Caches and casts


def update_cache(make: Maker) -> Workload:
    def program(keys: Tensor, values: Tensor, key: Tensor, value: Tensor, at: Tensor) -> tuple[()]:
        keys.index_copy_(2, at, key.transpose(1, 2))
        values.index_copy_(2, at, value.transpose(1, 2))
        return ()

    batch, heads, room, new, width = make.sizes_anywhere(16, 8, 4096, 512, 128, small=(2, 2, 9, 1, 16))
    caches, news = ([make.constant(batch, *shape, width) for _ in "kv"] for shape in ((heads, room), (new, heads)))
    return _workload(make, program, *caches, *news, make.integers(new, below=room))


def update_paged_cache(make: Maker) -> Workload:
    def program(cache: Tensor, new: Tensor, slots: Tensor) -> tuple[()]:
        cache[slots // 16, slots % 16] = new
        return ()

    pages, tokens, heads, width = make.sizes_anywhere(8192, 8192, 8, 128, small=(3, 1, 2, 16))
    inputs = make.constant(pages, 16, heads, width), make.constant(tokens, heads, width)
    return _workload(make, program, *inputs, make.integers(tokens, below=16 * pages))


def grow_cache(make: Maker) -> Workload:
    batch, heads, length, width = make.sizes_anywhere(16, 8, 2047, 128, small=(2, 2, 5, 16))
    inputs = make.constant(batch, heads, length, width), make.constant(batch, heads, 1, width)
    torch._dynamo.mark_dynamic(inputs[0], 2)
    return _workload(make, lambda old, new: torch.cat((old, new), 2), *inputs)


def narrow(make: Maker) -> Workload:
    return _workload(make, lambda x: x.to(BF16), make.constant(*make.sizes_anywhere(8191, 4097, small=(5, 37))))


def quantize_rows(dtype: torch.dtype, make: Maker) -> Workload:
    def program(x: Tensor) -> tuple[Tensor, Tensor]:
        largest = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
        scale = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-12) / largest
        scaled = (x.float() / scale).clamp(-largest, largest)
        return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scale

    return _workload(make, program, make.constant(*make.sizes_anywhere(8192, 4096, small=(5, 48))))


def dequantize_blocks(make: Maker) -> Workload:
    def program(weight: Tensor, scales: Tensor) -> Tensor:
        return (weight.float().unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1).to(BF16)

    rows, blocks, each = make.sizes_anywhere(8192, 32, 128, small=(5, 3, 16))
    return _workload(
        make, program, make.constant(rows, blocks * each).to(torch.float8_e4m3fn), make.constant(rows, blocks)
    )


def _rows(
    function: Callable[..., Tensor], rows: int, width: int, dtype: torch.dtype, symbolic: bool = False
) -> Program:
    return Program(partial(over_rows, function, rows, width, symbolic=symbolic), dtype, backward=True)


GPU_PROGRAMS: dict[str, Program] = {
    "softmax_narrow_train": _rows(_softmax, 1 << 20, 16, torch.float32),
    "softmax_odd_train": _rows(_softmax, 32768, 1001, BF16),
    "softmax_wide_train": _rows(_softmax, 2048, 32000, BF16),
    "softmax_symbolic_train": _rows(_softmax, 32768, 1024, torch.float32, symbolic=True),
    "masked_softmax_train": Program(masked_softmax, BF16, backward=True),
    "layer_norm_narrow_train": _rows(_layer_norm, 200704, 96, BF16),
    "layer_norm_odd_train": _rows(_layer_norm, 16384, 1023, torch.float32),
    "layer_norm_wide_train": _rows(_layer_norm, 4096, 12288, BF16),
    "layer_norm_symbolic_train": _rows(_layer_norm, 16384, 1024, BF16, symbolic=True),
    "rms_norm_narrow_train": _rows(_rms_norm, 1 << 18, 128, BF16),
    "rms_norm_odd_train": _rows(_rms_norm, 8192, 2881, BF16),
    "rms_norm_4096_train": _rows(_rms_norm, 8192, 4096, BF16),
    "rms_norm_5120_train": _rows(_rms_norm, 8192, 5120, BF16),
    "rms_norm_built_in_train": _rows(_built_in_rms_norm, 8192, 8192, BF16),
    "rms_norm_symbolic_train": _rows(_rms_norm, 8192, 4096, BF16, symbolic=True),
    "group_norm_train": Program(partial(group_norm, False), BF16, backward=True),
    "group_norm_channels_last": Program(partial(group_norm, True), BF16),
    "batch_norm_relu_train": Program(batch_norm_relu, backward=True),
    "dropout_layer_norm_train": Program(dropout_layer_norm, BF16, backward=True),
    "norm_and_rotary_halves_train": Program(rotary_halves, BF16, backward=True),
    "rotary_pairs": Program(rotary_pairs, BF16),
    "transpose": Program(transpose, BF16),
    "to_channels_last": Program(partial(to_channels_last, 128)),
    "to_channels_last_rgb": Program(partial(to_channels_last, 3)),
    "shifted_windows": Program(shifted_windows, BF16),
    "pixel_shuffle": Program(pixel_shuffle, torch.float16),
    "repeat_heads_train": Program(repeat_heads, BF16, backward=True),
    "embeddings_train": Program(embeddings, backward=True),
    "gather_wide_rows": Program(partial(gather_rows, 4096), BF16),
    "gather_narrow_rows": Program(partial(gather_rows, 48)),
    "gather_columns": Program(gather_columns),
    "pooled_embeddings": Program(pooled_embeddings),
    "token_log_probabilities_train": Program(token_log_probabilities, BF16, backward=True),
    "graph_sum": Program(partial(graph_messages, "sum", 128)),
    "graph_sum_narrow_train": Program(partial(graph_messages, "sum", 20), backward=True),
    "graph_max": Program(partial(graph_messages, "amax", 64)),
    "combine_experts_train": Program(combine_experts, BF16, backward=True),
    "count_tokens": Program(count_tokens),
    "route": Program(route),
    "balance_loss_train": Program(balance_loss, backward=True),
    "sample": Program(sample),
    "nucleus": Program(nucleus),
    "max_pool_train": Program(on_images(_max_pool, 64, 64, 112, channels_last=True), BF16, backward=True),
    "max_pool_channels_first": Program(on_images(_max_pool, 64, 64, 112)),
    "average_pool_train": Program(on_images(partial(F.avg_pool2d, kernel_size=2), 64, 128, 56), backward=True),
    "squeeze_and_excite_train": Program(
        on_images(_squeeze_and_excite, 64, 240, 28, channels_last=True), BF16, backward=True
    ),
    "resize_nearest_train": Program(on_images(_doubled("nearest"), 8, 256, 64), BF16, backward=True),
    "resize_bilinear": Program(on_images(_doubled("bilinear"), 8, 256, 64)),
    "resize_bilinear_channels_last": Program(on_images(_doubled("bilinear"), 8, 256, 64, channels_last=True), BF16),
    "resize_bicubic": Program(on_images(_doubled("bicubic"), 32, 3, 224)),
    "update_cache": Program(update_cache, BF16),
    "update_paged_cache": Program(update_paged_cache, BF16),
    "grow_cache": Program(grow_cache, BF16),
    "narrow_to_bf16": Program(narrow),
    "quantize_rows_float8": Program(partial(quantize_rows, torch.float8_e4m3fn), BF16),
    "quantize_rows_int8": Program(partial(quantize_rows, torch.int8), BF16),
    "dequantize_float8_blocks": Program(dequantize_blocks),
}
