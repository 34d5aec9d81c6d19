"""A long sum's error stays near eager's, however it is split, with the block sizes that a GPU would run."""

import math

import pytest
import torch

from refcompiler.backends.triton import emulate
from tests.harness import Target

GPU = Target("cuda", emulate=True)


@pytest.fixture(params=["enlarged", "as on a GPU"])
def blocks(request, monkeypatch):
    if request.param == "as on a GPU":
        monkeypatch.setattr(emulate, "_enlarged", lambda entry, sizes: dict(entry.configs[0]))


def unsplit(choice):
    return {"shares": 0, "split": 1}.get(choice.kind, choice.options[0])


def fewest_shares(choice):
    return min(filter(None, choice.options), default=0) if choice.kind == "shares" else choice.options[0]


def error(got, x):
    return ((got.double() - x.double().sum(0)) / x.double().sum(0)).abs().max()


@pytest.mark.parametrize("policy", [fewest_shares, unsplit])
@pytest.mark.parametrize("dynamic", [False, True])
def test_column_sums_of_one_value(blocks, policy, dynamic):
    x = torch.tensor([0.1, 1 / 3, 0.7, 1e-3] * 8).repeat(40_000, 1)
    got = GPU.compile(lambda x: x.sum(0), dynamic=dynamic, options={"schedule_policy": policy})(x)
    assert error(got, x) <= max(error(x.sum(0), x), 3e-7)


def test_a_mean_beside_its_variance(blocks):
    x = torch.tensor([0.1, 1 / 3, 0.7, 1e-3] * 8).repeat(20_000, 1)
    _, mean = GPU.compile(lambda x: torch.var_mean(x, 0), options={"schedule_policy": unsplit})(x)
    assert error(mean.double() * len(x), x) <= 3e-7


def test_what_is_not_finite_comes_through():
    x = torch.ones(5000, 32)
    x[7, 0], x[9, 1], x[11, 2], x[4000, 2], x[13, 3], x[:, 4] = math.inf, -math.inf, math.inf, -math.inf, math.nan, 3e38
    report = GPU.check(lambda x: x.sum(0), x, options={"schedule_policy": unsplit})
    assert report.result[:2].tolist() == [math.inf, -math.inf]
