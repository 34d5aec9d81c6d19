"""The C back end: its vector math, its threads, and the compilers and processors that it supports."""

import math
import os
import platform
import shutil
import subprocess
import sys

import numpy
import pytest
import torch
import torch.nn.functional as F

import refcompiler
from refcompiler.backends.c import library, toolchain, vector_math
from refcompiler.backends.c.configure import Machine
from refcompiler.backends.c.emit import emit
from tests.harness import CPU

IS_X86 = platform.machine() == "x86_64"
NATIVE_BYTES = toolchain.find().vector_bytes
ULP_BOUNDS = {"exp": 1.5, "exp2": 1.5, "expm1": 4, "log": 1.5, "log2": 2.5, "log1p": 2.5, "tanh": 7, "erf": 7}
ULP_BOUNDS |= {"sin": 3, "cos": 3}


def toolchains():
    for compiler in ("gcc", "clang"):
        for flags, needs in [("", 0), ("-march=x86-64", 16), ("-march=haswell", 32)]:
            usable = shutil.which(compiler) and (not flags or (IS_X86 and needs < NATIVE_BYTES))
            yield pytest.param(
                f"{compiler} {flags}".strip(), marks=pytest.mark.skipif(not usable, reason="cannot run here")
            )


@pytest.fixture(params=list(toolchains()))
def any_toolchain(request, monkeypatch):
    monkeypatch.setenv("CC", request.param)


def test_vector_math_is_within_its_bounds(any_toolchain):
    def everything(x):
        return [getattr(torch, name)(x) for name in ULP_BOUNDS]

    every_scale = torch.randint(-(2**31), 2**31, (300_000,)).int().view(torch.float32)
    special = torch.tensor([0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan, 88.7, 88.8, -103.9, 1e-45, 8192.5])
    x = torch.cat([every_scale, torch.randn(300_000) * 3, torch.randn(100_000) * 60, special])
    for (name, bound), got, want in zip(
        ULP_BOUNDS.items(), CPU.compile(everything)(x), everything(x.double()), strict=True
    ):
        finite = want.float().isfinite()
        torch.testing.assert_close(got[~finite], want.float()[~finite], equal_nan=True, msg=name)
        spacing = torch.exp2(want.abs().clamp_min(2.0**-126).log2().floor() - 23)
        assert ((got - want).abs() / spacing)[finite].max() <= bound, name
        assert torch.equal(got[x == 0].signbit(), want[x == 0].signbit()), name


def test_double_precision_exp(any_toolchain):
    x = torch.cat([torch.linspace(-750, 712, 20_001).double(), torch.tensor([math.nan, math.inf, -math.inf])])
    torch.testing.assert_close(CPU.compile(torch.exp)(x), x.exp(), rtol=5e-16, atol=1e-323, equal_nan=True)


UNARY = "exp2 expm1 log log2 log10 log1p erf erfc sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
BINARY = {"pow": 4, "atan2": 4, "hypot": 4, "fmod": 0, "nextafter": 0}
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, math.inf, -math.inf, math.nan, 1e-45, 2**23 + 1, -(2**52) - 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_library_math_is_within_its_bounds(dtype):
    bounds = {name: 4 for name in UNARY.split() if dtype == torch.float64 or name not in ULP_BOUNDS} | BINARY

    def everything(x, y):
        return [getattr(torch, name)(*(x, y)[: 1 + (name in BINARY)]) for name in bounds]

    special, n = torch.tensor(SPECIAL, dtype=dtype), 20_000
    every_scale = torch.randint(256, (n * dtype.itemsize,), dtype=torch.uint8).view(dtype).nan_to_num()
    x = torch.cat([every_scale, torch.randn(n).to(dtype), torch.randn(n) * 30, special.repeat(len(special))])
    y = torch.cat(
        [every_scale.flip(0), torch.randn(n), torch.randint(-9, 9, (n,)), special.repeat_interleave(len(special))]
    )
    for (name, bound), got in zip(bounds.items(), CPU.compile(everything)(x, y), strict=True):
        args = [t.numpy().astype(t.numpy().dtype if bound == 0 else numpy.longdouble) for t in (x, y)]
        with numpy.errstate(all="ignore"):
            if name.startswith("erf"):
                want = numpy.vectorize(getattr(math, name))(x.double().numpy())
            else:
                want = getattr(numpy, name)(*args[: 1 + (name in BINARY)])
            got, rounded = got.numpy(), want.astype(x.numpy().dtype)
            ordinary = numpy.isfinite(rounded) & (want != 0)
            assert (abs(got - want) / numpy.spacing(abs(rounded)))[ordinary].max() <= bound, name
        numpy.testing.assert_array_equal(got[~ordinary], rounded[~ordinary], name)
        assert (numpy.signbit(got) == numpy.signbit(rounded))[~numpy.isnan(rounded)].all(), name


def test_library_math_needs_no_vector_library(monkeypatch):
    monkeypatch.setattr(vector_math, "address", lambda *_: None)
    monkeypatch.setattr(library, "_loaded", {})
    CPU.check(lambda x: (x.tan() + 5, x.double() ** x.double().round()), torch.randn(37))


def test_library_math_is_the_same_in_scalars_and_in_any_vector():
    def fn(x):
        return x.tan(), x[:, None].tan().expand(-1, 20).clone(), x.flip(0).tan().double().flip(0)

    whole, scalars, halves = CPU.compile(fn, options={"fusion": False})(torch.randn(999))
    assert torch.equal(whole, scalars[:, 7]) and torch.equal(whole.double(), halves)


def test_whole_powers_and_their_logarithms_are_exact():
    k = torch.arange(23).double()
    tens, twos = (torch.tensor([float(base**n) for n in range(23)], dtype=torch.float64) for base in (10, 2))
    got = CPU.compile(lambda k, tens, twos: (10**k, k.exp2(), tens.log10(), twos.log2()))(k, tens, twos)
    torch.testing.assert_close(got, (tens, twos, k, k), rtol=0, atol=0)


def a_bit_of_everything(x, square, ids, small, half, weights):
    return (
        F.layer_norm(x, x.shape[-1:]).softmax(-1),
        (x.sum(0), x.argmax(1), x.cumsum(0), x.std(), x.round() + x.floor(), x[:, ::2] * 2, x.abs().sqrt()),
        (square.T + square, square.double().T.contiguous(), F.pad(x, (2, 3)).flip(1), x[ids].index_add(0, ids, x[:9])),
        (small * 3 + 1, small.to(torch.uint8) >> 1, small.short() < 3, small.long() // 3, (small > 0).any(1)),
        (half * half + 0.1, half.bfloat16().sum(1), half.bfloat16().T.contiguous()),
        (x[:, ids], x.double()[:, ids], small.int()[:, ids], small.long()[:, ids], half[:, ids]),
        (
            x.atan2(x.flip(0)),
            x.abs() ** x,
            x.double().sin().float() + x.atan(),
            x.fmod(0.3),
            x[:, :1].double().erfc() * x,
        ),
        weights @ weights.T,
    )


def inputs():
    x, square, small = torch.randn(41, 37), torch.randn(35, 35), torch.randint(-100, 100, (5, 43), dtype=torch.int8)
    return x, square, torch.randint(9, (9,)), small, torch.randn(19, 21).half(), torch.randint(3, (127, 270)).float()


def test_each_compiler_and_vector_width(any_toolchain):
    CPU.check(a_bit_of_everything, *inputs())


def test_sixteen_bit_floats_round_as_eager_does(any_toolchain):
    every = torch.arange(-(2**15), 2**15).short()
    x = torch.cat([every.view(torch.float16).float() * 1.0004, torch.randn(1001) * 1e5, torch.randn(1001) * 1e-6])
    x = torch.cat([x, every.view(torch.bfloat16).float() * 1.003, (every.int() << 16 | 0x8000).view(torch.float32)])
    CPU.check(
        lambda x, h: (x.half(), x.bfloat16(), h.float(), h[::3].float()), x, every.view(torch.float16), tolerance=0
    )


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_it_compiles_for_aarch64(monkeypatch):
    monkeypatch.setenv("CC", "gcc -march=x86-64" if IS_X86 else "")
    kernels = CPU.explain(a_bit_of_everything)(*inputs()).graphs[0].plan.kernels
    unit = library.translation_unit([emit(name, kernel, Machine(16)) for name, kernel in kernels.items()])
    command = ["clang", "--target=aarch64-linux-gnu", "-O2", "-w", "-S", "-xc", "-", "-o", "-"]
    assert "fmla" in subprocess.run(command, input=unit, text=True, capture_output=True, check=True).stdout


@pytest.mark.skipif(not IS_X86 or NATIVE_BYTES == 64, reason="it runs here, or is for another processor")
@pytest.mark.parametrize("compiler", list(filter(shutil.which, ["gcc", "clang"])))
def test_it_compiles_for_avx512(compiler):
    kernels = CPU.explain(a_bit_of_everything)(*inputs()).graphs[0].plan.kernels
    unit = library.translation_unit([emit(name, kernel, Machine(64)) for name, kernel in kernels.items()])
    command = [compiler, "-march=cooperlake", "-O1", "-w", "-c", "-xc", "-", "-o", os.devnull]
    for text in unit, library._routines_unit(16):
        assert subprocess.run(command, input=text, text=True, capture_output=True).stderr == ""


COUNT_THREADS = """
import os, torch, refcompiler
x, compiled, counts = torch.empty(1 << 22), refcompiler.compile(lambda x: x.new_ones(x.shape).exp()), []
for threads in (1, 3):
    torch.set_num_threads(threads)
    before = len(os.listdir("/proc/self/task")) if counts else compiled(x) is None
    result = compiled(x)
    counts.append(len(os.listdir("/proc/self/task")) - before)
    torch.set_num_threads(1)
    assert (result == result[0]).all()
print(counts[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_threads_follow_set_num_threads():
    assert subprocess.check_output([sys.executable, "-c", COUNT_THREADS], text=True).strip() == "2"


def test_schedules_and_the_cache_follow_the_threads_in_use(monkeypatch):
    def kernels(threads):
        torch.set_num_threads(threads)
        torch.compiler.reset()
        return len(CPU.explain(lambda x: x.softmax(1))(x).kernels)

    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    before, x = torch.get_num_threads(), torch.randn(2, 1 << 19)
    try:
        alone, shared, alone_again = map(kernels, (1, 64, 1))
    finally:
        torch.set_num_threads(before)
    assert alone == alone_again == 1 < shared


def test_results_do_not_depend_on_the_threads():
    def fn(x):
        return x.sum(0), x.amax(), x.argmin(0), x.softmax(1), x.T + 1

    before, x = torch.get_num_threads(), torch.randint(-9, 9, (1501, 403)).float()
    compiled = CPU.compile(fn)
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            torch.testing.assert_close(compiled(x), fn(x))
    finally:
        torch.set_num_threads(before)


def test_misaligned_inputs():
    x = torch.frombuffer(bytearray(4003), dtype=torch.float32, offset=3).copy_(torch.randn(1000))
    torch.testing.assert_close(CPU.compile(lambda x: x.softmax(0))(x), x.softmax(0))


@pytest.mark.parametrize("setting", [{"CC": "no-such-compiler"}, {"CC": "", "PATH": os.devnull}])
def test_with_no_compiler_the_error_says_what_to_install(monkeypatch, setting):
    for name, value in setting.items():
        monkeypatch.setenv(name, value)
    for keywords in ({"device": "cpu"}, {}):
        with pytest.raises(refcompiler.RefcompilerError, match="Install gcc or clang"):
            refcompiler.compile(torch.sin, **keywords)(torch.ones(3))


def test_a_failing_compiler_is_an_error(monkeypatch):
    monkeypatch.setenv("CC", f"{toolchain.find().command[0]} -Wl,--no-such-flag")
    with pytest.raises(refcompiler.RefcompilerError, match="no-such-flag"):
        CPU.compile(torch.cos)(torch.ones(3))


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_batch_keeps_its_threads_between_kernels(threads):
    def fn(x, i):
        for _ in range(3):  # each step needs all of the one before
            x = (x - x.mean()).flip(0).cumsum(1).t().sin()
        return x[i].flip(1).cumsum(0) - x.amax()

    compiled, x, usual = refcompiler.compile(fn), torch.randn(300, 400).double(), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with pytest.raises(IndexError):
            compiled(x, torch.arange(401)[1:])
        for _ in range(5):
            torch.testing.assert_close(compiled(x, torch.arange(400)), fn(x, torch.arange(400)))
    finally:
        torch.set_num_threads(usual)


def test_threads_that_help_each_other_run_each_task_once():
    compiled, x, before = CPU.compile(lambda x: x.add_(1).mul_(2)), torch.zeros(1201, 1009), torch.get_num_threads()
    try:
        for threads in (2, 3):
            torch.set_num_threads(threads)
            assert compiled(x.zero_()).eq(2).all()
    finally:
        torch.set_num_threads(before)
