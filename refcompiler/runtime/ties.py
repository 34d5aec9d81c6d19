"""An op of our own: it gives a generated top-k the library's choice among equal elements."""

import torch


def _break_ties(x: torch.Tensor, indices: torch.Tensor, tied: torch.Tensor, dim: int, largest: bool) -> torch.Tensor:
    indices = indices.clone()
    if tied.any():
        rows = tied.squeeze(dim)
        indices.movedim(dim, -1)[rows] = x.movedim(dim, -1)[rows].topk(indices.shape[dim], -1, largest).indices
    return indices


_library = torch.library.Library("refcompiler", "FRAGMENT")
_library.define("break_ties(Tensor x, Tensor indices, Tensor tied, int dim, bool largest) -> Tensor")
_library.impl("break_ties", _break_ties, "CompositeExplicitAutograd")
