"""Whole models, at tiny sizes. `python -m tools.compiled_away` covers twelve."""

import functools

import pytest
import torch

from benchmarks.accuracy import Reference
from benchmarks.workload import Workload
from refcompiler.ir.plan import Allocate
from tests.harness import CPU, Counted
from tools.compiled_away import ARCHITECTURES, LEAST_COMPILED_AWAY, VOCABULARY, Autocast, compare

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("name", ["BERT", "Llama", "ResNet"])
def test_training_matches_eager(target, name):
    workload = ARCHITECTURES[name].workload(target.tensors)
    if target.emulate:  # the interpreter's own ATen calls would be counted
        verdict = Reference(workload).check(target.compile(workload.function, fullgraph=True))
    else:
        verdict, share, left = compare(workload, lambda module: target.compile(module, fullgraph=True))
        assert share >= LEAST_COMPILED_AWAY, left
    assert verdict.ok, str(verdict)


def test_training_under_autocast():
    full = ARCHITECTURES["GPT-2"].workload()
    workload = Workload(Autocast(full.function), full.inputs, full.cotangent)
    verdict = Reference(workload).check(CPU.compile(workload.function, fullgraph=True))
    assert verdict.ok, str(verdict)


def test_three_sequence_lengths_compile_once():
    model, _ = ARCHITECTURES["Llama"].build()
    compiled = Counted(CPU, model, dynamic=True, fullgraph=True)
    for length in (7, 12, 19):
        tokens = torch.randint(4, VOCABULARY, (3, length))
        mask = (torch.arange(length) < torch.tensor([[length], [4], [6]])).long()
        verdict = Reference(Workload(model, (tokens, mask, tokens.clone()), torch.ones(()))).check(compiled.compiled)
        assert verdict.ok, str(verdict)
    assert compiled.graphs == ["forward", "backward"]


def test_generate_updates_a_static_cache_in_place(one_target):
    model = ARCHITECTURES["Llama"].build(one_target.tensors)[0].network.eval()
    prompt, slots = torch.tensor([[5, 9, 7]], device=one_target.tensors), 37
    settings = {
        "max_new_tokens": 6,
        "min_new_tokens": 6,
        "do_sample": False,
        "use_cache": True,
        "disable_compile": True,
    }

    def generate():
        cache = transformers.StaticCache(model.config, max_cache_len=slots)
        return model.generate(prompt, past_key_values=cache, **settings), cache.layers[0].keys, cache.layers[0].values

    want = generate()
    prefill, step = model.forward, Counted(one_target, model.forward, mode="reduce-overhead", fullgraph=True)
    model.forward = functools.wraps(prefill)(
        lambda **given: (step.compiled if given["input_ids"].size(1) == 1 else prefill)(**given)
    )
    torch.testing.assert_close(generate(), want)
    (graph,) = step.seen
    allocated = [i.shape for i in graph.plan.instructions if isinstance(i, Allocate)]
    assert len(graph.plan.mutated) >= 2 and tuple(want[1].shape) not in allocated
