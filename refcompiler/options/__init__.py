"""What a user may ask of a compile, their own code in it included, checked once."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from refcompiler import torch_internals as internals
from refcompiler.backends import registry
from refcompiler.backends.device import Device
from refcompiler.ir.errors import DeviceError, UsageError
from refcompiler.options import inductor

Function = Callable[..., Any]
_EXTENSION_KEYS = ("decompositions", "passes", "lowerings", "loop_passes", "fusion_policy", "schedule_policy")
MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_CHOICES: dict[str, tuple[Any, ...]] = {
    "numerics": ("eager", "fast"),
    **dict.fromkeys(("emulate", "freeze", "inlining", "fusion", "buffer_reuse", "merge_collectives"), (False, True)),
}


@dataclass(frozen=True, eq=False)
class Extensions:
    """Two are never equal, because a function can change what it does and stay the same object."""

    # By overload. None takes our own entry away.
    decompositions: Mapping[Any, Function | None] = field(default_factory=dict)
    passes: Sequence[Function] = ()
    lowerings: Mapping[Any, Function | None] = field(default_factory=dict)
    loop_passes: Sequence[Function] = ()
    fusion_policy: Function | None = None
    schedule_policy: Function | None = None

    def as_options(self) -> dict[str, Any]:
        return {key: value for key in _EXTENSION_KEYS if (value := getattr(self, key))}


NONE = Extensions()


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
    merge_collectives: bool = False
    overlap_bytes: int | None = None
    absent: bool = False  # whether CPU tensors stand in for a device that is not there, so that nothing can be built
    extensions: Extensions = field(default=NONE, repr=False)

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
        if key in _EXTENSION_KEYS:
            continue
        if key not in ("device", "overlap_bytes", *_CHOICES):
            if advice := inductor.advice(options or {}):
                raise UsageError("\n".join(advice))
            raise _unknown("option", key, ["device", *_CHOICES, "overlap_bytes", *_EXTENSION_KEYS])
        if given.get(key) and str(given[key]) != str(value):
            raise UsageError(f"{key} is given twice, as {given[key]!r} and as {value!r}.")
        given[key] = value
    name, index = _split_device(given.pop("device"))
    overlap_bytes = _parse_bytes("overlap_bytes", given.pop("overlap_bytes", None))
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
    given["extensions"] = _parse_extensions(options or {})
    return Options(name, index, mode=mode or "default", overlap_bytes=overlap_bytes, **given)  # type: ignore[arg-type]


def _parse_bytes(key: str, given: object) -> int | None:
    if given is None or (type(given) is int and given >= 0):
        return given
    raise UsageError(f"{key} must be a whole number of bytes, 0 or more, and is {given!r}.")


def _parse_extensions(given: Mapping[str, Any]) -> Extensions:
    functions: dict[str, Any] = {}
    for key in ("passes", "loop_passes"):
        if not isinstance(passes := given.get(key, ()), list | tuple) or not all(map(callable, passes)):
            raise UsageError(f"{key} must be a list of functions, and is {passes!r}.")
        functions[key] = tuple(passes)
    for key in ("fusion_policy", "schedule_policy"):
        if (policy := given.get(key)) is not None and not callable(policy):
            raise UsageError(f"{key} must be a function, and is {policy!r}.")
        functions[key] = policy
    decompositions, lowerings = (_by_overload(key, given.get(key, {})) for key in ("decompositions", "lowerings"))
    if both := [op for op, function in decompositions.items() if function and lowerings.get(op)]:
        raise UsageError(f"{both[0]} is given a decomposition and a lowering, and the lowering would never be used.")
    extensions = Extensions(decompositions, lowerings=lowerings, **functions)
    return extensions if extensions.as_options() else NONE


def _by_overload(key: str, table: Any) -> dict[Any, Function | None]:
    if not isinstance(table, Mapping):
        raise UsageError(f"{key} must be a dict from operators to functions, and is {table!r}.")
    entries = {}
    # An entry for one overload wins over that for its whole operator.
    for op, function in sorted(table.items(), key=lambda entry: internals.is_operator(entry[0])):
        if (overloads := internals.traced_overloads(op)) is None:
            raise UsageError(f"The keys of {key} must be operators, such as torch.ops.aten.tanh, and one is {op!r}.")
        if not overloads:
            raise UsageError(
                f"{op} never reaches a compiler: PyTorch traces it as other ops. "
                "refcompiler.explain shows the ATen graph, and so which ones."
            )
        if function is not None and not callable(function):
            raise UsageError(f"The entry for {op} in {key} must be a function or None, and is {function!r}.")
        entries.update(dict.fromkeys(overloads, function))
    return entries
