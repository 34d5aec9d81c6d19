"""Finds the device to run on, and describes the hardware and software that a figure was measured with."""

import argparse
import importlib.metadata
import os
import platform
import shlex
import subprocess
from pathlib import Path

import torch

DEVICES = ("cpu", "cuda", "xpu")


def available_device(name: str) -> torch.device:
    """The type of a `--device` argument."""
    if name not in DEVICES:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(DEVICES)}")
    if not torch.get_device_module(name).is_available():
        raise argparse.ArgumentTypeError(f"torch {torch.__version__} finds no {name} device")
    return torch.device(name)


def describe(device: torch.device) -> dict[str, str]:
    facts = {"CPU": f"{_processor()} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"}
    if device.type != "cpu":
        facts["Accelerator"] = torch.get_device_module(device).get_device_name(device)
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for package in ("refcompiler", "triton", "transformers", "onnxruntime"):
        try:
            versions.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            continue
    system = f"{platform.system()} {platform.machine()}"
    return facts | {"System": system, "Versions": ", ".join(versions), "C compiler": _c_compiler()}


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _c_compiler() -> str:
    command = [*shlex.split(os.environ.get("CC") or "cc"), "--version"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.partition("\n")[0]
    except (OSError, subprocess.CalledProcessError):
        return "not found"
