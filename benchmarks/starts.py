"""Times how soon a language model answers in a new process: cold, warm, and from a saved function.

`generate` runs on two prompts with `forward` compiled and the default key-value cache, so sizes turn symbolic.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import machine
from benchmarks.tables import aligned, duration, times
from benchmarks.worker import Tell, launch

PROMPT_LENGTHS, NEW_TOKENS = (32, 45), 8
BACKENDS = {"dynamo": "eager", "inductor": "inductor", "refcompiler": "refcompiler"}


def _network(model: str, layers: int | None) -> tuple[Any, list[torch.Tensor], float]:
    """With its prompts, and the seconds that loading its weights took."""
    from benchmarks import language_models

    start = time.perf_counter()
    network, draws = language_models.build(model, "bf16", layers), torch.Generator().manual_seed(0)
    prompts = [torch.randint(network.config.vocab_size, (1, n), generator=draws) for n in PROMPT_LENGTHS]
    return network, prompts, time.perf_counter() - start


def generate(tell: Tell, model: str, layers: int | None, contender: str) -> None:
    network, prompts, _ = _network(model, layers)
    start = time.perf_counter()
    network.forward = torch.compile(network.forward, backend=BACKENDS[contender], fullgraph=True)
    for prompt in prompts:
        mask = torch.ones_like(prompt)
        network.generate(prompt, attention_mask=mask, max_new_tokens=NEW_TOKENS, eos_token_id=None, do_sample=False)
    tell("seconds", time.perf_counter() - start)


def next_token(network: Any, prompt: torch.Tensor) -> torch.Tensor:
    return network(input_ids=prompt, use_cache=False, logits_to_keep=1).logits.argmax(-1)


@torch.no_grad()
def save(tell: Tell, model: str, layers: int | None, path: Path) -> None:
    import refcompiler

    network, (prompt, _), _ = _network(model, layers)
    compiled = refcompiler.compile(next_token, fullgraph=True)
    compiled.aot_compile(((network, prompt), {})).save_compiled_function(str(path))


@torch.no_grad()
def first_token(tell: Tell, model: str, layers: int | None, path: Path | None) -> None:
    network, (prompt, _), loading = _network(model, layers)
    start, step = time.perf_counter(), next_token
    if path:
        with path.open("rb") as file:
            step = torch.compiler.load_compiled_function(file)
    token = int(step(network, prompt))
    tell("seconds", loading + time.perf_counter() - start)
    tell("token", token)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.starts", description=__doc__)
    parser.add_argument("--model", default="smollm", help="as in benchmarks.decoding")
    parser.add_argument("--layers", type=int, metavar="N", help="keep only the first N, for a quick figure")
    parser.add_argument("--contenders", nargs="*", choices=BACKENDS, default=list(BACKENDS))
    args = parser.parse_args(argv)
    from benchmarks import starts  # the workers find each job by its module's name

    with tempfile.TemporaryDirectory() as folder:

        def run(job: Any, last: object, cache: str, **environment: str) -> dict[str, Any]:
            caches = {f"{name}_CACHE_DIR": Path(folder, cache, name) for name in ("REFCOMPILER", "TORCHINDUCTOR")}
            told = launch(job, args.model, args.layers, last, environment=caches | environment)
            if told["status"]:
                sys.exit(f"{job.__name__} failed for {last}")
            print(f"{job.__name__} {last}: {duration(told.get('seconds'))}", file=sys.stderr)
            return told

        rows = [["generate", "Cold", "Warm"]]
        for name in args.contenders:
            cold = run(starts.generate, name, name)["seconds"]
            warm = cold if name == "dynamo" else run(starts.generate, name, name)["seconds"]  # it keeps nothing
            rows.append([name, duration(cold), duration(warm)])
        run(starts.save, path := Path(folder, "function.pt"), "saving")
        eager = run(starts.first_token, None, "empty")
        saved = run(starts.first_token, path, "empty", PATH=os.devnull, CC="")
    print(*(f"{key}: {value}" for key, value in machine.describe(torch.device("cpu")).items()), "", sep="\n")
    print(aligned(rows), end="\n\n")
    print(
        f"Weights and a first token: {duration(eager['seconds'])} in eager mode, and {duration(saved['seconds'])} "
        f"({times(saved['seconds'] / eager['seconds'])}) from a saved function with no compiler"
    )
    return int(eager["token"] != saved["token"])


if __name__ == "__main__":
    sys.exit(main())
