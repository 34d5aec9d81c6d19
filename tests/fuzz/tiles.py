"""Compares the evaluator of the tile IR with the kernel's, after every pass, at each launch of a random program.

The programs are those of the other generators, half of them under a random schedule. Nothing is built, so this is the
quickest way to try a change to a pass.
"""

import dataclasses
import functools
import random

import torch

import refcompiler
from refcompiler.backends import cuda
from refcompiler.backends.cpu import Cpu
from refcompiler.backends.device import KernelSource
from refcompiler.backends.triton.device import EmulatedDevice
from refcompiler.ir.evaluate import evaluate_kernel
from refcompiler.ir.tile.evaluate import evaluate_function
from refcompiler.ir.tile.verify import verify_function
from refcompiler.workbench.verify.closeness import Judge, coarsest
from refcompiler.workbench.verify.replay import copied
from tests.fuzz import engines, products, tilings
from tests.fuzz.generator import AGREES, UPSTREAM, Generator


class _Comparing:
    """Gets the kernels that a device would, and runs them in both evaluators."""

    emulated = True

    def emulator(self):
        return self

    def emit(self, name, kernel):
        super().emit(name, kernel)  # the device's own passes and its printer must take it too
        return KernelSource(name, str(kernel), {"kernel": kernel})

    def build(self, sources, options):
        return [functools.partial(self._launch, source.settings["kernel"]) for source in sources]

    def _launch(self, kernel, *args):
        written = [k for k, buffer in enumerate(kernel.buffers) if buffer in kernel.written]
        before = [copied(x) if k in written else x for k, x in enumerate(args)]

        def evaluate(given, run=None):
            given = [copied(x) if k in written else x for k, x in enumerate(given)]
            return [*given, run(*given) if run else evaluate_kernel(kernel, *given)]

        want, judge = evaluate(before), Judge(evaluate, before, coarsest(kernel.nodes))
        for name, function in self.tiles(kernel):
            verify_function(function, name)
            got = evaluate(before, functools.partial(evaluate_function, function))
            assert got[-1] == want[-1], f"after {name}, the faults are {got[-1]}, and not {want[-1]}\n{function}"
            for k in written if not want[-1] else ():
                difference = judge.difference(k, got[k], want[k])
                assert not difference, f"after {name}, in {kernel.buffers[k]}, {difference}\n{function}"
        return evaluate_kernel(kernel, *args)


class _OnCpu(_Comparing, Cpu):
    name = "tiles_on_cpu"

    @property
    def capabilities(self):
        return dataclasses.replace(super().capabilities, batches=False)


class _OnGpu(_Comparing, EmulatedDevice):
    def __init__(self):
        super().__init__(cuda.device().family)
        self.name = "tiles_on_gpu"


def _run(seed, compile):
    kind, number = seed % 4, seed // 4
    if kind == 0:
        program = Generator(number).program()
        return compile(program.function(), program.dynamic, _OnGpu)(*(x.clone() for x in program.inputs))
    if kind == 1:
        fn, arguments, dynamic = tilings.program(number)
        return compile(fn, dynamic, _OnGpu)(*arguments)
    program = products.ProductProgram(number)
    return products.observe(program, compile(program.function(), program.dynamic, _OnGpu if kind == 2 else _OnCpu), 0)


def check(seed):
    draw = random.Random(seed)
    options = {"schedule_policy": lambda choice: draw.choice(choice.options) if choice.loops else choice.options[0]}

    def compile(fn, dynamic, device):
        refcompiler.register_device(comparing := device())
        steered = options if draw.random() < 0.5 else {}
        return refcompiler.compile(fn, device=comparing.name, emulate=True, dynamic=dynamic, options=steered)

    torch.compiler.reset()
    try:
        _run(seed, compile)
    except Exception as error:
        if seed % 4 == 0 and engines.check(seed // 4) == UPSTREAM:
            return UPSTREAM
        raise AssertionError(f"tiles, seed {seed}: {error}") from error
    return AGREES
