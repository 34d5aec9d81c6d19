"""The memory that a report works out from its plans is what the allocator sees."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refcompiler
from refcompiler.workbench.explain.memory import as_it_runs
from refcompiler.workbench.measure import peak_bytes

MB = 1 << 20


def test_a_fused_chain_holds_only_its_result():
    report = refcompiler.explain(lambda x: (x.sin() * 2).softmax(-1))(torch.randn(512, 512))
    assert (report.peak_bytes, report.saved_bytes) == (MB, 0)
    assert "holds 1.05 MB at its peak" in str(report)


@pytest.mark.parametrize("device", ["cpu", "cuda", "xpu"])
def test_what_is_saved_is_counted_once_and_without_the_inputs(device):
    x, first, second = torch.randn(512, 512), *(torch.randn(512, 512, requires_grad=True) for _ in range(2))
    report = refcompiler.explain(lambda x: ((x @ first).relu() @ second).sum(), device=device)(x)
    assert report.saved_bytes == MB
    assert 3 * MB <= report.peak_bytes < 6 * MB


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_peak_of_a_training_step_is_the_allocators(breaks, dynamic):
    first = nn.Sequential(nn.Linear(96, 1500), nn.GELU(), nn.LayerNorm(1500))
    second = nn.Sequential(nn.Linear(1500, 700), nn.Tanh(), nn.Linear(700, 3000))
    model, x, labels = nn.Sequential(first, second), torch.randn(900, 96), torch.arange(900)

    def loss(x):
        hidden = first(x)
        if breaks:
            torch._dynamo.graph_break()
        return F.cross_entropy(second(hidden), labels)

    def step():
        compiled(x).backward()
        model.zero_grad()

    report, compiled = refcompiler.explain(loss, dynamic=dynamic)(x), refcompiler.compile(loss, dynamic=dynamic)
    step()
    workspace = max(as_it_runs(graph)[1] for graph in report.graphs)
    seen = peak_bytes(step, torch.device("cpu")) + workspace
    assert report.peak_bytes == pytest.approx(seen, rel=0.2 if breaks else 0.02)
