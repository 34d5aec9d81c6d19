"""Compiles programs for a GPU that is not there, and runs what comes out on CPU tensors."""

import contextlib
import functools

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from refcompiler.backends import registry
from refcompiler.backends.triton.device import EmulatedDevice
from refcompiler.capture.backend import capture
from refcompiler.conformance.autocast import STEPS
from refcompiler.ir.evaluate import evaluate_program
from refcompiler.ir.expr import Value
from refcompiler.ir.plan import Call, Launch
from refcompiler.ir.program import map_tree
from refcompiler.options import Options
from refcompiler.pipeline import backend
from refcompiler.runtime.graphs.tree import tree_of


@functools.cache
def _interpreter(gpu):
    """The GPU's rules and kernels, with Triton's interpreter to run them."""
    real = registry.get(gpu)
    device = EmulatedDevice(real.family)
    device.eager = real.eager
    return device


class _Interpreted(Options):
    def target(self, where):
        return registry.get("cpu") if where.type == "cpu" else _interpreter(where.type)


class _AllOnCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        args, kwargs = map_tree(lambda x: torch.device("cpu") if isinstance(x, torch.device) else x, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _compile(fn, graphs, **options):
    return capture(fn, backend(_Interpreted(**options), graphs.append), dynamic=False, fullgraph=True)


@contextlib.contextmanager
def _autocast(gpu, dtype):
    """`torch.autocast` turns itself off when it finds no such GPU."""
    torch.set_autocast_dtype(gpu, dtype)
    torch.set_autocast_enabled(gpu, True)
    try:
        yield
    finally:
        torch.set_autocast_enabled(gpu, False)
        torch.clear_autocast_cache()


def _dtypes_of_a_step(fn, shapes, gpu, dtype):
    with FakeTensorMode(allow_non_fake_inputs=True):
        args = [torch.empty(shape, device=gpu, requires_grad=True) for shape in shapes]
        with _autocast(gpu, dtype):
            outputs = fn(*args)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        gradients = torch.autograd.grad(outputs, args, [torch.empty_like(x) for x in outputs])
    return [str(x.dtype) for x in (*outputs, *gradients)]


def _example(value):
    assert isinstance(value, Value)
    x = torch.rand(value.shape) + 0.25 if value.dtype.is_floating_point else torch.randint(2, value.shape)
    return x.to(value.dtype)


def _check_against_the_evaluator(graph):
    program = graph.program
    inputs = [
        torch.empty_strided(x.shape, program.strides[x], dtype=x.dtype).copy_(_example(x)) for x in program.inputs
    ]
    with _AllOnCpu():
        want = evaluate_program(program, [x.clone() for x in inputs])
        got = graph.executable.entry_point()(inputs)
    return got, want


def autocast_step(fn, shapes, dtype, gpu):
    graphs = []
    dtypes = _dtypes_of_a_step(_compile(fn, graphs), shapes, gpu, dtype)
    assert [graph.role for graph in graphs] == ["forward", "backward"]
    for graph in graphs:
        # A float32 result may follow from a low-precision one, whose last bit depends on the order of a sum.
        step = torch.finfo(dtype).eps
        torch.testing.assert_close(*_check_against_the_evaluator(graph), rtol=2 * step, atol=step)
    return {
        "dtypes": dtypes,
        "eager_dtypes": _dtypes_of_a_step(fn, shapes, gpu, dtype),
        "ir": [str(graph.program).replace(gpu, "gpu") for graph in graphs],
    }


def _classifier(x, w, scale, shift):
    hidden = F.layer_norm(F.gelu(x @ w), scale.shape, scale, shift)
    return F.cross_entropy(F.linear(hidden, w, shift), torch.arange(len(x), device=x.device))


AUTOCAST = {
    "classifier": (_classifier, [(6, 8), (8, 8), (8,), (8,)], torch.float16),
    "written_out_attention": (*STEPS["written_out_attention"], torch.bfloat16),
    "sum_exp_pow": (*STEPS["sum_exp_pow"], torch.float16),
    "cat_of_both_dtypes": (*STEPS["cat_of_both_dtypes"], torch.bfloat16),
}


def library_calls_of_a_step(fn, shapes, gpu):
    graphs = []
    _dtypes_of_a_step(_compile(fn, graphs), shapes, gpu, torch.bfloat16)
    return {"library_calls": [call.op.path for graph in graphs for call in graph.plan.every(Call)]}


def mixed_program(fn, make_inputs, on_gpu, gpu):
    """Runs under graph trees, with new values at each call. `on_gpu` says which inputs are traced there."""
    graphs, tree = [], tree_of(_interpreter(gpu), 0)
    examples, places = make_inputs(), [gpu if flag else "cpu" for flag in on_gpu]
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [torch.empty(x.shape, dtype=x.dtype, device=at) for x, at in zip(examples, places, strict=True)]
        traced, eager = _compile(fn, graphs, mode="reduce-overhead")(*fakes), fn(*fakes)
    assert (traced.device, traced.dtype) == (eager.device, eager.dtype)
    (graph,), run = graphs, graphs[0].executable.entry_point()
    kinds = [(x.shape, x.dtype, x.device) for x in fakes]  # no two inputs of a case are alike
    order = [kinds.index((x.shape, x.dtype, x.device)) for x in graph.program.inputs]
    tree.counts.clear()
    for _ in range(5):
        ours = make_inputs()
        theirs = [x.clone() for x in ours]
        with _AllOnCpu():
            got = run([ours[k] for k in order])[-1]
        torch.testing.assert_close((got, ours), (fn(*theirs), theirs))
    instructions, split = graph.plan.instructions, graph.executable.graphed.split
    return {
        "kernels": [i.device.type.replace(gpu, "gpu") for i in instructions if isinstance(i, Launch)],
        "library_calls": [i.reason for i in instructions if isinstance(i, Call)],
        "regions": len(split.regions),
        "outside": [each.reason for each in split.outside],
        "replays": tree.counts["replays"],
    }


def host_scalars(x, scale, count, flag):
    return torch.where(x > 0, x * scale.exp(), x + count) * flag


def round_trip(x, host):
    return (x.sin().cpu() + host).to(x.device).cos()


def step_counter(x, step):
    y = x.tanh() @ x
    step += 1
    return y / step.sqrt()


def into_a_host_buffer(x, buffer):
    buffer.copy_(x.sum(0))
    return x * 2


def host_indices(x, at):
    return x[at] + 1


def _choice(*values, dtype=None):
    return torch.tensor(values, dtype=dtype)[torch.randint(len(values), ())].clone()


MIXED = {
    "host_scalars": (
        host_scalars,
        lambda: [torch.randn(8), _choice(0.5, 1.5, dtype=torch.float64), _choice(3), _choice(True)],
        [True, False, False, False],
    ),
    "round_trip": (round_trip, lambda: [torch.randn(8), torch.randn(8)], [True, False]),
    "step_counter": (step_counter, lambda: [torch.randn(4, 4), _choice(1.0, 2.0)], [True, False]),
    "into_a_host_buffer": (into_a_host_buffer, lambda: [torch.randn(3, 4), torch.randn(4)], [True, False]),
    "host_indices": (host_indices, lambda: [torch.randn(5, 2), torch.randint(5, (3,))], [True, False]),
}

CASES = {name: functools.partial(autocast_step, *case) for name, case in AUTOCAST.items()}
CASES |= {name: functools.partial(mixed_program, *case) for name, case in MIXED.items()}
CASES["log_sigmoid"] = functools.partial(library_calls_of_a_step, lambda x: F.logsigmoid(x), [(4, 19)])
