"""What the user could change about a library call or a graph break, or that nothing is needed.

Each rule is a pattern and a sentence, and the first whose pattern is found counts.
"""

from __future__ import annotations

import re

NOTHING = "Nothing is needed"

_FAR_FROM_THE_ROOF = 0.25
_FAST = 'options={"numerics": "fast"}'
_YOUR_OWN_LOWERING = 'give it a decomposition or a lowering of your own, in `options` (see "Extending" in the manual)'

# A call is matched as "op: reason". These come first, unless the numerics are "fast" already.
_FOR_CALLS_THAT_FOLLOW_EAGER = {
    r"\.(native_dropout|bernoulli_\.float|randn?(_like)?\.).*PyTorch's generator": (
        f"If the random numbers need not be eager's, {_FAST} draws dropout, `rand` and `randn` inside kernels."
    ),
    r"sort.*order of equal elements": f"Pass `stable=True`, or {_FAST} if equal elements may come in any order.",
    r"place of a NaN": f"If every NaN may count as the largest element, {_FAST} generates it.",
    r"order of equal elements": f"If any of several equal elements will do, {_FAST} generates it.",
    r"eager rounds between its steps": f"Compute it in float32, or let {_FAST} round only its result.",
}
_FOR_CALLS = {
    r"your own Triton kernel": f"{NOTHING}: it is launched as you wrote it.",
    r"^_?c10d|^_dtensor": f"{NOTHING}: collectives are torch.distributed's.",
    r"go to the library": f"{NOTHING}: the library computes only those, so that they get eager's answer.",
    r"PyTorch's generator": f"{NOTHING}: this is how it draws the same numbers as eager.",
    r"eager refuses|arguments may not be valid": "Check its arguments: PyTorch is left to accept or refuse them.",
    r"switched off": 'Take it out of `options["lowerings"]` to have it generated.',
    r"no back end is registered": "Compile for a device that has a back end, or add one with `register_device`.",
    r"copies between devices": "Keep the tensor on one device, or make the copy outside the compiled function.",
    r"size( of its result)? depends on data": (
        "Keep the size fixed, so that it can fuse: choose with `torch.where`, or multiply by the mask."
    ),
    r"position depends on data": "Index with a tensor, as `index_select` does, and not with a number read from one.",
    r"not a constant|depends on a size": "Pass a Python constant there, and compile with `dynamic=False`.",
    r"may be (longer|larger) than|may (take|look among) more than": (
        f"{NOTHING} at large sizes, where the library's algorithm is the better. "
        "If they are small but symbolic, compile with `dynamic=False`."
    ),
    r"joins more than": "Join the tensors in smaller groups, or write each into a slice of one result.",
    r"sparse, nested": "If it is small or mostly full, make it an ordinary dense tensor first.",
    r"view between complex and real|pinned memory|(is|be) empty": f"{NOTHING}: it computes nothing.",
    r"complex|imaginary": "Write it on the real and imaginary parts, and it will fuse with its neighbours.",
    r"kernels have no|float8|half.precision|different dtypes|of integers": "Convert its operands to float32 first.",
    # The reasons for these tell of a choice between two kernels, in words that vary.
    r"mm(_for_cpu)?\.|\.(add)?mv\.|\.dot\.|convolution|attention": (
        f"{NOTHING}: at these sizes and dtypes the library's kernel is the one to use."
    ),
    r"faster|schedule chose": f"{NOTHING}: the library's kernel was chosen over a generated one.",
    r"^refcompiler\.loop": f"{NOTHING}: it runs our own kernels, again and again.",
    r"higher-order op": f"{NOTHING} for the right answer. To fuse its body, write it out as plain tensor code.",
    r"outside ATen": f"It runs as you wrote it. To fuse it with its neighbours, {_YOUR_OWN_LOWERING}.",
}
_FOR_OTHER_CALLS = f"{NOTHING} for the right answer. If it takes much of the time, {_YOUR_OWN_LOWERING}."

# A break is matched as Dynamo's reason.
_FOR_BREAKS = {
    r"graph_break\(\)|disable\(\)": f"{NOTHING} if you meant this break. Otherwise remove what asks for it.",
    r"Data-dependent (branching|assertion)": (
        "Choose between values with `torch.where`, or between functions with `torch.cond`. "
        "Move a check of the data out of the compiled function."
    ),
    r"Tensor\.(item|tolist)\b": (
        "Keep the value as a tensor, or set `torch._dynamo.config.capture_scalar_outputs = True`."
    ),
    r"Dynamic shape operator": (
        "Keep the size fixed with `torch.where` or a mask, "
        "or set `torch._dynamo.config.capture_dynamic_output_shape_ops = True`."
    ),
    r"`print`|[Ll]ogg(er|ing)\b": "Return what you want to see, and print or log it outside the compiled function.",
    r"Tensor\.backward|autograd\.grad": (
        f"{NOTHING}: the backward graph is compiled with its forward. Calling it outside the function avoids the break."
    ),
    r"a recurrent network": f"{NOTHING} to use the library's recurrent kernels. A cell in a `scan` is compiled.",
    r"marked as skipped|C/C\+\+|non-function or method": (
        "Call it outside the compiled function, or make it an op with `torch.library.custom_op`."
    ),
}
_FOR_OTHER_BREAKS = "Move that line out of the compiled function, or write it with tensor ops."
_FOR_BREAKS_IN_LOOPS = (
    " Because it is in a loop, this whole function runs in eager mode: put the loop's body in a function of its own."
)


def _first_match(rules: dict[str, str], text: str, otherwise: str) -> str:
    return next((advice for pattern, advice in rules.items() if re.search(pattern, text)), otherwise)


def for_library_call(op: str, reason: str, numerics: str) -> str:
    rules = _FOR_CALLS_THAT_FOLLOW_EAGER | _FOR_CALLS if numerics == "eager" else _FOR_CALLS
    return _first_match(rules, f"{op}: {reason}", _FOR_OTHER_CALLS)


def for_graph_break(reason: str) -> str:
    is_in_a_loop = re.search(r"break in (a )?(for/while )?loop", reason, re.IGNORECASE)
    return _first_match(_FOR_BREAKS, reason, _FOR_OTHER_BREAKS) + (_FOR_BREAKS_IN_LOOPS if is_in_a_loop else "")


def for_kernel(bound: str | None, share: float | None) -> str:
    """`bound` is "arithmetic", "bandwidth", or None for the launch itself. `share` is of that rate, if measured."""
    if bound and share is not None and share < _FAR_FROM_THE_ROOF:
        return f'It reaches only {share:.0%} of what the machine can do. mode="max-autotune" times other schedules.'
    if bound == "arithmetic":
        return "It is bound by arithmetic. Smaller sizes shorten that, as does autocast on hardware with matrix units."
    if bound == "bandwidth":
        return "It is bound by memory. Only fewer or narrower values shorten that."
    return 'It is so small that its launch counts. Larger batches spread that, as does "reduce-overhead" on a GPU.'
