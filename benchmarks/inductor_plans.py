"""Has Inductor write its Triton for an H100 that is not there, and reads the launches from it. Nothing is built.

Importing it changes the process for good.
"""

import math
import re
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils._triton
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.launches import Launch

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
    driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    torch.utils._triton.has_triton = lambda: True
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
from torch._inductor.codegen.wrapper import KernelCallLine  # noqa: E402
from torch._inductor.graph import GraphLowering  # noqa: E402


def compiler(launches: list[Launch]) -> Callable[..., Any]:
    """A back end for fake tensors, which adds to `launches`."""

    def plan_only(graph: GraphLowering) -> SimpleNamespace:
        graph.codegen()
        sources = {name: source for source, name in graph.wrapper_code.src_to_kernel.items()}
        calls = (line for line in graph.wrapper_code.lines if isinstance(line, KernelCallLine) and line.triton)
        launches.extend(_launch(graph, call, sources[call.kernel_name]) for call in calls)
        traced = [getattr(node, "meta", {}).get("val") for node in graph.module.graph.output_node().args[0]]
        graph.cache_key, graph.cache_path, graph.cache_linemap = "", __file__, []
        return SimpleNamespace(call=lambda _: list(map(_like, traced)), runner=None, __file__=__file__, key="")

    GraphLowering.compile_to_module = plan_only
    return lambda captured, inputs: compile_fx.compile_fx(captured, inputs)


def _like(x: Any) -> Any:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) if torch.is_tensor(x) else x


def _launch(graph: GraphLowering, call: KernelCallLine, source: str) -> Launch:
    source = re.sub(r"Placeholder\.\w+|KERNEL_NAME|DESCRIPTIVE_NAME", "kernel", source)
    kernel = PyCodeCache.load(source).kernel
    numbers = [arg if isinstance(arg, str) else int(arg) for arg in call.call_args]
    # It times several configurations on a GPU. It is credited here with the one that has the most programs.
    programs = max(math.prod(kernel._interpret_args_grid(tuple(numbers), each)[1]) for each in kernel.configs)
    arguments = dict(zip(kernel.fn.arg_names, numbers, strict=False))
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
            moved[kind] += min(count, int(buffer.get_layout().storage_size())) * buffer.get_dtype().itemsize
    return Launch(call.kernel_name, programs, moved["load"], moved["store"] + moved["atomic_add"])
