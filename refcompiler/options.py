"""What a user may ask of a compile, checked once."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from refcompiler import extensions
from refcompiler.backends import registry
from refcompiler.backends.device import Device
from refcompiler.extensions import Extensions
from refcompiler.ir.errors import DeviceError, UsageError

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_CHOICES: dict[str, tuple[Any, ...]] = {
    "numerics": ("eager", "fast"),
    **dict.fromkeys(("emulate", "freeze", "inlining", "fusion", "buffer_reuse"), (False, True)),
}


@dataclass(frozen=True)
class Options:
    device: str | None = None  # a device type
    device_index: int | None = None
    emulate: bool = False
    mode: str = "default"
    numerics: Literal["eager", "fast"] = "eager"
    freeze: bool = False
    inlining: bool = True
    fusion: bool = True
    buffer_reuse: bool = True
    absent: bool = False  # whether CPU tensors stand in for a device that is not there, so that nothing can be built
    extensions: Extensions = field(default=extensions.NONE, repr=False)

    @property
    def graph_trees(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune")

    @property
    def autotune(self) -> bool:
        return self.mode.startswith("max-autotune")

    def target(self, where: torch.device) -> Device | None:
        """The device that runs kernels for the tensors there."""
        if (self.emulate or self.absent) and where.type == registry.HOST:
            return _find_device(self.device, self.emulate)
        return registry.get(where.type)


def _unknown(kind: str, given: object, known: Iterable[object]) -> UsageError:
    names = [str(name) for name in known]
    nearest = difflib.get_close_matches(str(given), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"Unknown {kind} {given!r}.{hint} The choices are {', '.join(names)}.")


def _find_device(name: str | None, emulate: bool) -> Device:
    device = registry.get(name or registry.HOST)
    if device is None:
        raise _unknown("device", name, registry.names())
    if not emulate:
        return device
    if (emulator := device.emulator()) is None:
        emulable = ", ".join(registry.emulable())
        raise UsageError(f"emulate=True needs a device to emulate: pass device= one of {emulable}.")
    return emulator


def _split_device(device: object) -> tuple[str | None, int | None]:
    if device is None:
        return None, None
    name, colon, index = str(device).partition(":")
    if not isinstance(device, str | torch.device) or (colon and not index.isdecimal()):
        raise UsageError(f"device must be a name such as 'cuda' or 'xpu:1', or a torch.device, and is {device!r}.")
    return name, int(index) if colon else None


def parse(
    device: object = None,
    emulate: bool = False,
    mode: str | None = None,
    options: Any = None,
    may_be_absent: bool = False,
) -> Options:
    """`options` may hold the device and emulate too, since torch.compile has no other way to pass them."""
    if not isinstance(options, Mapping | None):
        raise UsageError(f"options must be a dict, and is {options!r}.")
    given = {"device": device, "emulate": emulate}
    for key, value in (options or {}).items():
        if key in extensions.KEYS:
            continue
        if key != "device" and key not in _CHOICES:
            raise _unknown("option", key, ["device", *_CHOICES, *extensions.KEYS])
        if given.get(key) and str(given[key]) != str(value):
            raise UsageError(f"{key} is given twice, as {given[key]!r} and as {value!r}.")
        given[key] = value
    name, index = _split_device(given.pop("device"))
    for key, value in given.items():
        if value not in _CHOICES[key]:
            raise _unknown(f"value for {key}:", value, _CHOICES[key])
    if (mode or "default") not in MODES:
        raise _unknown("mode", mode, MODES)
    if name is not None or given["emulate"]:
        target = _find_device(name, bool(given["emulate"]))
        reason = target.unavailable()
        given["absent"] = bool(reason) and may_be_absent and name != registry.HOST and not given["emulate"]
        if reason and not given["absent"]:
            way_round = (
                " To check its kernels on CPU tensors, pass emulate=True."
                if target.emulator() and not target.emulated
                else ""
            )
            raise DeviceError(f"The device {name!r} cannot be used: {reason.rstrip('.')}.{way_round}")
    given["extensions"] = extensions.parse_extensions(options or {})
    return Options(name, index, mode=mode or "default", **given)  # type: ignore[arg-type]
