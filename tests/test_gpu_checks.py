"""The check of each workload that `make gpu` times can fail: a fault that is planted in any result is caught."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from benchmarks import reference_modes
from benchmarks.accuracy import ALL_NOISE, Reference
from benchmarks.contenders import Contender, Task
from benchmarks.gpu_products import GPU_PRODUCTS
from benchmarks.gpu_workloads import GPU_WORKLOADS
from benchmarks.measure import measure
from benchmarks.report import markdown
from benchmarks.results import Results, Row
from benchmarks.workload import Workload

WORKLOADS = GPU_WORKLOADS | GPU_PRODUCTS


def small(name):
    if "amp_train" in name:
        pytest.importorskip("transformers")
    return WORKLOADS[name](small=True)


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_fault_in_any_result_is_caught(name):
    workload = small(name)
    reference = Reference(workload)
    assert reference.check(workload.function).ok
    for result, right in reference.eager.items():
        # Some gradients are zero, but for rounding. Losing those is no fault, so they gain an error instead.
        is_zero = reference.noise[result] > ALL_NOISE or not right.any()
        wrong = right + 1 if is_zero else torch.zeros_like(right)
        faults = reference.judge(reference.eager | {result: wrong}).faults
        assert [fault for fault in faults if fault.startswith(f"{result} ")], result


def test_berts_step_is_marked_as_random_and_other_masks_are_caught():
    workload = small("bert_amp_train")

    def with_other_masks(*inputs):
        torch.rand(1)
        return workload.function(*inputs)

    assert workload.random and not Reference(workload).check(with_other_masks).ok


@pytest.mark.parametrize("marked", [True, False])
def test_a_reference_that_would_draw_other_masks_excuses_no_fault(marked):
    def step(x):
        if x.dtype == torch.float64:  # as on a GPU, where the dtype decides which draw goes to which element
            torch.rand(1)
        return F.scaled_dot_product_attention(F.dropout(x, 0.1), x, x, None, 0.1)

    reference = Reference(Workload(step, (torch.randn(2, 2, 16, 8).bfloat16(),), random=marked))
    assert reference.noise["output 0"] < 0.01
    assert not reference.check(lambda x: step(x) * 1.1).ok
    assert reference.check(step).ok == marked


def test_a_check_that_could_not_have_failed_says_so():
    x = torch.linspace(0, 1, 100)
    row = measure(Workload(lambda x: (x + 1e8) - 1e8, (x,)), [Contender("refcompiler", lambda _: torch.neg)], budget=0)
    results = Results()
    results.add(Task.GPU, "cancelling", Row(row))
    assert "cancelling, refcompiler: 1 results" in markdown(results).partition("### Not judged")[2]


@pytest.mark.parametrize(("device", "has_fp64"), [("cuda", True), ("xpu", True), ("xpu", False)])
def test_the_float64_reference_stays_on_a_gpu_that_has_float64(device, has_fp64, monkeypatch):
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: SimpleNamespace(has_fp64=has_fp64))
    workload = Workload(torch.neg, (SimpleNamespace(device=torch.device(device)),))
    assert workload.float64_device.type == (device if has_fp64 else "cpu")


def test_the_float64_workload_is_made_on_that_device():
    wide = Workload(torch.nn.Linear(2, 2, device="meta"), (torch.empty(2, device="meta"),)).in_float64()
    assert {(x.device.type, x.dtype) for x in (*wide.inputs, wide.function.weight)} == {("meta", torch.float64)}


def test_recomputed_attention_gives_the_same_reference(monkeypatch):
    workload, recomputed = small("llama_amp_train"), []
    kept, checkpoint = Reference(workload).exact, reference_modes.checkpoint
    monkeypatch.setattr(reference_modes, "MOST_SAVED_SCORES", 0)
    monkeypatch.setattr(reference_modes, "checkpoint", lambda *a, **k: recomputed.append(1) or checkpoint(*a, **k))
    torch.testing.assert_close(Reference(workload).exact, kept)
    assert len(recomputed) == 2
