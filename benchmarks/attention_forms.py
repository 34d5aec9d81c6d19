"""Variants of attention, each in every spelling."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.workload import Function

HEADS, WINDOW, DOCUMENTS, CAP = 8, 256, 6, 20.0
SPELLINGS = ("sdpa", "flex", "matmul", "einsum")
VARIANTS = ("full", "causal", "window", "documents", "alibi", "softcap")
Rule = Callable[..., Tensor]
Device = torch.device | str


def rules(variant: str, length: int, device: Device) -> tuple[Rule, Rule | None]:
    """What it does to a score, and which scores it keeps, in the form that flex attention takes."""
    slopes = 2.0 ** -torch.arange(1.0, HEADS + 1, device=device)
    ends = torch.randint(length, (DOCUMENTS - 1,), generator=torch.Generator().manual_seed(0))
    document = (torch.arange(length)[:, None] >= ends).sum(1).to(device)
    modifiers = {
        "alibi": lambda score, b, h, i, j: score + slopes[h] * (j - i),
        "softcap": lambda score, b, h, i, j: CAP * torch.tanh(score / CAP),
    }
    masks = {
        "full": None,
        "window": lambda b, h, i, j: (i >= j) & (i - j < WINDOW),
        "documents": lambda b, h, i, j: (i >= j) & (document[i] == document[j]),
    }
    return modifiers.get(variant, lambda score, *_: score), masks.get(variant, lambda b, h, i, j: i >= j)


def spelled(spelling: str, variant: str, length: int, device: Device = "cpu") -> Function:
    modify, keeps = rules(variant, length, device)

    def positions() -> list[Tensor | None]:
        head, position = torch.arange(HEADS, device=device), torch.arange(length, device=device)
        return [None, head[:, None, None], position[:, None], position]

    def weights(scores: Tensor, size: int) -> Tensor:
        scores = modify(scores / math.sqrt(size), *positions()).to(scores.dtype)
        return (scores.masked_fill(~keeps(*positions()), -math.inf) if keeps else scores).softmax(-1)

    if spelling == "matmul":
        return lambda q, k, v: weights(q @ k.mT, q.shape[-1]) @ v
    if spelling == "einsum":
        return lambda q, k, v: torch.einsum(
            "bhij,bhjd->bhid", weights(torch.einsum("bhid,bhjd->bhij", q, k), q.shape[-1]), v
        )
    if spelling == "flex":
        blocks = keeps and create_block_mask(keeps, None, None, length, length, device=device)
        return lambda q, k, v: flex_attention(q, k, v, modify, blocks)
    mask = None if keeps is None or variant == "causal" else keeps(*positions())
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask, is_causal=variant == "causal")
