"""Under fast numerics, few rows meet quantized weights as integers. All is float32, so nothing else is rounded."""

import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F

import refcompiler
from benchmarks.weight_formats import Format, formats
from refcompiler.backends.c import library, rounding, toolchain
from refcompiler.lower import quantized
from tests.harness import CPU
from tests.tiles import configs

FAST = {"numerics": "fast"}
pytestmark = pytest.mark.skipif(toolchain.find().vector_bytes < 32, reason="needs AVX2")


def unsigned(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def made(columns, depth, group, *names):
    makers = formats(columns, depth, group, torch.float32)
    return {name: makers[name]() for name in names or makers}


def rare_formats(columns, depth):
    """Packings that the benchmark does not have."""
    scale, pairs = torch.rand(columns, depth // 32, 1) + 0.5, unsigned(columns, depth // 2)

    def in_groups(x, fields):
        return F.linear(x, (torch.stack(fields, -1).view(columns, -1, 32).float() / scale).flatten(1))

    return {
        "int4 signed by shifts": Format(lambda x, b: in_groups(x, [b << 4 >> 4, b >> 4]), (pairs.view(torch.int8),)),
        "int4 high first": Format(lambda x, b: in_groups(x, [(y.int() ^ 8) - 8 for y in (b >> 4, b & 15)]), (pairs,)),
        "int2": Format(lambda x, b: in_groups(x, [b >> k & 3 for k in (0, 2, 4, 6)]), (unsigned(columns, depth // 4),)),
        "int8 unsigned": Format(lambda x, b: in_groups(x, [100 - b.int()]), (unsigned(columns, depth),)),
    }


def explained(chosen, x, **keywords):
    def products(x):
        return [multiply(x, *tensors) for multiply, tensors in chosen.values()]

    return CPU.explain(products, options=FAST, **keywords)(x)


def microkernels(report):
    return {config.microkernel for config in configs(report)} - {None}


def assert_within_bound(got, x, form, largest_code, run):
    """The result is that of the rounded activations, and so within the bound that docs/rewrites.md states."""
    weights = form.multiply(torch.eye(x.shape[1]), *form.tensors).double()
    runs = x.unflatten(1, (-1, run))
    unit = (runs.abs().amax(-1, keepdim=True) / largest_code).clamp_min(2.0**-126).expand_as(runs).flatten(1)
    rounded, exact = (x / unit).round().double() * unit, x.double() @ weights
    float32_error = 2.0**-21 * x.double().abs().sum(1, keepdim=True) * weights.abs().amax(0) + 2.0**-140
    assert ((got - rounded @ weights).abs() <= float32_error).all()
    assert ((got - exact).abs() <= unit.double() / 2 @ weights.abs() + float32_error).all()


def check(chosen, x, narrow_run=32):
    report = explained(chosen, x)
    assert microkernels(report) == {"integers"} and not report.library_calls
    for got, (name, form) in zip(report.result, chosen.items(), strict=True):
        assert_within_bound(got, x, form, *((32767, 16) if name.startswith("int8") else (127, narrow_run)))
    return report


def activations(rows, depth):
    """With outliers, as a language model's have."""
    return torch.randn(rows, depth) * torch.randn(depth).mul(2).exp()


def test_every_format_is_within_the_bound():
    check(made(320, 192, 64), activations(5, 192))


def test_one_row_with_a_last_tile_that_is_part_filled():
    check(made(517, 144, 48, "int8-zeros") | made(517, 144, 16, "int8-group"), activations(1, 144))


def test_groups_of_16_nibbles():
    check(made(208, 160, 16, "int4-interleaved", "int4-words"), activations(2, 160), narrow_run=16)


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_other_packings_are_found_from_their_expressions(monkeypatch):
    monkeypatch.setenv("CC", "clang")
    check(rare_formats(264, 128), activations(2, 128))


def test_extreme_activations_and_weights(monkeypatch):
    monkeypatch.setattr(rounding, "has_pairs", lambda sets: False)  # with bf16 units, 8 rows of bytes are not rounded
    x = torch.randn(8, 64)
    x[0], x[1], x[2], x[3], x[4] = 0, 1, -1e30, 1e-41, x[4] * 1e-30
    x[5, 3], x[6, 40], x[7, 63] = torch.inf, -torch.inf, torch.nan
    chosen = made(192, 64, 32, "int4", "int8-group")
    chosen["int4"].tensors[0].fill_(255)  # the largest sums that there can be
    chosen["int8-group"].tensors[0].fill_(-128)
    report = explained(chosen, x)
    assert microkernels(report) == {"integers"}
    for got, form, codes in zip(report.result, chosen.values(), [(127, 32), (32767, 16)], strict=True):
        assert_within_bound(got[:5], x[:5], form, *codes)
        assert not got[0].any() and got[5:].isnan().all()

    chosen["int8-group"].tensors[1][7:9, 1, 0] = torch.tensor([torch.inf, torch.nan])
    is_finite = explained(chosen, torch.randn(8, 64)).result[1].isfinite()
    assert is_finite.eq((torch.arange(192) < 7) | (torch.arange(192) > 8)).all()


def test_rows_may_be_symbolic_and_an_epilogue_may_halve_the_lanes():
    chosen, bias = made(192, 256, 128, "int4", "int4-halves"), torch.zeros(192, dtype=torch.float64)
    compiled = CPU.compile(lambda x: [fn(x, *tensors) + bias for fn, tensors in chosen.values()], options=FAST)
    for rows in (3, 2, 19):
        torch._dynamo.mark_dynamic(x := activations(rows, 256), 0)
        for got, form in zip(compiled(x), chosen.values(), strict=True):
            assert_within_bound(got, x, form, 127, 32)


def test_chosen_experts():
    packed, scale, chosen = unsigned(3, 272, 64), torch.rand(3, 272, 4, 1), torch.tensor([2, 0])

    def fn(x):
        nibbles = torch.stack([packed[chosen] & 15, packed[chosen] >> 4], -1).view(2, 272, 4, 32)
        return torch.bmm(x[:, None], (nibbles * scale[chosen]).flatten(2).mT)[:, 0]

    report = CPU.explain(fn, options=FAST)(x := activations(2, 128))
    assert microkernels(report) == {"integers"}
    for row in (0, 1):
        one = Format(lambda eye, row=row: torch.stack([fn(each.expand(2, -1))[row] for each in eye]), ())
        assert_within_bound(report.result[row, None], x[row, None], one, 127, 32)


def test_nothing_is_rounded_where_integers_cannot_help():
    def wraps(x, q):
        return F.linear(x, (q - 100).float())  # the difference wraps round, so it is no offset

    chosen = made(400, 168, 12, "int8-group") | made(400, 168, 168, "int8")
    chosen["wraps"] = Format(lambda x, q: wraps(x[:, :160], q), (unsigned(400, 160).view(torch.int8),))
    x = torch.randint(-3, 4, (2, 168)).float()
    report = explained(chosen, x)
    assert microkernels(report) == {"gemv"}
    torch.testing.assert_close(
        report.result, [fn(x, *tensors) for fn, tensors in chosen.values()], atol=1e-4, rtol=1e-5
    )


def test_verify_accepts_the_rounding():
    multiply, tensors = made(256, 256, 32, "int4")["int4"]
    verification = refcompiler.verify(multiply, options=FAST)(activations(1, 256), *tensors)
    assert verification.ok and verification.kernels == 2


def test_the_kernel_builds_for_avx512(monkeypatch, tmp_path):
    class Emitted(BaseException):
        """The kernels may not run here."""

    def stop(sources, *_):
        raise Emitted(sources)

    monkeypatch.setenv("CC", "gcc -march=skylake-avx512")
    monkeypatch.setattr(quantized, "packing", lambda: "AVX512")
    monkeypatch.setattr(library, "load", stop)
    with pytest.raises(Emitted) as emitted:
        explained(made(320, 128, 32, "int4", "int8-group"), activations(2, 128))
    text = library.translation_unit(*emitted.value.args)
    assert "words_along_columns_x16(words + 0" in text and "words_along_depth_x16(words + 0" in text
    command = [*toolchain.find().command, "-c", "-xc", "-", "-o", str(tmp_path / "kernels.o")]
    subprocess.run(command, input=text.encode(), check=True)
