"""Emitted kernels give PyTorch's answers in the interpreter, and the interpreter shows what a GPU would get wrong."""

import math
import os
import subprocess
import sys

import pytest
import torch

from refcompiler.backends import cuda, xpu
from refcompiler.backends.device import BuildOptions
from refcompiler.ir import index as ix
from refcompiler.ir.errors import DeviceError
from refcompiler.ir.expr import Fault, cast, const, guarded, index_value, non_negative, op
from refcompiler.ir.ops import DTYPES, OPS
from tests.backends.triton import kernels as k
from tests.backends.triton.kernels import CASES, i0

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 1e-40, 1e30, -7.0, math.inf, -math.inf, math.nan]


def run(kernel, args, family=cuda):
    device = family.device().emulator()
    (launch,) = device.build([device.emit("kernel", kernel)], BuildOptions(None))
    return launch(*args)


def mapped(function, *inputs):
    kernel, args = k.elementwise(function, *inputs)
    assert run(kernel, args) == 0
    return args[-1]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if expected.is_floating_point():
        assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("family", [cuda, xpu], ids=["cuda", "xpu"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, family):
    case = CASES[name]()
    assert run(case.kernel, case.args, family) == 0
    case.check(case.args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", [name for name in OPS if torch.float32 in OPS[name].dtypes and OPS[name].arity < 3])
def test_float_op(name, dtype):
    values = torch.tensor(SPECIAL, dtype=dtype)
    inputs = [values] if OPS[name].arity == 1 else torch.cartesian_prod(values, values).T.contiguous()
    actual, reference = mapped(lambda *args: op(name, *args), *inputs), k.torch_function(name)
    if name in ("min", "max", "sqrt"):  # PyTorch leaves open which zero is the greater, and its roots may be 1 ulp off
        torch.testing.assert_close(actual, reference(*inputs), rtol=2e-7 * (name == "sqrt"), atol=0, equal_nan=True)
    elif OPS[name].cost < 20 or name == "nextafter":
        assert_same_bits(actual, reference(*inputs))
    else:  # one element at a time, because PyTorch's vectorized fmod overflows
        expected = torch.stack([reference(*(x.double() for x in xs)) for xs in zip(*inputs, strict=True)])
        torch.testing.assert_close(actual, expected.to(dtype), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
@pytest.mark.parametrize("name", [name for name in OPS if torch.int32 in OPS[name].dtypes and OPS[name].arity < 3])
def test_integer_op(name, dtype):
    info = torch.iinfo(dtype)
    left = torch.tensor([info.min, info.max, 0, 1, -1, -7, 100]).to(dtype)
    right = {"sh": [0, 1, info.bits - 1], "id": [1, 3, -3], "ir": [1, 3, -3]}.get(name[:2])
    inputs = torch.cartesian_prod(left, torch.tensor(right).to(dtype) if right else left).T.contiguous()
    inputs = inputs[: OPS[name].arity]
    assert_same_bits(mapped(lambda *args: op(name, *args), *inputs), k.torch_function(name)(*inputs))


@pytest.mark.parametrize("source", sorted(DTYPES, key=str))
def test_casts(source):
    data = torch.tensor([0.0, 1.0, -1.0, 2.75, -2.75, 100.3, 200.0, 1 + 2**-8, 1 + 3 * 2**-8, 259.0]).to(source)
    for dtype in DTYPES:
        assert_same_bits(mapped(lambda x, dtype=dtype: cast(x, dtype), data), data.to(dtype))


def test_bfloat16_rounding_of_any_bits():
    data = (
        torch.randint(-(2**31), 2**31, (20000,), generator=torch.Generator().manual_seed(0)).int().view(torch.float32)
    )
    assert_same_bits(mapped(lambda x: cast(x, torch.bfloat16), data), data.bfloat16())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_constants(dtype):
    choose = torch.tensor([True, False])
    for value in [*SPECIAL, 0.1, torch.finfo(dtype).max, torch.finfo(dtype).tiny]:
        data = torch.ones(2, dtype=dtype)
        actual = mapped(lambda c, x, value=value: op("where", c, const(value, dtype), x), choose, data)
        assert_same_bits(actual, torch.tensor([value, 1], dtype=dtype))


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 13), (torch.float64, 28)])
def test_fma_rounds_once(dtype, bits):
    x = torch.full((2,), 1 + 2.0**-bits, dtype=dtype)
    assert mapped(lambda x, z: op("fma", x, x, z), x, -(x * x)).tolist() == [2.0 ** (-2 * bits)] * 2


def test_index_fault_is_masked_and_returned():
    case = CASES["embedding"]()
    case.args[1][5] = 1 << 40
    assert run(case.kernel, case.args) == Fault.INDEX
    assert torch.equal(case.args[2][6:], case.expected[2][6:])


def test_check_in_a_branch_not_taken_is_silent():
    table, ids, out = k.buffer("in0", 3), k.buffer("in1", 4, torch.int64), k.buffer("out0", 4)
    gathered = k.load(table, k.checked_index(k.load(ids, i0), 3))
    value = guarded(non_negative(ix.add(i0, -2)), gathered, const(9, torch.float32))
    kernel = k.kernel([table, ids, out], (4,), ((), [k.store(out, i0, value)]))
    args = [torch.arange(3.0), torch.tensor([-5, 99, 2, 1]), torch.empty(4)]
    assert run(kernel, args) == 0
    assert args[2].tolist() == [9, 9, 2, 1]


@pytest.mark.parametrize("name", ["sum", None])
def test_deterministic_scatter_goes_in_order(name, deterministic):
    torch.manual_seed(0)
    target, source, index = torch.zeros(2, 40), torch.randn(50, 40), torch.randint(2, (50,))
    expected = target.clone()
    for row, values in zip(index, source, strict=True):
        expected[row] = expected[row] + values if name else values
    assert run(*k.scatter_rows(name, target, index, source)) == 0
    assert torch.equal(target, expected)


def test_programs_run_out_of_order():
    # A race, on purpose: every iteration stores to one address.
    out, result = k.buffer("out0", 1, torch.int64), torch.empty(1, dtype=torch.int64)
    run(k.kernel([out], (100_000,), ((), [k.store(out, 0, index_value(i0))])), [result])
    assert 0 <= result.item() < 99_999


def test_access_outside_the_tensors_is_an_error():
    kernel, args = k.elementwise(lambda x: x, torch.ones(64))
    with pytest.raises(DeviceError, match="outside its tensors"):
        run(kernel, [torch.ones(63), args[1]])


def test_emulation_changes_nothing_global():
    import triton.language as tl

    def state():
        return dict(os.environ), dict(vars(tl)), dict(vars(tl.core)), dict(vars(tl.tensor))

    before, case = state(), CASES["argmax-50"]()
    run(case.kernel, case.args)
    assert state() == before


def test_emitting_needs_no_triton():
    script = """
import sys
sys.modules["triton"] = None  # as if it were not installed
from refcompiler.backends import cuda, xpu
from tests.backends.triton.kernels import CASES
for family in cuda, xpu:
    assert "@triton.jit" in family.device().emit("kernel", CASES["embedding"]().kernel).text
    assert "Triton is not installed" in family.device().emulator().unavailable()
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=os.path.join(os.path.dirname(__file__), "..", "..", "..")
    )
