"""Attention, other wide matrices, loops, experts and narrow weights: the programs in which our kernels multiply.

Each entry of `GPU_PRODUCTS` is called as those of `PROGRAMS` are.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

from benchmarks.attention_forms import HEADS, VARIANTS, spelled
from benchmarks.expert_programs import OLMOE, block
from benchmarks.loop_programs import LOOP_PROGRAMS
from benchmarks.programs import Maker, Program
from benchmarks.wide_programs import WIDE_PROGRAMS, attention_with_sinks
from benchmarks.workload import Workload

GROUP = 32  # int4 weights that share a scale


def attention(spelling: str, variant: str, size: int, make: Maker) -> Workload:
    batch, length = (1, 70) if make.small else (4, 2048)
    form = spelled(spelling, variant, length, make.device)
    plain = {str(torch.device(where)): spelled("matmul", variant, length, where) for where in ("cpu", make.device)}

    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if spelling == "flex" and not torch.compiler.is_compiling():
            # What eager's flex attention computes, but with a backward on the CPU too.
            wide = torch.promote_types(q.dtype, torch.float32)
            return plain["cpu" if q.is_cpu else str(torch.device(make.device))](*(x.to(wide) for x in (q, k, v))).to(q)
        return form(q, k, v)

    shape = batch, HEADS, length, size
    return Workload(program, tuple(make.variable(*shape) for _ in range(3)), make.cotangent(*shape))


def decoding(length: int, make: Maker) -> Workload:
    """One query for each of 32 heads, which share 8 heads of keys."""

    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flex_attention(q, k, v, enable_gqa=True)

    keys, size = (600, 16) if make.small else (length, 128)
    return Workload(program, (make.constant(1, 32, 1, size), *(make.constant(1, 8, keys, size) for _ in range(2))))


def narrow_weights(kind: str, rows: int, make: Maker) -> Workload:
    """A projection of a model with 7 billion parameters."""

    def bf16(x: Tensor, weights: Tensor) -> Tensor:
        return F.linear(x, weights.to(x.dtype))

    def int8(x: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
        return F.linear(x, weights.to(x.dtype)) * scales

    def int4(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        nibbles = torch.stack([packed & 15, packed >> 4], -1).view(columns, -1, GROUP)
        return F.linear(x, ((nibbles.to(x.dtype) - 8) * scales).flatten(1))

    columns, depth = (72, 160) if make.small else (11008, 4096)
    if kind == "bf16":
        return Workload(bf16, (make.constant(rows, depth), make.constant(columns, depth).bfloat16()))
    codes = make.integers(columns, depth // (2 if kind == "int4" else 1), below=256)
    if kind == "int8":
        return Workload(int8, (make.constant(rows, depth), codes.to(torch.int8), make.constant(columns, scale=0.01)))
    scales = make.constant(columns, depth // GROUP, 1, scale=0.01)
    return Workload(int4, (make.constant(rows, depth), codes.to(torch.uint8), scales))


def _attention(spelling: str, variant: str, size: int, dtype: torch.dtype, backward: bool = True) -> Program:
    return Program(partial(attention, spelling, variant, size), dtype, backward)


_BY_CUDNN = "lstm_", "gru_train", "gru_small_batch"
GPU_PRODUCTS: dict[str, Callable[..., Workload]] = {
    **{f"flex_{each}": _attention("flex", each, 64, torch.bfloat16, backward=False) for each in VARIANTS[1:]},
    **{f"flex_{each}_train": _attention("flex", each, 64, torch.bfloat16) for each in VARIANTS[1:]},
    "flex_causal_128_fp16_train": _attention("flex", "causal", 128, torch.float16),
    "flex_causal_256_train": _attention("flex", "causal", 256, torch.bfloat16),
    "flex_causal_fp32_train": _attention("flex", "causal", 64, torch.float32),
    "written_causal_train": _attention("matmul", "causal", 64, torch.bfloat16),
    "written_window_80_fp16_train": _attention("einsum", "window", 80, torch.float16),
    "written_alibi_32_fp32_train": _attention("matmul", "alibi", 32, torch.float32),
    **{f"flex_decode_{length}": Program(partial(decoding, length), torch.bfloat16) for length in (4096, 30000)},
    **{f"wide_{name}": program for name, program in WIDE_PROGRAMS.items()},
    "wide_language_model_loss_bf16": replace(WIDE_PROGRAMS["language_model_loss"], dtype=torch.bfloat16),
    "wide_attention_with_sinks_train": Program(attention_with_sinks, torch.bfloat16, backward=True),
    **{f"loop_{name}": program for name, program in LOOP_PROGRAMS.items() if not name.startswith(_BY_CUDNN)},
    "experts_fp16_train": Program(partial(block, OLMOE), torch.float16, backward=True),
    "linear_bf16_weights": Program(partial(narrow_weights, "bf16", 4)),
    **{
        f"linear_{kind}_{rows}_rows": Program(partial(narrow_weights, kind, rows), torch.bfloat16)
        for kind in ("int8", "int4")
        for rows in (1, 16)
    },
}
