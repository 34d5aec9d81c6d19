"""Saved functions: what `aot_compile` and `caching_precompile` get for a graph, and how it comes back.

A file holds machine code, and the graph that it was made from. The code is used if this release wrote it and this
machine can run it. Otherwise the graph goes through the pipeline again.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from refcompiler import pipeline
from refcompiler import torch_internals as internals
from refcompiler.cache.keys import RELEASE
from refcompiler.capture.inputs import flatten_inputs
from refcompiler.functionalize import Traced
from refcompiler.ir.errors import DeviceError, RefcompilerError
from refcompiler.lower import quantized
from refcompiler.options import Extensions, Options
from refcompiler.runtime.gate import Operands
from refcompiler.runtime.link import Compiled
from refcompiler.saved import archive

log = logging.getLogger("refcompiler")

_OPTIONS = (
    "device",
    "device_index",
    "emulate",
    "mode",
    "numerics",
    "freeze",
    "inlining",
    "fusion",
    "buffer_reuse",
    "merge_collectives",
    "overlap_bytes",
)
# What the partition and the lowerings read of a node.
_ATEN_META = """val stack_trace user_name desc partitioner_tag recompute ac_graph_id has_backward_hook memory_budget
saved_tensor_with_no_vc_check""".split()  # noqa: SIM905
_CANNOT_PICKLE = (pickle.PicklingError, TypeError, AttributeError, RuntimeError)


class SavedGraph(internals.SerializableCallable):
    """Saved files name this class and its `deserialize_compile_artifacts`, so neither can move."""

    def __init__(self, run: internals.Boxed, to_bytes: Callable[[], bytes]) -> None:
        self._run, self._to_bytes = run, to_bytes

    def __call__(self, *args: Any) -> Any:
        return self._run(list(args))

    @classmethod
    def serialize_compile_artifacts(cls, fn: SavedGraph) -> bytes:
        return fn._to_bytes()

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> SavedGraph:
        return cls(_load(*archive.read(data)), lambda: data)


def compile_captured(
    captured: fx.GraphModule, inputs: Sequence[Any], options: Options, observe: pipeline.Observer | None = None
) -> Callable[..., Any]:
    """The pipeline's, but with a result that can be saved if PyTorch means to."""
    if internals.will_be_saved(captured):
        internals.guard_saved_function(captured)
        internals.guard_saved_globals(captured)
    if not internals.will_be_saved(captured) or flatten_inputs(captured, inputs)[0] is not captured:
        return pipeline.compile_captured(captured, inputs, options, observe)
    ambient = internals.ambient_state()
    traced, operands = pipeline.trace(captured, inputs, options)
    try:
        members: dict[str, bytes] | Exception = _describe(captured, traced, options.extensions)
    except _CANNOT_PICKLE as error:
        members = error.with_traceback(None)
    packing = quantized.packing() if quantized.reads_packed_weights(traced.graph) else None
    compiled = pipeline.compile_traced(traced, operands, options)
    manifest = {
        "release": RELEASE,
        "packing": packing,
        "torch": torch.__version__,
        "options": {name: getattr(options, name) for name in _OPTIONS},
        "default_dtype": str(torch.get_default_dtype()),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "ambient": ambient | {"autocast": {name: str(dtype) for name, dtype in ambient["autocast"].items()}},
        "operands": operands._asdict()
        | {"written": sorted(operands.written), "overlaps": [sorted(group) for group in operands.overlaps]},
    }

    def to_bytes() -> bytes:
        if isinstance(members, Exception):
            raise RefcompilerError(f"this graph cannot be saved: {members}")
        with contextlib.suppress(*_CANNOT_PICKLE):  # a plan may hold a user's function, and is then made again
            built = [executable.export() for executable in compiled.executables()]
            return archive.write(manifest, members | {"built": pickle.dumps((compiled, built))})
        return archive.write(manifest, members)

    result = SavedGraph(pipeline.linked(compiled, lambda: captured, ambient, options), to_bytes)
    if not isinstance(members, Exception):
        internals.record_precompiled(captured, result)
    return result


def _describe(captured: fx.GraphModule, traced: Traced, extensions: Extensions) -> dict[str, bytes]:
    members = {"aten": internals.pickle_traced((traced.graph, vars(traced.convention)), _ATEN_META)}
    with contextlib.suppress(*_CANNOT_PICKLE):
        meta = ["stack_trace", "example_value"] if traced.convention.trains else []
        members["captured"] = internals.pickle_traced(captured, meta)
    if extensions.passes or extensions.lowerings or extensions.loop_passes:
        members["extensions"] = b""
        with contextlib.suppress(*_CANNOT_PICKLE):
            members["extensions"] = internals.pickle_traced(
                (extensions.passes, extensions.lowerings, *extensions.loop_passes), ()
            )
    return members


def _load(manifest: Mapping[str, Any], members: Mapping[str, bytes]) -> internals.Boxed:
    options = Options(**manifest["options"])
    compiled = _as_built(manifest, members)
    if isinstance(compiled, str):
        log.warning("a saved function is being compiled again, since %s", compiled)
        try:
            compiled = _rebuilt(manifest, members, options)
        except (RefcompilerError, pickle.UnpicklingError, ImportError, AttributeError) as error:
            raise RefcompilerError(f"this saved function must be compiled again, since {compiled}: {error}") from error

    @functools.cache
    def captured() -> fx.GraphModule:
        if "captured" not in members:
            raise RefcompilerError(
                "this call needs the saved function's Python-level graph, as a second derivative does, and that could "
                "not be saved: it holds something that pickle cannot find by name"
            )
        with internals.compiling_alone():
            return internals.unpickle_traced(members["captured"])

    ambient = manifest["ambient"] | {"autocast": {k: _dtype(x) for k, x in manifest["ambient"]["autocast"].items()}}
    return pipeline.linked(compiled, captured, ambient, options)


def _as_built(manifest: Mapping[str, Any], members: Mapping[str, bytes]) -> Compiled | str:
    """The code in the file, or why it cannot be used."""
    if manifest["release"] != RELEASE:
        return "another release of refcompiler, PyTorch or Python built it"
    if manifest["packing"] not in (None, quantized.packing()):
        return f"it reads int4 weights as PyTorch packs them for {manifest['packing']}, not for {quantized.packing()}"
    if "built" not in members:
        return "its plan could not be saved"
    compiled, built = pickle.loads(members["built"])
    try:
        for executable, exported in zip(compiled.executables(), built, strict=True):
            executable.restore(exported)
    except DeviceError as error:
        return str(error)
    return compiled


def _rebuilt(manifest: Mapping[str, Any], members: Mapping[str, bytes], options: Options) -> Compiled:
    if members.get("extensions") == b"":
        raise RefcompilerError("it was compiled with a pass or a lowering that cannot be imported by name")
    if "extensions" in members:
        passes, lowerings, *loop_passes = internals.unpickle_traced(members["extensions"])
        options = replace(options, extensions=Extensions(passes=passes, lowerings=lowerings, loop_passes=loop_passes))
    given = manifest["operands"]
    numbers: dict[str, Any] = {name: tuple(each) for name, each in given.items()}
    overlaps = frozenset(frozenset(map(tuple, group)) for group in given["overlaps"])
    operands = Operands(**numbers)._replace(written=frozenset(given["written"]), overlaps=overlaps)
    with internals.compiling_alone(), _settings_of(manifest):
        graph, records = internals.unpickle_traced(members["aten"])
        compiled = pipeline.compile_traced(Traced(graph, internals.Convention(**records)), operands, options)
        compiled.executables()  # the backward too, under these settings
    return compiled


@contextlib.contextmanager
def _settings_of(manifest: Mapping[str, Any]) -> Iterator[None]:
    dtype, deterministic = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.set_default_dtype(_dtype(manifest["default_dtype"]))
    if manifest["deterministic"] != deterministic:
        torch.use_deterministic_algorithms(not deterministic)
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)
        if manifest["deterministic"] != deterministic:
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)


def _dtype(name: str) -> torch.dtype:
    return operator.attrgetter(name.removeprefix("torch."))(torch)
