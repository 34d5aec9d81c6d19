"""What the tests save. Other processes import this too."""

import enum

import torch
import torch.nn.functional as F
from torch import nn


def block(x, w, total):
    total.add_(x.detach().sum())
    y = F.layer_norm(F.gelu(x @ w), w.shape[1:]) * torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device)
    return y[1:].softmax(-1) / x.size(0), y.T


def inputs(rows=5, trains=False, device="cpu"):
    torch.manual_seed(rows)
    x, w, total = torch.randn(rows, 6), torch.randn(6, 4), torch.zeros(())
    return x.to(device).requires_grad_(trains), w.to(device).requires_grad_(trains), total.to(device)


def observe(fn, *args, **kwargs):
    x, w, total = given = inputs(*args, **kwargs)
    results = fn(*given)
    if x.requires_grad:
        (results[0].square().sum() + results[1].sin().sum()).backward()
    return results, total, x.grad, w.grad


def check(fn, *args, **kwargs):
    torch.testing.assert_close(observe(fn, *args, **kwargs), observe(block, *args, **kwargs), rtol=1e-4, atol=1e-5)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3))


class Order(enum.Enum):
    BEFORE, AFTER = range(2)


class Layer(nn.Module):
    def __init__(self, activation=F.relu, order=Order.AFTER):
        super().__init__()
        self.linear, self.activation, self.order = nn.Linear(4, 4), activation, order

    def forward(self, x):
        return self.activation(self.linear(x)) if self.order is Order.AFTER else self.linear(self.activation(x))


def int4_product(x, packed, scales):
    return torch._weight_int4pack_mm_for_cpu(x, packed, 32, scales)


def int4_operands():
    torch.manual_seed(0)
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (256, 256), dtype=torch.int32), 1)
    return torch.randn(2, 256), packed, torch.rand(8, 256, 2)


def check_int4(fn):
    torch.testing.assert_close(fn(*int4_operands()), int4_product(*int4_operands()), rtol=1e-4, atol=1e-3)


OFFSET = 5


def with_an_offset(x):
    return x + OFFSET
