"""Runs generated C under AddressSanitizer and UBSan, and for AArch64 under qemu, and checks it against the evaluator.

    python -m tools.sanitize --count 500
    python -m tools.sanitize --only 'clang-*' aarch64-gcc --count 0 --opinfo 100

It exits with 1 if a kernel is stopped or wrong, and with 2 if a build that was asked for cannot run here.
"""

import argparse
import fnmatch
import functools
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F

import refcompiler
from refcompiler import conformance
from tests.fuzz.convolutions import ConvolutionProgram
from tests.fuzz.edges import Scenario
from tests.fuzz.generator import Generator
from tests.fuzz.products import ProductProgram, observe
from tools import standalone
from tools.standalone import RECORDER, Build

# Our own flags stay, -fwrapv among them: integers in the IR wrap, so signed overflow is defined and not reported.
_SANITIZERS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all", "-g1")
_PROCESSORS = {"sse2": "x86-64", "avx2": "haswell", "avx512": "skylake-avx512"}
BUILDS = {
    f"{compiler}-{name}": Build(f"{compiler} -march={processor}", _SANITIZERS)
    for compiler in ("gcc", "clang")
    for name, processor in _PROCESSORS.items()
}
BUILDS |= {
    f"aarch64-{name}": Build(f"{cc} -march=armv8-a", ("-static",), ("qemu-aarch64",))
    for name, cc in (("gcc", "aarch64-linux-gnu-gcc"), ("clang", "clang --target=aarch64-linux-gnu"))
}
_PROGRAMS_IN_ONE_BUILD = 20

Program = tuple[str, Callable[[], object]]


def random_programs(seeds: range) -> list[Program]:
    def run(seed: int) -> None:
        # In programs this small nearly everything is inlined, so without this hardly a kernel would use scratch.
        program, options = Generator(seed).program(), {"inlining": seed % 2 == 0}
        try:
            refcompiler.compile(program.function(), dynamic=program.dynamic, options=options, **RECORDER)(
                *program.inputs
            )
        except Exception:
            if _traces(seed):
                raise

    def at_an_edge(seed: int) -> None:
        Scenario(seed).play(functools.partial(refcompiler.compile, **RECORDER))  # `tests.fuzz` judges its results

    def around_products(seed: int) -> None:
        program = ProductProgram(seed)
        observe(program, refcompiler.compile(program.function(), dynamic=program.dynamic, **RECORDER), call=0)

    def convolutions(seed: int) -> None:
        program = ConvolutionProgram(seed)
        with program.scheduling():
            observe(program, refcompiler.compile(program.function(), dynamic=program.dynamic, **RECORDER), call=0)

    kinds = (run, run, at_an_edge, run, around_products, convolutions)
    return [(f"seed {seed}", functools.partial(kinds[seed % len(kinds)], seed)) for seed in seeds]


def _traces(seed: int) -> bool:
    """Whether PyTorch itself can trace a random program."""
    program = Generator(seed).program()
    try:
        torch.compile(program.function(), backend="aot_eager", dynamic=program.dynamic)(*program.inputs)
    except Exception:
        return False
    return True


def _whole(*shape: int) -> torch.Tensor:
    return torch.randint(-3, 4, shape).float()


def _integers() -> None:
    def fn(a: torch.Tensor, b: torch.Tensor) -> object:
        return a << b, a >> b, a // (b | 1), a % (b | 1), a * a, -a, a.abs(), a.cumsum(0) << b

    for dtype in (torch.int8, torch.int32, torch.int64):
        edges = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max, -1, 0, 1, 7, 31, 63, 64], dtype=dtype)
        refcompiler.compile(fn, dynamic=False, **RECORDER)(*torch.cartesian_prod(edges, edges).T.contiguous())


def _functions() -> None:
    names = ("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "sin", "cos", "sqrt", "round", "floor")
    x = torch.cat([torch.randn(90) * 9, torch.tensor([0, 1e-45, 88.8, -104, 3e38, torch.inf, -torch.inf, torch.nan])])
    refcompiler.compile(lambda x: [getattr(x, name)() for name in names], **RECORDER)(x)
    refcompiler.compile(lambda x: (x.double().exp(), x.half(), x.bfloat16(), x.half()[::3].float()), **RECORDER)(x)


def _products() -> None:
    def fn(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, image: torch.Tensor, filters: torch.Tensor) -> object:
        return (a @ b).relu(), F.linear(a, c, c[:, 0]), F.linear(a[:1], c), F.conv2d(image, filters, padding=1)

    image = _whole(1, 29, 17, 17).contiguous(memory_format=torch.channels_last)
    arguments = _whole(61, 1101), _whole(1101, 63), _whole(63, 1101), image, _whole(61, 29, 3, 3)
    refcompiler.compile(fn, **RECORDER)(*arguments)


def _training() -> None:
    def loss(table: torch.Tensor, scale: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(F.layer_norm(F.embedding(ids, table), scale.shape, scale, scale), ids)

    table, scale = torch.randn(37, 43, requires_grad=True), torch.randn(43, requires_grad=True)
    refcompiler.compile(loss, **RECORDER)(table, scale, torch.randint(37, (71,))).backward()


def _rows() -> None:
    def fn(x: torch.Tensor) -> object:
        return x.softmax(0), x.softmax(1), (x.sum(0), x.argmax(0), x.sum(1)), x.T[1:] * 2 + x.T[:-1].contiguous()

    for dynamic in (False, True):
        refcompiler.compile(fn, dynamic=dynamic, **RECORDER)(torch.randn(203, 77))


def _random() -> None:
    def fn(x: torch.Tensor) -> object:
        return F.dropout(x), torch.rand_like(x), torch.randn_like(x)

    refcompiler.compile(fn, options={"numerics": "fast"}, **RECORDER)(torch.randn(5, 43))


def written_programs() -> list[Program]:
    """What random programs do not reach: larger sizes, products, gradients, extreme values, and faults in the data."""
    named = [(fn.__name__.lstrip("_"), fn) for fn in (_integers, _functions, _products, _training, _rows, _random)]
    return named + _cases("errors", None)


def _cases(suite: str, sample: int | None) -> list[Program]:
    target = conformance.Target(**RECORDER, samples=1)

    def run(case: conformance.Case) -> None:
        if not (result := conformance.run_case(case, target)).ok:
            raise AssertionError(str(result))

    return [
        (str(case), functools.partial(run, case)) for case in conformance.list_cases(target, [suite], sample=sample)
    ]


def check(programs: Sequence[Program], names: Sequence[str], counts: Counter[str]) -> Iterator[str]:
    """Yields each problem, and adds the number of kernels that each build ran to `counts`."""
    for start in range(0, len(programs), _PROGRAMS_IN_ONE_BUILD):
        by_width: dict[int, list[standalone.Launch]] = {}
        for name in names:
            build = BUILDS[name]
            if (width := build.toolchain.vector_bytes) not in by_width:
                by_width[width] = []
                for label, program in programs[start : start + _PROGRAMS_IN_ONE_BUILD]:
                    torch.manual_seed(0)
                    try:
                        by_width[width] += standalone.record(label, program, build)
                    except Exception as error:
                        yield f"{label}: failed in the evaluator, before any C was built: {error!r}"
            counts[name] += len({launch.kernel for launch in by_width[width]})
            yield from (f"{name}, {problem}" for problem in standalone.problems(by_width[width], build))


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="PATTERN", help=f"builds, of {', '.join(BUILDS)}")
    parser.add_argument("--first", type=int, default=0, help="the first seed; the written programs go with seed 0")
    parser.add_argument("--count", type=int, default=500, help="how many random programs")
    parser.add_argument("--opinfo", type=int, default=0, metavar="N", help="also the gradients of N OpInfo entries")
    arguments = parser.parse_args(argv)
    asked = [name for name in BUILDS if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.only or ["*"])]
    for name in asked:
        if BUILDS[name].missing:
            print(f"{name}: not run, since it needs {BUILDS[name].missing}")
    names = [name for name in asked if not BUILDS[name].missing]
    if not names or (arguments.only and names != asked):
        parser.error("no build to run" if not names else "a build that was asked for cannot run here")
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    programs = [] if arguments.first else written_programs()
    programs += random_programs(range(arguments.first, arguments.first + arguments.count))
    programs += _cases("gradients", arguments.opinfo) if arguments.opinfo else []
    counts, found = Counter[str](), 0
    for problem in check(programs, names, counts):
        found += 1
        print(problem, end="\n\n", flush=True)
    print(*(f"{name}: {counts[name]} kernels" for name in names), sep="\n")
    print(f"{len(programs)} programs, {found} problems")
    return int(found > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
