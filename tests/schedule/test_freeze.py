import copy
import gc
import weakref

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
