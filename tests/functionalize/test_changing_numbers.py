"""A Python number that changes at every call becomes an input of the graph."""

import copy

import pytest
import torch
from torch import nn, optim

from tests.harness import CPU, IS_TORCH_2_11, Counted, leaf, traced

OPTIMIZERS = {
    "sgd": lambda weights: traced(optim.SGD)(weights, 0.1, weight_decay=0.1),
    "sgd over lists": lambda weights: traced(optim.SGD)(weights, 0.1, foreach=True),
    "rmsprop": lambda weights: traced(optim.RMSprop)(weights, 0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_learning_rate_under_a_schedule(name):
    def train(weight, wrap):
        optimizer = OPTIMIZERS[name]([weight])
        schedule, step = optim.lr_scheduler.ExponentialLR(optimizer, 0.9), wrap(lambda: optimizer.step())
        for _ in range(5):
            weight.grad = weight.detach().sin()
            step()
            schedule.step()
        return weight

    def counted(step):
        steps.append(Counted(CPU, step))
        return steps[0].compiled

    weight, steps = nn.Parameter(torch.randn(4)), []
    torch.testing.assert_close(train(copy.deepcopy(weight), counted), train(weight, lambda step: step))
    assert len(steps[0].graphs) == (5 if IS_TORCH_2_11 else 2)  # that release fixes the rate at each value


USES = {
    "alpha": lambda x, number: x.sub(x.T, alpha=number),
    "operand beside alpha": lambda x, number: torch.add(x, number, alpha=2),
    "subtrahend": lambda x, number: number - x,
    "value": lambda x, number: x.addcmul(x, x.T, value=number),
    "value of a quotient": lambda x, number: x.detach().addcdiv(x.detach(), x.detach().exp(), value=number),
    "weight": lambda x, number: x.detach().lerp(x.detach().T, number),
}


@pytest.mark.parametrize("name", USES)
def test_a_float_that_is_no_plain_operand(name):
    compiled, x = Counted(CPU, USES[name]), leaf(3, 3)
    for number in (0.3, 0.4, 0.9, 1.7):
        compiled.check(x, number)
    if not IS_TORCH_2_11:  # that release keeps some of these constant
        assert sum(role != "backward" for role in compiled.graphs) == 2


def test_in_bfloat16_alpha_is_rounded_as_in_eager():
    compiled, x = Counted(CPU, USES["alpha"]), torch.randn(3, 3).bfloat16()
    for number in (0.3, 0.4, 0.9, 1.7):
        compiled.check(x, number)


def test_a_modules_count_of_steps():
    class Warming(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = 0

        def forward(self, x):
            self.steps += 1
            return x * self.steps

    compiled = Counted(CPU, Warming())
    assert [compiled.compiled(torch.ones(())).item() for _ in range(10)] == list(range(1, 11))
    assert len(compiled.graphs) == 6
