"""Tries a fusion policy: at most one reduction in a kernel. A policy only refuses, so the answer cannot change."""

import torch
import torch.nn.functional as F

import refcompiler
from refcompiler.extend import FusionCandidate


def one_reduction_each(first: FusionCandidate, second: FusionCandidate) -> bool | str:
    """True allows a merge. False refuses it, and so does a string, which `explain` shows as the reason."""
    return first.reductions + second.reductions <= 1 or "the kernel has a reduction already"


def attend(scores: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(scores, scores.shape[-1:]).softmax(-1)


scores = torch.randn(512, 1000)
usual = refcompiler.explain(attend)(scores)
narrow = refcompiler.explain(attend, options={"fusion_policy": one_reduction_each})(scores)

print(narrow)
print(f"\n{len(usual.kernels)} kernel by default, and {len(narrow.kernels)} under the policy")
torch.testing.assert_close(narrow.result, attend(scores))
assert len(narrow.kernels) > len(usual.kernels)
