"""The benchmark harness catches wrong contenders and reports them. No test depends on how long a step takes."""

import itertools
import json
import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

from benchmarks import agreement, cli
from benchmarks.accuracy import Reference, relative_error
from benchmarks.aten_census import COMPUTE, census
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.measure import Measurement, measure
from benchmarks.models import MODELS, Loader
from benchmarks.programs import PROGRAMS
from benchmarks.report import Report
from benchmarks.timing import orders
from benchmarks.workload import Workload

EAGER = CONTENDERS["eager"]


def wrong_output(function):
    return lambda *inputs: function(*inputs) * 1.001


def wrong_dtype(function):
    return lambda *inputs: function(*inputs).double()


def wrong_gradient(function):
    return lambda x: function(x + 0.01 * (x - x.detach()))


def wrong_from_third_call(function):
    calls = itertools.count(1)
    return lambda *inputs: function(*inputs) + (next(calls) >= 3)


def drops_updates(function):
    return lambda *inputs: function(*(tensor.clone() for tensor in inputs))


def overwrites_input(function):
    return lambda x: x.copy_(function(x))


def fails_to_compile(function):
    raise RuntimeError("no lowering")


def crashes_on_third_call(function):
    calls = iter(range(2))
    return lambda *inputs: [function(*inputs), next(calls)][0]


@pytest.mark.parametrize(
    ("program", "compiler", "status", "detail"),
    [
        ("softmax", wrong_output, "wrong", "output 0"),
        ("softmax", wrong_dtype, "wrong", "float64"),
        ("tanh_gelu_train", wrong_gradient, "wrong", "gradient of input 0"),
        ("softmax", wrong_from_third_call, "wrong", "output 0"),
        ("adamw_step", drops_updates, "wrong", "input 0"),
        ("softmax", overwrites_input, "wrong", "input 0"),
        ("softmax", fails_to_compile, "crashed", "no lowering"),
        ("softmax", crashes_on_third_call, "crashed", "StopIteration"),
    ],
)
def test_a_faulty_contender_is_caught_and_harms_no_other(program, compiler, status, detail):
    row = measure(PROGRAMS[program](small=True), [Contender("faulty", compiler), EAGER], budget=0)
    assert (row["faulty"].status, row["faulty"].median) == (status, None)
    assert detail in row["faulty"].detail
    assert row["eager"].status == "ok" and row["eager"].samples


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_give_finite_results_close_to_float64(name):
    reference = Reference(PROGRAMS[name](small=True))
    assert any("gradient" in result for result in reference.eager) == name.endswith("_train")
    for result, tensor in reference.eager.items():
        assert tensor.isfinite().all()
        assert relative_error(tensor, reference.exact[result]) < 0.02


def test_a_result_may_differ_from_eager_by_being_closer_to_float64():
    x = torch.linspace(0, 1, 100)
    reference = Reference(Workload(lambda x: (x + 1e5) - 1e5, (x,)))
    verdict = reference.check(lambda x: x.clone())
    assert verdict.ok and "output 0" in verdict.excused
    assert not reference.check(lambda x: x + 0.1).ok


def test_one_noisy_gradient_excuses_no_other():
    def function(x, y, z):
        return x * ((z.detach() + 1e6) - 1e6) + y * z

    x, y, z = (torch.linspace(0, 1, 100, requires_grad=True) for _ in range(3))
    reference = Reference(Workload(function, (x, y, z), torch.ones(100)))
    verdict = reference.check(lambda x, y, z: function(x, y + 0.01 * (y - y.detach()), z))
    assert [fault.partition(" has")[0] for fault in verdict.faults] == ["gradient of input 1"]


def test_relative_error_sees_nan_and_infinity():
    special = torch.tensor([1.0, math.nan, -math.inf])
    assert relative_error(special, special) == 0
    assert relative_error(special, torch.ones(3)) == relative_error(torch.ones(3), special) == math.inf


def test_every_contender_takes_every_place_and_follows_every_other():
    rounds = list(itertools.islice(orders("abc"), 6))
    assert sorted(map(tuple, rounds)) == list(itertools.permutations("abc"))


def test_the_geometric_mean_says_when_it_leaves_a_workload_out():
    report = Report([EAGER, CONTENDERS["inductor"]], {})
    for name, inductor in [("a", Measurement(samples=[0.5])), ("b", Measurement(samples=[0.125]))]:
        report.add("group", name, {"eager": Measurement(samples=[1.0]), "inductor": inductor})
    report.add("group", "c", {"eager": Measurement(samples=[1.0]), "inductor": Measurement("wrong")})
    assert "4.00x (2 of 3)" in report.markdown()


@pytest.mark.parametrize(("faulty", "exit_status"), [("inductor", 0), ("refcompiler", 1)])
def test_only_a_wrong_refcompiler_fails_the_run(faulty, exit_status, monkeypatch, tmp_path, capsys):
    for name in ("inductor", "refcompiler"):
        compiler = wrong_output if name == faulty else EAGER.compile
        monkeypatch.setitem(CONTENDERS, name, replace(CONTENDERS[name], compile=compiler))
    monkeypatch.setattr(cli, "PROGRAMS", {"softmax": lambda device: PROGRAMS["softmax"](device, small=True)})
    monkeypatch.setattr(cli, "warm_up_tracing", lambda: None)
    path = tmp_path / "results.json"
    assert cli.main(["-k", "softmax", "--budget", "0", "--json", str(path)]) == exit_status
    assert "WRONG" in capsys.readouterr().out
    (group,) = json.loads(path.read_text())["groups"].values()
    assert group["workloads"]["softmax"][faulty]["status"] == "wrong"


def test_the_census_tells_compute_from_library_calls_and_views():
    x = torch.ones(4, 4)
    counts = census(lambda: (torch.mm(x, x.t()).relu(), x.reshape(16), x.t().reshape(16), torch.empty(3)))
    assert counts == Counter(
        {
            ("matmul", "aten::mm"): 1,
            ("view", "aten::t"): 2,
            ("view", "aten::reshape"): 1,
            ("allocation", "aten::empty"): 1,
            (COMPUTE, "aten::relu"): 1,
            (COMPUTE, "aten::reshape"): 1,
        }
    )


def test_without_a_hub_a_model_gets_random_weights_and_says_so(monkeypatch, tmp_path, capsys):
    pytest.importorskip("transformers")

    def unreachable(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", unreachable)
    config = {"n_layer": 1, "n_head": 1, "n_embd": 8}
    model, loader = replace(MODELS["gpt2"], repository="refcompiler/never-cached", config=config), Loader()
    workload = loader.workload(model, "cpu", training=False)
    assert loader.weights == {model.repository: "random"}
    assert "random weights" in capsys.readouterr().err
    assert workload.results(workload.function)["output 0"].shape == (2, 64, 50257)


def test_the_loss_curve_catches_a_model_that_does_not_learn():
    pytest.importorskip("transformers")

    def batch(generator):
        tokens = torch.randint(8, (2, 8), generator=generator)
        return {"input_ids": tokens, "labels": tokens}

    def frozen(module):
        return lambda *inputs: (module(*inputs)[0].detach().requires_grad_(), None)

    tiny = {"n_layers": 1, "n_heads": 1, "dim": 128, "hidden_dim": 8, "vocab_size": 8}
    model = replace(MODELS["distilbert"], batch=batch, config={**MODELS["distilbert"].config, **tiny})
    for contender, follows in [(EAGER, True), (Contender("frozen", frozen), False)]:
        workload = Loader(random_weights=True).workload(model, "cpu", training=True)
        assert agreement.check_curve(workload, contender, model) == follows
