"""Memory-bound programs as users write them, each with the inputs that it is timed on.

`PROGRAMS[name](device)` builds a workload, and `PROGRAMS[name](device, small=True)` the same program on inputs small
enough for a test. Odd sizes are deliberate: they leave a tail after the last full vector.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workload import Workload

ACCELERATOR_SCALE = 8  # at the CPU's sizes, a GPU would hold a program's data in its cache and wait for the host


class Maker:
    """Draws a program's inputs: the same values on every device, without touching the global generator."""

    def __init__(self, device: torch.device | str, small: bool, dtype: torch.dtype, backward: bool) -> None:
        self.device, self.small, self.dtype, self.backward = device, small, dtype, backward
        self.generator = torch.Generator().manual_seed(0)

    def sizes(self, *full: int, small: tuple[int, ...], large: tuple[int, ...] = ()) -> tuple[int, ...]:
        if self.small or torch.device(self.device).type == "cpu":
            return small if self.small else full
        return large or (ACCELERATOR_SCALE * full[0], *full[1:])

    def sizes_anywhere(self, *full: int, small: tuple[int, ...]) -> tuple[int, ...]:
        """For a program whose full sizes are a GPU's already, and so are not scaled for one."""
        return small if self.small else full

    def constant(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * scale).to(self.device, self.dtype)

    def variable(self, *shape: int, scale: float = 1.0) -> Tensor:
        """An input whose gradient the backward pass computes, if there is one."""
        return self.constant(*shape, scale=scale).requires_grad_(self.backward)

    def integers(self, *shape: int, below: int) -> Tensor:
        integers = torch.randint(below, shape, generator=self.generator).to(self.device)
        integers.below = below  # for the traffic suite, whose tensors are fake and hold no numbers
        return integers

    def cotangent(self, *shape: int) -> Tensor | None:
        return self.constant(*shape) if self.backward else None


@dataclass(frozen=True)
class Program:
    build: Callable[[Maker], Workload]
    dtype: torch.dtype = torch.float32
    backward: bool = False

    def __call__(self, device: torch.device | str = "cpu", small: bool = False) -> Workload:
        return self.build(Maker(device, small, self.dtype, self.backward))


def bias_gelu(make: Maker) -> Workload:
    def program(x: Tensor, bias: Tensor) -> Tensor:
        return F.gelu(x + bias)

    rows, width = make.sizes(1024, 3072, small=(6, 48))
    return Workload(program, (make.variable(rows, width), make.variable(width)), make.cotangent(rows, width))


def tanh_gelu(make: Maker) -> Workload:
    def program(x: Tensor) -> Tensor:
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * x**3)))

    shape = make.sizes(1001, 3001, small=(5, 37))
    return Workload(program, (make.variable(*shape),), make.cotangent(*shape))


def swiglu(make: Maker) -> Workload:
    def program(x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up

    rows, width = make.sizes(1024, 2730, small=(6, 42))
    return Workload(program, (make.variable(rows, 2 * width),), make.cotangent(rows, width))


def residual_layer_norm(make: Maker) -> Workload:
    def program(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x + residual, weight.shape, weight, bias)

    shape = make.sizes(8, 512, 768, small=(2, 5, 48))
    inputs = make.variable(*shape), make.variable(*shape), make.variable(shape[-1]), make.variable(shape[-1])
    return Workload(program, inputs, make.cotangent(*shape))


def rms_norm(make: Maker) -> Workload:
    def program(x: Tensor, weight: Tensor) -> Tensor:
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    shape = make.sizes(4, 512, 2048, small=(2, 5, 64))
    return Workload(program, (make.variable(*shape), make.variable(shape[-1])), make.cotangent(*shape))


def group_norm_silu(make: Maker) -> Workload:
    def program(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.silu(F.group_norm(x, 8, weight, bias))

    shape = make.sizes(8, 128, 57, 57, small=(2, 16, 5, 5))
    inputs = make.variable(*shape), make.variable(shape[1]), make.variable(shape[1])
    return Workload(program, inputs, make.cotangent(*shape))


def softmax(make: Maker) -> Workload:
    def program(x: Tensor) -> Tensor:
        return x.softmax(-1)

    shape = make.sizes(4096, 1000, small=(7, 37))
    return Workload(program, (make.variable(*shape),), make.cotangent(*shape))


def causal_softmax(make: Maker) -> Workload:
    def program(scores: Tensor, future: Tensor) -> Tensor:
        return (scores * 0.125).masked_fill(future, -math.inf).softmax(-1)

    batch, heads, length = make.sizes(4, 12, 257, small=(2, 2, 19))
    shape = batch, heads, length, length
    future = torch.ones(length, length, dtype=torch.bool).triu(1).to(make.device)
    return Workload(program, (make.variable(*shape, scale=8.0), future), make.cotangent(*shape))


def cross_entropy(make: Maker) -> Workload:
    def program(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels)

    tokens, vocabulary = make.sizes(128, 50257, small=(6, 101))
    inputs = make.variable(tokens, vocabulary, scale=3.0), make.integers(tokens, below=vocabulary)
    return Workload(program, inputs, make.cotangent())


def rotary_embedding(make: Maker) -> Workload:
    def program(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        def rotate(x: Tensor) -> Tensor:
            x = x.transpose(1, 2)
            first, second = x.chunk(2, dim=-1)
            return x * cos + torch.cat((-second, first), dim=-1) * sin

        return rotate(query), rotate(key)

    shape = _, length, _, width = make.sizes(4, 512, 16, 64, small=(2, 5, 3, 16))
    angles = make.constant(length, width)
    return Workload(program, (make.constant(*shape), make.constant(*shape), angles.cos(), angles.sin()))


def adamw_step(make: Maker) -> Workload:
    def program(weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step: Tensor) -> tuple[()]:
        rate, beta1, beta2, decay = 1e-3, 0.9, 0.999, 0.01
        step.add_(1)
        weight.mul_(1 - rate * decay)
        mean.lerp_(gradient, 1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        denominator = (square / (1 - beta2**step)).sqrt() + 1e-8
        weight.sub_(rate / (1 - beta1**step) * mean / denominator)
        return ()

    shape = make.sizes(2003, 1001, small=(13, 21))
    weight, gradient, mean = (make.constant(*shape, scale=0.02) for _ in range(3))
    square = make.constant(*shape, scale=0.02).square() + 1e-4
    return Workload(program, (weight, gradient, mean, square, torch.tensor(100.0).to(make.device)))


def cosine_similarity(make: Maker) -> Workload:
    def program(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(-1) / (a.norm(dim=-1) * b.norm(dim=-1)).clamp_min(1e-8)

    shape = make.sizes(10007, 300, small=(9, 35))
    return Workload(program, (make.constant(*shape), make.constant(*shape)))


def standardize_columns(make: Maker) -> Workload:
    def program(x: Tensor) -> Tensor:
        return (x - x.mean(0)) / (x.std(0) + 1e-6)

    return Workload(program, (make.constant(*make.sizes(4099, 1003, small=(23, 19))),))


def huber_loss(make: Maker) -> Workload:
    def program(prediction: Tensor, target: Tensor) -> Tensor:
        error = (prediction - target).abs()
        return torch.where(error < 1.0, 0.5 * error * error, error - 0.5).mean()

    shape = make.sizes(4_000_037, small=(211,))
    return Workload(program, (make.constant(*shape), make.constant(*shape)))


def symmetrize(make: Maker) -> Workload:
    def program(x: Tensor) -> Tensor:
        return 0.5 * (x + x.T)

    return Workload(program, (make.constant(*make.sizes(2001, 2001, small=(37, 37), large=(5659, 5659))),))


def heat_stencil(make: Maker) -> Workload:
    def program(u: Tensor) -> Tensor:
        padded = F.pad(u, (1, 1, 1, 1))
        neighbours = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
        return u + 0.1 * (neighbours - 4.0 * u)

    return Workload(program, (make.constant(*make.sizes(2001, 2003, small=(11, 37))),))


def tiny_lstm_gates(make: Maker) -> Workload:
    """So small that it times the cost of a call, not of the arithmetic."""

    def program(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        write, forget, candidate, read = gates.chunk(4, dim=-1)
        cell = forget.sigmoid() * cell + write.sigmoid() * candidate.tanh()
        return read.sigmoid() * cell.tanh(), cell

    return Workload(program, (make.constant(2, 80), make.constant(2, 20)))


def tiny_network(make: Maker) -> Workload:
    """Three layers and a loss, whose training step is nearly all the cost of its calls."""

    def program(x: Tensor, target: Tensor, *weights: Tensor) -> Tensor:
        hidden = F.linear(F.linear(x, *weights[:2]).relu(), *weights[2:4]).relu()
        return F.cross_entropy(F.linear(hidden, *weights[4:]), target)

    shapes = (64, 32), (64,), (64, 64), (64,), (10, 64), (10,)
    inputs = make.constant(32, 32), make.integers(32, below=10), *(make.variable(*x, scale=0.2) for x in shapes)
    return Workload(program, inputs, make.cotangent())


# A name that ends in "_train" is a forward and a backward pass.
PROGRAMS: dict[str, Program] = {
    "bias_gelu": Program(bias_gelu),
    "tanh_gelu_train": Program(tanh_gelu, backward=True),
    "swiglu_bf16": Program(swiglu, torch.bfloat16),
    "swiglu_bf16_train": Program(swiglu, torch.bfloat16, backward=True),
    "residual_layer_norm": Program(residual_layer_norm),
    "residual_layer_norm_train": Program(residual_layer_norm, backward=True),
    "rms_norm_bf16": Program(rms_norm, torch.bfloat16),
    "rms_norm_bf16_train": Program(rms_norm, torch.bfloat16, backward=True),
    "group_norm_silu": Program(group_norm_silu),
    "softmax": Program(softmax),
    "causal_softmax_train": Program(causal_softmax, backward=True),
    "cross_entropy_train": Program(cross_entropy, backward=True),
    "rotary_embedding_bf16": Program(rotary_embedding, torch.bfloat16),
    "adamw_step": Program(adamw_step),
    "cosine_similarity": Program(cosine_similarity),
    "standardize_columns": Program(standardize_columns),
    "huber_loss": Program(huber_loss),
    "symmetrize": Program(symmetrize),
    "heat_stencil": Program(heat_stencil),
    "tiny_lstm_gates": Program(tiny_lstm_gates),
    "tiny_network_train": Program(tiny_network, backward=True),
}
