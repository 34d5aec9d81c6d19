"""Float32 products follow `torch.set_float32_matmul_precision`, and AMD's GPUs get source of their own."""

from types import SimpleNamespace

import pytest
import torch

import refcompiler
from refcompiler.backends import cuda
from tests.backends.triton.kernels import CASES
from tests.harness import Target, leaf
from tools import build_cuda, workloads


@pytest.fixture(autouse=True)
def usual_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


def attention(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def operands():
    torch.manual_seed(0)
    return [leaf(2, 128, 32) for _ in range(3)]


def errors(fn, between=lambda: None):
    """Of the result and of a gradient."""
    inputs, wide = operands(), [x.detach().double().requires_grad_() for x in operands()]
    got, want = fn(*inputs), attention(*wide)
    between()
    gradients = torch.autograd.grad(got.square().sum(), inputs[0]), torch.autograd.grad(want.square().sum(), wide[0])
    return [((a - b).norm() / b.norm()).item() for a, b in [(got, want), *zip(*gradients, strict=True)]]


@pytest.mark.parametrize("gpu", ["cuda", "xpu"])
def test_each_setting_has_its_own_kernels_in_the_cache(gpu):
    for precision in "highest", "high", "highest", "medium":
        torch.compiler.reset()
        torch.set_float32_matmul_precision(precision)
        found = errors(Target(gpu, True).compile(attention))
        assert max(found) < 1e-5 if precision == "highest" else 1e-4 < found[0] < 1e-2, (precision, found)


def test_a_backward_goes_by_the_setting_that_its_forward_is_guarded_on():
    fn = Target("cuda", True).compile(attention)
    errors(fn, between=lambda: torch.set_float32_matmul_precision("high"))
    assert errors(fn)[0] > 1e-4
    torch.set_float32_matmul_precision("highest")
    assert max(errors(fn)) < 1e-5


def test_cudas_own_flag_leaves_xpu_exact():
    torch.backends.cuda.matmul.allow_tf32 = True
    assert errors(Target("cuda", True).compile(attention))[0] > 1e-4
    assert max(errors(Target("xpu", True).compile(attention))) < 1e-5


@pytest.mark.parametrize(("name", "width", "has_tf32"), [("gfx942:sramecc+", 64, True), ("gfx1100", 32, False)])
def test_a_rocm_build_is_cuda_with_its_gpus_description(monkeypatch, name, width, has_tf32):
    properties = SimpleNamespace(multi_processor_count=96, warp_size=width, gcnArchName=name)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    for function, answer in {"is_available": True, "device_count": 1, "get_device_properties": properties}.items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
    device = cuda.device()
    assert (device.name, device.unavailable(), device.target.warp_size) == ("cuda", None, width)
    torch.set_float32_matmul_precision("high")
    assert device.allows_tf32() == has_tf32


@pytest.mark.parametrize("name", ["every_op-float32", "softmax-3-17001", "embedding", "scatter-sum-bfloat16"])
def test_kernels_build_for_gfx942(name):
    text = workloads.AsOnGpu(cuda.ROCM).emit("kernel", CASES[name]().kernel).text
    assert build_cuda.check_for_amd(text)[1] == []


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_float32_attention_is_right_and_builds_for_gfx942(precision):
    torch.set_float32_matmul_precision(precision)
    refcompiler.register_device(device := workloads.AsOnGpu(cuda.ROCM))
    inputs = [x.detach() for x in operands()]
    (kernel,) = (
        Target(device.name, True).check(attention, *inputs, tolerance=2e-5 if precision == "highest" else 0.1).kernels
    )
    assert build_cuda.check_for_amd(kernel.source)[1] == []
