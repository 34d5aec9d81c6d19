"""Loops: PyTorch's operators, recurrent modules, and Python loops that are rolled up again."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import associative_scan, scan, while_loop

import refcompiler
from benchmarks.accuracy import Reference
from benchmarks.loop_programs import LOOP_PROGRAMS
from refcompiler import torch_internals as internals
from refcompiler.backends.c import spelling
from refcompiler.ir import combiner
from refcompiler.ir import plan as pl
from refcompiler.ir.loops import LOOP
from refcompiler.runtime.native_loops import with_native_loops
from tests.harness import CPU, Counted, leaf
from tests.small_matrices import counted_as_wide

STEPS = 18


def is_rolled(report):
    return any(node.target is internals.LOOP for node in report.graphs[0].aten.graph.nodes)


def loop_bodies(graph):
    return [call.bodies[0] for call in graph.plan.every(pl.Call) if call.op == LOOP]


def affine(earlier, later):
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


def cell(xs, w, u):
    h, outputs = xs.new_zeros(xs.shape[1], len(u)), []
    for x in xs:
        h = (x @ w + h @ u).tanh()
        outputs.append(h)
    return torch.stack(outputs, 1)


def scanned_cell(xs, w, u):
    def step(h, x):
        h = (x @ w + h @ u).tanh()
        return h, h.clone()

    return scan(step, xs.new_zeros(xs.shape[1], len(u)), xs)


def for_a_cell(steps):
    return (
        leaf(steps, 4, 16),
        (leaf(16, 32) / 4).detach().requires_grad_(),
        (leaf(32, 32) / 6).detach().requires_grad_(),
    )


@pytest.mark.parametrize("name", LOOP_PROGRAMS)
def test_each_program_of_the_benchmark_is_right(name):
    workload = LOOP_PROGRAMS[name]("cpu", small=True)
    with counted_as_wide():
        verdict = Reference(workload).check(CPU.compile(workload.function, fullgraph=True))
    assert verdict.ok, verdict


def test_products_with_weights_leave_the_loop_and_the_rest_is_one_native_call():
    report = CPU.check(cell, *for_a_cell(STEPS), tolerance=1e-4)
    for graph in report.graphs:
        (body,) = loop_bodies(graph)
        assert sum(len(kernel.dots) for kernel in body.kernels.values()) == 1
        assert len(with_native_loops(graph.plan, graph.executable.devices, graph.executable.launchers)[1]) == 1


def test_a_cell_whose_gates_have_a_symbolic_size():
    def fn(x, h, c, *weights):
        return torch.lstm(x, [h, c], weights, False, 1, 0.0, True, False, False)

    inputs = [torch.randn(shape) for shape in [(3, 9, 32), (1, 9, 16), (1, 9, 16), (64, 32), (64, 16)]]
    torch.testing.assert_close(refcompiler.compile(fn, dynamic=True, fullgraph=True)(*inputs), fn(*inputs))


def test_a_last_state_beside_a_scan_that_runs_backwards():
    def fn(x, weight):
        last = kept = torch.zeros_like(weight)
        for t in range(20, 0, -1):
            step = x[:, t]
            last, kept = step + last * 0.4, (kept + weight * step.tanh()).sin()
        return last, kept

    CPU.check(fn, torch.randn(5, 21, 17), leaf(5, 17), tolerance=1e-4)
    assert refcompiler.verify(fn)(torch.randn(5, 21, 17), leaf(5, 17)).ok


def test_a_loop_of_which_only_the_last_round_counts():
    def fn(x):
        for t in range(STEPS):
            last = x[t].cos()
            last = last * 0.5 if t < STEPS - 1 else last
        return last

    CPU.check(fn, leaf(STEPS, 3))


def test_the_kernels_do_not_follow_the_length():
    counts = {len(refcompiler.explain(cell, dynamic=False)(*for_a_cell(steps)).kernels) for steps in (17, 40)}
    assert len(counts) == 1


def test_a_scan_takes_any_length_with_one_compile(one_target):
    def as_a_python_loop(*args):  # PyTorch 2.11's own scan passes no gradient through a carry that starts with none
        outputs = cell(*args).transpose(0, 1).contiguous()
        return outputs[-1].clone(), outputs

    compiled = Counted(one_target, scanned_cell, dynamic=True, fullgraph=True)
    for steps in 5, 9:
        compiled.check(*for_a_cell(steps), eager=as_a_python_loop, tolerance=1e-4)
    assert compiled.graphs == ["forward", "backward"]


def test_a_scan_of_one_step():
    CPU.check(scanned_cell, *for_a_cell(1), tolerance=1e-4)


@pytest.mark.parametrize("reverse", [False, True])
def test_independent_rows_are_one_kernel(one_target, reverse):
    def returns(rewards, discounts):
        return scan(
            lambda later, x: (y := x[0] + x[1] * later, y.clone()),
            rewards[0] * 0,
            (rewards, discounts),
            reverse=reverse,
        )[1]

    assert len(one_target.check(returns, torch.randn(9, 20), torch.rand(9, 20)).kernels) == 1


def test_a_few_coordinates_stay_in_registers_and_no_other_step_is_stored(one_target):
    def oscillators(state):
        for t in range(STEPS):
            place, speed = state.unbind(-1)
            state = state + 0.1 * torch.stack([speed, t / 9 - place.sin()], -1)
        return state

    report = one_target.check(oscillators, torch.randn(1000, 2))
    assert is_rolled(report) and not loop_bodies(report.graphs[0]) and report.peak_bytes <= 2 * 8000


@pytest.mark.parametrize("reverse", [False, True])
def test_an_associative_scan_keeps_the_order_of_its_operands(reverse):
    def products(x):
        return associative_scan(torch.matmul, x, 1, reverse, "generic")

    assert is_rolled(CPU.check(products, (leaf(2, 7, 3, 3) / 2).detach().requires_grad_(), tolerance=1e-4))


def test_a_long_associative_scan_of_one_row_runs_in_pieces():
    def smoothed(a, b):
        return associative_scan(affine, (a, b), 0, combine_mode="generic")[1]

    report = CPU.check(smoothed, torch.rand(4099), torch.randn(4099), tolerance=1e-4)
    assert sum(node.target is internals.LOOP for node in report.graphs[0].aten.graph.nodes) == 2


def test_the_first_element_of_an_associative_scan_is_combined_with_nothing():
    def totals(x):
        return associative_scan(lambda a, b: (a * a + b * b).sqrt(), x, 0, combine_mode="generic")

    x = torch.rand(6, 9)
    x[0] = 0  # combined with itself, it would have no derivative
    CPU.check(totals, x.requires_grad_())


def test_a_selective_scan_stores_no_expanded_state():
    def selective(dt, x, rates, into, out):
        expanded = (dt[..., None] * rates).exp(), (dt * x)[..., None] * into[:, None]
        return (associative_scan(affine, expanded, 0, combine_mode="generic")[1] * out[:, None]).sum(-1)

    inputs = torch.rand(64, 512), torch.randn(64, 512), -torch.rand(512, 32), torch.randn(64, 32), torch.randn(64, 32)
    with counted_as_wide():
        report = CPU.check(selective, *(x.requires_grad_() for x in inputs), tolerance=1e-3)
    assert report.peak_bytes < 0.5 * 4 * 64 * 512 * 32


NETWORKS = {
    "both directions": lambda: nn.LSTM(8, 16, 2, batch_first=True, bidirectional=True),
    "projection and dropout": lambda: nn.LSTM(8, 16, 2, proj_size=4, dropout=0.3),
    "gru": lambda: nn.GRU(8, 16),
    "relu with no bias": lambda: nn.RNN(8, 16, nonlinearity="relu", bias=False),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", NETWORKS)
def test_recurrent_modules(name):
    assert is_rolled(CPU.check(NETWORKS[name](), leaf(6, 3, 8), tolerance=1e-4, fullgraph=True))


def test_a_recurrent_module_takes_any_length_and_a_given_state():
    compiled = Counted(CPU, nn.GRU(8, 16).requires_grad_(False), dynamic=True, fullgraph=True)
    for steps in 5, 11:
        with torch.no_grad():
            x, h = torch.randn(steps, 3, 8), torch.randn(1, 3, 16)
            torch.testing.assert_close(compiled.compiled(x, h), compiled.fn(x, h))
    assert compiled.graphs == ["inference"]


def test_packed_sequences_and_autocast_give_eagers_answer():
    network, x = nn.GRU(8, 16), torch.randn(5, 3, 8)

    def packed(x):
        return network(nn.utils.rnn.pack_padded_sequence(x.sin(), [5, 3, 2]))[1] + 1

    torch.testing.assert_close(refcompiler.compile(packed)(x), packed(x))
    with torch.autocast("cpu"):
        torch.testing.assert_close(refcompiler.compile(lambda x: network(x.sin()))(x), network(x.sin()))


def test_a_second_derivative_through_a_loop():
    def penalty(fn):
        xs, w, u = inputs
        (gradient,) = torch.autograd.grad(fn(xs, w, u).square().sum(), xs, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), u)

    inputs = for_a_cell(16)
    torch.testing.assert_close(penalty(refcompiler.compile(cell)), penalty(cell), rtol=1e-3, atol=1e-2)


def fills_backwards(x):
    totals = torch.zeros(len(x) + 1, *x.shape[1:])
    for t in reversed(range(len(x))):
        totals[t] = x[t] + 0.9 * totals[t + 1]
    return totals


def updates_an_input(x):
    total = x[0].detach() * 1
    for row in x.detach()[:, :2].sin():
        total[:2].add_(row)
    for row in x.unbind():
        total += row
    return total


def draws(x):
    h, outputs = torch.zeros_like(x[0]), []
    for row in x:
        h = F.dropout(h + row, 0.3)
        outputs.append(h[None])
    return torch.cat(outputs), sum(outputs)


def looks_two_back(x):
    older, old = x[0], x[1]
    for t in range(2, len(x)):
        older, old = old, (old + older * x[t]).sin()
    return old


def leaves_a_carry_unused(x):
    """The last root is of 0, and has no derivative."""
    h, total = x[0].abs() + 1, 0
    for t in range(len(x)):
        total = total + h
        h = (x[t] * x[t] * (len(x) - 1.0 - t)).sqrt()
    return total


@pytest.mark.parametrize("program", [fills_backwards, updates_an_input, draws, looks_two_back, leaves_a_carry_unused])
def test_python_loops_that_are_rolled(program):
    assert is_rolled(CPU.check(program, leaf(STEPS + 2, 6), tolerance=1e-4))


def grows(x):
    h = x[0]
    for row in x:
        h = torch.cat([h, row[:1]])
    return h


def changes_its_sequence(x):
    x, h = x * 1, 0
    for t in range(len(x)):
        h = x[t].mul_(2) + h * 0.5
    return x, h


@pytest.mark.parametrize("program", [grows, changes_its_sequence])
def test_python_loops_that_stay_unrolled(program):
    assert not is_rolled(CPU.check(program, torch.randn(STEPS, 6)))


@pytest.mark.parametrize("limit", [0, 1, 7])
def test_a_while_loop(one_target, limit):
    def halved(x, limit):
        return while_loop(lambda n, x: n < limit, lambda n, x: (n + 1, x.softmax(0) * 3), (limit * 0, x))

    assert loop_bodies(one_target.check(halved, torch.randn(5, 3), torch.tensor(limit)).graphs[0])


def test_a_native_loop_goes_on_after_each_pause():
    def counted(x):
        return while_loop(lambda n, x: n < 400_000, lambda n, x: (n + 1, x.roll(1) + 1), (x.new_zeros(()), x))

    count, x = refcompiler.compile(counted, fullgraph=True)(torch.arange(999))
    assert count == 400_000 and x.equal(torch.arange(999).roll(400_000) + 400_000)


def test_a_bad_index_in_a_step_names_its_line():
    def looked_up(table, positions):
        h = table[0]
        for position in positions:
            h = (h + table.index_select(0, position)).softmax(1) @ table
        return h

    positions = torch.zeros(STEPS, 40, dtype=torch.int64)
    positions[11, 3] = 40
    with pytest.raises(IndexError, match="index_select"):
        refcompiler.compile(looked_up)(torch.randn(40, 40), positions)


def test_verify_sees_inside_a_loop(monkeypatch):
    def divided(x, w):
        h = x[0]
        for row in x:
            h = (h @ w).tanh() / row
        return h

    inputs = torch.rand(STEPS, 4, 40) + 1, torch.randn(40, 40) / 9
    assert refcompiler.verify(divided)(*inputs).stage is None
    monkeypatch.setitem(spelling._INFIX, "div", "*")
    assert refcompiler.verify(divided)(*inputs).stage == "emit"


def test_a_scan_that_forgets_its_initial_state_is_caught(monkeypatch):
    usual = combiner.Recurrence.combine
    monkeypatch.setattr(combiner.Recurrence, "combine", lambda self, a, b: usual(self, a, [a[0], *b[1:]]))
    with pytest.raises(AssertionError, match="not close"):
        CPU.check(lambda h, x: scan(lambda h, x: (h * x, h + x), h, x), torch.randn(9), torch.randn(5, 9))
