"""Times language models on the CPU beside eager, Inductor and reading their weights, and checks their logits.

Each flag takes several values, and every combination runs. With no flags, a fixed list does.
"""

import argparse
import itertools
import statistics
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

from benchmarks import language_models, llama_cpp_peer, machine
from benchmarks.accuracy import relative_error
from benchmarks.contenders import CONTENDERS
from benchmarks.generation import CACHE_LENGTH, NEW_TOKENS, PROMPT_LENGTH
from benchmarks.language_models import FORMATS, MODELS
from benchmarks.tables import aligned, duration, times
from benchmarks.timing import interleave
from benchmarks.workload import Function

LONG_PROMPT = 256
MOST_ERROR = 2.0  # the distance of our logits from float64, as a multiple of eager's
FLOOR, LLAMA_CPP = "reading the weights", "llama.cpp"
PEERS, OURS = ("eager", "inductor"), ("refcompiler", "refcompiler-fast", "refcompiler-freeze")
HOST = torch.device("cpu")


class Decode:
    """A bare loop makes NEW_TOKENS greedy tokens with a static cache. Its figures are for one of them.

    `run` takes the model's `forward` or a compiled form of it, and returns the logits of the last NEW_TOKENS of
    `tokens`. With `forced`, it follows eager's tokens, so that all contenders' logits answer the same question.
    """

    passes, rows_each = NEW_TOKENS, 1

    def __init__(self, network: Any, batch: int) -> None:
        self.network, self.cache = network, transformers.StaticCache(network.config, CACHE_LENGTH)
        self.prompt = self.tokens = _random_tokens(network, batch, PROMPT_LENGTH)
        network(self.prompt[:, :-1], cache=self.cache, logits_to_keep=1)
        chosen = torch.stack(self.run(network.forward), dim=1).argmax(-1)
        self.tokens = torch.cat([self.prompt, chosen[:, :-1]], dim=1)

    def run(self, forward: Function, forced: bool = False) -> Sequence[Tensor]:
        logits, token = [], self.prompt[:, -1]
        for position in range(PROMPT_LENGTH - 1, PROMPT_LENGTH - 1 + NEW_TOKENS):
            token = (self.tokens[:, position] if forced else token).clone(memory_format=torch.contiguous_format)
            logits.append(forward(input_ids=token[:, None], cache=self.cache).logits[:, -1])
            token = logits[-1].argmax(-1)
        self.cache.crop(-NEW_TOKENS)
        return logits


class Generate(Decode):
    """The same through transformers' `generate`, whose own work between passes counts."""

    def run(self, forward: Function, forced: bool = False) -> Sequence[Tensor]:
        def allowed(row: int, so_far: Tensor) -> list[int]:
            return self.tokens[row, len(so_far) :][:1].tolist() or [0]  # the last token is never read

        with mock.patch.object(self.network, "forward", forward):
            output = self.network.generate(
                self.prompt,
                attention_mask=torch.ones_like(self.prompt),
                cache=self.cache,
                max_new_tokens=NEW_TOKENS,
                eos_token_id=None,
                do_sample=False,
                output_logits=True,
                return_dict_in_generate=True,
                prefix_allowed_tokens_fn=allowed if forced else None,
            )
        self.cache.crop(-NEW_TOKENS)
        return output.logits


class Prompt:
    """One pass puts LONG_PROMPT tokens into a static cache."""

    passes, rows_each = 1, LONG_PROMPT

    def __init__(self, network: Any, batch: int) -> None:
        self.network, self.cache = network, transformers.StaticCache(network.config, LONG_PROMPT + CACHE_LENGTH)
        self.tokens = _random_tokens(network, batch, LONG_PROMPT)
        self.run(network.forward)  # allocates the cache

    def run(self, forward: Function, forced: bool = False) -> Sequence[Tensor]:
        logits = forward(input_ids=self.tokens, cache=self.cache, logits_to_keep=NEW_TOKENS).logits
        self.cache.crop(-LONG_PROMPT)
        return logits.unbind(1)


class Autocast(Prompt):
    """A forward and a backward pass over LONG_PROMPT tokens, with float32 weights under bf16 autocast."""

    def run(self, forward: Function, forced: bool = False) -> Sequence[Tensor]:
        with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16):
            output = forward(input_ids=self.tokens, labels=self.tokens, use_cache=False)
        torch.autograd.grad(output.loss, list(self.network.parameters()))
        return output.logits.detach()[:, -NEW_TOKENS:].unbind(1)


TASKS = {"decode": Decode, "generate": Generate, "prompt": Prompt, "autocast": Autocast}


def _random_tokens(network: Any, *shape: int) -> Tensor:
    return torch.randint(network.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class Case:
    model: str = "smollm"
    weights: str = "bf16"
    task: str = "decode"
    batch: int = 1

    def __str__(self) -> str:
        return f"{self.model} {self.weights} {self.task}" + (f" x{self.batch}" if self.batch > 1 else "")


STANDARD = (
    *(Case(weights=name, batch=batch) for name in ("float32", "bf16", "int8", "int4") for batch in (1, 4, 8)),
    *(Case(weights=name, task="generate") for name in ("float32", "bf16", "int8", "int4")),
    Case(task="prompt"),
    Case(weights="float32", task="autocast"),
    *(Case("qwen", name) for name in ("float32", "bf16", "int8", "int4")),
    *(Case("mixtral", name) for name in ("float32", "bf16")),
)


@dataclass
class Row:
    """By contender. One that crashed has no time."""

    seconds: dict[str, float] = field(default_factory=dict)
    accuracy: dict[str, str] = field(default_factory=dict)
    failed: set[str] = field(default_factory=set)

    def crashed(self, name: str, error: Exception) -> None:
        traceback.print_exception(error)
        self.accuracy[name] = f"CRASHED: {type(error).__name__}"
        self.failed.add(name)


@torch.no_grad()
def measure(case: Case, contenders: Sequence[str], layers: int | None, budget: float, check: bool) -> Row:
    torch.compiler.reset()  # or a second batch size would turn symbolic
    network, row = language_models.build(case.model, case.weights, layers), Row()
    task = TASKS[case.task](network, case.batch)
    forwards = {name: CONTENDERS[name].compile(network.forward) for name in contenders if name != LLAMA_CPP}
    steps = {name: lambda forward=forward: task.run(forward) for name, forward in forwards.items()}
    is_dense = not hasattr(network.config, "num_local_experts")
    if LLAMA_CPP in contenders and case.task == "decode" and is_dense:
        steps[LLAMA_CPP] = llama_cpp_peer.Decoder(network.config, case.weights, case.batch)
    size = language_models.bytes_read(network, case.batch * task.rows_each)
    steps[FLOOR] = torch.ones(size // 4).sum
    samples, errors = interleave(steps, HOST, budget * len(steps))
    row.seconds = {name: statistics.median(x) / (1 if name == FLOOR else task.passes) for name, x in samples.items()}
    for name, error in errors.items():
        row.crashed(name, error)
    if check:
        exact_tokens = case.weights == "float32" and case.task != "autocast"
        for name, right, text in verdicts(task, {x: forwards[x] for x in forwards if x in samples}, exact_tokens):
            row.accuracy[name] = text if right else f"WRONG: {text}"
            row.failed |= set() if right else {name}
    return row


def verdicts(task: Any, forwards: dict[str, Function], exact_tokens: bool) -> Iterator[tuple[str, bool, str]]:
    """In float32 the tokens must be eager's. Otherwise the logits must be about as close to float64 as eager's."""
    eager = torch.stack(task.run(task.network.forward, forced=True), dim=1)
    if not exact_tokens:
        exact = language_models.in_float64(task.network)(task.tokens, logits_to_keep=NEW_TOKENS).logits
    for name, forward in forwards.items():
        if name == "eager":
            continue
        logits = torch.stack(task.run(forward, forced=True), dim=1)
        if exact_tokens:
            same = logits.argmax(-1) == eager.argmax(-1)
            yield name, bool(same.all()), f"{int(same.sum())} of {same.numel()} tokens are eager's"
        else:
            ratio = relative_error(logits, exact) / relative_error(eager, exact)
            yield name, ratio <= MOST_ERROR, f"{ratio:.2f} of eager's error"


def report(rows: dict[Case, Row], contenders: Sequence[str]) -> str:
    ours, compilers = [x for x in contenders if x in OURS], [x for x in contenders if x not in ("eager", LLAMA_CPP)]
    heads = [*contenders, FLOOR, *(f"{x} against the better peer" for x in ours), *(f"{x}'s logits" for x in compilers)]
    lines = [["", *heads]]
    for case, row in rows.items():
        seconds = row.seconds
        best = min((seconds[x] for x in PEERS if x in seconds), default=None)
        gains = [best / seconds[x] if best and x in seconds and x not in row.failed else None for x in ours]
        taken = [duration(seconds.get(x)) for x in (*contenders, FLOOR)]
        lines.append([str(case), *taken, *map(times, gains), *(row.accuracy.get(x, "-") for x in compilers)])
    return aligned(lines)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    add = parser.add_argument
    add("--model", nargs="+", choices=MODELS, help="default: smollm; the others have random weights")
    add("--weights", nargs="+", choices=FORMATS, help="default: bf16; autocast always takes float32")
    add("--task", nargs="+", choices=TASKS, help="default: decode")
    add("--batch", nargs="+", type=int, metavar="N", help="default: 1")
    add("--contenders", nargs="+", choices=(*PEERS, *OURS, LLAMA_CPP), default=[*PEERS, OURS[0]])
    add("--layers", type=int, metavar="N", help="keep only the first N, for a quick figure")
    add("--budget", type=float, default=1.0, metavar="SECONDS", help="timing per case and contender (default: 1)")
    add("--no-check", dest="check", action="store_false", help="do not compare logits")
    args = parser.parse_args(argv)
    if min([*(args.batch or ()), 1 if args.layers is None else args.layers]) < 1:
        parser.error("--batch and --layers need positive numbers")
    if LLAMA_CPP in args.contenders and not llama_cpp_peer.is_installed():
        parser.error("llama.cpp needs the packages llama-cpp-python and gguf")

    asked = {key: values for key in ("model", "weights", "task", "batch") if (values := vars(args)[key])}
    combinations = [dict(zip(asked, values, strict=True)) for values in itertools.product(*asked.values())]
    cases = [Case(**x | ({"weights": "float32"} if x.get("task") == "autocast" else {})) for x in combinations]
    rows = {}
    # Unquantized formats go first, because quantizing changes Inductor's settings for good.
    for case in sorted(dict.fromkeys(cases if asked else STANDARD), key=lambda x: list(FORMATS).index(x.weights)):
        rows[case] = row = measure(case, args.contenders, args.layers, args.budget, args.check)
        print(f"{case}: " + ", ".join(f"{name} {duration(x)}" for name, x in row.seconds.items()), file=sys.stderr)
    print(*(f"{key}: {value}" for key, value in machine.describe(HOST).items()), "", sep="\n")
    print(report(rows, args.contenders))
    return int(any(row.failed.intersection(OURS) for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
