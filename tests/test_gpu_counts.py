"""The counts of sectors and instructions, on kernels whose figures can be worked out by hand."""

import pytest

from benchmarks.launches import sectors_and_instructions

compat = pytest.importorskip("refcompiler.backends.triton.compat")

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def strided(x, out, STRIDE: tl.constexpr):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out + i, tl.load(x + STRIDE * i))

@triton.jit
def gathered(x, out, at, STRIDE: tl.constexpr):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out + i, tl.load(x + STRIDE * tl.load(at + i)))

@triton.jit
def looped(x, out, turns, STRIDE: tl.constexpr):
    i = tl.arange(0, 128)
    total = tl.zeros([128], tl.float32)
    for turn in range(turns):
        total += tl.div_rn(1.0, tl.load(x + STRIDE * turn + i))
    tl.store(out + i, total)
"""


def counted(name, stride, *more, bound=2):
    function, arguments = compat.execute(SOURCE)[name], ["*fp32", "*fp32", *more]
    kinds = [kind if isinstance(kind, str) else "i32" for kind in arguments]
    source = compat.ASTSource(
        function, dict(zip(function.arg_names, [*kinds, "constexpr"], strict=True)), {"STRIDE": stride}
    )
    binary = compat.triton.compile(source, target=compat.GPUTarget("cuda", 90, 32), options={"num_warps": 4})
    return sectors_and_instructions(binary, arguments, [1000], bound)


@pytest.mark.parametrize(("stride", "sectors"), [(0, 1), (1, 4), (2, 8), (8, 32), (100, 32)])
def test_a_warps_request_touches_the_sectors_of_its_addresses(stride, sectors):
    assert counted("strided", stride)[0] == 1000 * 4 * (sectors + 4)


def test_positions_that_are_data_lie_anywhere_below_the_bound():
    assert counted("gathered", 1, "*i32", bound=8)[0] == 1000 * 4 * (1 + 4 + 4)
    assert counted("gathered", 1, "*i32", bound=1 << 20)[0] == pytest.approx(1000 * 4 * (32 + 4 + 4), rel=0.01)


def test_a_loop_counts_for_each_turn_and_a_slow_path_not_at_all():
    (few_sectors, few), (many_sectors, many) = counted("looped", 128, 64), counted("looped", 128, 640)
    assert (few_sectors, many_sectors) == (4000 * 4 * 65, 4000 * 4 * 641)
    # A load, a reciprocal with its corrections, a sum and the loop's own. The slow path of the division has over 50.
    assert 8 < (many - few) / (4000 * 576) < 30
