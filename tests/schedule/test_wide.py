"""Wide matrices are never stored: losses over a vocabulary, searches, and sums over pairs."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import refcompiler
from benchmarks.accuracy import Reference
from benchmarks.memory import peak_bytes
from benchmarks.wide_programs import WIDE_PROGRAMS
from refcompiler.ir import plan as pl
from refcompiler.ir.loops import LOOP
from refcompiler.schedule.wide import body
from tests.harness import CPU, Counted, leaf
from tests.small_matrices import counted_as_wide


def loops(report):
    return [call for graph in report.graphs for call in graph.plan.every(pl.Call) if call.op == LOOP]


def products(report):
    dots = sum(
        len(part.kernels[i.kernel].dots) for part in plans(report) for i in part.instructions if type(i) is pl.Launch
    )
    return dots + sum("mm" in call.op for call in report.library_calls)


def plans(report):
    return [part for graph in report.graphs for part in graph.plan.with_bodies()]


def loss(h, w, labels):
    return F.cross_entropy(F.linear(h, w).float().flatten(0, -2), labels.flatten())


def head(*rows, words=200, depth=16, dtype=torch.float32):
    return leaf(*rows, depth, dtype=dtype), leaf(words, depth, dtype=dtype), torch.randint(words, rows)


@pytest.mark.parametrize("name", WIDE_PROGRAMS)
def test_each_program_of_the_benchmark_is_right(one_target, name):
    workload = WIDE_PROGRAMS[name](one_target.tensors, small=True)
    with counted_as_wide():
        verdict = Reference(workload).check(one_target.compile(workload.function, fullgraph=True))
    assert verdict.ok, verdict


@pytest.mark.parametrize("name", ["capped_smoothed_loss", "contrastive_loss", "best_matches", "gaussian_kernel_train"])
def test_a_gpus_plan_holds_a_fraction_of_the_matrix(name):
    workload = WIDE_PROGRAMS[name]("cpu")
    first, second = workload.inputs[:2]
    with workload.grad_mode():
        report = refcompiler.explain(workload.function, device="cuda")(*workload.inputs)
    assert report.peak_bytes < 0.7 * 4 * first[..., 0].numel() * len(second)


def test_memory_grows_with_the_sum_of_symbolic_lengths():
    compiled, peaks = Counted(CPU, loss, dynamic=True), []
    for rows, words in (600, 700), (6000, 7000):
        h, w, labels = head(rows, words=words)
        compiled.check(h, w, labels, tolerance=1e-4)
        peaks.append(peak_bytes(lambda h=h, w=w, labels=labels: compiled.compiled(h, w, labels).backward(), h.device))
    assert compiled.graphs == ["forward", "backward"]
    assert peaks[1] < 0.5 * 4 * 6000 * 7000


def test_a_scalar_loss_takes_three_products_and_other_gradients_four(one_target):
    def per_token(h, w, labels):
        return F.linear(h, w).log_softmax(-1).gather(-1, labels[:, None])

    with counted_as_wide():
        assert products(one_target.check(loss, *head(130), tolerance=1e-4)) == 3
        assert products(one_target.check(per_token, *head(130), tolerance=1e-4)) == 4


def test_a_backward_that_is_not_linear_is_not_taken_early():
    class Clipped(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: g.clamp(-0.01, 0.01))

    with counted_as_wide():
        assert products(CPU.check(lambda *args: Clipped.apply(loss(*args)), *head(130), tolerance=1e-5)) == 4


def test_scaled_gradients_do_not_underflow_in_float16():
    h, w, labels = head(130, dtype=torch.float16)

    def gradient(fn):
        return torch.autograd.grad(fn(h, w, labels) * 1e-6, w, torch.tensor(1e6))[0]

    with counted_as_wide():
        small = refcompiler.compile(lambda *args: loss(*args) * 1e-6)
        got = torch.autograd.grad(small(h, w, labels), w, torch.tensor(1e6))[0]
    torch.testing.assert_close(got, gradient(loss), rtol=2e-2, atol=1e-3)


def test_an_early_gradient_serves_a_retained_graph_and_a_second_derivative():
    h, w, labels = head(130)

    def observe(fn):
        value = fn(h, w, labels)
        first = [torch.autograd.grad(value, w, torch.tensor(scale), retain_graph=True) for scale in (1.0, -3.0)]
        return first, torch.autograd.grad(torch.autograd.grad(value, h, create_graph=True)[0].square().sum(), w)

    with counted_as_wide():
        torch.testing.assert_close(observe(refcompiler.compile(loss)), observe(loss), rtol=1e-4, atol=1e-5)


def test_a_bad_label_is_reported_from_inside_a_chunk():
    h, w, labels = head(130)
    labels[77] = 200
    with counted_as_wide(), pytest.raises(IndexError):
        refcompiler.compile(loss)(h, w, labels)


def test_a_matrix_that_is_small_or_returned_is_stored():
    assert not loops(CPU.check(loss, *head(130), tolerance=1e-4))
    with counted_as_wide():
        assert not loops(CPU.check(lambda h, w, y: (F.cross_entropy(x := h @ w.T, y), x), *head(130), tolerance=1e-4))


def test_the_layers_of_a_network_are_not_cut():
    def block(x, up, down):
        return F.layer_norm(x + (x @ up).relu() @ down, [32]).sum()

    with counted_as_wide():
        assert not loops(CPU.check(block, leaf(200, 32), leaf(32, 128), leaf(128, 32), tolerance=1e-3))


def test_a_policy_can_keep_the_matrix_whole():
    def policy(choice):
        return 0 if choice.kind == "chunk" else choice.options[0]

    with counted_as_wide():
        assert not loops(CPU.check(loss, *head(130), tolerance=1e-4, options={"schedule_policy": policy}))


def test_transformers_loss_with_tied_embeddings_is_cut():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=300, tie_word_embeddings=True, **sizes))

    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, tokens):
            return self.model(tokens, labels=tokens, use_cache=False).loss

    with counted_as_wide():
        assert len(loops(CPU.check(Loss(), torch.randint(300, (2, 70)), tolerance=1e-4))) == 1


@pytest.mark.parametrize("k", [1, 10, 64])
@pytest.mark.parametrize("largest", [True, False])
def test_ties_and_nans_fall_as_in_eager_in_a_long_top_k(k, largest):
    x = torch.randn(20, 4500)
    x[1], x[2, ::3], x[3, 4499], x[4, 5], x[5, 7:] = x[1].round(), math.nan, math.nan, math.inf, -math.inf
    x[6, [40, 4000]] = x[7, [16, 17]] = 9.0 if largest else -9.0
    report = CPU.check(lambda x: x.topk(k, -1, largest), x, tolerance=0)
    assert report.kernels


def test_an_arg_reduction_takes_the_first_of_equals_and_any_nan():
    x = torch.randint(3, (9, 100)).float()
    x[1], x[2], x[3, 50:], x[4, [99, 13]] = math.inf, -math.inf, math.nan, math.nan
    CPU.check(lambda x: (x.max(1), x.min(1), x.argmax(0), x.int()[5:].argmin(1)), x, tolerance=0)


def test_the_gradient_of_a_minimum_finds_its_element_again(one_target):
    def chamfer(x, y):
        distances = torch.cdist(x, y)
        return distances.amin(1) + distances.amin(0).mean()

    with counted_as_wide():
        one_target.check(chamfer, leaf(130, 8), leaf(97, 8), tolerance=1e-4)


def test_verify_sees_a_fault_in_a_chunk(monkeypatch):
    def without_the_last_row(self, row, rows):
        return row, body.ex.NonNegative(body.ix.sub(128, row))

    monkeypatch.setattr(body._Body, "_in_own_rows", without_the_last_row)
    with counted_as_wide():
        assert refcompiler.verify(loss)(*head(130)).stage == "schedule"


def test_sinks_leave_attention_one_kernel_and_one_pass(one_target):
    workload = WIDE_PROGRAMS["attention_with_sinks"]("cpu")
    with torch.no_grad():
        report = refcompiler.explain(workload.function, device=one_target.name)(*workload.inputs)
    tiles = max(
        (list(steps.values())[-1] for steps in report.stage("tiles").value.values() if steps), key=lambda x: len(str(x))
    )
    assert report.peak_bytes < 2 * workload.inputs[0].nbytes
    assert str(tiles).count("= dot over") <= 2


def test_decoding_splits_the_keys_among_programs(one_target):
    q, k, v = torch.randn(1, 4, 1, 16), torch.randn(1, 2, 600, 16), torch.randn(1, 2, 600, 16)

    def attend(q, k, v):
        return flex_attention(
            q, k, v, lambda s, b, h, i, j: torch.where(j < 500, s + h * j / 99, -math.inf), enable_gqa=True
        )

    one_target.check(attend, q, k, v, tolerance=1e-5)
    long = torch.randn(1, 32, 1, 64), *torch.randn(2, 1, 8, 8192, 64)
    where = "cuda" if torch.cuda.is_available() else "cpu"  # CPU tensors stand in only for a device that is absent
    report = refcompiler.explain(attend, device="cuda")(*(x.to(where) for x in long))
    assert not report.library_calls
    assert max(kernel.programs for kernel in report.kernels if "tl.dot" in kernel.source) > 132


def test_a_gpu_skips_unlisted_blocks_unless_they_hold_a_nan(one_target):
    def kept(b, h, i, j):
        return (j < 130) | (j >= 384)

    mask = create_block_mask(kept, None, None, 64, 512, device=one_target.tensors)
    q, k, v = (torch.randn(1, 1, length, 16).half() for length in (64, 512, 512))
    for poison in (0.0, math.nan):
        v[0, 0, 300, 3] = poison
        report = one_target.check(lambda q, k, v: flex_attention(q, k, v, block_mask=mask), q, k, v, tolerance=2e-3)
    passes = {name for steps in report.stage("tiles").value.values() for name in steps}
    assert ("unswitch" in passes) == (one_target.name != "cpu")
