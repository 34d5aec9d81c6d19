"""The benchmark of programs that we did not write: what a seed draws, how files load, and how they are judged."""

import json
import math
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from benchmarks import cli
from benchmarks.accuracy import Reference
from benchmarks.floor import count_flops
from benchmarks.measure import Measurement
from benchmarks.report import markdown
from benchmarks.results import Results, Row
from benchmarks.unseen import architectures, files, report
from benchmarks.unseen.layers import LAYERS
from benchmarks.unseen.programs import draw_program
from benchmarks.unseen.reference import ReferenceWithJitter
from benchmarks.workload import Workload

CPU = torch.device("cpu")


def program(forward="self.layer(x).relu()", init="[4, 3]", inputs="[torch.randn(5, 4)]", parameters="x", top=""):
    return f"""import os, torch
{top}
class Model(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.layer, self.unused = torch.nn.Linear(inputs, outputs), torch.nn.Linear(1, 1)

    def forward(self, {parameters}):
        return {forward}

def get_init_inputs():
    return {init}

def get_inputs():
    return {inputs}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # so that what loading adds to the path is taken off again

    def load(text, training=False):
        (path := tmp_path / "12 a.program.py").write_text(text)
        return files.load(path, CPU, training)

    return load


def test_a_seed_always_draws_the_same_program_and_the_seeds_cover_every_kind():
    drawn = [draw_program(seed) for seed in range(300)]
    assert drawn[:20] == [draw_program(seed) for seed in range(20)]
    kinds, *_ = zip(*(each.name.split("_")[1:] for each in drawn), strict=False)
    assert set(kinds) == set(LAYERS)
    assert {each.name.count("_") - 1 for each in drawn} == {2, 3, 4, 5}
    assert len({each.text.partition("\n")[2] for each in drawn}) == len(drawn)


def test_drawn_programs_run():
    for seed in range(40):
        exec(draw_program(seed).text, scope := {})
        with torch.device("meta"):
            assert scope["Model"](*scope["get_init_inputs"]())(*scope["get_inputs"]()).numel()


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_knows_its_shape_and_its_work(kind):
    draw, checked = random.Random(0), 0
    while checked < 3:
        if math.prod((layer := LAYERS[kind][1](draw)).result) > 0:
            with torch.device("meta"):
                module = layer.module and eval(layer.module, {"nn": torch.nn})
                inputs = tuple(torch.empty(shape, requires_grad=True) for shape in layer.inputs)
            function = module or eval(f"lambda x, y: {layer.call}")
            # The cotangent's shape is checked by autograd. Each of the two gradients is as much work as the forward.
            step = Workload(function, inputs, torch.empty(layer.result, device="meta"))
            assert count_flops(step) == 3 * 2 * layer.multiplications
            checked += 1


def test_any_twenty_architectures_are_distinct_and_half_convolutional():
    for first in (0, 7, 1000):
        names = [architectures.draw_architecture(seed).name.split("_", 2) for seed in range(first, first + 20)]
        assert Counter(kind for _, kind, _ in names) == {"convolutional": 10, "vision": 5, "text": 5}
        assert len({name for _, _, name in names}) == 20


@pytest.mark.parametrize("init", ["[4, 3]", "(4, 3)", "dict(inputs=4, outputs=3)", "[[4], dict(outputs=3)]"])
def test_each_form_of_the_models_arguments_loads(init, load):
    workload = load(program(init=init, inputs="torch.randn(5, 4)"))  # a bare tensor is one input, and not five
    assert workload.results(workload.function)["output 0"].shape == (5, 3)


def test_a_model_may_take_numbers_and_lists_and_every_output_is_trained(load):
    forward = "{'index': xs[0].argmax(), 'a': self.layer(xs[0]) * scale, 'b': self.layer.bias * xs[1]}"
    workload = load(program(forward, inputs="[2.0, [torch.zeros(5, 4), torch.ones(3)]]", parameters="scale, xs"), True)
    results = workload.results(workload.function)
    of_a, of_b = workload.cotangent.split([15, 3])
    torch.testing.assert_close(results["gradient of layer.bias"], 2 * of_a.view(5, 3).sum(0) + of_b)
    assert not results["gradient of unused.weight"].any() and not workload.random


def test_dropout_makes_only_training_random(load):
    text = program("torch.nn.functional.dropout(self.layer(x), training=self.training)")
    assert [load(text, training).random for training in (False, True)] == [False, True]


def test_a_value_on_a_kink_may_fall_on_either_side_and_nothing_else_is_excused(load):
    def with_first_sum(first):
        workload = load(program(inputs="[torch.randn(50, 4)]"), training=True)
        layer = workload.function.layer
        with torch.no_grad():
            layer.bias[0] = first - workload.inputs[0][0] @ layer.weight[0]
        return workload, lambda x: F.relu(layer(x) - 2 * first * torch.eye(50, 3) * torch.tensor([1.0, 0, 0]))

    workload, on_the_other_side = with_first_sum(1e-7)
    assert not Reference(workload).check(on_the_other_side).ok
    assert ReferenceWithJitter(workload).check(on_the_other_side).ok
    workload, on_the_other_side = with_first_sum(2e-5)  # its output is within the tolerance, and its gradient is not
    assert "gradient" in str(ReferenceWithJitter(workload).check(on_the_other_side))


def test_the_summary_takes_the_better_peer_and_counts_the_losses():
    results = Results()
    for name, inductor, ours in [("1_conv2d_a", 4.0, 1.0), ("2_conv2d_b", 1.0, 2.0), ("3_linear_c", None, 0.25)]:
        seconds = {"eager": 2.0, "inductor": inductor, "refcompiler": ours}
        row = Row({who: Measurement(samples=[time]) if time else Measurement("wrong") for who, time in seconds.items()})
        results.add(report.group_of(report.PROGRAMS, training=False), name, row)
    lines = [" ".join(line.split()) for line in markdown(results).splitlines()]
    assert "| **Drawn programs, inference** | 3 | 2 | 2.00x | 0.50x | 1 | 1 |" in lines
    assert "| conv2d | 2 | 2 | 1.00x | 0.50x | 1 | 1 |" in lines


def test_files_that_do_not_load_are_named_and_the_rest_still_run(tmp_path, capsys):
    texts = {
        "1_syntax.py": "def get_inputs(:",
        "2_exits.py": program(top="raise SystemExit('no GPU')"),
        "3_dies.py": program(top="os.kill(os.getpid(), 9)"),
        "4_misfit.py": program(inputs="[torch.randn(5, 7)]"),
        "sizes.py": "SIZES = [4, 3]",
        "10_sets_a_default.py": program(top="torch.set_default_dtype(torch.float64); import no_such_package"),
        "11_good.py": program(
            "self.layer(x).relu()", "SIZES", "[torch.ones(5, 4).float()]", top="from sizes import SIZES; print('noise')"
        ),
        "more/wrong_when_compiled.py": program("self.layer(x) + (print(end='') or torch.compiler.is_compiling())"),
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    words = f"--folder {tmp_path} --tasks inference --budget 0 --contenders eager refcompiler --json {tmp_path}/out"
    assert cli.main(words.split()) == 1
    saved, printed = json.loads((tmp_path / "out").read_text()), capsys.readouterr().out
    reasons = {name.removesuffix(" (inference)"): why for name, why in saved["not_run"].items()}
    assert list(reasons) == [*list(texts)[:4], "10_sets_a_default.py", "sizes.py"]
    expected = ["SyntaxError", "no GPU", "died", "RuntimeError at line 9", "no_such_package", "does not define Model"]
    assert all(words in why and why in printed for words, why in zip(expected, reasons.values(), strict=True))
    rows = saved["groups"]["Files, inference"].values()
    assert [row["measurements"]["refcompiler"]["status"] for row in rows] == ["ok", "wrong"]
    assert list(saved["notes"]) == ["more/wrong_when_compiled.py (inference)"] and "noise" not in printed


@pytest.mark.parametrize("words", ["--folder {}/none", "--folder {}", "--draw -1", "--write {}", "--draw 2 -k nothing"])
def test_a_mistaken_command_runs_nothing(words, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        cli.main(words.format(tmp_path).split())
