"""The shape of emitted source: which tiling is chosen, what is computed once, and how wide the indices are."""

import runpy

import pytest
import triton

from refcompiler.backends import cuda, xpu
from refcompiler.backends.triton.spec import LaunchSpec
from refcompiler.ir import index as ix
from refcompiler.ir.expr import const, guarded, non_negative
from tests.backends.triton import kernels as k
from tests.backends.triton.kernels import CASES, i0, i1, s0


def emitted(kernel, family=cuda):
    return family.device().emulator().emit("kernel", kernel).text


def source(name, family=cuda):
    return emitted(CASES[name]().kernel, family)


def test_file_is_a_module_by_itself(tmp_path):
    (tmp_path / "kernel.py").write_text(source("scatter-sum-float32"))
    module = runpy.run_path(str(tmp_path / "kernel.py"))
    for role in "main", "ordered":
        assert isinstance(module[module["LAUNCH"][role]["function"]], triton.JITFunction)


def test_persistent_kernel_computes_once_and_looped_kernel_again():
    persistent, looped = source("softmax-37-100"), source("softmax-3-17001")
    assert [persistent.count(text) for text in ("tl.load", "libdevice.exp", "for ")] == [1, 1, 0]
    assert [looped.count(text) for text in ("tl.load", "libdevice.exp", "for ")] == [3, 2, 3]


def test_a_transpose_and_a_gather_have_two_lanes():
    assert LaunchSpec.from_text(source("transpose")).main.grid == {"BBLOCK": 3, "YBLOCK": 50, "XBLOCK": 70}
    assert LaunchSpec.from_text(source("embedding")).main.grid == {"YBLOCK": 33 * 3, "XBLOCK": 16}


@pytest.mark.parametrize("name", ["column_sum-float32-20", "column_sum-float32-700"])
def test_column_reduction_reads_whole_sectors(name):
    assert all(config["XBLOCK"] >= 8 for config in LaunchSpec.from_text(source(name)).main.configs)


def test_index_width_follows_storage_and_not_the_element_count():
    x, out = k.buffer("in0", ix.add(ix.mul(s0, 3), 1)), k.buffer("out0", 4)
    kernel = k.kernel([x, out], (4,), ((), [k.store(out, i0, k.load(x, s0 * i0))]), scalars=[s0])
    spec = LaunchSpec.from_text(emitted(kernel))
    assert [spec.is_wide({"s0": stride}) for stride in (1 << 29, 1 << 30)] == [False, True]


def test_only_a_load_that_can_stray_is_guarded():
    rows, columns, out = k.buffer("in0", 10), k.buffer("in1", 4), k.buffer("out0", 100)
    right = non_negative(ix.add(i1, -6))
    value = guarded(right, k.load(columns, i1 - 6), guarded(right, const(0, k.f32), k.load(rows, i0)))
    text = emitted(k.kernel([rows, columns, out], (10, 10), ((), [k.store(out, 10 * i0 + i1, value)])))
    loads = {name: line for line in text.splitlines() for name in ("in0", "in1") if f"tl.load({name}" in line}
    assert loads["in0"].endswith(", y_mask)")
    assert ", mask" in loads["in1"]


def test_rounding_is_shielded_from_intels_compiler():
    assert "widen(" in source("multiply_add-float16", xpu)
    assert "widen(" not in source("multiply_add-float16", cuda)
