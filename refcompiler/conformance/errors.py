"""The errors suite: faults that only the data shows must raise a catchable error, and leave the program usable."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from refcompiler.conformance.records import HOST, Program
from refcompiler.conformance.torch_testing import is_compiler_failure


def _good_bad_good(fn: Callable[..., torch.Tensor], x: torch.Tensor, good: torch.Tensor, bad: torch.Tensor) -> Any:
    """The two arguments have one shape, so the fault is met by code that is already compiled and known to work."""
    before = fn(x, good)
    try:
        fn(x, bad).to(HOST)
        if x.device != HOST:
            fn(x, good)  # an accelerator may hold the error back until the next call
        verdict = "no error"
    except (RuntimeError, IndexError) as error:
        if is_compiler_failure(error):
            raise
        verdict = "raised"
    return before, verdict, fn(x, good)


def programs() -> dict[str, Program]:
    table, integers = torch.randn(5, 5), torch.arange(-7, 8).view(5, 3)

    def fault(fn: Callable[..., torch.Tensor], bad: int, x: torch.Tensor = table) -> Program:
        arguments = (x, torch.tensor([1, 4, 2]), torch.tensor([1, bad, 2]))
        return Program(fn, arguments, script=_good_bad_good, eager_on_host=True)

    return {
        "index_past_the_end": fault(lambda x, i: x[i] + 1, 5),
        "index_before_the_start": fault(lambda x, i: x[i] + 1, -6),
        "index_far_out": fault(lambda x, i: x[:, i] + 1, 2**40),
        "index_that_wraps_in_32_bits": fault(lambda x, i: x[i] + 1, 2**32 + 1),
        "index_inside_a_reduction": fault(lambda x, i: x[i].sum(), 5),
        "index_computed_in_the_graph": fault(lambda x, i: x[i * 2 - 4], 5),
        "index_select_negative": fault(lambda x, i: x.index_select(0, i), -1),
        "gather_past_the_end": fault(lambda x, i: x.gather(1, i[None]), 5),
        "gather_negative": fault(lambda x, i: x.gather(1, i[None]), -1),
        "take": fault(lambda x, i: x.take(i), 25),
        "embedding_past_the_end": fault(lambda x, i: F.embedding(i, x), 5),
        "embedding_negative": fault(lambda x, i: F.embedding(i, x), -1),
        "index_put": fault(lambda x, i: x.index_put((i,), x[:3]), 5),
        "index_add_negative": fault(lambda x, i: x.index_add(0, i, x[:3]), -1),
        "index_copy": fault(lambda x, i: x.index_copy(0, i, x[:3]), 5),
        "index_fill": fault(lambda x, i: x.index_fill(0, i, 2.0), 5),
        "scatter": fault(lambda x, i: x.scatter(1, i[None], 2.0), 5),
        "scatter_add_negative": fault(lambda x, i: x.scatter_add(1, i[None], x), -1),
        "class_past_the_end": fault(lambda x, i: F.cross_entropy(x[:3], i), 5),
        "class_negative": fault(lambda x, i: F.nll_loss(x[:3], i), -1),
        "floor_divide_by_zero": fault(lambda x, n: x // n, 0, integers),
        "truncating_divide_by_zero": fault(lambda x, n: x.div(n, rounding_mode="trunc"), 0, integers),
        "remainder_by_zero": fault(lambda x, n: x % n, 0, integers),
        "fmod_by_zero": fault(lambda x, n: x.fmod(n), 0, integers),
        "not_positive_definite": fault(lambda x, n: torch.linalg.cholesky(n.to(x.dtype).diag()), -1),
        "probability_above_one": fault(lambda x, n: F.binary_cross_entropy(n.to(x.dtype) / 5, x[0, :3].sigmoid()), 6),
    }
