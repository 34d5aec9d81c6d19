"""PyTorch's `benchmarks/dynamo` scripts need nothing of us but our name. They are not in its wheel, so this takes the
steps that they take, with the helpers that they use."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import collect_results, reduce_to_scalar_loss
from torch._dynamo.utils import same


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_our_name_is_among_the_choices_of_their_flag():
    assert "refcompiler" in torch._dynamo.list_backends(exclude_tags=None)


def test_their_accuracy_check_passes_on_a_whole_training_step(deterministic):
    def after_two_steps(wrap, model, x):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=True)

        def step(model, x):
            optimizer.zero_grad(True)
            loss = reduce_to_scalar_loss(model(x))
            loss.backward()
            optimizer.step()
            return collect_results(model, None, loss, [x])

        step = wrap(step)
        return [step(model, x), step(model, x)][-1]

    model, x = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GELU()), torch.randn(3, 2, 6, 6)
    exact = after_two_steps(lambda step: step, copy.deepcopy(model).double(), x.double())
    eager = after_two_steps(lambda step: step, copy.deepcopy(model), x)
    with torch.profiler.profile() as profile:
        ours = after_two_steps(torch._dynamo.optimize("refcompiler", nopython=False), model, x)
    assert same(eager, ours, exact, tol=1e-4)
    assert any("kernel0_bwd" in event.name for event in profile.events())


def test_no_variant_is_left_to_eager_mode_when_they_load_us():
    @torch._dynamo.optimize("refcompiler", nopython=True)
    def fn(x):
        return x.t()

    with torch._dynamo.config.patch(recompile_limit=1):
        for dtype in (torch.float32, torch.float64):
            assert fn(torch.ones(2, 3, dtype=dtype)).shape == (3, 2)
