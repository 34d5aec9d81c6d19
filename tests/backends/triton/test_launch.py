"""The real build and launch code of both devices, against a machine that records what it is asked."""

import ctypes
import os
import threading
from unittest import mock

import pytest
import torch
import triton.language as tl
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import refcompiler
from refcompiler.backends import cuda, registry, xpu
from refcompiler.backends.device import BuildOptions, KernelSource
from refcompiler.backends.triton import compat
from refcompiler.backends.triton.spec import LaunchSpec
from refcompiler.ir.errors import BuildError, CompileError, DeviceError, IndexFault
from refcompiler.ir.expr import Fault
from refcompiler.options import Options
from refcompiler.pipeline import compile_aten
from tests.backends.triton import recording
from tests.backends.triton.kernels import CASES

FAMILIES = {"cuda": cuda, "xpu": xpu}


@pytest.fixture(params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture
def machine(name):
    with recording.machine(name) as machine:
        yield machine


@pytest.fixture
def device(name, machine):
    return FAMILIES[name].device()


def built(device, case_name, **options):
    case = CASES[case_name]()
    (launcher,) = device.build([device.emit("kernel", case.kernel)], BuildOptions(**{"cache": None, **options}))
    return launcher, case.args


def test_c_launchers_are_built_beside_the_kernels_and_not_at_the_first_launch(device, machine):
    built(device, "multiply_add-float32")
    (thread,) = machine.launcher_threads
    assert thread is not threading.current_thread() and machine.loads == 0


def test_arguments_grid_stream_and_device(device, machine):
    launcher, (x, out, size, scale) = built(device, "scalar_argument-float64", index=1)
    with device.context(1):
        assert launcher(x, out, size, scale) == 0
    (launch,) = machine.launches
    expected = {"in0": x.data_ptr(), "out0": out.data_ptr(), "s0": 1001, "f0": 0.1, "XBLOCK": 256, "INDEX": tl.int32}
    assert launch.args == expected
    assert list(launch.signature.values()) == ["*fp64", "*fp64", "i32", "fp64", "constexpr", "constexpr"]
    assert (launch.grid, launch.stream, launch.device, launch.function.device) == ((4, 1, 1), 101, 1, 1)
    assert machine.current == 0


def test_launch_matches_tritons_own(device, machine):
    launcher, args = built(device, "transpose")
    launcher(*args)
    text = device.emit("kernel", CASES["transpose"]().kernel).text
    spec, (ours,) = LaunchSpec.from_text(text), machine.launches
    target = machine.get_current_target()
    binary = compat.compile_function(
        compat.execute(text), spec, spec.main, spec.main.configs[0], spec.variant({}), target
    )
    binary[ours.grid](*ours.args.values())
    assert machine.launches == [ours, ours]


def test_each_launch_takes_the_stream_that_is_current(device, machine):
    launcher, args = built(device, "transpose")
    launcher(*args)
    machine.streams[0] = 555
    launcher(*args)
    assert [launch.stream for launch in machine.launches] == [100, 555]
    assert machine.loads == 1


def test_no_index_means_the_current_device(device, machine):
    machine.current = 1
    launcher, args = built(device, "transpose")
    launcher(*args)
    assert (machine.launches[0].stream, machine.launches[0].function.device) == (101, 1)


def test_hints_follow_the_arguments(device, machine):
    launcher, _ = built(device, "scalar_argument-float32")
    data = torch.ones(100)
    for x, out, size in [
        (data, data, 64),
        (data[1:], data, 64),
        (data, data[2:], 64),
        (data, data, 63),
        (data, data, 64),
    ]:
        launcher(x, out, size, 1.0)
    everything = {"in0", "out0", "s0"}
    assert [everything - launch.divisible for launch in machine.launches] == [set(), {"in0"}, {"out0"}, {"s0"}, set()]


def test_index_width_and_grid_follow_the_sizes(device, machine):
    launcher, (x, out, _, scale) = built(device, "scalar_argument-float32")
    for size in 1 << 30, 0, 1 << 31:
        launcher(x, out, size, scale)
    seen = [(launch.grid[0], launch.signature["s0"], launch.args["INDEX"]) for launch in machine.launches]
    assert seen == [(1 << 22, "i32", tl.int32), (1 << 23, "i64", tl.int64)]


def test_deterministic_mode_is_read_at_launch(device, machine):
    launcher, args = built(device, "scatter-sum-float32")
    for is_on in False, True, False:
        with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=is_on):
            launcher(*args)
    assert [launch.function.name for launch in machine.launches] == ["kernel", "kernel_ordered", "kernel"]


def test_fault_shows_at_a_later_launch(device, machine):
    gather, args = built(device, "embedding")
    other, other_args = built(device, "transpose")
    assert [gather(*args), gather(*args), device.pending_faults(0)] == [0, 0, 0]
    machine.runtime.synchronize.assert_not_called()
    (flags,) = {launch.args["faults"] for launch in machine.launches}

    ctypes.memset(flags, 1, 1)  # as the kernel does when it comes to run
    assert [other(*other_args), gather(*args)] == [Fault.INDEX, 0]
    ctypes.memset(flags + 1, 1, 1)
    assert [device.pending_faults(1), device.pending_faults(0)] == [0, Fault.ZERO_DIVISION]


def test_a_fault_of_the_last_launch_is_raised_at_exit(device, machine):
    gather, args = built(device, "embedding")
    with mock.patch("atexit.register") as register:
        gather(*args)
    at_exit, *arguments = register.call_args.args
    at_exit(*arguments)
    # The kernel runs only when the host waits for it.
    machine.runtime.synchronize.side_effect = lambda index: ctypes.memset(machine.launches[0].args["faults"], 1, 1)
    with mock.patch.object(getattr(torch, device.name), "is_initialized"), pytest.raises(IndexFault, match="in kernel"):
        at_exit(*arguments)


def test_a_call_that_has_waited_for_its_only_gpu_raises_its_own_fault(device, machine, monkeypatch):
    def fn(table, at):
        return torch.ops.aten.sort.default(table[at])

    def sort_once_the_gather_has_run(x):
        ctypes.memset(machine.launches[0].args["faults"], 1, 1)
        return x, x.long()

    machine.runtime.device_count.return_value = 1
    monkeypatch.setitem(registry._registered, "cpu", device)
    inputs = [torch.randn(8), torch.tensor([1, 9] * 20)]
    executable = compile_aten(make_fx(fn, tracing_mode="fake")(*inputs), "inference", Options()).executable
    with mock.patch("refcompiler.runtime.host.operator", return_value=sort_once_the_gather_has_run):
        run = executable.entry_point()
    with pytest.raises(IndexFault):
        run(inputs)


@pytest.mark.parametrize("before", [None, "1"])
def test_intels_compiler_is_told_through_the_environment_not_to_fuse(before, monkeypatch):
    monkeypatch.delenv("TRITON_INTEL_FAST_MATH", raising=False)
    if before:
        monkeypatch.setenv("TRITON_INTEL_FAST_MATH", before)
    text = xpu.device().emit("kernel", CASES["transpose"]().kernel).text
    spec, target = LaunchSpec.from_text(text), compat.GPUTarget("xpu", {}, 32)
    with mock.patch("triton.compile", lambda *args, **kwargs: os.environ["TRITON_INTEL_FAST_MATH"]):
        seen = compat.compile_function(
            compat.execute(text), spec, spec.main, spec.main.configs[0], spec.variant({}), target
        )
    assert (seen, os.environ.get("TRITON_INTEL_FAST_MATH")) == ("0", before)


def test_fault_is_held_back_during_capture(device, machine):
    gather, args = built(device, "embedding")
    gather(*args)
    ctypes.memset(machine.launches[0].args["faults"], 1, 1)
    machine.runtime.is_current_stream_capturing.return_value = True
    assert gather(*args) == 0
    machine.runtime.synchronize.assert_not_called()
    machine.runtime.is_current_stream_capturing.return_value = False
    assert device.pending_faults(0) == Fault.INDEX


def test_building_compiles_ahead_and_touches_no_tensor(device, machine):
    case = CASES["embedding"]()
    with FakeTensorMode():
        (launcher,) = device.build([device.emit("kernel", case.kernel)], BuildOptions(None))
    with mock.patch.object(compat, "compile_function", side_effect=AssertionError):
        launcher(*case.args)
    assert ctypes.c_uint64.from_address(machine.launches[0].args["faults"]).value == 0


def test_autotuning_times_copies_and_is_remembered(device, machine, tmp_path):
    machine.cost = lambda launch: abs(launch.num_warps - 4) + abs(launch.args["XBLOCK"] - 256)
    launcher, (a, b) = built(device, "swap_in_place", autotune=True, cache=tmp_path)
    launcher(a, b)
    *trials, real = machine.launches
    assert len({(trial.args["XBLOCK"], trial.num_warps) for trial in trials}) > 2
    assert not {trial.args[name] for trial in trials for name in ("out0", "out1")} & {a.data_ptr(), b.data_ptr()}
    assert (real.args["out0"], real.args["XBLOCK"], real.num_warps) == (a.data_ptr(), 256, 4)

    machine.launches.clear()
    built(device, "swap_in_place", autotune=True, cache=tmp_path)[0](a, b)
    assert machine.launches == [real]


def test_autotuning_does_not_run_under_capture(device, machine):
    machine.runtime.is_current_stream_capturing.return_value = True
    launcher, args = built(device, "swap_in_place", autotune=True)
    launcher(*args)
    assert len(machine.launches) == 1
    machine.runtime.synchronize.assert_not_called()


def test_a_product_takes_smaller_tiles_where_shared_memory_is_short():
    args = torch.randn(64, 256).half(), torch.ones(256, 512, dtype=torch.int8)
    (kernel,) = refcompiler.explain(lambda x, w: x @ w.half(), device="cuda")(*args).kernels
    with recording.machine("cuda") as machine:
        machine.get_device_properties = lambda index: {"max_shared_mem": 20_000}
        (launcher,) = cuda.device().build([KernelSource(kernel.name, kernel.source)], BuildOptions(None))
        launcher(*args, torch.empty(64, 512).half())
    assert machine.launches[0].args["RBLOCK"] < LaunchSpec.from_text(kernel.source).main.configs[0]["RBLOCK"]


def test_build_error_names_the_kernel(device):
    text = device.emit("broken", CASES["transpose"]().kernel).text.replace("tl.load", "tl.no_such_function")
    with pytest.raises(BuildError, match="could not build kernel broken"):
        device.build([KernelSource("broken", text)], BuildOptions(None))


def test_synchronize(device, machine):
    device.synchronize(1)
    machine.runtime.synchronize.assert_called_once_with(1)


def test_gpu_without_float64():
    with recording.machine("xpu", fp64=False) as machine:
        device = xpu.device()
        assert torch.float64 not in device.capabilities.dtypes
        assert torch.float64 in device.emulator().capabilities.dtypes
        launcher, args = built(device, "scalar_argument-float32")
        launcher(*args)
        assert machine.launches[0].signature["f0"] == "fp32"
        assert "64" not in device.emit("kernel", CASES["scalar_argument-float32"]().kernel).text
        with pytest.raises(CompileError, match="float64"):
            built(device, "scalar_argument-float64")


def test_missing_gpu_is_explained(name, device, machine):
    assert device.unavailable() is None
    with mock.patch.object(compat, "backend_names", return_value={"amd"}):
        assert "back end" in device.unavailable()
    machine.runtime.is_available.return_value = False
    with mock.patch.object(torch.version, name, None):
        assert "built without" in device.unavailable()
    with mock.patch.object(torch.version, name, "1.0"), pytest.raises(DeviceError, match="check the driver"):
        built(device, "transpose")
    assert device.emulator().unavailable() is None
