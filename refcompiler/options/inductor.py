"""What to write in place of each of Inductor's options. We ignore none, since each was meant to change something."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase

from refcompiler.torch_internals import peer

_UNLISTED = ("force_disable_caches", "guard_filter_fn")  # `torch.compile` takes them, and Inductor's list lacks them

# The first entry with a pattern that matches counts.
_ADVICE = {
    "triton.cudagraphs triton.cudagraph_trees": 'use mode="reduce-overhead" to turn graphs on',
    "max_autotune max_autotune_gemm max_autotune_pointwise coordinate_descent_tuning": (
        'use mode="max-autotune", or "max-autotune-no-cudagraphs", to tune by timing'
    ),
    "freezing cpp.weight_prepack": 'use options={"freeze": True}',
    "allow_buffer_reuse inplace_buffers memory_planning": 'use the option "buffer_reuse", which is on by default',
    "fallback_random emulate_precision_casts* eager_numerics.*": (
        'none is needed for eager\'s rounding and random numbers; options={"numerics": "fast"} gives them up'
    ),
    "*use_fast_math cpp.enable_unsafe_math_opt_flag": 'the nearest is options={"numerics": "fast"}',
    "epilogue_fusion prologue_fusion aggressive_fusion max_fusion_size inductor_choices_class": (
        'none is needed to fuse; the option "fusion" turns it off, and "fusion_policy" steers it'
    ),
    "realize_*": 'none is needed to inline; the option "inlining" turns it off, and "schedule_policy" steers it',
    "*_custom_*pass": 'use options={"passes": [function]}, which gets each ATen graph',
    "fallback_by_default": 'use options={"lowerings": {op: None}} for each op that should be a library call',
    "debug debug_fusion trace.* profile_bandwidth* benchmark_kernel": "use refcompiler.explain",
    "*nan_asserts aot_inductor.dump_aoti_minifier": "use refcompiler.verify, or refcompiler.minify",
    "fx_graph_cache force_disable_caches": "none is needed to cache; for a cold start, set a new REFCOMPILER_CACHE_DIR",
    "cpp.threads cpp.dynamic_threads": "use torch.set_num_threads",
    "cpp.cxx cpp.march cpp.simdlen": "set the environment variable CC, which may have flags",
    "disable_progress verbose_progress": "progress shows on a terminal, unless REFCOMPILER_PROGRESS=0",
    "guard_filter_fn": 'pass it to torch.compile(backend="refcompiler"), which applies it itself',
    "*": "none is needed, so leave it out",
}


def advice(keys: Iterable[object]) -> list[str]:
    """A sentence for each of the keys that is Inductor's."""
    theirs, sentences = {*peer.inductor_options(), *_UNLISTED}, []
    for key in keys:
        if (name := str(key).replace("-", "_")) in theirs:
            fitting = (
                text for patterns, text in _ADVICE.items() if any(fnmatchcase(name, x) for x in patterns.split())
            )
            sentences.append(f"{key!r} is an option of Inductor's: {next(fitting)}.")
    return sentences
