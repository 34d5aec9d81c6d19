"""A study of one fusion heuristic, beside the default and Inductor. It takes a few minutes, and draws `study.png`.

A value that is read several times can be stored once, or computed again by each reader. The default recomputes only
what is very cheap. The rule here comes from the roofline: recompute whenever the extra arithmetic takes less time than
the traffic that it saves. Its one parameter is the machine's balance, the additions that it does while it moves a byte.
"""

import statistics
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

import refcompiler
from refcompiler.extend import Choice

BALANCES = 2, 16


def roofline(balance: float) -> Callable[[Choice], object]:
    def policy(choice: Choice) -> object:
        if choice.kind != "inline" or choice.repeats <= 1:
            return choice.options[0]
        # For each element: a store and its loads, against its operands read and its arithmetic done for each use.
        elements = torch.Size(choice.shape).numel()
        stored = (choice.reads + (1 + choice.repeats) * choice.writes) / elements
        recomputed = choice.repeats * choice.reads / elements + (choice.repeats - 1) * choice.cost / balance
        return recomputed < stored

    return policy


def edges_of_a_tone_curve(image):
    tone = torch.sigmoid(4 * image)
    return (tone[1:, 1:] - tone[:-1, 1:]).abs() + (tone[1:, 1:] - tone[1:, :-1]).abs()


def blur_of_a_power(image):
    light = image.abs() ** 2.2
    across = light[:, :-2] + light[:, 1:-1] + light[:, 2:]
    return across[:-2] + across[1:-1] + across[2:]


def centred_gelu(x):
    y = F.gelu(x)
    return y - y.mean(0)


def normalized_by_total(x):
    weights = x.exp()
    return weights / weights.sum()


def outer_gate(x):
    return x[:, :1].tanh() * x[:1].sigmoid()


PROGRAMS = edges_of_a_tone_curve, blur_of_a_power, centred_gelu, normalized_by_total, outer_gate


def measure(program: Callable[..., torch.Tensor], x: torch.Tensor) -> dict[str, tuple[float, float]]:
    """For each variant, its speed over Inductor's in the same turns, and the megabytes that its kernels move."""
    variants = {"default": {}} | {f"balance {n}": {"schedule_policy": roofline(n)} for n in BALANCES}
    results = {}
    for name, options in variants.items():
        rows = refcompiler.compare(program, x, options=options).rows
        assert not (failures := [row.failure for row in rows.values() if row.failure]), failures
        assert rows["refcompiler"].error < 1e-5, "a schedule never changes the answer"
        moved = refcompiler.explain(program, options=options)(x).bytes_moved
        results[name] = rows["inductor"].run_seconds / rows["refcompiler"].run_seconds, moved / 1e6
    return results


def present(results: dict[str, dict[str, tuple[float, float]]], path: str) -> None:
    variants = list(next(iter(results.values())))
    speeds = {variant: [row[variant][0] for row in results.values()] for variant in variants}
    print(f"{'speed over Inductor':24}", *(f"{variant:>17}" for variant in variants))
    for program, row in results.items():
        print(f"{program:24}", *(f"{speed:8.2f}x {moved:4.0f} MB" for speed, moved in row.values()))
    print(f"{'geometric mean':24}", *(f"{statistics.geometric_mean(speeds[x]):8.2f}x{'':8}" for x in variants))

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(variants)
    for k, variant in enumerate(variants):
        axes.barh([row + k * height for row in range(len(results))], speeds[variant], height, label=variant)
    axes.axvline(1, color="black", linestyle="--", label="Inductor")
    axes.set_yticks([row + 0.4 - height / 2 for row in range(len(results))], list(results))
    axes.set_xlabel("speed over Inductor")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(variants) + 1, frameon=False)
    figure.savefig(path, dpi=150)


if __name__ == "__main__":
    image = torch.randn(2048, 2048)
    present({program.__name__: measure(program, image) for program in PROGRAMS}, (*sys.argv[1:], "study.png")[0])
