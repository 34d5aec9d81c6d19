"""Products whose weights are narrow, quantized or gathered: they are widened in registers, and never stored.

Operands are small whole numbers and scales are powers of two, so sums are exact in any order.
"""

import shutil

import pytest
import torch
import torch.nn.functional as F

from refcompiler.backends.c import pairs, toolchain
from tests.harness import CPU, Target
from tests.tiles import configs

BF16, SETS = torch.bfloat16, toolchain.find().instruction_sets
PROCESSORS = {
    "native": ("gcc", True),
    "clang": ("clang", True),
    "pairs without AMX": ("gcc -mno-amx-bf16", "amx_bf16" in SETS),
    "AVX-512 alone": ("gcc -march=skylake-avx512", "avx512_bf16" in SETS),
    "AVX2": ("gcc -march=haswell", "avx512_f" in SETS),
}


@pytest.fixture
def processor(request, monkeypatch):
    command, differs = PROCESSORS[request.param]
    if not differs or "avx2" not in SETS or not shutil.which(command.split()[0]):
        pytest.skip("cannot run here, or is the native one")
    monkeypatch.setenv("CC", command)


def whole(*shape, dtype=BF16, most=3):
    return torch.randint(-most, most + 1, shape).to(dtype)


def scales(*shape):
    return (2.0 ** torch.randint(-2, 1, shape)).to(BF16)


def formats(columns, depth):
    """Each is a function of the activations, over weights of its own."""
    halves, plain = whole(columns, depth), whole(columns, depth, dtype=torch.float32)
    fp16, turned, signed = plain.half(), halves.T.contiguous(), whole(columns, depth, dtype=torch.int8, most=100)
    nibbles = torch.randint(256, (columns, depth // 2), dtype=torch.uint8)
    by_channel, by_group, both = scales(columns), scales(columns, depth // 32, 1), scales(depth // 32, columns, 2)

    def in_groups(q):
        return (q.unflatten(1, (-1, 32)).to(BF16) * by_group).flatten(1)

    def unpacked():
        return torch.stack([nibbles & 15, nibbles >> 4], -1).flatten(1).to(torch.int8) - 8

    return {
        "float32": lambda x: F.linear(x.float(), plain),
        "bf16": lambda x: F.linear(x, halves, by_channel).relu(),
        "bf16, turned": lambda x: x @ turned,
        "fp16": lambda x: F.linear(x.half(), fp16),
        "int8": lambda x: x @ signed.T.to(BF16) * by_channel,
        "int8 in groups": lambda x: F.linear(x, in_groups(signed)),
        "int4 in plain ops": lambda x: F.linear(x, in_groups(unpacked())),
        "int8 packed": lambda x: torch._weight_int8pack_mm(x, signed, by_channel),
        "int4 packed": lambda x: torch._weight_int4pack_mm_for_cpu(x, nibbles, 32, both),
        "int8 activations": lambda x: torch._int_mm(x.to(torch.int8), signed.T),
    }


def check(target, functions, x):
    return target.check(lambda x: [fn(x + k % 2) for k, fn in enumerate(functions)], x, tolerance=0)


@pytest.mark.parametrize(
    ("processor", "rows"),
    [("native", 1), ("native", 5), ("native", 16), ("clang", 9), ("AVX-512 alone", 2), ("AVX2", 1), ("AVX2", 7)],
    indirect=["processor"],
)
def test_every_format_with_few_rows(processor, rows):
    columns, depth = 320, 224
    report = check(CPU, list(formats(columns, depth).values()), whole(rows, depth))
    assert not report.library_calls
    assert max(kernel.bytes_written for kernel in report.kernels) < columns * depth


@pytest.mark.parametrize("processor", ["native", "pairs without AMX", "AVX2"], indirect=True)
def test_quantized_weights_with_many_rows(processor):
    rows, columns, depth = 45, 448, 352
    chosen = [fn for name, fn in formats(columns, depth).items() if name.startswith("int") and "activ" not in name]
    report = check(CPU, chosen, whole(rows, depth))
    assert not report.library_calls
    assert max(kernel.bytes_written for kernel in report.kernels) < BF16.itemsize * columns * depth


@pytest.mark.parametrize("processor", ["native", "pairs without AMX"], indirect=True)
def test_odd_and_symbolic_sizes(processor):
    def fn(x, weights, signed, marks):
        return F.linear(x, weights).long() + marks, x @ signed.T.to(BF16)

    compiled = CPU.compile(fn, dynamic=True)
    for rows, columns, depth in [(20, 1031, 211), (3, 17, 5), (70, 33, 130)]:
        inputs = (
            whole(rows, depth),
            whole(columns, depth),
            whole(columns, depth, dtype=torch.int8),
            torch.arange(columns),
        )
        torch.testing.assert_close(compiled(*inputs), fn(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(("rows", "dynamic"), [(1, False), (7, False), (2, True)])
def test_weights_whose_long_rows_run_along_the_columns(rows, dynamic):
    def fn(x, plain, signed, by_group, experts, chosen):
        in_groups = (signed.unflatten(0, (-1, 12)).to(BF16) * by_group).flatten(0, 1)
        gathered = torch.bmm(x[:, None], experts[chosen])
        return x[:, 3:].float() @ plain[3:], x @ in_groups, torch._int_mm(x.to(torch.int8), signed), gathered

    compiled = CPU.compile(fn, dynamic=dynamic)
    for columns, depth in [(2500, 84), (37, 24), (1088, 36)][: 3 if dynamic else 1]:
        inputs = (
            whole(rows, depth),
            whole(depth, columns, dtype=torch.float32),
            whole(depth, columns, dtype=torch.int8),
            scales(depth // 12, 1, columns),
            whole(3, depth, columns),
            torch.arange(rows) % 3,
        )
        torch.testing.assert_close(compiled(*inputs), fn(*inputs), rtol=0, atol=0)


@pytest.mark.skipif(not pairs.has_pairs(SETS), reason="needs instructions for bf16")
def test_bf16_is_multiplied_in_pairs_with_its_epilogue():
    (config,) = configs(CPU.check(lambda *xs: F.linear(*xs).relu(), whole(600, 1100), whole(70, 1100), tolerance=0))
    assert config.microkernel in ("pairs", "amx")


def test_experts_are_not_copied():
    def fn(x, experts, chosen, ends):
        gathered = torch.bmm(experts[chosen], x[:, :, None]), torch.bmm(x[:, None], experts.mT[chosen])
        return *gathered, torch._grouped_mm(x, experts.mT, ends)

    ends = torch.tensor([1, 1, 3, 4], dtype=torch.int32)
    report = CPU.check(fn, whole(4, 160), whole(4, 144, 160), torch.tensor([3, 0, 0, 2]), ends, tolerance=0)
    assert not report.library_calls
    assert max(kernel.bytes_written for kernel in report.kernels) < 144 * 160


def test_few_rows_are_dequantized_in_triton():
    pytest.importorskip("triton")
    chosen = [formats(320, 224)[name] for name in ("int8", "int8 in groups", "int4 in plain ops")]
    report = check(Target("cuda", emulate=True), chosen, whole(3, 224))
    assert not report.library_calls
    assert max(kernel.bytes_written for kernel in report.kernels) < 320 * 224


def test_nibbles_are_rounded_to_eagers_bits():
    """Each result is one weight, whose scale may be anything."""
    packed, scale = torch.randint(256, (272, 4, 16), dtype=torch.uint8), torch.randn(272, 4, 1).to(BF16)
    scale[:4, :, 0] = torch.tensor([torch.nan, torch.inf, 3e38, 1e-30])[:, None]

    def fn(x):
        signed = packed.view(torch.int8)
        interleaved = torch.stack([signed << 4 >> 4, signed >> 4], -1).flatten(2).to(BF16) * scale
        in_halves = (torch.cat([packed & 15, packed >> 4], -1).to(BF16) - 7.5) * scale
        return F.linear(x, interleaved.flatten(1)), F.linear(x, in_halves.flatten(1))

    CPU.check(fn, torch.eye(128, dtype=BF16)[3::9], tolerance=0)
