"""What the built kernels of common programs ask of a GPU's memory, and how many instructions they issue for it."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.accuracy import Reference
from benchmarks.gpu_programs import GPU_PROGRAMS
from benchmarks.traffic import count_ours
from refcompiler.backends.cuda import CUDA
from refcompiler.backends.triton.spec import LaunchSpec
from tests.harness import Target, leaf
from tools import cubins, workloads

GPU, BF16 = Target("cuda", emulate=True), torch.bfloat16


def counts(kernel, elements, bound=2):
    """The bytes of the sectors that it touches, and the instructions of a thread, for each element."""
    sectors, instructions = count_ours(kernel.source, bound)
    return 32 * sectors / elements, 32 * instructions / elements


@pytest.mark.parametrize("width", [20, 128, 301])
def test_a_scatter_of_rows_runs_along_them(width):
    def messages(x, start, to):
        return torch.zeros_like(x).index_add(0, to, x[start])

    x, (start, to) = torch.randint(9, (300, width)).float(), torch.randint(300, (2, 4096))
    report = GPU.check(messages, x, start, to, tolerance=0)
    touched, _ = counts(report.kernels[-1], 4096 * width, bound=300)
    assert touched < 2 * 8  # a float is read and one is added


def test_a_rows_index_is_checked_once():
    report = GPU.check(lambda x, at: x[at], torch.randn(50, 1024).to(BF16), torch.randint(50, (1024,)))
    assert counts(report.kernels[0], 1 << 20, bound=50)[1] < 5


@pytest.mark.parametrize("place", [(0, 0), (36, 2), (20, 1)])
@pytest.mark.parametrize("by_rows", [False, True])
def test_one_bad_index_among_many_is_found(place, by_rows):
    fn = GPU.compile((lambda x, at: x[at]) if by_rows else (lambda x, at: x.gather(1, at)))
    x, at = torch.randn(37, 48), torch.randint(37, (37, 3))
    fn(x, at)
    at[place] = 48
    with pytest.raises(IndexError):
        fn(x, at)


def rotate_halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1) * x.float().square().sum(-1, keepdim=True).to(x.dtype)


@pytest.mark.parametrize(
    ("fn", "shapes", "dtype", "most"),
    [
        (lambda x, w: F.layer_norm(x, w.shape, w), [(512, 1023), (1023,)], torch.float32, 2.2),
        (lambda x: x.to(BF16), [(1023, 513)], torch.float32, 1.1),
        (lambda x: x.float() * 2, [(1024, 512)], BF16, 1.1),
        (lambda x: F.pixel_shuffle(x, 2), [(2, 64, 64, 64)], BF16, 1.1),
        (lambda x: x.permute(0, 2, 3, 1).contiguous(), [(8, 3, 128, 128)], torch.float32, 1.2),
        (lambda x: x.mT.contiguous(), [(8, 197, 385)], torch.float32, 1.4),
        (lambda a, b: (a + b.T).sum(-1), [(600, 2048), (2048, 600)], torch.float32, 1.3),
        (rotate_halves, [(4096, 128)], BF16, 1.6),
    ],
    ids=[
        "odd rows",
        "odd length",
        "mixed widths",
        "pixel shuffle",
        "three channels",
        "odd transpose",
        "sideways",
        "halves",
    ],
)
def test_no_access_is_spread_out_for_the_sake_of_anothers_vectors(fn, shapes, dtype, most):
    (kernel,) = GPU.check(fn, *(torch.randint(9, shape).to(dtype) for shape in shapes)).kernels
    assert counts(kernel, kernel.bytes_moved)[0] < most


def test_a_norm_leaves_a_transpose_within_its_rows_to_another_kernel():
    def fn(x):
        rows = x.flatten(2)
        return (rows - rows.mean((1, 2), keepdim=True)).contiguous()

    x = torch.randint(9, (600, 32, 8, 8)).float().contiguous(memory_format=torch.channels_last)
    report = GPU.check(fn, x)
    assert sum(counts(kernel, x.numel())[0] for kernel in report.kernels) < 1.2 * 12


@pytest.mark.parametrize("width", [4096, 5120])
def test_the_backward_of_a_wide_norm_reads_its_rows_once(width):
    def rms_norm(x, weight):
        return weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)

    report = GPU.check(rms_norm, leaf(600, width), leaf(width), tolerance=2e-4)
    first, _ = (kernel for kernel in report.kernels if kernel.graph == "backward")
    assert LaunchSpec.from_text(first.source).main.held == width and not first.bytes_reread
    assert cubins.build(first.source, 90).problems == []


@pytest.mark.parametrize("width", [96, 700, 768, 1281])
def test_a_row_in_several_blocks_keeps_positions_and_updates(width):
    def fn(x, y):
        y.sub_(y.mean(-1, keepdim=True))
        return x.max(-1), x.softmax(-1)

    report = GPU.check(fn, torch.randint(5, (9, width)).float(), torch.randn(9, width))
    assert max(LaunchSpec.from_text(kernel.source).main.held for kernel in report.kernels) < 1.2 * width


@pytest.mark.parametrize("dynamic", [False, True])
def test_statistics_over_two_axes_whose_last_leaves_a_tail(dynamic):
    x = torch.randn(5, 140, 46, 43) + 10
    GPU.check(lambda x: (*torch.var_mean(x, (0, 2, 3)), x.amax((0, 2, 3))), x, dynamic=dynamic)


def test_the_counted_programs_are_right_when_emulated():
    """A sample. `python -m tools.forced` runs them all."""
    for name in list(GPU_PROGRAMS)[::7]:
        workload = GPU_PROGRAMS[name](small=True)
        verdict = Reference(workload).check(workloads.compiled_for(workloads.AsOnGpu(CUDA), workload))
        assert verdict.ok, f"{name}: {verdict}"
