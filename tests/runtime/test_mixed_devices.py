"""Programs with tensors on both the CPU and a GPU: on fake GPUs, run in the interpreter, and on real ones."""

import pytest
import torch

from tests import fake_gpu
from tests.fake_gpu.cases import MIXED
from tests.harness import Target

pytestmark = pytest.mark.parametrize("gpu", fake_gpu.GPUS)


def test_host_scalars_are_kernel_arguments(gpu):
    found = fake_gpu.outcome(gpu, "host_scalars")
    assert (found["kernels"], found["library_calls"]) == (["cpu", "gpu"], [])
    assert found["regions"] == 1
    assert found["replays"] >= 3  # five calls, with one warm-up for each of two values


def test_each_side_of_a_copy_gets_its_own_kernels(gpu):
    found = fake_gpu.outcome(gpu, "round_trip")
    assert found["kernels"] == ["gpu", "cpu", "gpu"]
    assert found["library_calls"] == ["it copies between devices"] * 2
    assert found["outside"] == ["it moves data between devices", "it runs on cpu", "it moves data between devices"]
    assert (found["regions"], found["replays"]) == (2, 8)


def test_a_counter_on_the_host_does_not_split_a_device_graph(gpu):
    found = fake_gpu.outcome(gpu, "step_counter")
    assert set(found["kernels"]) == {"cpu", "gpu"}
    assert found["regions"] == 1
    assert found["replays"] >= 3


@pytest.mark.parametrize("case", ["into_a_host_buffer", "host_indices"])
def test_transfers_run_at_every_call(gpu, case):
    found = fake_gpu.outcome(gpu, case)
    assert "it moves data between devices" in found["outside"]
    assert found["replays"] >= 4


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("case", MIXED)
def test_on_hardware(gpu, case, mode):
    if not getattr(torch, gpu).is_available():
        pytest.skip(f"needs a {gpu} device")
    fn, make_inputs, on_gpu = MIXED[case]
    compiled = Target(gpu).compile(fn, mode=mode)
    for _ in range(5):
        ours = [x.to(gpu) if flag else x for x, flag in zip(make_inputs(), on_gpu, strict=True)]
        theirs = [x.clone() for x in ours]
        torch.testing.assert_close((compiled(*ours), ours), (fn(*theirs), theirs))
