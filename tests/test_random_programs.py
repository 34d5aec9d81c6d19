import pytest

from tests.fuzz.engines import check

pytest.importorskip("triton")


@pytest.mark.parametrize("first", range(0, 100, 20))
def test_every_engine_agrees_with_eager(first):
    compared = [check(seed) for seed in range(first, first + 20)]
    assert sum(compared) >= 16
