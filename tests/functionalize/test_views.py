"""Writes through views that functionalization cannot undo, and outputs that share a base."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import refcompiler

PROGRAMS = {}


def program(fn):
    PROGRAMS[fn.__name__] = fn
    return fn


@program
def windows_with_a_tail(x):
    x.unfold(1, 3, 3).mul_(2)
    return x * 1


@program
def windows_with_gaps(x):
    frames = x.unfold(1, 2, 3)
    frames.add_(frames.sum(0))
    frames[1] = 5
    return frames * 1, x


@program
def one_of_overlapping_windows(x):
    y = x * 2
    y.T.unfold(0, 4, 2)[1].mul_(y[0, :4].clone())
    return y


@program
def a_detached_window(x):
    y = x * 2
    y.unfold(1, 2, 3).detach().zero_()
    return y * 3


@program
def windows_as_out(x):
    y = x.detach() * 2
    torch.neg(x.detach()[:, :2, None], out=y.unfold(1, 1, 5))
    return y + x


@program
def windows_in_a_list(x):
    y = x * 2
    torch._foreach_add_([y.unfold(1, 2, 5), x.unfold(0, 1, 2)], 1)
    return y


@program
def one_of_expanded_copies(x):
    y = x * 1e9
    y.expand(3, 4, 8)[1].copy_(x / 3)
    return y


@program
def strides_after_an_update(x):
    x.add_(1)
    return x.as_strided((3,), (x.stride(0) + x.stride(1),)) * 2


@program
def strides_before_an_update(x):
    diagonal = x[1:].as_strided((3,), (x.stride(0) + x.stride(1),))
    x.mul_(3)
    return diagonal * 2, diagonal


@program
def an_offset_after_an_update(x):
    x.tril_()
    return torch.as_strided(x, (2,), (x.stride(0),), x.storage_offset() + x.stride(1)) * 2


@program
def a_write_through_strides(x):
    x.add_(1)
    x.as_strided((3,), (x.stride(0) + x.stride(1),)).mul_(5)
    return x * 2


@program
def a_diagonal_is_filled(x):
    x.mul_(2).fill_diagonal_(7)
    y = x * 2
    y[1:].fill_diagonal_(0)
    return y


@program
def a_conjugate(x):
    z = torch.complex(x, x * 2)
    z.conj().add_(1j)
    return z.real + z.imag, z


@program
def a_part_of_an_adjoint(x):
    z = torch.complex(x, x * 2)
    z.mH[1:].mul_(2 + 1j)
    return torch.view_as_real(z) * 1


@program
def the_imaginary_part_of_a_conjugate(x):
    z = torch.complex(x, x * 2)
    z.conj().imag.add_(x)
    return z.imag * 1, z


@program
def the_base_of_a_conjugate(x):
    z = torch.complex(x, x * 2)
    mirrored = z.conj()
    z.add_(1j)
    return mirrored.imag * 1, mirrored


@program
def a_view_beside_its_detached_base(x):
    y = x.tanh()
    return y[:, -1], y.detach()


@program
def a_detached_base_first(x):
    y = x * 2
    return y.detach(), y.T, y[0]


@program
def a_base_beside_its_detached_view(x):
    y = x * 2
    return y[1].detach(), y, y.data


@program
def two_views_and_one_detached(x):
    y = x * 2
    return y[:2], y[1:].detach()


@program
def a_view_made_without_gradients(x):
    y = x * 2
    with torch.no_grad():
        logged = y[1:]
    return y[0], logged.detach(), y.T.detach()


@program
def a_view_and_its_detached_twin(x):
    y = (x[:, :4] * 2).T
    return y, y.detach(), y[1]


@program
def strides_of_a_detached_base(x):
    y = x * 2
    return y, y.detach().as_strided((3,), (9,))


@program
def views_of_an_input(x):
    return x[:, -1], x.detach(), x.detach()[0]


LAYOUTS = {
    "dense": lambda base: base[:32].view(4, 8).clone(),
    "block": lambda base: base.view(10, 12)[2:6, 3:11],
    "transposed": lambda base: base[5:37].view(8, 4).T,
}


def observe(fn, layout, trains):
    leaf = torch.linspace(-1, 1, 120, requires_grad=trains)
    x = LAYOUTS[layout](base := leaf.clone())
    results = fn(x)
    results = [*results, x, base] if isinstance(results, tuple) else [results, x, base]
    live = [y for y in results if y.requires_grad]
    gradients = [torch.autograd.grad((y * y).real.sum(), leaf, retain_graph=True) for y in live]
    storages = [y.untyped_storage()._cdata for y in results]
    layouts = [
        (storages.index(s), y.stride(), y.requires_grad, y.is_conj()) for s, y in zip(storages, results, strict=True)
    ]
    return results, gradients, layouts


@pytest.mark.parametrize(("layout", "trains"), [("dense", True), ("block", False)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_eagers_values_gradients_and_layouts(name, layout, trains):
    fn = PROGRAMS[name]
    assert_close(observe(refcompiler.compile(fn), layout, trains), observe(fn, layout, trains))


@pytest.mark.parametrize("fn", [windows_with_gaps, a_write_through_strides, a_view_and_its_detached_twin])
@pytest.mark.parametrize(("layout", "trains"), [("dense", True), ("transposed", False)])
def test_with_symbolic_sizes(fn, layout, trains):
    assert_close(observe(refcompiler.compile(fn, dynamic=True), layout, trains), observe(fn, layout, trains))


def test_strides_of_an_updated_part_with_a_history_are_refused():
    with pytest.raises(refcompiler.RefcompilerError, match=r"(?s)x\.as_strided.*only a part of its storage"):
        observe(refcompiler.compile(strides_after_an_update), "block", trains=True)


@pytest.mark.parametrize("fn", [a_diagonal_is_filled, windows_with_gaps, an_offset_after_an_update])
def test_an_input_may_start_elsewhere_in_a_later_call(fn):
    def story(fn):
        base = torch.arange(120.0).view(10, 12)
        return [fn(base[start : start + 4, :8]) for start in (0, 5)], base

    assert_close(story(refcompiler.compile(fn)), story(fn))


def test_a_write_outside_of_an_input_is_refused():
    def fn(x):
        x.as_strided((4,), (1,)).zero_()

    with pytest.raises(refcompiler.RefcompilerError, match=r"(?s)as_strided.*reaches outside"):
        refcompiler.compile(fn)(torch.ones(4, 4)[:, :2])


@pytest.mark.parametrize("first_call_overlaps", [False, True])
@torch.no_grad()
def test_a_parameter_that_lies_in_an_updated_buffer(first_call_overlaps):
    def decay(weight, flat):
        flat.mul_(0.5)
        return weight.sum()

    def story(fn):
        flat, other = torch.arange(8.0), torch.ones(8)
        weights = nn.Parameter((flat if first_call_overlaps else other)[:4]), nn.Parameter(flat[2:6])
        return [fn(weight, flat) for weight in (*weights, nn.Parameter(other[:4]))], flat

    assert_close(story(refcompiler.compile(decay)), story(decay))


def test_writes_inside_vmap_are_true_or_refused():
    def scaled(step):
        def fn(row):
            y = row * 2
            y.unfold(0, 2, step).mul_(3)
            return y

        return lambda x: torch.vmap(fn)(x)

    x = torch.randn(3, 8)
    assert_close(refcompiler.compile(scaled(2))(x), scaled(2)(x))
    with pytest.raises(refcompiler.RefcompilerError, match=r"(?s)y\.unfold.*inside a transform"):
        refcompiler.compile(scaled(3), dynamic=False)(x)


def detached_twin_of_a_complex_result(x):
    z = torch.complex(x * 1, 1 - x)
    z.imag[0] = 3
    twin = z.detach()
    return z, twin, twin.conj(), twin.real, twin[1:].conj().imag


def write_through_windows_that_cover_all(x):
    y = x * 2
    windows = y.unfold(0, 3, 3)
    windows.copy_(windows.flip(0) * 3)
    return y, y * 1


def write_through_detached_windows_of_an_input(x):
    x.detach().unfold(1, 2, 3).mul_(-2)
    return (x * 1,)


@pytest.mark.parametrize(
    "fn",
    [
        detached_twin_of_a_complex_result,
        write_through_windows_that_cover_all,
        write_through_detached_windows_of_an_input,
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_views_of_a_strided_input_that_requires_a_gradient(fn, dynamic):
    def observe(fn):
        memory = torch.arange(120.0).requires_grad_().clone()
        results = fn(memory.view(12, 10).T[2:8, 3:10])
        return results, [x.stride() for x in results], memory

    torch.testing.assert_close(observe(refcompiler.compile(fn, dynamic=dynamic)), observe(fn))
