"""Builds kernels to sm_80 and sm_90 cubins with no GPU, and fails on a spill, a narrow load or an inexact instruction.

A matrix product must also use the matrix units, and pipeline its loads.

python -m tools.build_cuda                  the kernels of small models and of the benchmark programs
python -m tools.build_cuda --plans          those of the traffic suite, at a GPU's sizes
python -m tools.build_cuda --folder DIR     the kernel files in a folder
python -m tools.build_cuda --amd            any of those as a ROCm build of PyTorch gets them, for gfx942
"""

import argparse
import fnmatch
import os
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import traffic
from refcompiler.backends.cuda import CUDA, ROCM
from refcompiler.backends.triton.spec import ALIGNMENT, LaunchSpec, evaluate
from tools import amd, cubins, workloads

_ONE_WARP_OF_HALVES, _MANY_LOADS = 32 * 8, 32


def is_a_recurrence(text: str) -> bool:
    """Each of its threads takes one row through all the steps."""
    return "recurrence_0_before" in text


def is_contiguous_pointwise(text: str) -> bool:
    """Whether it reads some buffer straight through, for lengths that leave no excuse for a narrow load.

    One whose vectors were narrowed on purpose, for another access's sake or for its many loads, does not count.
    """
    spec = LaunchSpec.from_text(text)
    loads = re.findall(r"tl\.load\((\w+) \+ (?:x|\((\d+)\*y \+ x\)), (?:x_)?mask\)", text)
    streamed = [name for name, row in loads if int(row or 0) % ALIGNMENT == 0]
    is_pointwise = spec.main.held == 1 and not spec.main.loops and "BBLOCK" not in spec.main.grid
    if not is_pointwise or "tl.multiple_of" in text or all(spec.arguments[name] in ("*i8", "*u8") for name in streamed):
        return False
    if is_a_recurrence(text) or text.count("tl.load(") > _MANY_LOADS or any(x % ALIGNMENT for x in spec.hints.values()):
        return False
    length = evaluate(spec.main.grid["XBLOCK"], spec.hints)
    return (
        length % ALIGNMENT == 0
        and length * evaluate(spec.main.grid.get("YBLOCK", 1), spec.hints) >= _ONE_WARP_OF_HALVES
    )


def check(text: str) -> tuple[list[cubins.Cubin], list[str]]:
    """The cubins of a kernel file, and what is wrong with them."""
    try:
        entries = LaunchSpec.from_text(text).entries
        built = [cubins.build(text, arch, entry) for entry in entries for arch in cubins.ARCHITECTURES]
    except Exception as error:  # Triton raises many kinds, and one kernel must not end the survey
        return [], [f"does not build: {error!r}"]
    problems = [x for cubin in built for x in cubin.problems]
    for cubin in built if "tl.dot(" in text else ():
        problems += [f"no matrix instruction on sm_{cubin.architecture}"] * (not cubin.uses_matrix_units)
        problems += [f"no pipelined load on sm_{cubin.architecture}"] * (not cubin.pipelines_loads)
    if is_contiguous_pointwise(text):
        main = built[: len(cubins.ARCHITECTURES)]
        problems += [f"no 128-bit load on sm_{cubin.architecture}" for cubin in main if 128 not in cubin.load_bits]
    return built, problems


def check_for_amd(text: str) -> tuple[list[amd.Binary], list[str]]:
    try:
        built = [amd.build(text, entry) for entry in LaunchSpec.from_text(text).entries]
    except Exception as error:
        return [], [f"does not build: {error!r}"]
    return built, [problem for binary in built for problem in binary.problems]


def _groups(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Iterator[tuple[str, dict[str, str]]]:
    if options.folder:
        if not (files := sorted(options.folder.rglob("*.py"))):
            parser.error(f"there is no .py file under {options.folder}")
        yield str(options.folder), {str(file): file.read_text() for file in files}
        return
    if options.plans:
        names = [name for name in traffic.WORKLOADS if any(fnmatch.fnmatch(name, each) for each in options.only)]
        for name, texts in traffic.sources(names, options.amd).items():
            yield name, {f"{name}_{k}_{kernel}": text for k, (kernel, text) in enumerate(texts)}
        return
    for name in workloads.matching(parser, options.only):
        sources = workloads.kernels_of(name, ROCM if options.amd else CUDA, options.small)
        yield name, {f"{name}_{k}_{source.name}": source.text for k, source in enumerate(sources)}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tools.build_cuda", None, __doc__, formatter_class=argparse.RawTextHelpFormatter)
    workloads.add_filter(parser)
    parser.add_argument("--small", action="store_true", help="on the inputs that tests use")
    parser.add_argument("--plans", action="store_true", help="the traffic suite's plans for an H100")
    parser.add_argument("--amd", action="store_true", help=f"for {amd.ARCHITECTURE}, and not for NVIDIA's GPUs")
    parser.add_argument("--folder", type=Path, help="build the kernel files under this folder instead")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="also write each kernel's file there")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1)
    options = parser.parse_args(argv)

    kernels = contiguous = failed = 0
    for group, texts in _groups(parser, options):
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            for name, text in texts.items():
                (options.save / f"{Path(name).stem}.py").write_text(text)
        with ThreadPoolExecutor(options.jobs) as pool:
            results = dict(zip(texts, pool.map(check_for_amd if options.amd else check, texts.values()), strict=True))
        registers = max((cubin.registers for built, _ in results.values() for cubin in built), default=0)
        print(f"{group:28} {len(texts):4} kernels, at most {registers} registers", flush=True)
        for name, (built, problems) in results.items():
            kernels, failed = kernels + 1, failed + bool(problems)
            contiguous += bool(built) and is_contiguous_pointwise(texts[name])
            for problem in problems:
                print(f"  {name}: {problem}")
    gpus = amd.ARCHITECTURE if options.amd else "sm_80 and sm_90"
    print(f"{kernels - failed} of {kernels} kernels pass on {gpus}; {contiguous} are contiguous pointwise.")
    return 1 if failed or not kernels else 0


if __name__ == "__main__":
    sys.exit(main())
