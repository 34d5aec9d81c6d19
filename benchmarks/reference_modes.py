"""Changes to a workload's calls that its float64 reference needs: no dropout, and attention that fits in memory."""

import math
from typing import Any

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

MOST_SAVED_SCORES = 1 << 27  # a gigabyte of them


class WithoutDropout(TorchFunctionMode):
    """A GPU draws other masks for another dtype, even from one seed. `found` says whether there was any dropout."""

    found = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is F.dropout:  # it passes its settings on by name
            self.found |= kwargs["training"] and kwargs["p"] > 0
            kwargs["p"] = 0.0
        elif function is F.scaled_dot_product_attention:
            kwargs |= zip(("attn_mask", "dropout_p", "is_causal"), args[3:], strict=False)
            self.found |= kwargs.pop("dropout_p", 0.0) > 0
            args = args[:3]
        return function(*args, **kwargs)


class RecomputingAttention(TorchFunctionMode):
    """No fused attention takes float64, so each layer would keep all of its scores until the backward pass."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention and len(args) >= 2:
            query, key = args[:2]
            if math.prod(query.shape[:-1]) * key.shape[-2] > MOST_SAVED_SCORES:
                return checkpoint(function, *args, use_reentrant=False, **(kwargs or {}))
        return function(*args, **(kwargs or {}))
