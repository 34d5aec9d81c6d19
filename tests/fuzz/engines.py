"""Traces a random program once, and runs it through every way that we have of executing the IR."""

import torch
from torch.fx import Interpreter

from refcompiler import pipeline
from refcompiler.ir.evaluate import evaluate_kernel, evaluate_program
from refcompiler.options import parse
from refcompiler.runtime import host
from tests.fuzz.generator import AGREES, UPSTREAM, Generator, layout_of


def _evaluated_kernels(graph):
    launchers = {
        name: lambda *args, kernel=kernel: evaluate_kernel(kernel, *args) for name, kernel in graph.plan.kernels.items()
    }
    return graph.executable.link(graph.plan, launchers=launchers)


def _as_traced(aten, args):
    """Compiled outputs have the traced strides, so a trace that predicts others than eager's is at fault itself."""
    outputs = Interpreter(aten).boxed_run(args)
    for x, node in zip(outputs, aten.graph.output_node().args[0], strict=True):
        if isinstance(x, torch.Tensor) and x.numel():
            traced = [k if isinstance(k, int) else k.node.hint for k in node.meta["val"].stride()]
            assert all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), traced, strict=True))
    return outputs


def _engines(aten, role):
    on_cpu = pipeline.compile_aten(aten, role, parse("cpu"))
    return {
        "PyTorch's own trace": lambda args: _as_traced(aten, args),
        "the program evaluator": lambda args: evaluate_program(on_cpu.program, args, host.operator),
        "C": on_cpu.executable.entry_point(),
        "the kernel evaluator": _evaluated_kernels(on_cpu),
        "emulated Triton": (emulated := pipeline.compile_aten(aten, role, parse("cuda", True))).executable.link(
            emulated.plan
        ),
    }


ENGINES = ["PyTorch's own trace", "the program evaluator", "the kernel evaluator", "C", "emulated Triton"]


def _observe(fn, program):
    inputs = [x.clone() for x in program.inputs]
    tensors = [*fn(*inputs), *inputs]
    return tensors, layout_of(tensors)


def _compare(got, want):
    for x, y in zip(got[0], want[0], strict=True):
        inexact = y.dtype in (torch.float32, torch.float64)
        torch.testing.assert_close(x, y, rtol=1e-4 * inexact, atol=1e-3 * inexact)
    assert got[1] == want[1], f"storage sharing and strides are {got[1]}, and in eager {want[1]}"


def check(seed):
    """Raises if an engine differs from eager. PyTorch's own trace may fail, or give other strides."""
    program, chosen, reached = Generator(seed).program(), [ENGINES[0]], []

    def compile_graph(aten, role, boundary):
        reached.append(True)
        engines = _engines(aten, role)
        return lambda args: engines[chosen[0]](args), ()

    def backend(captured, inputs):
        return pipeline.compile_captured(captured, inputs, parse(), build=compile_graph)

    torch.compiler.reset()
    want = _observe(program.function(), program)
    compiled = torch.compile(program.function(), backend=backend, dynamic=program.dynamic)
    for chosen[0] in ENGINES:
        try:
            _compare(_observe(compiled, program), want)
        except Exception as error:
            in_our_compile = reached and isinstance(error, torch._dynamo.exc.BackendCompilerFailed)
            if (
                chosen[0] == ENGINES[0]
                and not in_our_compile
                and not str(error).startswith(("Tensor-likes", "Scalars"))
            ):
                return UPSTREAM
            raise AssertionError(f"seed {seed} fails in {chosen[0]} {program}\n{error}") from error
    return AGREES
