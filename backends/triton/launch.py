"""Builds kernel files for a GPU, and launches them on PyTorch's current stream.

A binary is right only for arguments of one `Variant`: those that are aligned as it assumes, and small enough for its
indices. The likely variant is built ahead, and any other when a launch first needs it. After that a launch is one
dictionary look-up and a call into Triton's C launcher.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from refcompiler.backends.device import BuildOptions, KernelSource
from refcompiler.backends.triton import autotune, compat
from refcompiler.backends.triton.faults import FaultFlags
from refcompiler.backends.triton.spec import ALIGNMENT, FAULTS, Config, Entry, LaunchSpec, Variant, program_count
from refcompiler.ir.errors import BuildError

_MOST_REMEMBERED_CALLS = 256
_address_of = torch.Tensor.data_ptr


@dataclass(frozen=True)
class Gpu:
    """One GPU of a machine."""

    runtime: Any  # torch.cuda or torch.xpu
    index: int
    target: Any  # Triton's description of it
    fingerprint: str
    faults: FaultFlags


class _Call(NamedTuple):
    """All of a launch but its stream and the caller's arguments."""

    run: Callable[..., None]
    programs: int
    handles: tuple[Any, ...]
    trailing: tuple[Any, ...]


class GpuLauncher:
    """Call it with its GPU current, as `Device.context` makes it."""

    def __init__(self, source: KernelSource, gpu: Gpu, options: BuildOptions) -> None:
        self._name, self._gpu = source.name, gpu
        self._spec = spec = LaunchSpec.from_text(source.text)
        self._namespace = compat.execute(source.text)
        self._binaries: dict[tuple[object, ...], Any] = {}
        self._calls: dict[tuple[object, ...], _Call] = {}
        self._tensor_count = len(spec.tensors)
        self._integers = operator.itemgetter(*spec.integers.values()) if spec.integers else lambda args: None
        self._stream, self._take_faults = compat.stream_getter(), gpu.faults.take

        digest = hashlib.sha256(f"{gpu.fingerprint}\n{gpu.target}\n{source.text}".encode()).hexdigest()
        self._tuning_record = options.cache, f"{digest}.tuned"
        self._candidates = list(spec.main.configs if options.autotune else spec.main.configs[:1])
        if len(self._candidates) > 1 and (known := autotune.recall(*self._tuning_record, self._candidates)):
            self._candidates = [known]

    def __call__(self, *args: Any) -> int:
        count = self._tensor_count
        addresses = tuple(map(_address_of, args[:count]))
        misaligned = functools.reduce(operator.or_, addresses, 0) % ALIGNMENT
        key = (
            self._integers(args),
            misaligned and tuple(address % ALIGNMENT == 0 for address in addresses),
            self._spec.ordered is not None and torch.are_deterministic_algorithms_enabled(),
        )
        run, programs, handles, trailing = self._calls.get(key) or self._prepare(key, args, addresses)
        if programs:
            run(programs, 1, 1, self._stream(self._gpu.index), *handles, *addresses, *args[count:], *trailing)
        return self._take_faults()

    def likely_builds(self) -> list[Callable[[], object]]:
        """The compiles that the first launch will probably need. They may run side by side."""
        spec = self._spec
        variant = spec.variant(spec.hints)
        if spec.ordered and torch.are_deterministic_algorithms_enabled():
            return [functools.partial(self._binary, spec.ordered, spec.ordered.configs[0], variant)]
        return [functools.partial(self._binary, spec.main, config, variant) for config in self._candidates]

    def _binary(self, entry: Entry, config: Config, variant: Variant) -> Any:
        key = (entry.function, *config.values(), variant)
        if key not in self._binaries:
            try:
                binary = compat.compile_function(self._namespace, self._spec, entry, config, variant, self._gpu.target)
                compat.build_launcher(binary)
            except Exception as error:
                raise BuildError(f"Triton {compat.VERSION} could not build kernel {self._name}: {error}") from error
            self._binaries[key] = binary
        return self._binaries[key]

    def _call(self, entry: Entry, config: Config, variant: Variant, sizes: Mapping[str, int]) -> _Call:
        with self._gpu.runtime.device(self._gpu.index):
            run, handles = compat.load(self._binary(entry, config, variant))
            flags = [self._gpu.faults.address(self._name)] if FAULTS in self._spec.arguments else []
        trailing = (*flags, *compat.constants(entry, config, variant.wide, self._gpu.target).values())
        return _Call(run, program_count(entry, config, sizes), handles, trailing)

    def _fitting(self, variant: Variant) -> list[Config]:
        """The candidates that this GPU can run, or else the first other configuration that it can."""
        main = self._spec.main

        def fits(config: Config) -> bool:
            return compat.fits(self._binary(main, config, variant), self._gpu.index)

        if not (found := list(filter(fits, self._candidates)) or list(itertools.islice(filter(fits, main.configs), 1))):
            raise BuildError(f"kernel {self._name} needs more shared memory than this GPU has")
        return found

    def _prepare(self, key: tuple[object, ...], args: Sequence[Any], addresses: Sequence[int]) -> _Call:
        spec = self._spec
        sizes = spec.sizes(args)
        variant = spec.variant(sizes, addresses)
        if spec.ordered and torch.are_deterministic_algorithms_enabled():
            call = self._call(spec.ordered, spec.ordered.configs[0], variant, sizes)
        else:
            self._candidates = self._fitting(variant)
            has_work = program_count(spec.main, self._candidates[0], sizes) > 0
            if len(self._candidates) > 1 and has_work and not self._gpu.runtime.is_current_stream_capturing():
                self._tune(args, variant, sizes)
            call = self._call(spec.main, self._candidates[0], variant, sizes)
        if len(self._calls) >= _MOST_REMEMBERED_CALLS:
            self._calls.clear()
        self._calls[key] = call
        return call

    def _tune(self, args: Sequence[Any], variant: Variant, sizes: Mapping[str, int]) -> None:
        spec, count = self._spec, self._tensor_count
        tensors = dict(zip(spec.tensors, args, strict=False))
        # Trials write to copies, or a kernel that updates a buffer in place would do so many times over.
        copies = {name: autotune.stand_in(tensors[name]) for name in spec.written}
        addresses = [copies[name][1] if name in copies else tensor.data_ptr() for name, tensor in tensors.items()]
        stream, trials = self._stream(self._gpu.index), []
        for config in self._candidates:
            run, programs, handles, trailing = self._call(spec.main, config, variant, sizes)
            trials.append(
                functools.partial(run, programs, 1, 1, stream, *handles, *addresses, *args[count:], *trailing)
            )
        times = [autotune.seconds(trial, self._gpu.runtime, args[0].device) for trial in trials]
        best = self._candidates[times.index(min(times))]
        self._candidates = [best]
        self._calls.clear()
        autotune.remember(*self._tuning_record, best)


def build(sources: Sequence[KernelSource], gpu: Gpu, options: BuildOptions) -> list[GpuLauncher]:
    launchers = [GpuLauncher(source, gpu, options) for source in sources]
    # Threads are enough: Triton's passes release the interpreter lock, and ptxas and the C compiler are processes.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 32)) as pool:
        for future in [pool.submit(job) for launcher in launchers for job in launcher.likely_builds()]:
            future.result()
    return launchers
