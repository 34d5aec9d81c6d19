"""Has Inductor write its Triton for an H100 that is not there, and builds and counts each launch.

Importing it changes the process for good.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import sympy
import torch
import torch.utils._triton
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.launches import Launch, library_launches, sectors_and_instructions
from refcompiler.torch_internals.values import size_hints

_TARGET = GPUTarget("cuda", 90, 32)
_H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    gcnArchName="",
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)


def _install_h100() -> None:
    driver = SimpleNamespace(get_current_target=lambda: _TARGET, get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    torch.utils._triton.has_triton = lambda **kinds: True
    answers = {"get_device_properties": _H100, "get_device_capability": (9, 0), "get_device_name": _H100.name}
    for name, answer in (answers | {"current_device": 0}).items():
        setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import compile_fx, config
    from torch._inductor.fx_passes import joint_graph
    from torch._inductor.runtime import triton_helpers

    CudaInterface.get_device_properties = CudaInterface.Worker.get_device_properties = staticmethod(lambda *_: _H100)
    CudaInterface.get_compute_capability = staticmethod(lambda *_: 90)
    CudaInterface.current_device = staticmethod(lambda: 0)
    triton_helpers.set_driver_to_gpu = lambda: None
    config.fx_graph_cache, config.compile_threads = False, 1
    torch._functorch.config.enable_autograd_cache = False
    # These run kernels while compiling.
    config.shape_padding = config.joint_graph_constant_folding = False
    joint_graph.lazy_init = compile_fx._check_triton_bf16_support = lambda *args, **kwargs: None


_install_h100()

from torch._inductor import compile_fx  # noqa: E402
from torch._inductor.codecache import PyCodeCache  # noqa: E402
from torch._inductor.codegen.wrapper import (  # noqa: E402
    AllocateLine,
    FreeIfNotReusedLine,
    FreeLine,
    KernelCallLine,
    ReuseLine,
)
from torch._inductor.graph import GraphLowering  # noqa: E402
from torch._inductor.ir import MultiOutput  # noqa: E402

_counted: dict[tuple[Any, ...], tuple[float, float]] = {}


def compiler(launches: list[Launch], index_bound: int) -> Callable[..., Any]:
    """A back end for fake tensors, which adds to `launches`."""

    def count(graph: GraphLowering) -> None:
        sources = {name: source for source, name in graph.wrapper_code.src_to_kernel.items()}
        calls = (line for line in graph.wrapper_code.lines if isinstance(line, KernelCallLine) and line.triton)
        launches.extend(_launch(graph, call, sources[call.kernel_name], index_bound) for call in calls)
        launches.extend(_library_launches(graph))

    return _planner(count)


def peak_finder(peaks: list[int]) -> Callable[..., Any]:
    """One that adds the most bytes that each graph holds. It leaves out what library calls allocate themselves."""

    def follow(graph: GraphLowering) -> None:
        saved = (
            name for name in graph.graph_inputs if graph.is_backward and not name.startswith(("primals", "tangents"))
        )
        live = {name: _bytes(graph, name) for name in saved}
        for line in graph.wrapper_code.lines:
            if isinstance(line, AllocateLine):
                live[line.node.get_name()] = _bytes(graph, line.node.get_name())
            elif isinstance(line, ReuseLine):
                live[line.reused_as.get_name()] = live.pop(line.node.get_name(), 0)
            elif isinstance(line, FreeLine) or (isinstance(line, FreeIfNotReusedLine) and not line.is_reused):
                live.pop(line.node.get_name(), 0)
            peaks.append(sum(live.values()))

    return _planner(follow)


def _planner(observe: Callable[[GraphLowering], None]) -> Callable[..., Any]:
    def plan_only(graph: GraphLowering) -> SimpleNamespace:
        graph.codegen()
        observe(graph)
        traced = [getattr(node, "meta", {}).get("val") for node in graph.module.graph.output_node().args[0]]
        graph.cache_key, graph.cache_path, graph.cache_linemap = "", __file__, []
        return SimpleNamespace(call=lambda _: list(map(_like, traced)), runner=None, __file__=__file__, key="")

    GraphLowering.compile_to_module = plan_only
    return lambda captured, inputs: compile_fx.compile_fx(captured, inputs)


def _like(x: Any) -> Any:
    if not torch.is_tensor(x):
        return _traced_size(x)
    shape, strides = (list(map(_traced_size, sizes)) for sizes in (x.shape, x.stride()))
    return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)


def _traced_size(x: Any) -> Any:
    return x.node.hint if isinstance(x, torch.SymInt) else x


def _number(graph: GraphLowering, size: Any) -> int:
    """What an argument was when traced. One that is computed on the host has a name."""
    size = getattr(size, "inner_expr", size)
    size = sympy.sympify(size).xreplace(graph.sizevars.inv_precomputed_replacements)
    return int(size.xreplace(size_hints(graph.sizevars.shape_env)))


def _bytes(graph: GraphLowering, name: str) -> int:
    buffer = graph.try_get_buffer(name)
    if buffer is None or not buffer.has_tensor_output():
        return 0
    return _number(graph, buffer.get_layout().storage_size()) * buffer.get_dtype().itemsize


def _library_launches(graph: GraphLowering) -> Iterator[Launch]:
    for node in graph.scheduler.nodes:
        if node.is_extern() and (op := getattr(node.node, "op_overload", None)):
            # A call with several results has none of its own: each is taken from it by a node that follows.
            users = [user.node for output in node.get_outputs() for user in output.users]
            results = [node, *(user for user in users if isinstance(getattr(user, "node", None), MultiOutput))]
            read = sum(_bytes(graph, name) for name in {each.name for each in node.read_writes.reads})
            written = sum(_bytes(graph, name) for result in results for name in result.get_buffer_names())
            yield from library_launches(str(op), read, written)


def _count(kernel: Any, config: Any, arguments: Mapping[str, Any], index_bound: int) -> tuple[float, float]:
    meta = kernel._create_compile_meta(config)
    source = ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
    binary = triton.compile(source, target=_TARGET, options=kernel._create_compile_options(config, meta))
    passed = {name: kind for name, kind in meta["signature"].items() if name not in meta["constants"]}
    values = [kind if kind.startswith("*") else arguments[name] for name, kind in passed.items()]
    grid = kernel._interpret_args_grid(tuple(arguments.values()), config)[1]
    return sectors_and_instructions(binary, values, grid, index_bound)


def _launch(graph: GraphLowering, call: KernelCallLine, source: str, index_bound: int) -> Launch:
    source = re.sub(r"Placeholder\.\w+|KERNEL_NAME|DESCRIPTIVE_NAME", "kernel", source)
    kernel = PyCodeCache.load(source).kernel
    kinds = kernel.triton_meta["signature"]
    arguments = {
        name: arg if kinds[name].startswith("*") else _number(graph, arg)
        for name, arg in zip(kernel.fn.arg_names, call.call_args, strict=False)
    }
    # It times several configurations on a GPU. It is credited here with the most programs that any of them has, and
    # with the counts of the one whose sectors and instructions have the least product.
    programs = max(math.prod(kernel._interpret_args_grid(tuple(arguments.values()), x)[1]) for x in kernel.configs)
    if (key := (source, *(x for x in arguments.values() if isinstance(x, int)), index_bound)) not in _counted:
        _counted[key] = min((_count(kernel, x, arguments, index_bound) for x in kernel.configs), key=math.prod)
    extents = {name: size for name, size in arguments.items() if name.endswith("numel")}
    rows = math.prod(size for name, size in extents.items() if not name.startswith("r")) if extents else math.inf
    length = math.prod(size for name, size in extents.items() if name.startswith("r"))

    # By the rule for our own kernels: a loop is a sweep, and so is all that lies outside the loops.
    accesses: Counter[tuple[str, str, int]] = Counter()
    loops = 0
    for line in source.partition("@triton.jit\ndef kernel")[2].splitlines():
        loops += line.startswith("    for ")
        for kind, pointer, rest in re.findall(r"tl\.(load|store|atomic_add)\((\w+) \+ (.*)", line):
            sweep = loops if kind == "load" and line.startswith(" " * 8) else 0
            accesses[kind, pointer, sweep] += rows * (length if re.search(r"\br\d_", rest) else 1)
    moved: Counter[str] = Counter()
    for (kind, pointer, _), count in accesses.items():
        # A workspace holds partial results, which are few.
        if isinstance(name := arguments.get(pointer), str) and (buffer := graph.try_get_buffer(name)):
            moved[kind] += min(count * buffer.get_dtype().itemsize, _bytes(graph, name))
    return Launch(call.kernel_name, programs, moved["load"], moved["store"] + moved["atomic_add"], *_counted[key])
