"""Lowerings for loss functions and their gradients."""

from __future__ import annotations

import torch

from refcompiler.ir.array import (
    Array,
    Operand,
    as_array,
    checked,
    exp,
    index_array,
    log,
    log1p,
    position_dtype,
    replaced,
    where,
)
from refcompiler.ir.expr import Fault
from refcompiler.ir.index import Index
from refcompiler.ir.program import own_indices
from refcompiler.lower.builder import Builder, position
from refcompiler.lower.pointwise import sign
from refcompiler.lower.promotion import promote
from refcompiler.lower.registry import aten, lowers

NONE, MEAN, SUM = range(3)


def _total(b: Builder, x: Array) -> Array:
    return b.reduce("sum", x, range(x.rank)).reshape([])


def _reduced(b: Builder, losses: Array, reduction: int) -> Array:
    if reduction == NONE:
        return losses
    return _total(b, losses) / losses.numel if reduction == MEAN else _total(b, losses)


def _spread(b: Builder, g: Array, slopes: Array, reduction: int) -> Array:
    """The gradient of `_reduced`, given each loss's slope."""
    return slopes * promote(g, b.dtype) / (slopes.numel if reduction == MEAN else 1)


def _classes(b: Builder, x: Array, target: Array, weight: Array | None, ignore: Index) -> tuple[Index, Array, Array]:
    """Each sample's class, whether the sample counts, and its weight."""
    target = target.to(torch.int64) if x.rank > 1 else target.reshape([]).to(torch.int64)
    chosen, _ = position(b, target, x.shape[min(1, x.rank - 1)], ignored=target.eq(ignore))
    weights = as_array(1, x.widen().dtype) if weight is None else weight.reindex(target.shape, [chosen]).widen()
    return chosen, target.ne(ignore), weights


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(b: Builder, x: Array, target: Array, weight: Array | None, reduction: int, ignore: Index) -> list[Array]:
    chosen, counts, weights = _classes(b, x, target, weight, ignore)
    own = own_indices(counts.shape)
    losses = where(counts, -x.reindex(counts.shape, [*own[:1], chosen, *own[1:]]).widen() * weights, 0)
    if reduction == NONE and x.rank > 1:
        return [losses, as_array(0, x.dtype)]
    total, mass = _total(b, losses), _total(b, where(counts, weights, 0))
    return [total / mass if reduction == MEAN else total, mass]


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    b: Builder, g: Array, x: Array, target: Array, weight: Array | None, reduction: int, ignore: Index, mass: Array
) -> Array:
    chosen, counts, weights = _classes(b, x, target, weight, ignore)
    dim = min(1, x.rank - 1)
    others, dtype = [d for d in range(x.rank) if d != dim], position_dtype(x.shape[dim])
    slope = -weights * (g.widen() / mass.widen() if reduction == MEAN else g.widen())
    slope = b.store(where(counts, slope.reshape([]) if x.rank == 1 else slope, 0)).placed(others, x.rank)
    chosen = b.store(index_array(counts.shape, chosen).to(dtype)).placed(others, x.rank)
    classes = index_array(replaced([1] * x.rank, dim, x.shape[dim]), own_indices(x.shape)[dim], dtype)
    return where(classes.eq(chosen), slope, 0)


def _error(b: Builder, x: Array, target: Array) -> Array:
    return promote(x, b.dtype) - promote(target, b.dtype)


@lowers(aten.mse_loss)
def mse_loss(b: Builder, x: Array, target: Array, reduction: int = MEAN) -> Array:
    error = _error(b, x, target).rounded(b.dtype)
    return _reduced(b, (error * error).rounded(b.dtype), reduction)


@lowers(aten.mse_loss_backward)
def mse_loss_backward(b: Builder, g: Array, x: Array, target: Array, reduction: int) -> Array:
    scale = promote(2, b.dtype) / (x.numel if reduction == MEAN else 1)
    return (_error(b, x, target).rounded(b.dtype) * scale.rounded(b.dtype)).rounded(b.dtype) * promote(g, b.dtype)


@lowers(aten.smooth_l1_loss)
def smooth_l1_loss(b: Builder, x: Array, target: Array, reduction: int = MEAN, beta: Operand = 1.0) -> Array:
    size = abs(_error(b, x, target))
    return _reduced(b, where(size < beta, size * size * 0.5 / beta, size - as_array(beta, size.dtype) * 0.5), reduction)


@lowers(aten.smooth_l1_loss_backward)
def smooth_l1_loss_backward(b: Builder, g: Array, x: Array, target: Array, reduction: int, beta: Operand) -> Array:
    error = _error(b, x, target)
    return _spread(b, g, where(abs(error) >= beta, sign(error), error / beta), reduction)


@lowers(aten.huber_loss)
def huber_loss(b: Builder, x: Array, target: Array, reduction: int = MEAN, delta: Operand = 1.0) -> Array:
    size = abs(_error(b, x, target))
    return _reduced(
        b, where(size < delta, size * size * 0.5, (size - as_array(delta, size.dtype) * 0.5) * delta), reduction
    )


@lowers(aten.huber_loss_backward)
def huber_loss_backward(b: Builder, g: Array, x: Array, target: Array, reduction: int, delta: Operand) -> Array:
    error = _error(b, x, target)
    return _spread(b, g, error.min(delta).max(-as_array(delta, error.dtype)), reduction)


@lowers(aten.soft_margin_loss)
def soft_margin_loss(b: Builder, x: Array, target: Array, reduction: int = MEAN) -> Array:
    return _reduced(b, log1p(exp(-promote(x, b.dtype) * promote(target, b.dtype))), reduction)


@lowers(aten.soft_margin_loss_backward)
def soft_margin_loss_backward(b: Builder, g: Array, x: Array, target: Array, reduction: int) -> Array:
    target = promote(target, b.dtype)
    decay = exp(-target * promote(x, b.dtype))
    return _spread(b, g, -target * decay / (1 + decay), reduction)


def _weighted(b: Builder, losses: Array, weight: Array | None) -> Array:
    return losses if weight is None else losses * promote(weight, b.dtype)


@lowers(aten.binary_cross_entropy_with_logits)
def bce_with_logits(
    b: Builder,
    x: Array,
    target: Array,
    weight: Array | None = None,
    positive: Array | None = None,
    reduction: int = MEAN,
) -> Array:
    x, target = promote(x, b.dtype), promote(target, b.dtype)
    log_sigmoid = x.min(0) - log1p(exp(-abs(x)))
    if positive is not None:
        log_sigmoid = log_sigmoid * ((promote(positive, b.dtype) - 1) * target + 1)
    return _reduced(b, _weighted(b, (1 - target) * x - log_sigmoid, weight), reduction)


@lowers(aten.binary_cross_entropy)
def bce(b: Builder, x: Array, target: Array, weight: Array | None = None, reduction: int = MEAN) -> Array:
    x, target = promote(x, b.dtype), promote(target, b.dtype)
    x = checked((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), x, 0, Fault.DOMAIN)
    losses = (target - 1) * log1p(-x).max(-100) - target * log(x).max(-100)
    return _reduced(b, _weighted(b, losses, weight), reduction)


@lowers(aten.binary_cross_entropy_backward)
def bce_backward(
    b: Builder, g: Array, x: Array, target: Array, weight: Array | None = None, reduction: int = MEAN
) -> Array:
    x = promote(x, b.dtype)
    return _spread(b, g, _weighted(b, (x - promote(target, b.dtype)) / ((1 - x) * x).max(1e-12), weight), reduction)
