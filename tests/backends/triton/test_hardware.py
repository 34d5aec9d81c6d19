"""The hand-built kernels on real GPUs. Each test skips, and says why, where its device is missing."""

import pytest
import torch

from refcompiler.backends import cuda, xpu
from refcompiler.backends.device import BuildOptions
from refcompiler.ir.expr import Fault
from tests.backends.triton.kernels import CASES


@pytest.fixture(params=[cuda, xpu], ids=["cuda", "xpu"])
def device(request):
    device = request.param.device()
    if reason := device.unavailable():
        pytest.skip(f"needs {device.name} hardware: {reason}")
    return device


def prepared(device, case, **options):
    (launch,) = device.build([device.emit("kernel", case.kernel)], BuildOptions(None, **options))
    return launch, [arg.to(device.name) if isinstance(arg, torch.Tensor) else arg for arg in case.args]


def test_every_case(device):
    failed = []
    for name, make in CASES.items():
        case = make()
        if all(buffer.dtype in device.capabilities.dtypes for buffer in case.kernel.buffers):
            launch, args = prepared(device, case)
            launch(*args)
            try:
                case.check(args)
            except AssertionError as error:
                failed.append(f"{name}: {error}")
    assert failed == []
    assert device.pending_faults(None) == 0


def test_misaligned_input(device):
    case = CASES["multiply_add-float32"]()
    launch, (a, b, out) = prepared(device, case)
    launch(torch.cat([a[:1], a])[1:], b, out)
    case.check([a, b, out])


def test_autotuning_updates_in_place_once(device):
    case = CASES["swap_in_place"]()
    launch, args = prepared(device, case, autotune=True)
    launch(*args)
    case.check(args)


def test_index_fault_leaves_the_device_usable(device):
    case = CASES["embedding"]()
    launch, (weight, tokens, out) = prepared(device, case)
    at_launch = launch(weight, tokens + 1000, out)
    device.synchronize(None)
    assert at_launch | device.pending_faults(None) == Fault.INDEX
    assert launch(weight, tokens, out) == 0
    case.check([weight, tokens, out])
