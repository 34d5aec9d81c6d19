"""The benchmark harness catches wrong contenders and reports them. No test depends on how long a step takes."""

import itertools
import json
import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

from benchmarks import agreement, attention, cases, cli, onnx_runner, traffic, worker
from benchmarks.accuracy import Reference, relative_error
from benchmarks.aten_census import COMPUTE, census
from benchmarks.contenders import CONTENDERS, Contender, Task
from benchmarks.floor import Floor, count_flops
from benchmarks.generation import NEW_TOKENS
from benchmarks.growth import Growth, synthetic_graph
from benchmarks.measure import Measurement, measure
from benchmarks.models import MODELS, Loader
from benchmarks.programs import PROGRAMS
from benchmarks.report import markdown
from benchmarks.results import COLD, SET_UP, WARM, Results, Row
from benchmarks.runner import Runner
from benchmarks.timing import orders
from benchmarks.workload import Workload

EAGER = CONTENDERS["eager"]
CPU = torch.device("cpu")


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


def test_a_cast_to_float32_does_not_reach_the_float64_reference():
    x = torch.linspace(0, 1, 100)
    reference = Reference(Workload(lambda x: (x.float() + 1e5) - 1e5, (x,)))
    assert relative_error(reference.exact["output 0"], x) < 1e-9
    assert reference.check(lambda x: x.clone()).ok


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


def timed(**seconds):
    return Row({name: Measurement(samples=[time]) if time else Measurement("wrong") for name, time in seconds.items()})


def test_the_geometric_mean_says_when_it_leaves_a_workload_out():
    results = Results()
    for name, inductor in [("a", 0.5), ("b", 0.125), ("c", None)]:
        results.add(Task.PROGRAM, name, timed(eager=1.0, inductor=inductor))
    assert "4.00x (2 of 3)" in markdown(results)


def test_one_loss_misses_a_goal_that_the_mean_meets():
    results = Results(growth=[Growth(2000, {"lower": 1, "build": 9}, 10), Growth(20000, {"lower": 13, "build": 9}, 90)])
    results.add(Task.PROGRAM, "softmax", timed(inductor=9.0, refcompiler=1.0))
    results.add(Task.PROGRAM, "symmetrize", timed(inductor=0.9, refcompiler=1.0))
    results.add(Task.TRAINING, "gpt2_train", timed(inductor=1.2, refcompiler=1.0))
    goals = markdown(results).partition("### Goals")[2].splitlines()
    programs, training, time, memory = ([cell.strip() for cell in line.split("|")[3:6]] for line in goals[4:8])
    assert programs[1:] == ["0.90x (symmetrize)", "NO"]
    assert (training[2], time, memory) == ("yes", ["13.00x", "", "NO"], ["9.00x", "", "yes"])


def test_loading_merges_first_results_and_never_mixes_run_times(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    rows = [
        replace(timed(eager=7.0, inductor=5.0, refcompiler=5.0), starts={"inductor, cold": 50.0}),
        replace(timed(inductor=2.0, refcompiler=1.0), starts={"refcompiler, cold": 10.0}, floor=Floor(10, "FLOP", 20)),
    ]
    paths = [tmp_path / name for name in ("first.json", "second.json", "merged.json", "chart.svg")]
    for row, path in zip(rows, paths, strict=False):
        Results(groups={Task.INFERENCE: {"gpt2_infer": row}}).write(path)
    first, second, merged, chart = map(str, paths)
    assert cli.main(["--load", first, second, "--json", merged, "--chart", chart]) == 0
    results = Results()
    results.load(paths[2])
    assert results.rows() == {"gpt2_infer": replace(rows[1], starts=rows[0].starts | rows[1].starts)}
    assert "5.00x" in capsys.readouterr().out
    assert "Models, inference: 2.00x" in paths[3].read_text()


@pytest.mark.parametrize("argv", [["-k", "nothing"], ["--cold", "nothing"], ["--load", __file__], ["--chart", "a.doc"]])
def test_a_mistaken_command_runs_nothing(argv, monkeypatch):
    monkeypatch.delattr(worker, "launch")
    with pytest.raises(SystemExit, match="2"):
        cli.main(argv)


@pytest.mark.parametrize(("faulty", "exit_status"), [("inductor", 0), ("refcompiler", 1)])
def test_only_a_wrong_refcompiler_fails_the_run(faulty, exit_status, monkeypatch, tmp_path, capsys):
    def launch_here(job, *args, environment):
        told = {"status": 0}
        job(told.__setitem__, *args)
        return told

    for name in ("inductor", "refcompiler"):
        compiler = wrong_output if name == faulty else EAGER.compile
        monkeypatch.setitem(CONTENDERS, name, replace(CONTENDERS[name], compile=compiler))
    monkeypatch.setattr(cases, "PROGRAMS", {"huber_loss": lambda device: PROGRAMS["huber_loss"](device, small=True)})
    monkeypatch.setattr(worker, "launch", launch_here)
    path = tmp_path / "results.json"
    assert cli.main(["-k", "huber_loss", "--budget", "0", "--json", str(path)]) == exit_status
    assert "WRONG" in capsys.readouterr().out
    (group,) = json.loads(path.read_text())["groups"].values()
    assert group["huber_loss"]["measurements"][faulty]["status"] == "wrong"


def test_a_workload_runs_in_a_process_of_its_own(tmp_path):
    row = Runner(tmp_path, CPU, True, 0.0).run(cases.CASES["tiny_lstm_gates"], ["eager"], [])
    assert row.seconds("eager") and row.floor.work == 4 * (160 + 3 * 40)


def test_each_start_finds_the_caches_that_its_name_says(monkeypatch, tmp_path):
    seen = []

    def launch(job, *args, environment):
        name, timing = (args[3][0], args[4] is not None) if job is worker.run_case else ("set-up", False)
        folders = ["REFCOMPILER_CACHE_DIR"] if name == "refcompiler" else ["TORCHINDUCTOR_CACHE_DIR", "TMPDIR"]
        folders = [environment[variable] for variable in folders]
        seen.append((name, [sorted(path.name for path in folder.glob("*")) for folder in folders], timing))
        folders[0].mkdir(exist_ok=True)
        (folders[0] / name).touch()
        if name != "refcompiler":
            (folders[1] / "headers").touch()
        return {name: 1.0, "status": -11 if timing else 0}

    monkeypatch.setattr(worker, "launch", launch)
    runner, case, names = Runner(tmp_path, CPU, True, 0.0), cases.CASES["softmax"], ["inductor", "refcompiler"]
    row = runner.run(case, names, [COLD, SET_UP, WARM])
    assert seen == [
        ("refcompiler", [[]], False),
        ("refcompiler", [["refcompiler"]], False),
        ("set-up", [[], []], False),
        ("inductor", [["set-up"], ["headers"]], False),
        ("inductor", [[], []], False),
        ("inductor", [["inductor"], ["headers"]], True),
    ]
    assert len(row.starts) == 5 and row.measurements["refcompiler"].status == "crashed"
    assert not runner.run(case, names, []).starts
    assert seen[6:] == [("inductor", [["inductor"], ["headers"]], True)]


def test_peak_memory_counts_temporaries_and_what_is_kept_between_calls():
    def wasteful(function):
        return lambda x: [torch.empty(1 << 20, dtype=torch.uint8), function(x)][1]

    def hoarding(function):
        workspace = torch.empty(1 << 20, dtype=torch.uint8)
        return lambda x: [workspace, function(x)][1]

    contenders = [EAGER, Contender("wasteful", wasteful), Contender("hoarding", hoarding)]
    row = measure(PROGRAMS["tanh_gelu_train"](small=True), contenders, budget=0)
    assert 0 < row["eager"].peak_bytes < 1 << 20 < min(row["wasteful"].peak_bytes, row["hoarding"].peak_bytes)


def test_other_random_draws_are_allowed_only_to_those_that_declare_them():
    def redrawing(function):
        return lambda x: function(x + 0 * torch.rand(1))

    contenders = [
        EAGER,
        Contender("undeclared", redrawing),
        Contender("declared", redrawing, draws_like_eager=False),
        Contender("infinite", lambda function: lambda x: x / 0, draws_like_eager=False),
    ]
    row = measure(Workload(torch.nn.functional.dropout, (torch.ones(64),), random=True), contenders, budget=0)
    assert [each.status for each in row.values()] == ["ok", "wrong", "ok", "wrong"]


def test_the_floor_counts_updates_in_place_and_attention():
    assert PROGRAMS["adamw_step"](small=True).least_bytes() == 4 * (7 * 13 * 21 + 2)
    attention = Workload(torch.nn.functional.scaled_dot_product_attention, tuple(torch.ones(3, 1, 1, 8, 4)))
    assert count_flops(attention) == 2 * 2 * 8 * 8 * 4


def test_both_compilers_plans_for_an_h100_are_counted_alike():
    pytest.importorskip("triton")
    for compiler in traffic.COMPILERS:
        (((launch,), input_bytes),) = traffic.plans(compiler, ["softmax"]).values()
        assert launch.read == launch.written == input_bytes == 4 * 32768 * 1000
        assert 132 <= launch.programs <= 32768
        assert launch.sectors == launch.moved / 32 and 5 < 32 * launch.instructions / (32768 * 1000) < 50


def test_the_synthetic_graph_has_the_nodes_asked_for():
    assert len(synthetic_graph(200).graph.nodes) == 200 + 2


def test_generation_gives_the_tokens_of_a_model_with_no_cache():
    pytest.importorskip("transformers")
    config = {"n_layer": 1, "n_head": 2, "n_embd": 8, "initializer_range": 1.0}
    model = replace(MODELS["generation"], config=config)
    workload = Loader(random_weights=True).workload(model, "cpu", training=False)
    with workload.grad_mode():
        outputs, _ = workload.step(workload.function)()
        prompt = model.batch(torch.Generator().manual_seed(0))["input_ids"]
        tokens = torch.cat([prompt, workload.inputs[0], *outputs[::2]], dim=1)
        logits = workload.function.network(tokens[:, :-1], use_cache=False).logits
    torch.testing.assert_close(torch.stack(outputs[1::2], dim=1), logits[:, -NEW_TOKENS:], rtol=1e-3, atol=1e-3)


class Accumulator(torch.nn.Module):
    def forward(self, x, total):
        return total.add_(x) * 2


def test_onnx_runtime_updates_inputs_and_exports_once(monkeypatch, tmp_path):
    for package in ("onnxruntime", "onnxscript", "transformers"):
        pytest.importorskip(package)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    reference = Reference(Workload(Accumulator(), (torch.rand(4), torch.rand(4))))
    assert reference.check(onnx_runner.OnnxRunner(Accumulator())).ok
    monkeypatch.setattr(torch.onnx, "export", None)
    assert reference.check(onnx_runner.OnnxRunner(Accumulator())).ok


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


def test_attention_is_timed_and_checked_in_each_spelling(capsys):
    flags = "--spelling sdpa flex einsum --variant documents --length 70 --size 8 --budget 0.01"
    assert attention.main([*flags.split(), "--contenders", "eager", "refcompiler"]) == 0
    assert capsys.readouterr().out.count("documents 70 infer") == 3
