"""Decides whether a contender's results agree with eager's."""

import contextlib
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from benchmarks.reference_modes import RecomputingAttention, WithoutDropout
from benchmarks.timing import load_alone
from benchmarks.workload import GRADIENT, Function, Results, Workload

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 8e-3}
TOLERANCES[torch.float8_e4m3fn] = TOLERANCES[torch.bfloat16]  # so only a rare element may round the other way

# Two equally good roundings of one computation do not land equally far from the exact result, so "as close to fp64 as
# eager" needs a margin.
FLOAT64_MARGIN = 3.0
# A result in which eager's error is this many times the exact value is zero but for rounding.
ALL_NOISE = 1e6

relative_error = load_alone("differences").relative_error


@dataclass(frozen=True)
class Verdict:
    """`errors` has each result's relative error against eager.

    `excused` has the results that are past their tolerance but as close to fp64 as eager is, each with its distance
    from fp64 as a multiple of eager's. `unjudged` has those in which eager is so far from it that zeros would pass too.
    """

    errors: dict[str, float]
    excused: dict[str, float]
    faults: list[str]
    unjudged: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.faults

    def __str__(self) -> str:
        if self.faults:
            return self.faults[0] + (f" (and {len(self.faults) - 1} more)" if len(self.faults) > 1 else "")
        if not self.errors:
            return "no values compared"
        close = [error for name, error in self.errors.items() if name not in self.excused]
        text = f"relative error at most {max(close, default=0.0):.1e} in {len(close)} tensors"
        if self.excused:
            text += (
                f"; {len(self.excused)} more are at most {max(self.excused.values()):.2f}x as far from fp64 as eager"
            )
        if self.unjudged:
            text += f", but eager's own error is too large to judge {len(self.unjudged)} of those"
        return text


class Reference:
    """Eager's results for a workload in its present state, which it must be in again at each `check`."""

    def __init__(
        self,
        workload: Workload,
        alone: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self.workload, self._alone = workload, alone
        self.eager = workload.results(workload.function)
        self._without_dropout = WithoutDropout()
        self._error = partial(relative_error, device=workload.float64_device)

    @cached_property
    def exact(self) -> Results:
        """The results in float64, with any dropout turned off.

        It can take most of a GPU's memory, so it has the machine to itself, and gives that memory back.
        """
        from refcompiler.workbench.compare.precision import in_double_precision  # late, so that first results pay

        with self._alone():
            wide = self.workload.in_float64()
            # transformers casts logits to float32 for its loss, which would give the reference eager's own error.
            with in_double_precision(), RecomputingAttention(), self._without_dropout:
                results = wide.results(wide.function)
            del wide
            if self.workload.device.type != "cpu":
                torch.accelerator.empty_cache()
        return results

    @cached_property
    def noise(self) -> dict[str, float]:
        """How far eager is from fp64 in each result, when neither has dropout.

        A gradient is allowed at least the median over all gradients. In a deep ReLU network the error comes from the
        few units that rounding tips across zero, so which tensors it spares is luck: in ResNet-50, eager and Inductor
        are equally far from fp64 overall, and 30x apart in single tensors.
        """
        exact, eager = self.exact, self.eager
        if self._without_dropout.found:
            with WithoutDropout():
                eager = self.workload.results(self.workload.function)
        noise = {name: self._error(tensor, exact[name]) for name, tensor in eager.items()}
        gradients = {name: error for name, error in noise.items() if name.startswith(GRADIENT)}
        typical = statistics.median_low(gradients.values() or [0.0])
        return noise | {name: max(error, typical) for name, error in gradients.items()}

    def check(self, function: Function) -> Verdict:
        return self.judge(self.workload.results(function))

    def check_form(self, function: Function) -> Verdict:
        """All that can be asked of a contender that draws other random numbers than eager: finite, like results."""
        results = self.workload.results(function)
        faults = [
            f"{name} is not a finite {_signature(expected)}"
            for name, expected in self.eager.items()
            if name not in results
            or _signature(results[name]) != _signature(expected)
            or not results[name].isfinite().all()
        ]
        return Verdict({}, {}, faults)

    def _pooled_ratio(self, results: Results) -> float:
        """The root mean square of the distance from fp64, in units of eager's, over the results that are really zero.

        Those hold rounding noise alone, as the gradient of a bias before a batch norm does. In one small tensor, two
        layouts of eager itself differ by more than the margin: 5x in MobileNetV2 under autocast.
        """
        zeros = {name: noise for name, noise in self.noise.items() if ALL_NOISE < noise < math.inf}
        ratios = [self._error(results[name], self.exact[name]) / noise for name, noise in zeros.items()]
        return math.hypot(*ratios) / math.sqrt(len(ratios))

    def judge(self, results: Results) -> Verdict:
        if results.keys() != self.eager.keys():
            return Verdict({}, {}, [f"missing or extra: {', '.join(sorted(results.keys() ^ self.eager.keys()))}"])
        errors, excused, faults = {}, {}, []
        for name, expected in self.eager.items():
            actual = results[name]
            if _signature(actual) != _signature(expected):
                faults.append(f"{name} is {_signature(actual)}, not {_signature(expected)}")
            elif not expected.is_floating_point():
                errors[name] = self._error(actual, expected)
                if not torch.equal(actual, expected):
                    faults.append(f"{name} differs in {int((actual != expected).sum())} elements")
            else:
                errors[name] = self._error(actual, expected)
                if errors[name] < TOLERANCES[expected.dtype]:
                    continue
                eagers = self.noise[name]
                # With dropout only eager has the right masks, so the distance is from it, within the same margin.
                has_dropout = self._without_dropout.found
                theirs = errors[name] if has_dropout else self._error(actual, self.exact[name])
                ratio = theirs / eagers if 0.0 < eagers < math.inf else math.inf
                ratio = self._pooled_ratio(results) if ALL_NOISE < eagers < math.inf else ratio
                if ratio <= FLOAT64_MARGIN:
                    excused[name] = ratio
                elif has_dropout:
                    faults.append(f"{name} has relative error {theirs:.1e}, where rounding explains {eagers:.1e}")
                else:
                    faults.append(
                        f"{name} has relative error {errors[name]:.1e}, "
                        f"and is {theirs:.1e} from fp64 where eager is {eagers:.1e}"
                    )
        unjudged = tuple(name for name in excused if 1 / FLOAT64_MARGIN <= self.noise[name] <= ALL_NOISE)
        return Verdict(errors, excused, faults, unjudged)


def _signature(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
