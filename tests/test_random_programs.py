import pytest

from tests.fuzz import aliasing, convolutions, edges, engines, loops, products, tiles, tilings
from tests.fuzz.generator import AGREES, UPSTREAM


@pytest.mark.parametrize("first", range(0, 80, 20))
def test_every_engine_agrees_with_eager(first):
    pytest.importorskip("triton")
    assert [engines.check(seed) for seed in range(first, first + 20)].count(UPSTREAM) <= 4


@pytest.mark.parametrize("first", range(100, 132, 16))
def test_unusual_calls_agree_with_eager(first):
    assert [edges.check(seed) for seed in range(first, first + 16)].count(UPSTREAM) <= 3


@pytest.mark.parametrize("kind", edges.Scenario.KINDS[1:])
def test_eager_accepts_nearly_all_calls_that_have_the_right_shapes(kind):
    """A scenario that fails by itself does so on both sides, and would pass for a refusal that they share."""
    scenarios = [x for x in map(edges.Scenario, range(200)) if x.kind == kind]
    assert sum(isinstance(x.play(lambda fn, dynamic: fn)[-1], Exception) for x in scenarios) <= 4


@pytest.mark.parametrize("seed", range(8))
def test_products_are_as_close_to_float64_as_eagers(seed):
    pytest.importorskip("triton")
    assert products.check(seed) == AGREES


def test_loops_are_as_close_to_float64_as_eagers():
    pytest.importorskip("triton")
    assert {loops.check(seed) for seed in range(8)} == {AGREES}


def test_convolutions_are_as_close_to_float64_as_eagers():
    pytest.importorskip("triton")
    assert {convolutions.check(seed) for seed in range(12)} == {AGREES}


def test_every_tiling_agrees_with_eager():
    pytest.importorskip("triton")
    assert {tilings.check(seed) for seed in range(16)} == {AGREES}


def test_each_pass_on_the_tile_ir_keeps_the_answer():
    assert [tiles.check(seed) for seed in range(24)].count(AGREES) >= 22


@pytest.mark.parametrize("first", range(0, 24, 12))
def test_views_and_writes_through_them_agree_with_eager(first):
    assert [aliasing.check(seed) for seed in range(first, first + 12)].count(AGREES) >= 10
