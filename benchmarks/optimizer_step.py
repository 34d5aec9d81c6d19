"""Times a whole training step with AdamW and clipping, and its update alone: python -m benchmarks.optimizer_step

A step is the forward, the backward, `clip_grad_norm_`, the optimizer and a scheduler. Each contender has its own copy
of the model, and they take turns. Inductor is timed both with a compiled update and with eager's fused one, and we are
compared with the best of all peers. Inductor is given its rate as a tensor, or it would compile at each step.
"""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import refcompiler
from benchmarks.timing import interleave
from benchmarks.workload import Function, Step

CHECKED_STEPS = 3
LOSS_TOLERANCE = 1e-4
RATE = 1e-3


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.silu(self.up(self.norm(x))))


class Classifier(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.layers(x).flatten(0, -2), labels.flatten())


def transformer(width: int, heads: int, words: int) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Four layers, on four sequences of 128 tokens."""
    blocks = (Block(width, heads) for _ in range(4))
    model = Classifier(nn.Embedding(words, width), *blocks, nn.LayerNorm(width), nn.Linear(width, words))
    return model, tuple(torch.randint(words, (2, 4, 128)))


def small_parameters(width: int = 32) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """A deep, narrow network for tables: 40 residual blocks, on 128 rows."""
    model = Classifier(nn.Linear(20, width), *(Residual(width) for _ in range(40)), nn.Linear(width, 10))
    return model, (torch.randn(128, 20), torch.randint(10, (128,)))


MODELS: dict[str, Callable[[], tuple[nn.Module, tuple[Tensor, ...]]]] = {
    "transformer": functools.partial(transformer, width=384, heads=6, words=4096),
    "narrow_transformer": functools.partial(transformer, width=128, heads=4, words=1024),
    "small_parameters": small_parameters,
}


def _eager(function: Function) -> Function:
    return function


@dataclass(frozen=True)
class Contender:
    compile_model: Callable[[Function], Function]
    compile_update: Callable[[Function], Function]
    fused: bool = False
    tensor_rate: bool = False
    clips_in_step: bool = False


OURS = "refcompiler"
CONTENDERS = {
    "eager, fused": Contender(_eager, _eager, fused=True),
    "inductor, fused": Contender(torch.compile, _eager, fused=True),
    "inductor": Contender(torch.compile, torch.compile, tensor_rate=True),
    OURS: Contender(refcompiler.compile, refcompiler.compile),
    f"{OURS}, clipping in the step": Contender(refcompiler.compile, refcompiler.compile, clips_in_step=True),
}


class Job:
    def __init__(self, contender: Contender, model: nn.Module, batch: tuple[Tensor, ...]) -> None:
        model = copy.deepcopy(model)
        weights = list(model.parameters())
        groups = [
            {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": 0.1},
            {"params": [weight for weight in weights if weight.dim() <= 1], "weight_decay": 0.0},
        ]
        rate: Any = torch.tensor(RATE) if contender.tensor_rate else RATE
        optimizer = torch.optim.AdamW(groups, rate, fused=contender.fused or None)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)

        def update() -> None:
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()

        self.optimizer, self.batch = optimizer, batch
        self.model = contender.compile_model(model)
        if contender.clips_in_step:
            clip = functools.partial(nn.utils.clip_grad_norm_, weights, 1.0)
            self.update: Step = functools.partial(contender.compile_update(optimizer.step), clip)
        else:
            self.update = contender.compile_update(update)

    def backward(self) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.model(*self.batch)
        loss.backward()
        return loss.detach()

    def step(self) -> Tensor:
        loss = self.backward()
        self.update()
        self.schedule.step()
        return loss


def _checked_jobs(model: nn.Module, batch: tuple[Tensor, ...], names: list[str]) -> dict[str, Job]:
    """Each has taken a few steps, with the losses of the first."""
    jobs, wanted = {name: Job(CONTENDERS[name], model, batch) for name in names}, None
    for name, job in jobs.items():
        job.backward()
        start = time.perf_counter()
        job.update()
        print(f"  {name}: the first update took {time.perf_counter() - start:.1f} s", flush=True)
        losses = [job.step() for _ in range(CHECKED_STEPS)]
        wanted = wanted or losses
        torch.testing.assert_close(losses, wanted, rtol=LOSS_TOLERANCE, atol=0)
    return jobs


def _report(title: str, steps: dict[str, Step], device: torch.device, seconds: float) -> None:
    samples, errors = interleave(steps, device, seconds)
    if errors:
        raise next(iter(errors.values()))
    medians = {name: statistics.median(taken) for name, taken in samples.items()}
    best_peer = min(taken for name, taken in medians.items() if not name.startswith(OURS))
    print(f"  {title}")
    for name, taken in medians.items():
        print(f"    {name:36}{taken * 1e3:8.2f} ms{best_peer / taken:7.2f}x the best peer", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=6.0, help="to spend on each comparison")
    parser.add_argument("--without-inductor", action="store_true", help="it takes minutes to compile")
    arguments = parser.parse_args()
    names = [name for name in CONTENDERS if not (arguments.without_inductor and name.startswith("inductor"))]
    for name in arguments.models:
        torch.compiler.reset()
        torch.manual_seed(0)
        model, batch = MODELS[name]()
        weights = list(model.parameters())
        print(f"{name}: {len(weights)} parameters, {sum(weight.numel() for weight in weights):,} elements")
        jobs = _checked_jobs(model.to(arguments.device), tuple(x.to(arguments.device) for x in batch), names)
        _report("whole step", {name: job.step for name, job in jobs.items()}, arguments.device, arguments.seconds)
        _report(
            "update alone", {name: job.update for name, job in jobs.items()}, arguments.device, arguments.seconds / 2
        )


if __name__ == "__main__":
    main()
