"""The devices that exist, by name: the built-in ones, those that were registered, and those that packages offer."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import re
from collections.abc import Hashable

import torch

from refcompiler.backends.device import Capabilities, Device, EagerTraits
from refcompiler.ir.errors import DeviceError, UsageError

HOST = "cpu"  # where Python numbers, 0-d operands and an emulator's tensors live
ENTRY_POINT_GROUP = "refcompiler.devices"
_BUILT_IN = (HOST, "cuda", "xpu")
_registered: dict[str, Device] = {}
_answered: set[str] = set()  # the names that compiled code may have been made for, with a device or for want of one


def names() -> list[str]:
    """It loads no plug-in."""
    return list(dict.fromkeys([*_BUILT_IN, *_registered, *_plug_ins()]))


def emulable() -> list[str]:
    """The devices that have an emulator, leaving aside plug-ins that nobody has asked for."""
    return [name for name in (*_BUILT_IN, *_registered) if (device := get(name)) and device.emulator()]


def register_device(device: Device) -> None:
    """Makes `device` compile the kernels for tensors whose device type is `device.name`.

    It replaces any earlier device of that name. If the name has been in use, all compiled functions compile afresh.
    """
    _check(device)
    if _registered.get(device.name) is not device:
        _registered[device.name] = device
        if device.name in _answered:
            torch.compiler.reset()


def get(name: str) -> Device | None:
    """Raises DeviceError if the name is that of a plug-in that cannot be loaded."""
    if name not in _registered:
        if name in _BUILT_IN:
            return _built_in(name)
        if name in _plug_ins():
            _registered[name] = _load(name)
    _answered.add(name)
    return _registered.get(name)


def _check(device: object) -> None:
    if isinstance(device, type) and issubclass(device, Device):
        raise UsageError(f"Expected a device, and got its class: pass {device.__name__}().")
    if not isinstance(device, Device):
        raise UsageError(f"Expected an instance of refcompiler.extend.Device, and got {device!r}.")
    kind, name = type(device).__name__, getattr(device, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise UsageError(f"{kind}.name must be a device type with no index, such as 'npu', and is {name!r}.")
    if name in _BUILT_IN:
        raise UsageError(f"{name!r} is a built-in device, and cannot be replaced.")
    for attribute, wanted in (("capabilities", Capabilities), ("eager", EagerTraits)):
        if not isinstance(found := getattr(device, attribute), wanted):
            raise UsageError(f"{kind}.{attribute} must be an instance of {wanted.__name__}, and is {found!r}.")
    if not isinstance(device, Hashable):
        raise UsageError(f"A device must be hashable, and {kind} is not. If it is a dataclass, pass eq=False.")


@functools.cache
def _built_in(name: str) -> Device:
    return importlib.import_module(f"refcompiler.backends.{name}").device()


@functools.cache
def _plug_ins() -> dict[str, list[importlib.metadata.EntryPoint]]:
    found: dict[str, list[importlib.metadata.EntryPoint]] = {}
    for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        found.setdefault(entry.name, []).append(entry)
    return found


def _load(name: str) -> Device:
    entry, *rivals = _plug_ins()[name]
    if rivals:
        offers = " and ".join(sorted(map(_describe, (entry, *rivals))))
        raise DeviceError(f"The device {name!r} is offered by {offers}. Uninstall one, or choose with register_device.")
    try:
        found = entry.load()
        device = found() if callable(found) and not isinstance(found, Device) else found
        _check(device)
        if device.name != name:
            raise UsageError(f"The device that it gives is named {device.name!r}.")
    except Exception as error:
        cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        raise DeviceError(f"The plug-in for the device {name!r}, {_describe(entry)}, did not load. {cause}") from error
    return device


def _describe(entry: importlib.metadata.EntryPoint) -> str:
    return f"{entry.value} in the package {entry.dist.name}" if entry.dist else entry.value
