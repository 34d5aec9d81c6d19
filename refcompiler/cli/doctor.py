"""The `refcompiler doctor` command: what is installed, and whether each device really runs a kernel."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform

import torch

from refcompiler import api, cache
from refcompiler.backends import registry
from refcompiler.backends.c import toolchain
from refcompiler.ir.errors import DeviceError

# PyTorch's builds ship Triton under several names.
_TRITONS = ("triton", "triton-xpu", "pytorch-triton", "pytorch-triton-xpu")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if no device is usable."


def run(arguments: argparse.Namespace) -> int:
    _show("refcompiler", _installed("refcompiler"))
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _show("PyTorch", torch.__version__)
    _show("Triton", _installed(*_TRITONS))
    _show("C compiler", _c_compiler())
    _show("cache", f"{cache.location()}{'' if cache.directory() else ' (not usable)'}")
    print()
    usable = [_examine(name) for name in registry.names()]
    return 0 if any(usable) else 1


def _show(label: str, text: str) -> None:
    print(f"{label:<12} {text}".replace("\n", "\n" + " " * 13), flush=True)


def _installed(*packages: str) -> str:
    found = []
    for package in packages:
        try:
            found.append(importlib.metadata.version(package) + (f" ({package})" if package != packages[0] else ""))
        except importlib.metadata.PackageNotFoundError:
            continue
    return " and ".join(found) or "not installed"


def _c_compiler() -> str:
    try:
        found = toolchain.find()
    except DeviceError:
        return "none that works"
    return f"{found.version}, with {8 * found.vector_bytes}-bit vectors"


def _examine(name: str) -> bool:
    try:
        device = registry.get(name)
        assert device is not None
        problem, emulator = device.unavailable() or _trial(name), device.emulator()
    except Exception as error:  # a plug-in's fault must not hide the devices after it
        problem, emulator = str(error) if isinstance(error, DeviceError) else repr(error), None
    _show(name, f"not usable: {problem}" if problem else f"usable{_hardware(name)}")
    if emulator:
        reason = emulator.unavailable()
        _show("", f"emulate=True is not available: {reason}" if reason else "emulate=True is available")
    return not problem


def _trial(name: str) -> str | None:
    """A compiler can be present and still lack its headers or its linker."""

    def kernel(x: torch.Tensor) -> torch.Tensor:
        return (x * 2 + 1).sum()

    try:
        result = api.compile(kernel, device=name, fullgraph=True)(torch.arange(4.0, device=name)).item()
    except Exception as error:
        return f"a trial kernel failed: {str(error).strip()}"
    return None if result == 16 else f"a trial kernel gave {result}, and not 16"


def _hardware(name: str) -> str:
    runtime = getattr(torch, name, None)
    if runtime is None or not hasattr(runtime, "get_device_name"):
        return ""
    return ": " + ", ".join(map(runtime.get_device_name, range(runtime.device_count())))
