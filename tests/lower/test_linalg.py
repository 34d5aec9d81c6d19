"""Small matrices are factorized in generated code, with LAPACK's conventions."""

import pytest
import torch
from torch import linalg

import refcompiler
from tests.harness import CPU, leaf


def well_conditioned(*shape):
    """Its rows are shuffled, so that elimination has to swap them."""
    size = shape[-1]
    return (torch.randn(shape, dtype=torch.float64) / 3 + 2 * torch.eye(size))[..., torch.randperm(size), :]


@pytest.mark.parametrize("transposed", [False, True])
def test_determinants_and_solutions_have_eagers_gradients(transposed):
    def f(a, x):
        return a.det(), *a.slogdet(), linalg.solve_ex(a, x)[0], linalg.inv_ex(a)[0]

    a = well_conditioned(19, 3, 3)
    report = CPU.check(f, (a.mT if transposed else a).requires_grad_(), leaf(19, 3, dtype=torch.float64))
    assert "linalg" not in str([call.op for call in report.library_calls])


def test_factors_have_eagers_pivots_and_signs():
    def f(a):
        return linalg.lu_factor_ex(a), linalg.lu(a.mT), linalg.qr(a), linalg.cholesky_ex(a.mT @ a, upper=True)

    assert not CPU.check(f, torch.randn(2, 3, 4, 2, dtype=torch.float64), dynamic=False).library_calls


def test_a_step_that_fails_is_reported():
    a = torch.tensor([[[1.0, 2], [2, 4]], [[0, 0], [0, 1]], [[2, 1], [1, 2]]])
    CPU.check(lambda a: (linalg.inv_ex(a).info, linalg.cholesky_ex(a).info, a.det(), a.slogdet()), a)
    for trains in (False, True):
        with pytest.raises(linalg.LinAlgError, match="Batch element 0"):
            refcompiler.compile(lambda a: linalg.inv(a))(a.requires_grad_(trains))


def test_a_large_matrix_is_left_to_the_library():
    (call,) = CPU.check(lambda a: a.det(), well_conditioned(9, 9)).library_calls
    assert "larger than" in call.reason
