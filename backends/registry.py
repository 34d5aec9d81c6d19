"""The devices that exist, by name."""

from __future__ import annotations

import functools
import importlib

from refcompiler.backends.device import Device

HOST = "cpu"  # where Python numbers, 0-d operands and an emulator's tensors live
_BUILT_IN = (HOST, "cuda", "xpu")
_registered: dict[str, Device] = {}


def names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *_registered]))


def register(device: Device) -> None:
    _registered[device.name] = device


def get(name: str) -> Device | None:
    return _registered.get(name) or (_built_in(name) if name in _BUILT_IN else None)


@functools.cache
def _built_in(name: str) -> Device:
    return importlib.import_module(f"refcompiler.backends.{name}").device()
