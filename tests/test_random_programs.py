import pytest

from tests.fuzz import edges, engines
from tests.fuzz.generator import UPSTREAM


@pytest.mark.parametrize("first", range(0, 80, 20))
def test_every_engine_agrees_with_eager(first):
    pytest.importorskip("triton")
    assert [engines.check(seed) for seed in range(first, first + 20)].count(UPSTREAM) <= 4


@pytest.mark.parametrize("first", range(100, 132, 16))
def test_unusual_calls_agree_with_eager(first):
    assert [edges.check(seed) for seed in range(first, first + 16)].count(UPSTREAM) <= 3
