"""The libraries that people train with take a compiled module, run our code, and get eager's answer."""

import copy
import inspect

import pytest
import torch
from torch import nn

import refcompiler


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


@pytest.fixture
def graphs():
    """The roles of the graphs that `graphs.compile` has compiled."""

    class Roles(list):
        def compile(self, model):
            return refcompiler.compile(model, options={"passes": [lambda aten: self.append(aten.meta["role"])]})

    return Roles()


@pytest.fixture
def accelerate():
    accelerate = pytest.importorskip("accelerate")
    yield accelerate
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.filterwarnings("ignore")
def test_lightning_fits_and_validates(graphs, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = network()

        def training_step(self, batch, index):
            return nn.functional.mse_loss(self.body(batch[0]), batch[1])

        def validation_step(self, batch, index):
            self.log("error", (self.body(batch[0]) - batch[1]).abs().mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(8, 4), torch.randn(8, 1)), 4)
    model, results = Regression(), []
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    for each in (copy.deepcopy(model), graphs.compile(model)):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, default_root_dir=tmp_path, **quiet)
        trainer.fit(each, data)
        saved = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
        results.append((saved, trainer.validate(each, data, verbose=False)))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)
    assert {"forward", "backward", "inference"} <= set(graphs)


def test_fabric_keeps_the_compiled_module(graphs):
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu")
    model, x = network(), torch.randn(3, 4)
    torch.testing.assert_close(fabric.setup(graphs.compile(model))(x), model(x))
    assert graphs == ["forward"]


def test_accelerate_recognises_and_unwraps(accelerate, graphs):
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    model, x = network(), torch.randn(3, 4)
    eager, compiled = accelerator.prepare(copy.deepcopy(model), graphs.compile(model))
    assert accelerate.utils.is_compiled_module(compiled)
    for each in (eager, compiled):
        accelerator.backward(each(x).sum())
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (eager, model)))
    assert graphs == ["forward", "backward"]
    assert accelerator.unwrap_model(compiled) is compiled
    assert list(accelerator.get_state_dict(compiled)) == list(eager.state_dict())
    assert accelerator.unwrap_model(compiled, keep_fp32_wrapper=False, keep_torch_compile=False) is model
    torch.testing.assert_close(model(x), accelerator.unwrap_model(eager, keep_fp32_wrapper=False)(x))


def test_the_trainer_keeps_columns_finds_labels_and_saves(accelerate, graphs, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, use_cache=False
    )
    model, results = transformers.LlamaForCausalLM(config), []
    rows = [{"input_ids": row, "labels": row, "source": "unused"} for row in torch.randint(16, (4, 6)).tolist()]
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "max_steps": 2}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, optim="sgd", learning_rate=0.1, **sizes)
    for each in (copy.deepcopy(model), graphs.compile(model)):
        trainer = transformers.Trainer(each, arguments, train_dataset=rows)
        loss = trainer.train().training_loss
        trainer.save_model()
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        results.append((loss, trainer.evaluate(rows)["eval_loss"], saved.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)
    assert {"forward", "backward", "inference"} <= set(graphs)


@pytest.mark.parametrize("nest", [lambda m: m, nn.Sequential])
def test_distributed_checkpoints_have_the_originals_keys(nest):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_model_state_dict

    eager, compiled = nest(network()), nest(refcompiler.compile(network()))
    set_model_state_dict(compiled, eager.state_dict())
    state, _ = get_state_dict(compiled, torch.optim.SGD(compiled.parameters(), lr=0))
    torch.testing.assert_close(state, eager.state_dict())


def test_forward_has_the_originals_signature():
    model = nn.MultiheadAttention(4, 1)
    assert inspect.signature(refcompiler.compile(model).forward) == inspect.signature(model.forward)


def test_compiled_code_may_ask_for_the_class():
    inner, x = refcompiler.compile(network()), torch.ones(4)
    outer = refcompiler.compile(lambda x: inner(x) * len(inner.__class__.__name__), fullgraph=True)
    expected = inner(x) * len(type(inner).__name__)
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(outer(x), expected)


def test_transformers_collects_the_outputs_of_compiled_layers(graphs):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, use_cache=False, attn_implementation="eager")
    eager, tokens = transformers.LlamaModel(config), torch.randint(16, (2, 6))
    model = copy.deepcopy(eager)
    model.layers = nn.ModuleList(map(graphs.compile, model.layers))
    got, want = (each(tokens, output_hidden_states=True, output_attentions=True) for each in (model, eager))
    torch.testing.assert_close((got.hidden_states, got.attentions), (want.hidden_states, want.attentions))
    assert graphs
