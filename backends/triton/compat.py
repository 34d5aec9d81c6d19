"""Every use of Triton's Python interface, so that a new release of Triton is this file's work.

Importing it imports Triton. It is tested on Triton 3.6 to 3.9.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import linecache
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from refcompiler.backends.triton.spec import ALIGNMENT, FLOAT8, Config, Entry, LaunchSpec, Variant

__all__ = ["GPUTarget", "tl"]

VERSION: str = triton.__version__

# Eager's numerics. A back end ignores the options that it does not have.
_OPTIONS = {
    "enable_fp_fusion": False,  # a product and a sum round twice, unless the IR says fma
    "enable_reflect_ftz": False,  # the math library keeps denormals
    "sanitize_overflow": False,  # integers wrap
}
_MOST_RACES = 4
_LEAST_SHARED_BYTES = 1 << 14  # every GPU has that, and asking one for its properties is slow
_MOST_REGISTERS, _REGISTER_FILE = 255, 1 << 16  # of a thread and of a multiprocessor, on every NVIDIA GPU


# Compiling and launching


class _Listing:
    """A kernel file's text, in linecache for as long as its functions live. Triton and tracebacks look for it there."""

    def __init__(self, path: str, text: str) -> None:
        def withdraw() -> None:
            if linecache.cache.get(path) is entry:  # a later run of the same file has its own
                linecache.cache.pop(path, None)

        entry = linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
        weakref.finalize(self, withdraw)


def execute(text: str, namespace: dict[str, Any] | None = None) -> dict[str, Any]:
    """Runs a kernel file, and returns its globals."""
    module = f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    namespace = {"__name__": module, "__listing__": _Listing(f"{module}.py", text), **(namespace or {})}
    exec(compile(text, f"{module}.py", "exec", dont_inherit=True), namespace)
    return namespace


def constants(entry: Entry, config: Config, wide: bool, target: GPUTarget | None = None) -> dict[str, Any]:
    """The compile-time arguments of a function, in order. The emulator has no target."""
    fixed = {**{block: config[block] for block in entry.blocks}, "INDEX": tl.int64 if wide else tl.int32}
    if entry.float8:
        # sm_89 has the instructions too, but there Triton goes by way of float16, which rounds twice.
        fixed[FLOAT8] = target is None or (target.backend == "cuda" and target.arch >= 90)
    return fixed


class _Setting:
    """An environment variable that is set for as long as any thread is inside."""

    def __init__(self, name: str, value: str) -> None:
        self._name, self._value = name, value
        self._lock, self._inside = threading.Lock(), 0
        self._before: str | None = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._before, os.environ[self._name] = os.environ.get(self._name), self._value
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                del os.environ[self._name]
                os.environ.update({} if self._before is None else {self._name: self._before})


# Intel's back end ignores `enable_fp_fusion` up to 3.7. With this variable at 0 it marks no instruction as fusable.
_NO_INTEL_FAST_MATH = _Setting("TRITON_INTEL_FAST_MATH", "0")


def _is_parser_race(error: BaseException | None) -> bool:
    """Some releases of Python 3.11 fail when two threads are in `ast.parse` at once (CPython's gh-106905)."""
    while error is not None and not isinstance(error, SystemError):
        error = error.__cause__ or error.__context__
    return error is not None and "AST constructor recursion depth mismatch" in str(error)


def compile_function(
    namespace: Mapping[str, Any], spec: LaunchSpec, entry: Entry, config: Config, variant: Variant, target: GPUTarget
) -> Any:
    """Compiles for any target, with or without its hardware. Triton keeps the result in its own cache on disk."""
    fixed = constants(entry, config, variant.wide, target)
    signature = {**spec.signature(variant.wide), **dict.fromkeys(fixed, "constexpr")}
    hints = {(k,): [["tt.divisibility", ALIGNMENT]] for k, name in enumerate(signature) if name in variant.divisible}
    source = ASTSource(namespace[entry.function], signature, fixed, hints)
    options = {**_OPTIONS, "num_warps": config["num_warps"], "num_stages": config.get("num_stages", 1)}
    if "num_stages" in config and target.backend == "cuda":
        # Or ptxas may spill a product's registers to fit one more program on a processor.
        options["maxnreg"] = min(_MOST_REGISTERS, _REGISTER_FILE // (32 * config["num_warps"]))
    with _NO_INTEL_FAST_MATH if target.backend == "xpu" else contextlib.nullcontext():
        for _ in range(_MOST_RACES):
            try:
                return triton.compile(source, target=target, options=options)
            except Exception as error:
                if not _is_parser_race(error):
                    raise
        return triton.compile(source, target=target, options=options)


def current_target() -> GPUTarget:
    return triton.runtime.driver.active.get_current_target()


def stream_getter() -> Callable[[int], int]:
    """A function from a device's index to the handle of PyTorch's current stream on it."""
    return triton.runtime.driver.active.get_current_stream


def fits(binary: Any, index: int) -> bool:
    """Whether that GPU has the shared memory for it, of which a product's tiles take much."""
    shared, driver = binary.metadata.shared, triton.runtime.driver.active
    return shared <= _LEAST_SHARED_BYTES or shared <= driver.utils.get_device_properties(index)["max_shared_mem"]


def build_launcher(binary: Any) -> None:
    """Has Triton build the C function that launches a binary, so that `load` finds it in the cache on disk.

    NVIDIA's back end in 3.6, and Intel's, run a C compiler for each signature. It needs no device to be current.
    """
    triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)


def load(binary: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """Loads a binary on the current device. Launch it with `run(programs, 1, 1, stream, *handles, *arguments)`.

    The arguments include the compile-time ones, and a tensor may be given as its address.
    """
    run = binary.run
    launch_metadata = enter_hook = exit_hook = None
    return run, (binary.function, binary.packed_metadata, launch_metadata, enter_hook, exit_hook)


def backend_names() -> set[str]:
    """The back ends of the Triton that is installed, such as "nvidia" and "intel"."""
    return set(triton.backends.backends)


def nvidia_tool(name: str) -> str:
    """The path of "ptxas", "cuobjdump" or "nvdisasm"."""
    return getattr(triton.knobs.nvidia, name).path


# Interpreting


@dataclasses.dataclass(frozen=True)
class InterpreterParts:
    builder: Any  # the class that carries out each instruction on NumPy arrays
    semantic: Any  # the class that checks types and broadcasts, for the compiler and the interpreter alike
    handle: Any  # the class that holds an array and its dtype
    is_builtin: Callable[[object], bool]  # whether a function of the language must be given `_semantic`


def interpreter_parts() -> InterpreterParts:
    # Imported here because only emulation needs them, and the Triton that builds SPIR-V without a GPU lacks some.
    from triton.language.semantic import TritonSemantic
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    return InterpreterParts(InterpreterBuilder, TritonSemantic, TensorHandle, tl.core.is_builtin)
