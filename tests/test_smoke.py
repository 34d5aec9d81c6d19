"""The first things to try on a GPU: a launch, a bad index, a graph's replay, and a small training step.

`make gpu` starts with these, so they build few kernels and import no model library.
"""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.accuracy import Reference
from benchmarks.workload import Workload
from refcompiler.ir.errors import IndexFault
from refcompiler.options import parse
from refcompiler.runtime.graphs.tree import tree_of


class Classifier(nn.Module):
    """One of each kind of layer that the timed steps have."""

    def __init__(self, width=32):
        super().__init__()
        self.patches, self.batch_norm = nn.Conv2d(3, width, 4, stride=4, bias=False), nn.BatchNorm2d(width)
        self.positions, self.norm = nn.Embedding(16, width), nn.LayerNorm(width)
        self.qkv, self.head = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, 10)

    def forward(self, images, places, labels):
        x = self.batch_norm(self.patches(images)).flatten(2).mT + self.positions(places)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return F.cross_entropy(self.head(F.gelu(x).mean(1)), labels)


def test_kernels_launch_and_a_bad_index_is_raised(one_target):
    x, rows = torch.randn(37, 129), torch.tensor([3, 0, 36])
    one_target.check(lambda x, rows: (x[rows] * 2 + 1).softmax(-1), x, rows)
    run = one_target.compile(lambda x, rows: x[rows] + 1)
    with pytest.raises(IndexFault):
        for chosen in (rows + 1, rows):  # a GPU may report it only at the next launch
            run(one_target.copy(x), one_target.copy(chosen)).cpu()


def test_a_graph_replays_with_new_values(one_target):
    if one_target.name == "cpu":
        pytest.skip("the CPU has no graphs")
    run = one_target.compile(lambda x, w: (x @ w).tanh() + x, mode="reduce-overhead")
    w = one_target.copy(torch.randn(64, 64) / 8)
    tree = tree_of(parse(one_target.name, one_target.emulate).target(w.device), w.device.index)
    tree.counts.clear()
    for _ in range(5):
        x = torch.randn_like(w)
        torch.testing.assert_close(run(x, w), (x @ w).tanh() + x)
    assert tree.counts["replays"] == 4


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_training_step_matches_eager(one_target, mode, caplog):
    inputs = torch.randn(4, 3, 16, 16), torch.arange(16), torch.tensor([1, 7, 0, 4])
    model = Classifier().to(one_target.tensors)
    reference = Reference(Workload(model, tuple(map(one_target.copy, inputs)), one_target.copy(torch.ones(()))))
    compiled = one_target.compile(model, mode=mode, fullgraph=True)
    with caplog.at_level(logging.WARNING, "refcompiler"):
        for _ in range(3):  # with graphs: an ordinary run, a capture and a replay
            verdict = reference.check(compiled)
            assert verdict.ok and not verdict.unjudged, verdict
    assert "without a device graph" not in caplog.text
