"""Compares the evaluator of the tile IR with the kernel's, at each launch of a random program.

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

        def difference(function):
            *got, faults = evaluate(before, functools.partial(evaluate_function, function))
            if faults or want[-1]:
                return faults != want[-1] and f"the faults are {faults}, and not {want[-1]}"
            return next(filter(None, (judge.difference(k, got[k], want[k]) for k in written)), None)

        steps = self.tiles(kernel)
        for name, function in steps:
            verify_function(function, name)
        for name, function in steps if steps and difference(steps[-1].function) else ():
            assert not difference(function), f"after {name}, {difference(function)}\n{function}"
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
    """Of eight programs, four are small, one is large, and three have products. The CPU tiles only those."""
    if seed % 8 < 4:
        program = Generator(seed).program()
        return compile(program.function(), program.dynamic, _OnGpu)(*(x.clone() for x in program.inputs))
    if seed % 8 == 4:
        fn, arguments, dynamic = tilings.program(seed)
        return compile(fn, dynamic, _OnGpu)(*arguments)
    program, device = products.ProductProgram(seed), _OnGpu if seed % 8 == 5 else _OnCpu
    return products.observe(program, compile(program.function(), program.dynamic, device), 0)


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
        if seed % 8 < 4 and engines.check(seed) == UPSTREAM:
            return UPSTREAM
        raise AssertionError(f"tiles, seed {seed}: {error}") from error
    return AGREES
