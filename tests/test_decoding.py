"""The language-model benchmark and the chat example, on models of one small layer."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")
pytest.importorskip("torchao")

from benchmarks import decoding, language_models, llama_cpp_peer, weight_formats  # noqa: E402
from benchmarks.accuracy import relative_error  # noqa: E402


@pytest.fixture(autouse=True)
def no_gradients_and_inductors_settings_kept():
    with torch.no_grad(), torch._inductor.config.patch(torch._inductor.config.get_config_copy()):
        yield


def test_a_run_reports_times_and_accuracy(capsys):
    flags = "--model tiny --weights int8 --batch 4 --contenders eager refcompiler --budget 0"
    assert decoding.main(flags.split()) == 0
    row = capsys.readouterr().out.splitlines()[-1]
    assert "tiny int8 decode x4" in row and "of eager's error" in row


@pytest.mark.parametrize("name", decoding.TASKS)
def test_a_task_repeats_and_gives_the_logits_of_a_model_with_no_cache(name):
    network = language_models.build("tiny", "float32")
    task = decoding.TASKS[name](network, 2)
    expected = network(task.tokens, logits_to_keep=decoding.NEW_TOKENS).logits
    for forced in (False, True):
        logits = torch.stack(task.run(network.forward, forced), dim=1)
        assert relative_error(logits, expected) < (0.02 if name == "autocast" else 1e-5)


@pytest.mark.parametrize("weights", language_models.FORMATS)
def test_float64_has_the_quantized_weights(weights):
    network, tokens = language_models.build("tiny", weights), torch.arange(8)[None]
    error = relative_error(network(tokens).logits, language_models.in_float64(network)(tokens).logits)
    assert 0 < error < 0.03  # the weights before quantizing to int4 are 0.1 away


@pytest.mark.parametrize("weights", ["float32", "bf16"])
def test_wrong_logits_are_caught(weights):
    network = language_models.build("tiny", weights)

    def wrong(**inputs):
        output = network.forward(**inputs)
        output.logits += 0.05 * torch.randn_like(output.logits)
        return output

    found = decoding.verdicts(decoding.Decode(network, 1), {"a": network.forward, "b": wrong}, weights == "float32")
    assert [right for _, right, _ in found] == [True, False]


def test_the_floor_counts_packed_bytes_and_chosen_experts(monkeypatch):
    linear, norms = 2 * 64 * 64 + 2 * 32 * 64 + 3 * 64 * 128 + 256 * 64, 3 * 64
    assert language_models.bytes_read(language_models.build("tiny", "int4"), 1) == linear * (1 / 2 + 4 / 32) + 2 * norms
    monkeypatch.setitem(
        language_models.MODELS, "tiny", language_models._shape(transformers.MixtralConfig, 256, 64, 128, (2, 1), 1)
    )
    mixture, expert = language_models.build("tiny", "bf16"), 2 * 3 * 64 * 128
    assert language_models.bytes_read(mixture, 256) - language_models.bytes_read(mixture, 1) == (8 - 2) * expert
    assert next(decoding.verdicts(decoding.Decode(mixture, 1), {"same": mixture.forward}, False))[1]


def test_the_chat_gives_eagers_answers(tmp_path, monkeypatch, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(number): number for number in range(256)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(tmp_path)
    language_models.build("tiny", "float32").save_pretrained(tmp_path)
    chats = []
    for flag in ([], ["--eager"]):
        flags = [f"--model={tmp_path}", "--weights=float32", "--tokens=6", "--context=16", *flag]
        monkeypatch.setattr(sys, "argv", ["chat.py", *flags, "5 6", "7", "8 9 10", "9 " * 20])
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / "chat.py"), run_name="__main__")
        chats.append(capsys.readouterr().out.splitlines())
    assert chats[0][::2] == chats[1][::2]
    assert [line.endswith("tokens per second]") for line in chats[0][1::2]] == [True] * 3
    assert "do not fit" in chats[0][-1]


def test_the_formats_are_timed_under_both_numerics(monkeypatch, capsys):
    monkeypatch.setattr(weight_formats, "WEIGHTS", 1)
    monkeypatch.setattr(weight_formats, "WEIGHTS_IN_A_CALL", 1)
    flags = "--format int4 --columns 256 --depth 256 --rows 2 --budget 0"
    assert weight_formats.main(flags.split()) == 0
    assert "int4" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.skipif(not llama_cpp_peer.is_installed(), reason="needs llama-cpp-python and gguf")
def test_llama_cpp_decodes_the_same_positions_again():
    decoder = llama_cpp_peer.Decoder(language_models.MODELS["tiny"], "int4", batch=2)
    decoder()
    decoder()
