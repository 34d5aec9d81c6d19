"""Where PyTorch's trace of an op is untrue, compiled code still gives eager's values, layouts and draws."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refcompiler
from tests.harness import CPU, Counted, leaf


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_eagers_strides(dynamic):
    def f(image, a, b, index):
        pointwise = a.copysign(b), a.div(b, rounding_mode="floor"), torch.ldexp(b, a)
        return F.channel_shuffle(image, 3), F.group_norm(image, 3), a.index_fill(0, index, 2), *pointwise

    CPU.check(
        f, channels_last(2, 12, 4, 6), torch.randn(7, 5).t(), torch.randn(5, 7), torch.tensor([1]), dynamic=dynamic
    )


def test_a_result_too_large_to_ask_about_has_its_miniatures_strides():
    CPU.check(lambda a, b: a.copysign(b), torch.randn(1500, 1100).t(), torch.randn(1100, 1500))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_an_output_that_overlaps_itself(dynamic):
    CPU.check(lambda x: ((x * 2).unfold(1, 2, 1), x.sin().expand(2, -1, -1)), leaf(7, 3), dynamic=dynamic)


def test_an_update_leaves_an_intermediate_its_strides():
    def f(x, i):
        y, z = x.t() * 2, x + 1
        z.t().masked_fill_(y > 1, 0)
        return y.index_add_(0, i, x.t()).tril_() + 1, y, z

    CPU.check(f, leaf(4, 3), torch.tensor([2, 2, 0]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_update_leaves_an_input_its_strides(dynamic):
    def f(x, y, i):
        flat = x.t().reshape(-1)
        x.index_add_(0, i, y[:3])
        return flat, x + 1, y.mvlgamma_(1) + 1

    CPU.check(f, torch.rand(3, 4).t(), torch.rand(3, 4).t() + 1, torch.tensor([2, 2, 0]), dynamic=dynamic)


def test_a_returned_input_does_not_take_the_place_of_another_output():
    def run(wrap):
        x, count = leaf(3), torch.zeros(3)
        return wrap(lambda h, count: (h.add_(1) * 2, count.fill_(7)))(x * 0, count)

    torch.testing.assert_close(run(refcompiler.compile), run(lambda f: f))


def test_weight_norm_in_float16():
    net = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2)).half()
    CPU.check(net, torch.rand(1, 2, 4).half(), tolerance=1e-2)


@pytest.mark.parametrize("p", [0, 1])
def test_a_dropout_that_is_certain_draws_nothing(p):
    CPU.check(lambda x: (F.dropout(x, p), torch.rand(3)), torch.randn(5, requires_grad=True))


def test_normal_on_a_strided_slice_draws_as_eager():
    def f(x):
        x[:, ::2].normal_(1, 3)
        return x.t()[1:].clone().normal_(), torch.rand(3)

    CPU.check(f, torch.zeros(8, 10))


def test_bernoulli_on_a_transposed_view_draws_as_eager():
    CPU.check(lambda x: (x.t().bernoulli_(0.5), torch.bernoulli(x.t(), 0.5)), torch.zeros(8, 10))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.expand(3, 6).fill_(1),
        lambda x: x.as_strided((2, 2), (2, 2)).mul_(2),
        lambda x: F.relu(x.unfold(0, 3, 1), inplace=True),
    ],
)
def test_a_write_to_elements_that_share_memory_is_refused(write):
    with pytest.raises(refcompiler.RefcompilerError, match=r"(?s)test_true_traces.py.*share memory"):
        refcompiler.compile(write, fullgraph=True)(torch.randn(6))


def test_a_write_to_interleaved_elements_is_compiled():
    CPU.check(lambda x: x.as_strided((2, 3), (3, 2)).mul_(2) + x.expand(2, 9).t_()[0, 0], torch.randn(9))


@pytest.mark.parametrize(("mode", "scale"), [("nearest", 1.1), ("nearest", 2.05), ("bilinear", 1.1)])
def test_a_resize_that_rounds_to_the_same_size_or_twice_it(mode, scale):
    CPU.check(lambda x: F.interpolate(x, scale_factor=scale, mode=mode), torch.randn(1, 2, 5, 9, requires_grad=True))


def test_a_resize_of_symbolic_sizes_is_a_library_call_only_where_it_is_odd():
    fast = Counted(CPU, lambda x: F.interpolate(x, scale_factor=1.1), dynamic=True)
    for size in (20, 31, 12):
        fast.check(torch.randn(2, 3, size, size + 1))
    assert (len(fast.graphs), fast.library_ops) == (1, set())
    for size in (7, 5):
        fast.check(torch.randn(2, 3, size, size + 1))
    assert len(fast.graphs) == 2


def test_only_an_odd_resize_is_a_library_call():
    image = torch.randint(256, (1, 3, 9, 11), dtype=torch.uint8)
    assert CPU.check(lambda x: F.interpolate(x, size=(13, 7), mode="bilinear"), image).library_calls
    assert not CPU.check(
        lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), image.float(), tolerance=1e-3
    ).library_calls


@pytest.mark.parametrize("in_dims", [0, 1, 2])
def test_bernoulli_under_vmap_draws_in_the_order_of_the_whole_batch(in_dims):
    def draw(x):
        return x.clone().t().bernoulli_(0.5), x.clone().bernoulli_(0.3), x.clone().t().bernoulli_(x.t() + 0.5)

    CPU.check(torch.vmap(draw, in_dims, randomness="different"), torch.zeros(4, 5, 6))


def test_bernoulli_in_inference_mode_and_on_a_tensor_with_a_gradient():
    CPU.check(lambda x: (x * 2).t().bernoulli_(0.5) + x.t(), leaf(8, 10))
    with torch.inference_mode():
        CPU.check(lambda x: (x * 2).permute(2, 0, 1)[1:].bernoulli_(0.5) + 1, torch.zeros(4, 5, 6))


@pytest.mark.parametrize(("rows", "bias"), [((2, 1), (5,)), ((), (5,)), ((2, 2), (3, 1, 1))])
def test_a_bias_with_more_rows_than_the_product_is_refused(rows, bias):
    args = torch.randn(*rows, 4), torch.randn(3, 4), torch.randn(*bias, 3)
    for fn in (F.linear, refcompiler.compile(lambda *args: F.linear(*args))):
        with pytest.raises(RuntimeError, match=r"broadcast|expand"):
            fn(*args)


def test_a_bias_with_as_many_rows_as_the_product_is_added():
    CPU.check(lambda *args: F.linear(*args), leaf(2, 1, 4), leaf(3, 4), leaf(2, 1, 3))


def test_a_list_whose_gradient_eager_gets_wrong_is_refused():
    def crossed(a, b):
        torch._foreach_add_([a, b], [b, a])
        return a, b

    def in_pieces(flat):
        flat = flat * 1
        torch._foreach_mul_([flat[:2], flat[2:]], [3.0, 5.0])
        return flat

    with pytest.raises(refcompiler.RefcompilerError, match=r"test_true_traces(.|\n)*one after another"):
        refcompiler.compile(lambda a, b: crossed(a * 1, b * 1))(leaf(4), leaf(4))
    CPU.check(torch.no_grad()(crossed), leaf(4), leaf(4))
    CPU.check(in_pieces, leaf(4))


def test_members_of_a_list_see_each_others_updates():
    def f(a, b):
        torch._foreach_add_([a, b, a[1:]], [b, a, b[1:]], alpha=2)
        torch._foreach_mul_([a, a], [3.0, 5.0])

    Counted(CPU, f, fullgraph=True).check(torch.randn(4), torch.randn(4))


@pytest.mark.parametrize(("name", "dim"), [("bias", 0), ("bias", None), ("weight", 0), ("weight", 1)])
def test_weight_norm_of_a_vector_or_a_matrix(name, dim):
    CPU.check(nn.utils.parametrizations.weight_norm(nn.Linear(4, 5), name, dim), torch.randn(2, 4))


def test_deterministic_algorithms_fill_what_is_empty():
    def blanks(x):
        dtypes = torch.float32, torch.bfloat16, torch.int8, torch.int64, torch.bool
        return [x.new_empty(3, dtype=dtype) for dtype in dtypes], torch.empty_like(x), torch.empty(2)

    torch.use_deterministic_algorithms(True)
    try:
        CPU.check(blanks, torch.ones(4))
    finally:
        torch.use_deterministic_algorithms(False)
