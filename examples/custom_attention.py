"""Lowers a custom attention op as two products and a softmax. The scheduler makes one kernel of them."""

import math

import torch
import torch.nn.functional as F

import refcompiler
from refcompiler import extend


@torch.library.custom_op("examples::causal_attention", mutates_args=())
def causal_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale).contiguous()


causal_attention.register_fake(lambda q, k, v, scale: q.new_empty(*q.shape[:-1], v.shape[-1]))


def lower_attention(b, q: extend.Array, k: extend.Array, v: extend.Array, scale: float) -> extend.Array:
    scores = b.product(q.widen(), k.widen().permute([0, 1, 3, 2])) * scale
    is_earlier = b.arange(q.shape[2])[:, None] >= b.arange(k.shape[2])
    scores = b.store(extend.where(is_earlier, scores, -math.inf))
    weights = b.store(extend.apply("exp", scores - b.reduce("max", scores, -1)))
    return b.product(weights, v.widen()) * b.store(1 / b.reduce("sum", weights, -1))


OPTIONS = {"lowerings": {torch.ops.examples.causal_attention: lower_attention}}

if __name__ == "__main__":
    heads = [torch.randn(2, 4, 256, 64) for _ in range(3)]
    report = refcompiler.explain(lambda q, k, v: causal_attention(q, k, v, 0.125), options=OPTIONS)(*heads)
    torch.testing.assert_close(report.result, causal_attention(*heads, 0.125))
    print(f"{len(report.kernels)} kernel(s) write {sum(kernel.bytes_written for kernel in report.kernels):,} bytes")
