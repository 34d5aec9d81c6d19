"""Arguments that eager refuses and tracing lets through: the error names the mistake and the user's line."""

import pytest
import torch
import torch.nn.functional as F

import refcompiler
from refcompiler.ir import index as ix
from refcompiler.lower import safety
from tests.harness import CPU, Counted


def clear(x, mask):
    x[mask] = 0


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def flags(*shape):
    return ones(*shape, dtype=torch.bool)


def classes(*shape):
    return torch.zeros(shape, dtype=torch.int64)


REFUSED = {
    "short mask": (clear, [ones(10), flags(9)], "shape of the mask"),
    "long mask": (clear, [ones(10), flags(11)], "shape of the mask"),
    "mask of one": (clear, [ones(10), flags(1)], "shape of the mask"),
    "large tensor, short mask": (clear, [ones(1 << 23), flags(9)], "shape of the mask"),
    "short rows": (lambda x, i, y: x.index_put((i,), y), [ones(2, 5), classes(1), ones(1, 2)], "shape mismatch"),
    "part past the end": (lambda x, y: x.slice_scatter(y, 0, 0, 2), [ones(6), ones(4)], "equal to the slice"),
    "large part": (lambda x, y: x.slice_scatter(y, 0, 0, 20), [ones(1 << 23), ones(40)], "equal to the slice"),
    "wide bias": (lambda *xs: F.linear(*xs), [ones(2, 3), ones(1, 3), ones(4)], "size|shape"),
    "tall bias": (lambda *xs: torch.addmm(*xs), [ones(5, 512), ones(1, 512), ones(512, 512)], "size|shape"),
    "mixed dtypes": (lambda *xs: F.linear(*xs), [ones(2, 3, dtype=torch.float64), ones(4, 3)], "same dtype"),
    "integer image": (lambda x: F.interpolate(x, scale_factor=2), [classes(1, 2, 3)], "not implemented"),
    "unpooled integers": (lambda x: F.max_unpool1d(x, x, 2), [classes(1, 2, 3)], "not implemented"),
    "gelu of integers": (lambda x: F.gelu(x), [classes(3)], "not implemented"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_the_error_names_the_mistake_and_the_line(case):
    fn, args, mistake = REFUSED[case]
    with pytest.raises((RuntimeError, IndexError), match=mistake):
        fn(*args)
    with pytest.raises((RuntimeError, IndexError), match=rf"(?s)({mistake}).*test_refused_arguments.py") as raised:
        refcompiler.compile(fn)(*args)
    assert "IR is invalid" not in str(raised.value)


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, i: x[:1].gather(0, i[None]),
        lambda x, i: x[:1].expand(3, -1)[i],
        lambda x, i: x[0].expand(3, -1).exp()[i].sum(1),
        lambda x, i: torch.ones_like(x)[i],
        lambda x, i: F.embedding(i, x[:1].clone()),
    ],
)
def test_an_index_is_checked_where_every_slice_is_the_same(one_target, pick):
    fast, x = Counted(one_target, pick), torch.randn(3, 4).bfloat16()
    fast.check(x, classes(2))
    with pytest.raises(IndexError):
        fast.compiled(one_target.copy(x), one_target.copy(torch.tensor([0, 3])))[0].cpu()
        fast.check(x, classes(2))  # on an accelerator, a later launch raises


@pytest.mark.parametrize("length", [11, 13])
def test_sizes_that_stop_fitting_are_caught_on_a_later_call(length):
    fast, x, mask = Counted(CPU, clear), ones(10), flags(10)
    torch._dynamo.mark_dynamic(x, 0)
    torch._dynamo.mark_dynamic(mask, 0)
    fast.compiled(x, mask)
    fast.check(ones(12), flags(12))
    assert not fast.library_ops
    with pytest.raises(
        (RuntimeError, IndexError), match=r"(?s)(do not fit together|does not match the shape).*x\[mask\] = 0"
    ):
        fast.compiled(ones(12), flags(length))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_lowering_that_reaches_outside_its_operand_never_runs(dynamic):
    def shifted(b, x):
        return x.along(0, x.shape[0], ix.add(ix.axis(0), 1))

    options = {"lowerings": {torch.ops.aten.neg: shifted}}
    report = CPU.check(lambda x: -x, torch.arange(6.0), options=options, dynamic=dynamic)
    assert [call.reason for call in report.library_calls] == ["its lowering may reach outside a tensor"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_conditions_prove_accesses_through_views(dynamic):
    def f(x, y):
        image = x.view(2, -1, 6, 4).permute(0, 3, 1, 2)
        joined = torch.cat([y, image.flatten(2)], 2)
        return F.avg_pool2d(image, 3, 2, 1), F.pad(image, (2, 1, 1, 2), "reflect"), joined, x[:, ::2].roll(3, 2)

    report = CPU.check(f, torch.randn(2, 30, 4), torch.randn(2, 4, 3), dynamic=dynamic)
    assert not report.library_calls


def test_a_call_that_only_its_miniature_fails_stays_generated():
    report = CPU.check(lambda x: F.glu(F.group_norm(x, 6), 1), torch.randn(2, 36, 9, 11))
    assert safety.REFUSED not in [call.reason for call in report.library_calls]


def test_a_call_that_only_our_trace_refuses_is_told_as_the_users_mistake():
    with pytest.raises(
        RuntimeError, match=r"(?s)^Input and output sizes should be greater than 0.*F\.interpolate"
    ) as raised:
        CPU.compile(lambda x: F.interpolate(x, scale_factor=0.6))(ones(2, 3, 1))
    assert "get round" not in str(raised.value)
