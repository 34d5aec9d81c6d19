"""The autocast suite: training steps in which low precision and float32 meet."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from refcompiler.conformance.records import Case, Program, Target


def _float32_island(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    hidden = x @ w
    with torch.autocast(x.device.type, enabled=False):
        return hidden.float() @ w


def _other_dtype_inside(x: torch.Tensor, w: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    outer = x @ w
    with torch.autocast(x.device.type, torch.float16 if outer.dtype == torch.bfloat16 else torch.bfloat16):
        return outer, -x @ -w  # not the leaves again: eager would reuse their cached casts, in the outer dtype


def _labels(x: torch.Tensor) -> torch.Tensor:
    return torch.arange(len(x), device=x.device)


X, W, BIAS, HEADS = (6, 8), (8, 8), (8,), (2, 2, 6, 8)
# name: (function, the shapes of its float32 arguments)
STEPS: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]] = {
    "linear": (F.linear, [X, W, BIAS]),
    "mlp": (lambda x, a, b: F.gelu(x @ a) @ b, [X, W, W]),
    "weight_used_twice": (lambda x, w: (x @ w).tanh() @ w, [X, W]),
    "float32_residual": (lambda x, w: x + x @ w, [X, W]),
    "batched_matmul": (torch.baddbmm, [(2, 6, 6), (2, 6, 8), (2, 8, 6)]),
    "einsum": (lambda x, w: torch.einsum("ij,kj->ik", x, w), [X, W]),
    "convolution": (lambda x, w, b: F.silu(F.conv2d(x, w, b, padding=1)), [(2, 3, 6, 6), (8, 3, 3, 3), BIAS]),
    "layer_norm": (lambda x, w, scale, shift: F.layer_norm(x @ w, BIAS, scale, shift), [X, W, BIAS, BIAS]),
    "batch_norm": (lambda x, w, scale: F.batch_norm(x @ w, None, None, scale, training=True), [X, W, BIAS]),
    "softmax": (lambda x, w: (x @ w).softmax(-1), [X, W]),
    "sum_exp_pow": (lambda x, w: ((x @ w).sum(0), (x @ w).exp(), (x @ w) ** 2), [X, W]),
    "cross_entropy": (lambda x, w: F.cross_entropy(x @ w, _labels(x)), [X, W]),
    "mse_loss": (lambda x, w: F.mse_loss(x @ w, x), [X, W]),
    "cat_of_both_dtypes": (lambda x, w: torch.cat([x @ w, x]), [X, W]),
    "embedding": (lambda table, w: F.embedding(_labels(table), table) @ w, [X, W]),
    "attention": (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), [HEADS] * 3),
    "written_out_attention": (lambda q, k, v: (q @ k.mT / 8**0.5).softmax(-1) @ v, [HEADS] * 3),
    "float32_island": (_float32_island, [X, W]),
    "other_dtype_inside": (_other_dtype_inside, [X, W]),
}


def cases(suite: str, target: Target) -> Iterator[Case]:
    return (Case(suite, name, dtype) for name in STEPS for dtype in ("bfloat16", "float16"))


def programs(case: Case, target: Target) -> list[Program]:
    fn, shapes = STEPS[case.op]
    args = tuple((torch.randn(shape) / 2).requires_grad_() for shape in shapes)
    return [Program(fn, args, grad=True, autocast=getattr(torch, case.dtype))]
