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


class Scale(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.register_buffer("table", table)

    def forward(self, x):
        return x * self.table.exp().sum()


def numpys(_):
    array = torch.rand(4096).numpy().copy()
    return torch.from_numpy(array), array


def lent_to_numpy(_):
    table = torch.rand(4096)
    return table, table.numpy()


def mapped(folder):
    path = str(folder / "table")
    return [torch.from_file(path, shared=True, size=4096) for _ in range(2)]


@pytest.mark.parametrize("compiled_for_it", [True, False])
@pytest.mark.parametrize("make", [numpys, lent_to_numpy, mapped])
def test_a_write_that_pytorch_never_sees_is_noticed(make, compiled_for_it, tmp_path):
    (table, other_way_in), x = make(tmp_path), torch.ones(3)
    model, run = Scale(table), CPU.compile(lambda model, x: model(x), options=FREEZE)
    if not compiled_for_it:
        run(Scale(torch.ones(4096)), x)
    for place in range(1, 4):
        torch.testing.assert_close(run(model, x), model(x), rtol=1e-4, atol=0)
        other_way_in[place] = 9


def grow(table):
    table.resize_(64).fill_(2).resize_(8)


def offload_and_restore(table):
    table.untyped_storage().resize_(0)
    table.untyped_storage().resize_(32)
    table.data.fill_(2)


@pytest.mark.parametrize("resize", [grow, offload_and_restore])
def test_a_frozen_weight_can_be_resized(resize):
    model, x = Scale(torch.ones(8)), torch.ones(3)
    run = CPU.compile(model, options=FREEZE)
    run(x)
    resize(model.table)
    torch.testing.assert_close(run(x), model(x))


def test_an_unchanged_weight_is_folded_once():
    run, x = CPU.compile(Scale(torch.ones(4096)), options=FREEZE), torch.ones(3)
    run(x)
    with torch.profiler.profile() as profile:
        for _ in range(4):
            run(x)
    assert sorted(event.count for event in profile.key_averages() if event.key.startswith("kernel")) == [1, 4]
