"""A machine with two GPUs that records what is asked of it: PyTorch's device module and Triton's driver, stood in for.

Triton's compiler is the real one. The Triton on PyPI has no Intel back end, so kernels for XPU build to cubins here.
"""

import contextlib
import threading
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
import triton

from refcompiler.backends.triton import compat


@dataclass
class Launch:
    grid: tuple[int, int, int]
    stream: int
    device: int  # the one that was current
    function: SimpleNamespace  # with the name, and the device that it was loaded on
    packed_metadata: object
    args: dict[str, object]
    signature: dict[str, str]
    divisible: set[str]
    num_warps: int


class Machine:
    """Serves as Triton's driver. `runtime` serves as torch.cuda or torch.xpu."""

    def __init__(self, name, fp64=True):
        self.current = 0
        self.streams = {0: 100, 1: 101}
        self.launches: list[Launch] = []
        self.loads = 0
        self.launcher_threads: list[threading.Thread] = []  # where each of Triton's C launchers was asked for
        self.cost = lambda launch: 1.0  # in milliseconds
        self.utils = self

        real = getattr(torch, name)
        used = ["is_available", "device_count", "current_device", "device", "get_device_properties", "synchronize"]
        self.specs = {
            each: mock.create_autospec(getattr(real, each)) for each in [*used, "is_current_stream_capturing"]
        }
        self.specs["Event"] = self._event
        self.runtime = runtime = SimpleNamespace(**self.specs)
        runtime.is_available.return_value = True
        runtime.is_current_stream_capturing.return_value = False
        runtime.device_count.return_value = 2
        runtime.current_device.side_effect = self.get_current_device
        runtime.device.side_effect = self._switched_to
        runtime.get_device_properties.return_value = SimpleNamespace(
            **{
                "cuda": {"multi_processor_count": 108, "major": 8},
                "xpu": {
                    "gpu_subslice_count": 32,
                    "max_work_group_size": 1024,
                    "has_fp64": fp64,
                    "has_subgroup_matrix_multiply_accumulate_tensor_float32": True,
                },
            }[name]
        )

    @contextlib.contextmanager
    def _switched_to(self, index):
        previous, self.current = self.current, index
        try:
            yield
        finally:
            self.current = previous

    def _event(self, enable_timing):
        def record():
            event.launches = len(self.launches)

        def elapsed_time(end):
            return sum(map(self.cost, self.launches[event.launches : end.launches]))

        event = SimpleNamespace(record=record, elapsed_time=elapsed_time)
        return event

    def get_current_device(self):
        return self.current

    def get_current_stream(self, index):
        return self.streams[index]

    def get_current_target(self):
        return compat.GPUTarget("cuda", 80, 32)

    def get_device_properties(self, index):
        return {"max_shared_mem": 1 << 16}

    def load_binary(self, name, binary, shared, device):
        assert binary.startswith(b"\x7fELF")
        self.loads += 1
        # From 3.8, Triton unloads a binary's module when it is collected, through whichever driver is active by then.
        module = None
        return module, SimpleNamespace(name=name, device=device), 0, 0, 1024

    def launcher_cls(self, source, metadata):
        names = list(source.signature)
        self.launcher_threads.append(threading.current_thread())

        def run(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *args):
            divisible = {names[position] for (position,) in source.attrs}
            named = dict(zip(names, args, strict=True))
            place = (x, y, z), stream, self.current
            self.launches.append(
                Launch(*place, function, packed_metadata, named, source.signature, divisible, metadata.num_warps)
            )

        return run


@contextlib.contextmanager
def machine(name, **properties):
    stand_in, zeros = Machine(name, **properties), torch.zeros
    patches = [
        mock.patch.multiple(getattr(torch, name), **stand_in.specs),
        mock.patch.object(triton.runtime.driver, "_active", stand_in),
        mock.patch.object(compat, "backend_names", return_value={"nvidia", "intel"}),
        mock.patch.object(torch, "zeros", lambda *args, pin_memory=False, **kwargs: zeros(*args, **kwargs)),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield stand_in
