"""Counts the memory that a training step holds with and without graph trees, and the bytes that its replays copy.

It needs no GPU. A GPU's plans run on CPU tensors with their kernels left out, and a graph's pool is taken to be the
most that its capture had allocated at once.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import refcompiler
from benchmarks import gpu_workloads
from benchmarks.memory import held_bytes, peak_bytes
from benchmarks.programs import Program
from benchmarks.tables import aligned, megabytes
from benchmarks.workload import Workload
from refcompiler.backends.cuda import CUDA
from refcompiler.ir.program import flat
from tools.workloads import Emitter

_STEPS = 5  # after which every recording has been made
_CPU = torch.device("cpu")
_LLAMA = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "use_cache": False}
_SIZES = {
    "llama_8_layers": ("LlamaForCausalLM", {"batch": (8, 256), "vocab_size": 2048, "num_hidden_layers": 8} | _LLAMA),
    "resnet50": ("ResNetForImageClassification", {"batch": (16, 224, 224, 3), "num_labels": 1000}),
}


@dataclass(eq=False)
class _Pool:
    bytes: int = 0


class _CountingDriver:
    def __init__(self) -> None:
        self.replayed: list[tuple[_Pool, int]] = []

    def ready(self) -> bool:
        return True

    def new_pool(self) -> _Pool:
        return _Pool()

    def capture(self, work: Callable[[], object], pool: _Pool) -> Any:
        kept, copied = [], []

        class Copies(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                if function is torch.Tensor.copy_:
                    copied.append(args[0].nbytes)
                return function(*args, **(kwargs or {}))

        with Copies():
            pool.bytes = max(pool.bytes, peak_bytes(lambda: kept.extend(flat(work())), _CPU))
        return pool, sum(copied), kept

    def replay(self, graph: Any) -> None:
        self.replayed.append(graph)


class _Device(Emitter):
    driver = _CountingDriver()

    def graph_driver(self, index: int | None) -> Any:
        return self.driver


def measure(workload: Workload, mode: str | None) -> tuple[int, int]:
    """The most bytes that a step holds beside its weights and inputs, and those that its graphs copy."""
    torch.compiler.reset()
    refcompiler.register_device(device := _Device(CUDA))
    replayed, before = device.driver.replayed, held_bytes()
    step = workload.step(refcompiler.compile(workload.function, device=device.name, emulate=True, mode=mode))
    for _ in range(_STEPS if mode else 1):
        step()
    replayed.clear()
    peak = peak_bytes(step, _CPU)
    # What a graph leaves in its pool is also among what is held.
    in_pools = sum({x.data_ptr(): x.untyped_storage().nbytes() for *_, kept in replayed for x in kept}.values())
    pools, copied = sum(pool.bytes for pool in {each[0] for each in replayed}), sum(each[1] for each in replayed)
    replayed.clear()
    return held_bytes() - before - in_pools + pools + peak, copied


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.graph_memory", description=__doc__).parse_args()
    rows = [["step", "ungraphed", "graphed", "copied"]]
    for name, (architecture, sizes) in _SIZES.items():
        workload = Program(partial(gpu_workloads.training_step, architecture, sizes, {}), torch.bfloat16)("cpu")
        (plain, _), graphed = measure(workload, None), measure(workload, "reduce-overhead")
        rows.append([name, *map(megabytes, (plain, *graphed))])
    print(aligned(rows))


if __name__ == "__main__":
    main()
