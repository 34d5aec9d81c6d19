"""What only a real build shows: register spills, the width of loads, and the exactness of instructions."""

import itertools

import pytest
import torch
import triton

from refcompiler.backends import cuda
from refcompiler.backends.triton import compat
from refcompiler.backends.triton.spec import LaunchSpec, Variant
from refcompiler.ir.expr import op
from tests.backends.triton.kernels import CASES, elementwise
from tools import build_cuda, cubins

SAMPLE = [
    "multiply_add-bfloat16",
    "divide_by_root",
    "every_op-float32",
    "every_op-uint8",
    "floor_division",
    "embedding",
    "softmax-37-100",
    "softmax-3-17001",
    "column_sum-bool-20",
    "argmax-50",
    "scan-sum-9000",
    "scatter-sum-bfloat16",
    "scatter-min-float64",
]


def source(name):
    return cuda.device().emulator().emit("kernel", CASES[name]().kernel).text


@pytest.mark.parametrize("architecture", cubins.ARCHITECTURES)
@pytest.mark.parametrize("name", SAMPLE)
def test_builds_exactly_and_without_spills(name, architecture):
    text = source(name)
    for entry in LaunchSpec.from_text(text).entries:
        assert cubins.build(text, architecture, entry).problems == []


@pytest.mark.parametrize("name", ["softmax-3-17001", "concatenate", "scatter-sum-float32"])
def test_builds_with_wide_indices(name):
    text = source(name)
    for entry in LaunchSpec.from_text(text).entries:
        assert cubins.build(text, 90, entry, Variant(wide=True, divisible=frozenset())).problems == []


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_aligned_pointwise_loads_are_128_bits(dtype):
    assert cubins.build(source(f"multiply_add-{dtype}"), 90).load_bits == {128}


def test_misaligned_input_is_loaded_by_the_element():
    text = source("multiply_add-float32")
    variant = LaunchSpec.from_text(text).variant({}, addresses=[4, 16, 32])
    assert cubins.build(text, 90, variant=variant).load_bits == {32, 128}


def test_math_library_keeps_denormals():
    kernel, _ = elementwise(lambda x: op("trunc", x), torch.ones(64))
    ptx = cubins.build(cuda.device().emit("kernel", kernel).text, 90).ptx
    assert "cvt.rzi.f32.f32" in ptx
    assert ".ftz" not in ptx


def test_audit_finds_approximate_division():
    text = source("softmax-37-100").replace("tl.div_rn(e, total)", "e / total")
    (problem,) = cubins.build(text, 80).inexact
    assert problem.startswith("div.full.f32") and "e / total" in problem


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_audit_finds_implicit_fma(dtype, monkeypatch):
    monkeypatch.setitem(compat._OPTIONS, "enable_fp_fusion", True)
    assert any(problem.startswith("fma") for problem in cubins.build(source(f"multiply_add-{dtype}"), 90).inexact)


def test_audit_finds_spills():
    # 64 elements for each of 1024 threads, which have 64 registers each.
    text = source("multiply_add-float32").replace('"XBLOCK": 256, "num_warps": 1', '"XBLOCK": 65536, "num_warps": 32')
    assert cubins.build(text.replace("16384", "1048576"), 80).spilled_bytes > 0


def test_command_on_benchmark_programs_and_on_a_folder(tmp_path, capsys):
    programs = ["bias_gelu", "rms_norm_bf16_train", "cross_entropy_train"]
    assert build_cuda.main(["--only", *programs, "--save", str(tmp_path), "--jobs", "2"]) == 0
    (bias_gelu,) = tmp_path.glob("bias_gelu*")
    assert build_cuda.is_contiguous_pointwise(bias_gelu.read_text())

    (tmp_path / "stray.py").write_text("print('no kernel')")
    assert build_cuda.main(["--folder", str(tmp_path), "--jobs", "2"]) == 1
    assert "stray.py: does not build" in capsys.readouterr().out


@pytest.mark.parametrize("failing", range(4))
def test_a_build_outlasts_pythons_parser_race(monkeypatch, tmp_path, failing):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    text, parse, calls = source("softmax-37-100"), triton.JITFunction.parse, itertools.count()

    def racing(function):
        if next(calls) == failing:
            raise SystemError("AST constructor recursion depth mismatch (before=48, after=153)")
        return parse(function)

    monkeypatch.setattr(triton.JITFunction, "parse", racing)
    assert cubins.build(text, 80).problems == []
    assert next(calls) > failing
