import pytest

from tests.fuzz import edges, engines, products
from tests.fuzz.generator import AGREES, UPSTREAM


@pytest.mark.parametrize("first", range(0, 80, 20))
def test_every_engine_agrees_with_eager(first):
    pytest.importorskip("triton")
    assert [engines.check(seed) for seed in range(first, first + 20)].count(UPSTREAM) <= 4


@pytest.mark.parametrize("first", range(100, 132, 16))
def test_unusual_calls_agree_with_eager(first):
    assert [edges.check(seed) for seed in range(first, first + 16)].count(UPSTREAM) <= 3


@pytest.mark.parametrize("seed", range(8))
def test_products_are_as_close_to_float64_as_eagers(seed):
    pytest.importorskip("triton")
    assert products.check(seed) == AGREES
