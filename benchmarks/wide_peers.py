"""The same searches with Faiss's exact index, and the same pairwise sums with KeOps. Each takes a program's inputs."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.wide_programs import NEIGHBOURS


class Peer(NamedTuple):
    package: str
    function: Callable[..., Any]

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def _search(queries: Tensor, points: Tensor, k: int, by_distance: bool) -> tuple[Tensor, Tensor]:
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    metric = faiss.METRIC_L2 if by_distance else faiss.METRIC_INNER_PRODUCT
    scores, found = map(torch.from_numpy, faiss.knn(queries.numpy(), points.numpy(), k, metric))
    return scores.sqrt() if by_distance else scores, found


def _lazy(rows: Tensor | None = None, columns: Tensor | None = None) -> Any:
    from pykeops.torch import LazyTensor

    return LazyTensor(columns[None] if rows is None else rows[:, None])


def _gaussian_kernel(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    return (-_lazy(x).sqdist(_lazy(columns=y)) / 2).exp() @ weights


def _gravity(positions: Tensor, masses: Tensor) -> Tensor:
    offsets = _lazy(columns=positions) - _lazy(positions)
    return (offsets * _lazy(columns=masses[:, None]) * (offsets.sqnorm2() + 0.01).rsqrt() ** 3).sum(1)


PEERS = {
    **dict.fromkeys(
        ("nearest_centres", "vector_quantization"), Peer("faiss", lambda x, y: _search(x, y, 1, True)[1][:, 0])
    ),
    "best_matches": Peer("faiss", lambda x, y: _search(x, y, NEIGHBOURS, False)),
    "nearest_neighbours": Peer("faiss", lambda x, y: _search(x, y, NEIGHBOURS, True)),
    **dict.fromkeys(("gaussian_kernel", "gaussian_kernel_train"), Peer("pykeops", _gaussian_kernel)),
    "gravity": Peer("pykeops", _gravity),
}
