"""Graph trees give eager's answer through any sequence of calls, and settle into replays."""

import copy
import gc
import logging
import random
import threading
from collections import Counter, deque

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from refcompiler.conformance import graph_trees
from refcompiler.conformance.observe import observe
from refcompiler.ir.errors import IndexFault
from refcompiler.options import parse
from refcompiler.runtime.graphs import placement, regions, slots, tree
from tests.harness import CPU, Target

MODE = "reduce-overhead"


class Graphed:
    """Compiles with graph trees, and counts what they do."""

    def __init__(self, target):
        self.target, self.device = target, torch.empty(0, device=target.tensors).device
        self.tree = tree.tree_of(parse(target.name, target.emulate).target(self.device), self.device.index)
        self.tree.counts.clear()

    def compile(self, fn, **keywords):
        return self.target.compile(fn, mode=MODE, **keywords)

    def explain(self, fn, *args):
        return self.target.explain(fn, mode=MODE)(*args)

    def randn(self, *shape):
        return torch.randn(shape, device=self.device)

    def counts(self):
        """Since the last time that this was asked."""
        counts = Counter(self.tree.counts)
        self.tree.counts.clear()
        return counts


# The emulated devices share one driver, so one of them stands for both.
@pytest.fixture(params=["emulated-xpu", "cuda", "xpu"])
def graphed(request):
    pytest.importorskip("triton")
    name = request.param.removeprefix("emulated-")
    if name == request.param and not getattr(torch, name).is_available():
        pytest.skip(f"needs a {name} device")
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        yield Graphed(Target(name, emulate=name != request.param))


def slot_bytes():
    gc.collect()
    return sum(storage.nbytes() for storage in slots.resident)


def layer(x, w):
    return (x @ w).tanh() + x


@pytest.mark.parametrize("name", sorted(graph_trees.programs()))
def test_conformance_script_replays_and_matches_eager(graphed, name, caplog):
    program = graph_trees.programs()[name]
    want = observe(program, program.fn, graphed.device)
    got = observe(program, graphed.compile(program.fn, dynamic=program.dynamic), graphed.device)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert graphed.counts()["replays"]
    assert "without a device graph" not in caplog.text


def test_a_steady_training_loop_only_replays(graphed):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.last = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Linear(16, 2)

        def forward(self, x, y):
            hidden = self.norm(self.first(x)).tanh()
            torch._dynamo.graph_break()
            return F.mse_loss(self.last(hidden), y)

    reference = Model().to(graphed.device)
    model = copy.deepcopy(reference)
    runs = [
        (run, torch.optim.SGD(m.parameters(), 0.1)) for run, m in [(reference,) * 2, (graphed.compile(model), model)]
    ]
    losses, memory = [None, None], []
    for step in range(12):
        x, y = graphed.randn(6, 4), graphed.randn(6, 2)
        for k, (run, optimizer) in enumerate(runs):
            losses[k] = run(x, y)  # the last loss and the last gradients are still held here
            optimizer.zero_grad()
            losses[k].backward()
            optimizer.step()
        torch.testing.assert_close(losses[1], losses[0])
        counts = graphed.counts()
        if step >= 5:
            assert counts == {"replays": 4}  # two forward graphs and two backward ones
            memory.append(sum(storage.nbytes() for storage in slots.resident))
    assert memory == sorted(memory, reverse=True)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_backward_reads_saved_activations_and_weights_where_they_are(graphed, monkeypatch):
    w = nn.Parameter(graphed.randn(8, 8))
    run, replayed = graphed.compile(lambda x: F.linear(F.linear(x, w).exp(), w)), []
    replay = tree.RegionRunner._replay
    monkeypatch.setattr(tree.RegionRunner, "_replay", lambda *args: replayed.append(args[1]) or replay(*args))
    for _ in range(4):
        run(graphed.randn(6, 8)).backward(graphed.randn(6, 8))
    assert [len(recording.copied) for recording in replayed[-2:]] == [1, 2]  # the batch; it and the incoming gradient


@pytest.mark.parametrize(("seed", "smallest_saving"), [(0, 1 << 20), (1, 1), (2, 1)])
def test_random_sequences_of_calls_match_eager(graphed, seed, smallest_saving, monkeypatch):
    monkeypatch.setattr(placement, "SMALLEST_SAVING", smallest_saving)

    def branching(x, w, state):
        state.mul_(0.5).add_(x.detach().sum(0))
        hidden = F.conv1d(x[:, :, None], w[:, :, None])[..., 0].sin() if seed == 2 else (x @ w).sin()
        torch._dynamo.graph_break()
        return (hidden * 0.5, hidden.T) if x.shape[0] == 2 else (hidden.cos() + x, hidden.sum(0))

    def play(fn):
        choose = random.Random(seed)
        torch.manual_seed(seed)
        w, state = nn.Parameter(graphed.randn(4, 4) / 2), graphed.randn(4)
        held, seen = [], []
        for _ in range(150):
            action = choose.choice(["call"] * 4 + ["drop"] * 3 + ["chain", "view", "mutate", "backward", "step"])
            k = choose.randrange(len(held)) if held else None
            if action == "call" or k is None:
                held.append(fn(graphed.randn(choose.choice([2, 3]), 4), w, state)[0])
            elif action == "chain" and held[k].dim() == 2:
                held.append(fn(held[k].detach(), w, state)[0])
            elif action == "drop":
                seen.append(held.pop(k).detach().clone())
            elif action == "view" and held[k].dim():
                held[k] = held[k].detach()[-1]
            elif action == "mutate":
                held[k] = fn(graphed.randn(3, 4), w, state)[0].detach().add_(1)
            elif action == "backward" and held[k].requires_grad:
                held[k].sum().backward(retain_graph=True)
                seen.append(w.grad.clone())
            elif action == "step" and w.grad is not None:
                w.data -= w.grad / 100
                held, w.grad = [x.detach() for x in [*held, w.grad[0]]], None
        return held, seen, state, w

    torch.testing.assert_close(play(graphed.compile(branching, dynamic=False)), play(branching), rtol=1e-4, atol=1e-4)
    counts = graphed.counts()
    assert counts["replays"] > counts["captures"] > 4


def test_fake_tensors_are_never_captured(graphed):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(graphed.device)
    reference, run, x = copy.deepcopy(model), graphed.compile(model), graphed.randn(3, 4)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        for _ in range(3):
            assert run(mode.from_tensor(x)).shape == (3, 4)
    assert not graphed.counts()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    for _ in range(3):
        torch.testing.assert_close(run(x), reference(x))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert graphed.counts()["replays"] == 2


def test_decoding_updates_a_static_cache_in_place(graphed):
    def step(token, position, table, cache):
        new = table[token]
        cache.index_copy_(2, position, new.view(1, 1, 1, 8))
        visible = torch.arange(12, device=token.device) <= position
        mixed = F.scaled_dot_product_attention(new.view(1, 1, 1, 8), cache, cache, visible.view(1, 12))
        return mixed.view(1, 8) @ table.T

    def generate(step):
        cache, tokens = torch.zeros(1, 1, 12, 8, device=graphed.device), [torch.tensor([1], device=graphed.device)]
        for position in torch.arange(10, device=graphed.device).view(10, 1):
            tokens.append(step(tokens[-1], position, table, cache).argmin(-1))
        return tokens, cache

    table = graphed.randn(16, 8)
    run = graphed.compile(step)
    for _ in range(2):  # the second time with another cache
        torch.testing.assert_close(generate(run), generate(step))
    counts = graphed.counts()
    assert (counts["ungraphed"], counts["replays"]) == (1, 19)
    assert counts["captures"] <= 3


def test_changing_shapes_take_bounded_memory(graphed):
    run, before = graphed.compile(lambda x: x.cos(), dynamic=True), slot_bytes()
    for size in [*range(100, 1000, 30), 130, 400]:
        for _ in range(2):
            x = graphed.randn(size)
            torch.testing.assert_close(run(x), x.cos())
    assert 0 < slot_bytes() - before <= 2 * 1.25 * 1000 * x.itemsize  # an input and an output, with their headroom
    torch.compiler.reset()
    assert slot_bytes() <= before


def test_a_size_that_only_a_library_call_sees_is_not_frozen(graphed):
    run = graphed.compile(lambda a, b: a @ b, dynamic=True)
    for inner in (5, 5, 5, 7, 7, 7, 5):
        a, b = graphed.randn(2, inner), graphed.randn(inner, 3)
        torch.testing.assert_close(run(a, b), a @ b)
    assert graphed.counts()["replays"] == 5


def test_zeros_of_either_sign_get_their_own_recordings(graphed):
    def fn(x, zero):
        return x / torch.full_like(x, zero.item())

    run, x = graphed.compile(fn), graphed.randn(4)
    for zero in map(torch.tensor, [0.0, 0.0, -0.0, -0.0, 0.0]):
        torch.testing.assert_close(run(x, zero), fn(x, zero))
    assert graphed.counts()["captures"] == 2


def test_held_outputs_branch_up_to_a_cap_and_then_run_ungraphed(graphed):
    run, x = graphed.compile(lambda x: x + 1), graphed.randn(4)
    held = [run(x).untyped_storage() for _ in range(10)]
    assert len({storage.data_ptr() for storage in held}) == 10
    branches = tree.MOST_BRANCHES
    assert graphed.counts() == {"captures": branches, "replays": branches, "ungraphed": 10 - branches}
    held.clear()
    run(x)
    assert graphed.counts() == {"replays": 1}


def test_a_program_that_never_settles_stops_capturing(graphed, monkeypatch):
    monkeypatch.setattr(tree, "MOST_RECORDINGS", 3)
    run, x = graphed.compile(layer), graphed.randn(2, 4)
    for w in [nn.Parameter(graphed.randn(4, 4), requires_grad=False) for _ in range(8)]:
        torch.testing.assert_close(run(x, w), layer(x, w))
    assert graphed.counts() == {"captures": 3, "replays": 3, "ungraphed": 5}


def test_an_output_whose_storage_was_resized_is_not_written_again(graphed):
    run, x = graphed.compile(lambda x: x + 1), graphed.randn(4)
    for _ in range(2 * tree.MOST_BRANCHES):
        y = run(x)
        torch.testing.assert_close(y, x + 1)
        y.untyped_storage().resize_(0)
        del y
    assert graphed.counts()["ungraphed"] == 1


def test_inputs_with_gaps_or_repeats_are_copied_in_and_back(graphed):
    def update(column, row):
        return column.add_(row.sum(0)) * 2

    run = graphed.compile(update)
    for _ in range(4):
        got, row = graphed.randn(3, 4), graphed.randn(3).expand(5, 3)
        want = got.clone()
        torch.testing.assert_close((run(got[:, 1], row), got), (update(want[:, 1], row), want))
    assert graphed.counts() == {"ungraphed": 1, "captures": 1, "replays": 3}


def test_results_that_the_library_allocates_leave_the_pool(graphed):
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k)

    def steps(fn):
        outputs = [fn(q, k) for q in queries]
        return outputs, [torch.autograd.grad(y.sum(), k) for y in outputs]

    queries, k = [graphed.randn(1, 2, 4, 8) for _ in range(4)], graphed.randn(1, 2, 4, 8).requires_grad_()
    torch.testing.assert_close(steps(graphed.compile(attend)), steps(attend))
    assert graphed.counts()["replays"] >= 6


@pytest.fixture
def replayed(monkeypatch):
    """The last four recordings to run. Savings of memory of any size are taken."""
    seen, replay = deque(maxlen=4), tree.RegionRunner._replay
    monkeypatch.setattr(placement, "SMALLEST_SAVING", 1)
    monkeypatch.setattr(tree.RegionRunner, "_replay", lambda *args: seen.append(args[1]) or replay(*args))
    return seen


def train(graphed, model, x, steps, clears_first=True, retain_graph=False, holds=0):
    """Checks each step against eager. `holds` is the output that is kept until the next."""
    reference = model.to(graphed.device)
    model, held = copy.deepcopy(reference), {}
    runs = {reference: reference, model: graphed.compile(model)}
    for _ in range(steps):
        batch = torch.randn_like(x)
        for each, run in runs.items():
            if clears_first:
                each.zero_grad()
            outputs = run(batch)
            each.zero_grad()
            for again in [True] * retain_graph + [False]:
                outputs[0].backward(retain_graph=again)
            if each is model:
                torch.testing.assert_close(held.get(model), held.get("before"), rtol=1e-4, atol=1e-4)
            held["before"], held[each] = held.get(reference), outputs[holds].detach()
            del outputs
        torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in runs), rtol=1e-4, atol=1e-4)
    return runs


class Stack(nn.Sequential):
    def forward(self, x):
        first = x = self[0](x)
        for module in list(self)[1:]:
            x = module(x.sin())
        return x.square().mean(), first.detach() if isinstance(self[0], nn.Conv2d) else None


@pytest.mark.parametrize("habit", [{}, {"clears_first": False}, {"retain_graph": True}], ids=str)
def test_a_backward_takes_over_the_activations_that_nobody_else_holds(graphed, replayed, habit):
    model, before = Stack(*(nn.Linear(32, 32, bias=False) for _ in range(6))), slot_bytes()
    runs = train(graphed, model, graphed.randn(32, 32), 8, **habit)
    backward, size = replayed[-1], 32 * 32 * 4
    tensors = (slot_bytes() - before) // size - 6  # less the weights
    activations = 11 + 2  # with the batch, which the forward and the backward each copy
    if not habit:
        assert len(backward.sublet) >= 4 and tensors <= activations + 2
    elif "retain_graph" in habit:
        assert not replayed[-2].overwritten
    else:  # the gradients outlive the next forward, so they have moved to slots of their own
        assert backward.overwritten and not backward.sublet and tensors <= activations + 6
    graphed.counts()
    list(runs.values())[1].zero_grad()
    list(runs.values())[1](graphed.randn(32, 32))[0].backward()
    assert set(graphed.counts()) == {"replays"}


@pytest.mark.parametrize("holds", [0, 1])
def test_saved_results_of_the_library_stay_where_it_puts_them(graphed, replayed, holds):
    model = Stack(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(5)))
    train(graphed, model, graphed.randn(2, 4, 8, 8), 7, holds=holds)
    earlier, last = replayed[-4], replayed[-2]
    assert len(last.adopted) == 5 - holds and earlier.pool is last.pool


def test_an_adopted_result_outlives_its_compiled_function(graphed, replayed):
    x = graphed.randn(2, 4, 8, 40)
    run = graphed.compile(lambda x: torch.sort(x).values)
    results = [run(x + k) for k in range(4)]
    assert replayed[-1].adopted
    del run
    replayed.clear()
    torch.compiler.reset()
    gc.collect()
    litter = [torch.zeros_like(x) for _ in range(20)]
    torch.testing.assert_close(results, [torch.sort(x + k).values for k in range(4)])
    del litter


def test_a_graph_keeps_its_workspace_when_another_pools_graph_is_destroyed(graphed, replayed):
    """On a GPU, products of this shape split their long sums, which is what cuBLAS needs its workspace for."""
    rows = 64 if graphed.target.emulate else 32768
    x = graphed.randn(rows, 640).bfloat16()
    dropped = graphed.compile(lambda x: x.T @ x)
    kept = graphed.compile(lambda x: (x.T @ x, torch.sort(x.float()).indices))  # it adopts, so it has its own pool
    for run in (dropped, kept):
        for _ in range(3):
            run(x)
    assert replayed[0].pool is not replayed[-1].pool
    replayed[0].graph = None  # as when its recording is forgotten
    gc.collect()
    if not graphed.target.emulate:
        getattr(torch, graphed.device.type).empty_cache()
    litter = [torch.ones(1 << 23, device=graphed.device) for _ in range(4)]
    graphed.counts()
    torch.testing.assert_close(kept(x)[0], x.T @ x)
    assert graphed.counts() == {"replays": 1} and all(each.all() for each in litter)


def sample(x):
    return torch.normal(x.sin(), x.exp()).cos()


def per_channel(x):
    zeros = torch.zeros(4, dtype=torch.int32, device=x.device)
    return torch.fake_quantize_per_channel_affine(x.sin(), zeros + 0.1, zeros, 0, -128, 127).cos()


@pytest.mark.parametrize("fn", [sample, per_channel])
def test_a_library_call_that_waits_is_found_at_warm_up_and_left_outside(graphed, fn, caplog):
    run = graphed.compile(fn)
    for seed in range(5):
        x = graphed.randn(4, 3)
        graphed.counts()
        results = [(torch.manual_seed(seed), each(x))[1] for each in (run, fn)]
        torch.testing.assert_close(*results)
    assert graphed.counts() == {"replays": 2}
    assert "without a device graph" not in caplog.text
    assert ": it waits for the device" in str(graphed.explain(fn, x))


def test_a_wait_that_warm_up_missed_is_stopped_in_the_capture(graphed, monkeypatch, caplog):
    watched = tree.RegionRunner._watched
    monkeypatch.setattr(
        tree.RegionRunner, "_watched", lambda self, plan, recorded: watched(self, plan, True) if recorded else self._run
    )
    run = graphed.compile(sample)
    for _ in range(5):
        graphed.counts()
        assert run(graphed.randn(4)).isfinite().all()
    assert caplog.text.count("aten.normal.Tensor_Tensor waits for the device") == 1
    assert graphed.counts() == {"replays": 2}


def test_fast_random_numbers_are_fresh_on_each_replay(graphed):
    run, x = graphed.compile(lambda x: x + torch.rand_like(x), options={"numerics": "fast"}), graphed.randn(8)
    assert len({tuple(run(x).tolist()) for _ in range(4)}) == 4
    assert graphed.counts()["replays"] == 3


def test_a_bad_index_is_raised_under_replay(graphed):
    run, table = graphed.compile(lambda table, at: table[at] * 2), graphed.randn(4)
    good, bad = torch.tensor([[1], [9]], device=graphed.device)
    for _ in range(3):
        run(table, good.clone())
    graphed.counts()
    with pytest.raises(IndexFault, match=r"table\[at\]"):
        run(table, bad)
        graphed.tree.device.synchronize(graphed.device.index)
        run(table, good)  # hardware reports it at the next call
    assert set(graphed.counts()) == {"replays"}
    torch.testing.assert_close(run(table, good), table[good] * 2)


def test_explain_says_what_stayed_outside(graphed):
    def fn(x):
        scaled = x.sin() * (x > 0).sum().item()
        return scaled[scaled > 0].cos()

    text = str(graphed.explain(fn, graphed.randn(8)))
    assert text.count("  device graph ") >= 3
    assert ".item(): the host reads a tensor" in text
    assert "the size of its result depends on data" in text


def test_a_custom_op_runs_at_every_call(graphed):
    calls = []

    @torch.library.custom_op(f"graph_trees::noted_{graphed.device.type}", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.sum().item())
        return x + 1

    noted.register_fake(torch.empty_like)
    run = graphed.compile(lambda x: noted(x.sin()).cos())
    for _ in range(4):
        x = graphed.randn(4)
        torch.testing.assert_close(run(x), (x.sin() + 1).cos())
    assert (len(calls), graphed.counts()["replays"]) == (4, 6)


def test_the_bodies_of_control_flow_are_recorded(graphed):
    def fn(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * 2

    run = graphed.compile(fn)
    for sign in (1, -1) * 4:
        x = graphed.randn(4).abs() * sign
        graphed.counts()
        torch.testing.assert_close(run(x), (x.sin() if sign > 0 else x.cos()) * 2)
    assert graphed.counts() == {"replays": 3}


def test_a_failed_capture_falls_back_with_one_warning(graphed, monkeypatch, caplog):
    def fail(work, pool):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(graphed.tree.driver, "capture", fail)
    run, x, total = graphed.compile(lambda x: x.add_(1) * 2), graphed.randn(4), graphed.randn(4).zero_()
    with caplog.at_level(logging.WARNING, "refcompiler"):
        for step in range(1, 5):
            torch.testing.assert_close(run(total), torch.full_like(x, 2 * step))
    assert caplog.text.count("operation not permitted") == 1
    assert graphed.counts() == {"ungraphed": 4}


def test_inference_mode_and_dispatch_modes(graphed):
    run, x, w = graphed.compile(layer), graphed.randn(2, 4), graphed.randn(4, 4)
    for inference in (True, True, True, False, False, False, True):
        with torch.inference_mode(inference):
            y = run(x, w)
        assert y.is_inference() == inference
        torch.testing.assert_close(y, layer(x, w))
    x, w = graphed.randn(8, 16), graphed.randn(16, 16)  # large enough to be a library call
    (graph,) = graphed.explain(lambda x, w: x @ w, x, w).graphs
    call = graph.executable.entry_point()
    with FlopCounterMode(display=False) as counter:
        for _ in range(3):
            call([x, w])
    assert counter.get_total_flops() == 3 * 2 * 8 * 16 * 16


def test_threads_do_not_see_each_others_slots(graphed):
    run, results = graphed.compile(lambda x: x * 2), {}
    inputs = [[graphed.randn(4) for _ in range(20)] for _ in range(3)]
    run(inputs[0][0])

    def work(k):
        results[k] = [run(x).clone() for x in inputs[k]]

    threads = [threading.Thread(target=work, args=(k,)) for k in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    torch.testing.assert_close(results, {k: [x * 2 for x in xs] for k, xs in enumerate(inputs)})


def test_a_device_with_no_driver_runs_as_usual():
    report = CPU.check(layer, torch.randn(2, 4), torch.randn(4, 4), mode=MODE)
    assert "no device graphs" in str(report)
    assert not regions.split(report.graphs[0].plan, lambda where: False).regions
