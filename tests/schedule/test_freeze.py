import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from refcompiler.ir.plan import Launch
from tests.harness import CPU

FREEZE = {"freeze": True}


def network():
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU())
    model[1].running_var.uniform_(0.5, 2)
    return model.eval()


def launches(report):
    return sum(isinstance(instruction, Launch) for instruction in report.graphs[0].plan.instructions)


@torch.no_grad()
def test_work_on_weights_leaves_the_call():
    model, x = network(), torch.randn(2, 64, 12, 12)
    assert launches(CPU.check(model, x, tolerance=1e-4, options=FREEZE)) < launches(CPU.check(model, x, tolerance=1e-4))


@torch.no_grad()
def test_changed_weights_and_other_models_are_noticed(target):
    first, x = network().to(target.tensors), torch.randn(1, 64, 4, 4, device=target.tensors)
    second = copy.deepcopy(first)
    second[0].weight.neg_()
    run = target.compile(lambda model, x: model(x), options=FREEZE)
    for _ in range(2):
        for model in (first, second):
            torch.testing.assert_close(run(model, x), model(x), rtol=1e-3, atol=1e-3)
        first.load_state_dict(network().state_dict())


@torch.no_grad()
def test_it_does_not_keep_a_model_alive():
    model = network()
    run = CPU.compile(lambda model, x: model(x), options=FREEZE)
    run(model, torch.randn(2, 64, 12, 12))
    other = network()
    run(other, torch.randn(2, 64, 12, 12))
    weight = weakref.ref(other[0].weight)
    del other
    gc.collect()
    assert weight() is None


def test_training_is_not_frozen():
    CPU.check(nn.Linear(8, 8), torch.randn(3, 8), options=FREEZE)


def fused_step(model):
    for p in model.parameters():
        p.grad = torch.ones_like(p)
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


def swap_in(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict(nn.Linear(256, 256).state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


UNCOUNTED_UPDATES = {
    "fused optimizer": fused_step,
    "through data": lambda model: model.weight.data[3, 5].add_(100),
    "data replaced": lambda model: setattr(model.weight, "data", torch.randn(256, 256)),
    "through NumPy": lambda model: model.weight.detach().numpy().fill(0.5),
    "swapped": swap_in,
}


@pytest.mark.parametrize("update", UNCOUNTED_UPDATES)
@torch.no_grad()
def test_an_update_that_bumps_no_version_is_noticed(update):
    model, x = nn.Linear(256, 256), torch.randn(128, 256)
    run = CPU.compile(model, options=FREEZE)
    for _ in range(3):
        torch.testing.assert_close(run(x), model(x), rtol=1e-3, atol=1e-3)
        UNCOUNTED_UPDATES[update](model)
