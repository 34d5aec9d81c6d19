"""The time and the memory of a training step of a Llama with 128,256 words, whose logits are its largest tensor.

It runs on the CPU, beside PyTorch's two ways not to store them. With `--planned` it reads the plans for an H100.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import fake_gpu, machine, traffic, worker
from benchmarks.accuracy import Reference
from benchmarks.contenders import CONTENDERS
from benchmarks.memory import peak_bytes
from benchmarks.tables import aligned, duration, megabytes
from benchmarks.timing import seconds_per_call
from benchmarks.workload import Function, Workload

WORDS, ROUNDS = 128256, 3
TOKENS = {"cpu": (4, 384), "cuda": (8, 2048)}  # the sequences, and their length
# The hidden sizes. The H100 works under bfloat16 autocast, and the last is that of Llama 3.2 1B.
CPU_WIDTH, PLANNED_WIDTHS = 192, (512, 1024, 2048)


class Step(nn.Module):
    """Two layers and tied embeddings. It returns the loss alone, so the logits need not be stored."""

    def __init__(self, width: int) -> None:
        import transformers

        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
        sizes |= {"vocab_size": WORDS, "num_hidden_layers": 2}
        config = transformers.LlamaConfig(tie_word_embeddings=True, use_cache=False, **sizes)
        self.network = transformers.LlamaForCausalLM(config)

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=not tokens.is_cpu):
            return self.network(tokens, labels=tokens).loss

    def with_linear_cross_entropy(self, tokens: Tensor) -> Tensor:
        hidden, labels = self.network.model(tokens).last_hidden_state, F.pad(tokens, (0, 1), value=-100)[:, 1:]
        weights, options = self.network.lm_head.weight, nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(hidden.flatten(0, 1), weights, labels.flatten(), options=options)


def step_on(device: str, width: int) -> Workload:
    torch.manual_seed(0)
    with torch.device(device):
        return Workload(Step(width), (torch.randint(WORDS, TOKENS[device]),), torch.ones(()))


def _with_auto_chunker(function: Function, **settings: Any) -> Function:
    from torch._inductor import config

    return config.patch({"auto_chunker.enable": True})(torch.compile(function, fullgraph=True, **settings))


def on_the_cpu() -> list[list[str]]:
    workload = step_on("cpu", CPU_WIDTH)
    reference, step = Reference(workload), workload.function
    functions = {name: CONTENDERS[name].compile(step) for name in ("eager", "inductor", "refcompiler")}
    functions["inductor, auto_chunker"] = _with_auto_chunker(lambda tokens: step(tokens))
    functions["eager, linear_cross_entropy"] = step.with_linear_cross_entropy
    steps, failed = {}, []
    for name, function in functions.items():
        try:
            verdict = reference.check(function)
        except Exception as error:  # a peer's failure is a result
            failed.append([name, f"fails: {str(error).partition(chr(10))[0][:60]}", "-"])
            continue
        failed += [] if verdict.ok else [[name, f"wrong: {verdict}", "-"]]
        steps |= {name: workload.step(function)} if verdict.ok else {}
    rounds = [{name: seconds_per_call(each, workload.device) for name, each in steps.items()} for _ in range(ROUNDS)]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in steps}
    peaks = {name: peak_bytes(each, workload.device) for name, each in steps.items()}
    return [["", "step", "peak"], *([x, duration(seconds[x]), megabytes(peaks[x])] for x in steps), *failed]


def _tell_peak(tell: Callable[[str, list[int]], None], compiler: str) -> None:
    def inductors(workload: Workload) -> int:
        from benchmarks.inductor_plans import peak_finder

        peaks: list[int] = []
        build = _with_auto_chunker if "auto_chunker" in compiler else torch.compile
        workload.step(build(workload.function, backend=peak_finder(peaks), dynamic=False))()
        return max(peaks)

    measure = (lambda workload: traffic.explained(workload).peak_bytes) if compiler == "refcompiler" else inductors
    tell(compiler, [traffic.traced(functools.partial(step_on, width=x), measure)[0] for x in PLANNED_WIDTHS])


def planned() -> list[list[str]]:
    from benchmarks import vocabulary

    lines = [["peak, by width", *map(str, PLANNED_WIDTHS)]]
    for compiler in ("inductor", "inductor, auto_chunker", "refcompiler"):
        told = worker.launch(vocabulary._tell_peak, compiler, environment=fake_gpu.environment("cuda"))
        lines.append(
            [compiler, *(map(megabytes, told[compiler]) if compiler in told else ["fails"] * len(PLANNED_WIDTHS))]
        )
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vocabulary", description=__doc__)
    parser.add_argument("--planned", action="store_true", help="for an H100, which need not be there")
    lines = planned() if parser.parse_args().planned else on_the_cpu()
    print(
        *(f"{key}: {value}" for key, value in machine.describe(torch.device("cpu")).items()),
        "",
        aligned(lines),
        sep="\n",
    )
    return int(any(name == "refcompiler" and not figure[0].isdigit() for name, figure, *_ in lines))


if __name__ == "__main__":
    sys.exit(main())
