"""The IR as data: interning, the verifier, the printer, and plans that can be stored and run by themselves."""

import math
import pickle
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from refcompiler import RefcompilerError, pipeline
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.evaluate import evaluate_program
from refcompiler.ir.verify import verify_program
from refcompiler.options import Options
from refcompiler.runtime.executable import Executable
from tests.harness import CPU

HERE = torch.device("cpu")
ORIGIN = pg.Origin("add", "aten.add.Tensor", "model.py", 7, "return a + b")
X, HALF = ex.Value("x", torch.float32, (4,), HERE), ex.Value("h", torch.float16, (4,), HERE)
Y = ex.Value("y", torch.float32, (4,), HERE)


def element(value, index=None):
    return ex.Load(value, (ix.axis(0) if index is None else index,))


def program_of(step):
    strides = dict.fromkeys((X, HALF, Y), (1,))
    return pg.Program(
        "test", (X, HALF), (replace(step, origins=(ORIGIN,)),), (pg.Ref.whole(Y, (1,)),), strides, {}, {}, {}
    )


def test_equality_is_identity():
    assert ex.op("add", element(X), ex.const(1, torch.float32)) is ex.op(
        "add", element(X), ex.const(1.0, torch.float32)
    )
    assert ex.const(0.0, torch.float32) is not ex.const(-0.0, torch.float32)
    assert ex.const(math.nan, torch.float32) is ex.const(math.nan, torch.float32)
    assert pickle.loads(pickle.dumps(element(X))) is element(X)


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        (pg.Map(Y, ex.Op("add", (element(X), element(HALF)))), "add has operands"),
        (pg.Map(Y, ex.Cast(ex.Op("exp", (element(HALF),)), torch.float32)), "not defined on torch.float16"),
        (pg.Map(Y, element(HALF)), "where .* is needed"),
        (pg.Map(Y, element(Y)), "used before it is defined"),
        (pg.Map(Y, element(X, ix.axis(1))), "not an axis"),
        (pg.Map(Y, element(X, ix.Indirect(element(X), 4))), "not an int64"),
        (
            pg.Extern(pg.Operator("aten.mm.default"), (pg.Ref.whole(X, (1,)), pg.Ref.whole(HALF, (1,))), {}, Y, ""),
            "mixes torch.float16 and torch.float32",
        ),
    ],
)
def test_the_verifier_names_the_problem_and_the_users_line(step, problem):
    with pytest.raises(RefcompilerError, match=rf"(?s){problem}.*model.py:7: return a \+ b"):
        verify_program(program_of(step))


def test_the_evaluator_catches_a_read_out_of_bounds():
    with pytest.raises(RefcompilerError, match="reaches outside x"):
        evaluate_program(program_of(pg.Map(Y, element(X, ix.add(ix.axis(0), 1)))), [torch.ones(4), None])


def sample(x, w, ids):
    return F.pad(x @ w, (1, 0))[ids].softmax(-1)


def sample_graph(**keywords):
    args = [torch.randn(5, 6), torch.randn(6, 7), torch.tensor([4, -1, 0])]
    return CPU.explain(sample, **keywords)(*args).graphs[0], args


def test_a_program_prints_with_the_users_names_and_lines():
    graph, _ = sample_graph()
    assert str(graph.program).startswith("program inference(x: float32[5, 6], w: float32[6, 7], ids: int64[3]):")
    assert "# return F.pad(x @ w, (1, 0))[ids].softmax(-1)" in str(graph.program)
    assert "fold max(" in "".join(map(str, graph.plan.kernels.values()))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_plan_survives_pickling(dynamic):
    graph, args = sample_graph(dynamic=dynamic)
    plan, tensors = pickle.loads(pickle.dumps(graph.plan)), iter(args)
    inputs = [next(tensors) if isinstance(x, str) else graph.program.hints[x] for x in plan.inputs]
    run = Executable(plan, pipeline.emit(plan, Options())[0], Options()).entry_point()
    torch.testing.assert_close(run(inputs)[0], sample(*args))


@pytest.mark.parametrize("shift", [-1, 1])
def test_the_verifier_rejects_an_access_that_it_cannot_prove(shift):
    at = ix.add(ix.axis(0), shift)
    with pytest.raises(RefcompilerError, match="may reach outside a tensor"):
        verify_program(program_of(pg.Map(Y, element(X, at))))
    zero = ex.const(0, torch.float32)
    verify_program(program_of(pg.Map(Y, ex.guarded(ex.in_range(at, 4, (4,)), element(X, at), zero))))
    with pytest.raises(RefcompilerError, match="may reach outside a tensor"):
        verify_program(program_of(pg.Map(Y, ex.guarded(ex.in_range(at, 4, (4,)), zero, element(X, at)))))


@pytest.mark.parametrize(
    ("method", "shape"), [("expand", (5,)), ("expand", ()), ("reshape", (2, 3)), ("reshape", (-2, -2))]
)
def test_an_array_refuses_a_shape_that_it_cannot_take(method, shape):
    with pytest.raises(ValueError, match=r"shape \[4\]"):
        getattr(Array.of(X), method)(shape)
