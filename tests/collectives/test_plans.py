"""What one rank plans, on a fake process group. The device is one that is not there, so that nothing is built."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.utils.checkpoint import checkpoint

import refcompiler
from benchmarks import parallel_models
from benchmarks.overlap import hideable_collectives, order_of
from benchmarks.ranks import Network, fake_group
from refcompiler.collectives import buckets
from refcompiler.collectives.buckets import SMALL_BYTES
from refcompiler.ir.plan import Call, Launch
from refcompiler.workbench.measure import interleave, peak_bytes
from tests.harness import leaf

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")

MERGING = {"merge_collectives": True}


@pytest.fixture(autouse=True)
def eight_ranks():
    with fake_group(8):
        yield


def all_reduce(x):
    return functional.all_reduce(x, "sum", dist.group.WORLD)


def all_gather(x):
    return functional.all_gather_tensor(x, 0, dist.group.WORLD)


def planned(fn, *args, **keywords):
    pytest.importorskip("triton")
    return refcompiler.explain(fn, device="cuda", fullgraph=True, **keywords)(*args)


def host_order(report):
    work = (i for i in report.graphs[0].plan.instructions if isinstance(i, Call | Launch))
    return [i.op.path.split(".")[1] if isinstance(i, Call) else "kernel" for i in work]


def test_on_eight_gpus_every_collective_that_could_run_beside_a_product_does():
    report = planned(parallel_models.tensor_parallel(256), leaf(1, 64, 256))
    covered = sum(is_covered for *_, is_covered in order_of(report))
    assert covered == sum(hideable_collectives(graph.aten) for graph in report.graphs) > 0
    assert "all_reduce of 65.5 kB overlaps aten.mm" in str(report) and "overlaps nothing" in str(report)


def test_a_collective_starts_early_and_is_awaited_late_unless_that_is_switched_off():
    def fn(x, w):
        before = x @ w
        total = all_reduce(x.sin())
        return before, x @ w.T, total + 1

    inputs = torch.randn(2, 256, 256)
    assert host_order(planned(fn, *inputs)) == ["kernel", "all_reduce", "mm", "mm", "wait_tensor", "kernel"]
    as_written = planned(fn, *inputs, options={"overlap_bytes": 0})
    assert host_order(as_written) == ["mm", "kernel", "all_reduce", "wait_tensor", "mm", "kernel"]


@torch.library.custom_op("tests::may_communicate", mutates_args=())
def may_communicate(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


may_communicate.register_fake(torch.empty_like)


def test_what_has_effects_keeps_its_order():
    def fn(x, y):
        noise, opaque = torch.rand_like(x), may_communicate(x)
        late = all_reduce(torch.randn_like(x))
        early = all_gather(y)  # it could start at once, but for the others
        y.add_(1)
        return noise, opaque, late, early

    order = host_order(planned(fn, *torch.randn(2, 4, 4)))
    assert order[:5] == ["rand_like", "may_communicate", "randn_like", "all_reduce", "all_gather_into_tensor"]
    assert order.index("kernel") > order.index("wait_tensor")  # the gather is reading y until then


def test_fetching_ahead_stays_within_the_allowance():
    def fn(x, parts):
        for part in parts:
            x = (x * all_reduce(part)).amax(1)
        return x

    x, parts, weight_bytes = torch.ones(128), list(torch.ones(8, 128, 128)), 128 * 128 * 4
    peaks = {}
    for weights in 0, 3, 100:
        compiled = refcompiler.compile(fn, options={"overlap_bytes": weights * weight_bytes})
        compiled(x, parts)
        peaks[weights] = peak_bytes(lambda compiled=compiled: compiled(x, parts), x.device) / weight_bytes
    assert peaks[0] + 1 < peaks[3] <= peaks[0] + 3 < peaks[100]


def test_on_gloo_a_gather_is_never_under_way_beside_another_collective():
    def fn(x):
        return all_reduce(x), all_reduce(x), all_gather(x), all_gather(x)

    reduce, gather, wait = "all_reduce", "all_gather_into_tensor", "wait_tensor"
    assert host_order(refcompiler.explain(fn)(torch.ones(2))) == [reduce, reduce, wait, wait, *[gather, wait] * 2]
    assert host_order(planned(fn, torch.ones(2))) == [reduce, reduce, gather, gather, *[wait] * 4]


def test_a_bad_allowance_is_refused():
    with pytest.raises(refcompiler.RefcompilerError, match="overlap_bytes must be a whole number of bytes"):
        refcompiler.compile(torch.sin, options={"overlap_bytes": -1})


def test_only_small_independent_collectives_of_one_kind_share_a_bucket():
    def fn(small, large):
        first = [all_reduce(x) for x in (small[0], large, small[1], small[2].double(), small[3])]
        return first, all_reduce(first[0] * 2), all_gather(small[0]), all_gather(small[1])

    inputs = torch.randn(4, 5), torch.randn(SMALL_BYTES // 4 + 1)
    assert len(planned(fn, *inputs).collectives) == 8
    merged = [(each.op, each.bytes) for each in planned(fn, *inputs, options=MERGING).collectives]
    sums = [("all_reduce", size) for size in (60, SMALL_BYTES + 4, 40, 20)]
    assert merged == [*sums, ("all_gather_into_tensor", 320)]


def test_a_bucket_has_a_limit(monkeypatch):
    monkeypatch.setattr(buckets, "MOST_MEMBERS", 3)
    report = planned(lambda xs: [all_reduce(x) for x in xs], list(torch.ones(5, 1)), options=MERGING)
    assert [each.bytes for each in report.collectives] == [12, 8]


def test_a_symbolic_size_is_merged_as_a_fixed_one_would_be():
    """Of two ranks, one may have seen other sizes before."""
    fn = refcompiler.compile(lambda x, y: (all_reduce(x), all_reduce(y)), dynamic=True, options=MERGING)
    large = SMALL_BYTES // 4 + 1
    with Network() as network:
        for size in 5, large, 7:
            fn(torch.ones(size), torch.ones(3))
    assert [elements for _, elements in network.log] == [8, large, 3, 10]


def test_sizes_do_not_decide_whether_a_backward_repeats_a_collective():
    def fn(x, rows):
        total = checkpoint(lambda x: all_reduce(x * 2), x, use_reentrant=False)
        return total[:rows].sum(0).sin()

    few, many = (order_of(planned(fn, leaf(64, 64), rows, dynamic=False)) for rows in (2, 63))
    assert few == many


def test_a_checkpointed_gather_is_still_repeated_in_place_of_saving_the_weight():
    def fn(x, shard):
        return x @ checkpoint(all_gather, shard, use_reentrant=False).T

    report = planned(fn, leaf(4, 64), torch.randn(32, 64))
    assert [each.graph for each in report.collectives] == ["forward", "backward"] and not report.saved_bytes


def test_a_collective_stays_though_this_rank_has_no_use_for_its_result():
    def fn(x):
        all_reduce(x.detach().sum())
        return x.sin()

    assert [each.graph for each in planned(fn, leaf(4)).collectives] == ["forward"]


def test_how_often_a_timed_step_runs_does_not_follow_the_clock():
    counts = [len(interleave({"step": lambda: None}, torch.device("cpu"), budget)[0]["step"]) for budget in (0, 0.2)]
    assert counts[0] == counts[1]
