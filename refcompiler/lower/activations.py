"""Lowerings for activation functions and their gradients."""

from __future__ import annotations

import math

import torch

from refcompiler.ir.array import Array, Operand, as_array, erf, exp, expm1, log, log1p, tanh, where
from refcompiler.lower.builder import Builder
from refcompiler.lower.promotion import elementwise, promote
from refcompiler.lower.registry import Unsupported, aten, lowers
from refcompiler.lower.views import narrow

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@elementwise(aten.sigmoid)
def sigmoid(x: Array) -> Array:
    return 1 / (1 + exp(-x))


elementwise(aten.relu)(lambda x: x.max(0))
elementwise(aten.silu)(lambda x: x / (1 + exp(-x)))
elementwise(aten.mish)(lambda x: x * tanh(log1p(exp(x))))
elementwise(aten.hardsigmoid)(lambda x: (x + 3).max(0).min(6) / 6)
elementwise(aten.hardswish)(lambda x: x * (x + 3).max(0).min(6) / 6)
elementwise(aten.leaky_relu)(lambda x, slope=0.01: where(x > 0, x, x * slope))
elementwise(aten._prelu_kernel, operands=2)(lambda x, slope: where(x > 0, x, x * slope))
elementwise(aten.threshold)(lambda x, limit, value: where(x <= limit, value, x))
elementwise(aten.hardshrink, operands=2)(lambda x, gap=0.5: where(abs(x) <= gap, 0, x))
elementwise(aten.softshrink, operands=2)(lambda x, gap=0.5: where(x > gap, x - gap, where(-x > gap, x + gap, x * 0)))


@elementwise(aten.gelu)
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return x * 0.5 * (1 + tanh((x + x * x * x * _GELU_CUBIC) * _GELU_SCALE))
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


@elementwise(aten.elu)
def elu(x: Array, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Array:
    return where(x > 0, x, expm1(x * input_scale) * alpha) * scale


elementwise(aten.celu)(lambda x, alpha=1.0: where(x > 0, x, expm1(x / alpha) * alpha))


@elementwise(aten.softplus)
def softplus(x: Array, beta: Operand = 1, threshold: Operand = 20) -> Array:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


@elementwise(aten.logit)
def logit(x: Array, eps: Operand = None) -> Array:
    if eps is not None:
        low = as_array(eps, x.dtype)
        x = where(x < low, low, where(x > 1 - low, 1 - low, x))
    return log(x / (1 - x))


@lowers(aten.log_sigmoid_forward)
def log_sigmoid(b: Builder, x: Array) -> tuple[Array, Array]:
    decay = exp(-abs(x.widen()))
    return x.widen().min(0) - log1p(decay), decay


@lowers(aten.glu)
def glu(b: Builder, x: Array, dim: int = -1) -> Array:
    size = b.shape[dim]
    return narrow(x, dim, 0, size).widen() * sigmoid(narrow(x, dim, size, size).widen())


# Gradients. Each takes the incoming gradient, then the forward's input x or its output y.

elementwise(aten.threshold_backward, operands=2)(lambda g, x, limit: where(x <= limit, 0, g))
elementwise(aten.silu_backward, operands=2)(lambda g, x: g * sigmoid(x) * (1 + x * (1 - sigmoid(x))))
elementwise(aten.hardsigmoid_backward, operands=2)(lambda g, x: where((x > -3) & (x < 3), g / 6, 0))
elementwise(aten.hardswish_backward, operands=2)(lambda g, x: where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g)))
elementwise(aten.hardtanh_backward, operands=2)(lambda g, x, low, high: where((x <= low) | (x >= high), 0, g))
elementwise(aten.leaky_relu_backward, operands=2)(lambda g, x, slope, is_result: where(x > 0, g, g * slope))
elementwise(aten.hardshrink_backward, aten.softshrink_backward, operands=3)(
    lambda g, x, gap: where(abs(x) <= gap, 0, g)
)


@lowers(aten.native_dropout_backward)
def dropout_backward(b: Builder, g: Array, mask: Array, scale: Operand) -> Array:
    # Without a fused op, eager multiplies by a scaled mask of the gradient's dtype, as it does in the forward.
    exact = b.target.eager.fused_dropout or b.options.numerics == "fast"
    return promote(g, b.dtype) * promote(mask, b.dtype) * promote(scale, b.dtype, exact_scalar=exact)


@lowers(aten.tanh_backward)
def tanh_backward(b: Builder, g: Array, y: Array) -> Array:
    g, y = promote(g, b.dtype), promote(y, b.dtype)
    between = b.dtype if b.target.eager.narrow_gradients else g.dtype
    return g * (1 - (y * y).rounded(between)).rounded(between)


@lowers(aten.sigmoid_backward)
def sigmoid_backward(b: Builder, g: Array, y: Array) -> Array:
    g, y = promote(g, b.dtype), promote(y, b.dtype)
    # In fp16, the CPU's kernel rounds each step too.
    between = b.dtype if b.target.eager.narrow_gradients or b.dtype == torch.float16 else g.dtype
    return (g * (1 - y).rounded(between)).rounded(between) * y


@elementwise(aten.gelu_backward, operands=2)
def gelu_backward(g: Array, x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        t = tanh((x + x * x * x * _GELU_CUBIC) * _GELU_SCALE)
        slope = (1 + x * x * (3 * _GELU_CUBIC)) * _GELU_SCALE
        return g * ((1 + t) * 0.5 + x * 0.5 * (1 - t * t) * slope)
    density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return g * ((1 + erf(x * math.sqrt(0.5))) * 0.5 + x * density)


@elementwise(aten.mish_backward, operands=2)
def mish_backward(g: Array, x: Array) -> Array:
    t = tanh(log1p(exp(x)))
    return g * (t + x * sigmoid(x) * (1 - t * t))


@elementwise(aten.softplus_backward, operands=2)
def softplus_backward(g: Array, x: Array, beta: Operand, threshold: Operand) -> Array:
    return where(x * beta > threshold, g, g * sigmoid(x * beta))


@lowers(aten.elu_backward)
def elu_backward(
    b: Builder, g: Array, alpha: Operand, scale: Operand, input_scale: Operand, is_result: bool, x: Array
) -> Array:
    g, x = promote(g, b.dtype), promote(x, b.dtype)
    depth = as_array(alpha, x.dtype) * scale
    return where(x <= 0, g * input_scale * (x + depth if is_result else depth * exp(x * input_scale)), g * scale)


@lowers(aten.log_sigmoid_backward, empty=True)  # on a GPU, the forward's buffer is empty
def log_sigmoid_backward(b: Builder, g: Array, x: Array, _: Array) -> Array:
    return promote(g, b.dtype) * sigmoid(-promote(x, b.dtype))


@lowers(aten._prelu_kernel_backward)
def prelu_backward(b: Builder, g: Array, x: Array, slope: Array) -> tuple[Array, Array]:
    if not g.dtype == x.dtype == slope.dtype:
        raise Unsupported("its arguments have different dtypes")
    g, x = g.widen(), x.widen()
    return where(x > 0, g, g * slope.widen()), where(x > 0, 0, g * x)
