"""Programs that make a wide matrix out of two thin ones and reduce it again, written as users write them.

Each entry of `WIDE_PROGRAMS` is called as those of `PROGRAMS` are. Sizes are the matrix's two lengths, and the depth.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.programs import Maker, Program
from benchmarks.workload import Workload

SEQUENCES, NEIGHBOURS, SINKHORN_STEPS = 4, 10, 5


def _head(make: Maker, depth: int = 128) -> tuple[Tensor, Tensor, Tensor]:
    """Hidden states, the weights of the output layer, and labels."""
    tokens, words, depth = make.sizes(2048, 16000, depth, small=(96, 200, 16), large=(16384, 128256, 4 * depth))
    length = tokens // SEQUENCES
    weights = make.variable(words, depth, scale=depth**-0.5)
    return make.variable(SEQUENCES, length, depth), weights, make.integers(SEQUENCES, length, below=words)


def _scalar(make: Maker) -> Tensor | None:
    return torch.ones((), device=make.device) if make.backward else None


def _on_a_grid(make: Maker, *shape: int) -> Tensor:
    """Their products are exact in float32, as those of byte descriptors are. So all must find the same neighbours."""
    return (make.constant(*shape).clamp(-3, 3) * 64).round() / 64


def language_model_loss(make: Maker) -> Workload:
    def program(hidden: Tensor, weights: Tensor, labels: Tensor) -> Tensor:
        following = F.pad(labels, (0, 1), value=-100)[..., 1:]
        return F.cross_entropy(F.linear(hidden, weights).float().flatten(0, 1), following.flatten())

    return Workload(program, _head(make), _scalar(make))


def capped_smoothed_loss(make: Maker) -> Workload:
    def program(hidden: Tensor, weights: Tensor, labels: Tensor) -> Tensor:
        logits = (30 * torch.tanh(F.linear(hidden, weights) / 30)).float()[:, :-1].flatten(0, 1)
        z_loss = logits.logsumexp(-1).square().mean()
        return F.cross_entropy(logits, labels[:, 1:].flatten(), label_smoothing=0.1) + 1e-4 * z_loss

    return Workload(program, _head(make), _scalar(make))


def policy_loss(make: Maker) -> Workload:
    def program(hidden: Tensor, weights: Tensor, tokens: Tensor, old: Tensor, advantages: Tensor) -> Tensor:
        chosen = F.linear(hidden, weights).float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        ratio = (chosen - old).exp()
        return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()

    hidden, weights, tokens = _head(make)
    old = make.constant(*tokens.shape).float() - torch.tensor(float(len(weights)), device=make.device).log()
    return Workload(program, (hidden, weights, tokens, old, make.constant(SEQUENCES, 1).float()), _scalar(make))


def distillation_loss(make: Maker) -> Workload:
    def program(hidden: Tensor, weights: Tensor, teacher_hidden: Tensor, teacher_weights: Tensor) -> Tensor:
        student, teacher = (
            F.linear(*x).float().flatten(0, 1) for x in ((hidden, weights), (teacher_hidden, teacher_weights))
        )
        return F.kl_div(student.log_softmax(-1), teacher.log_softmax(-1), log_target=True, reduction="batchmean")

    hidden, weights, _ = _head(make, 64)
    teacher = make.constant(*hidden.shape), make.constant(*weights.shape, scale=weights.shape[1] ** -0.5)
    return Workload(program, (hidden, weights, *teacher), _scalar(make))


def contrastive_loss(make: Maker) -> Workload:
    def program(images: Tensor, texts: Tensor, log_scale: Tensor) -> Tensor:
        logits = log_scale.exp() * F.normalize(images) @ F.normalize(texts).T
        pairs = torch.arange(len(images), device=images.device)
        return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2

    pairs, _, depth = make.sizes(5000, 5000, 64, small=(90, 90, 8), large=(32768, 32768, 512))
    return Workload(program, (make.variable(pairs, depth), make.variable(pairs, depth), make.variable()), _scalar(make))


def nearest_centres(make: Maker) -> Workload:
    points, centres, depth = make.sizes(40000, 1024, 32, small=(200, 70, 8))
    inputs = _on_a_grid(make, points, depth), _on_a_grid(make, centres, depth)
    return Workload(lambda x, centres: torch.cdist(x, centres).argmin(1), inputs)


def vector_quantization(make: Maker) -> Workload:
    def program(x: Tensor, codes: Tensor) -> Tensor:
        return (x.square().sum(1, keepdim=True) - 2 * x @ codes.T + codes.square().sum(1)).argmin(1)

    points, codes, depth = make.sizes(8192, 4096, 64, small=(200, 70, 8))
    return Workload(program, (_on_a_grid(make, points, depth), _on_a_grid(make, codes, depth)))


def best_matches(make: Maker) -> Workload:
    queries, documents, depth = make.sizes(1000, 50000, 64, small=(130, 2100, 8), large=(4096, 1000000, 128))
    inputs = _on_a_grid(make, queries, depth), _on_a_grid(make, documents, depth)
    return Workload(lambda queries, documents: tuple((queries @ documents.T).topk(NEIGHBOURS)), inputs)


def nearest_neighbours(make: Maker) -> Workload:
    queries, points, depth = make.sizes(2000, 20000, 32, small=(130, 2100, 8))
    inputs = _on_a_grid(make, queries, depth), _on_a_grid(make, points, depth)
    return Workload(lambda x, y: tuple(torch.cdist(x, y).topk(NEIGHBOURS, largest=False)), inputs)


def counts_within_a_radius(make: Maker) -> Workload:
    rows, columns, depth = make.sizes(6000, 6000, 16, small=(200, 70, 8))
    inputs = _on_a_grid(make, rows, depth), _on_a_grid(make, columns, depth)
    return Workload(lambda x, y: (torch.cdist(x, y) < 4.1).sum(1), inputs)


def chamfer_distance(make: Maker) -> Workload:
    def program(x: Tensor, y: Tensor) -> Tensor:
        squares = (x[:, :, None] - y[:, None]).square().sum(-1)
        return (squares.min(2).values.mean() + squares.min(1).values.mean()).float()

    rows, columns = make.sizes(2048, 2048, small=(90, 70))
    return Workload(program, (make.variable(4, rows, 3), make.variable(4, columns, 3)), _scalar(make))


def sinkhorn(make: Maker) -> Workload:
    def program(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        cost, g = (x[:, None] - y).square().sum(-1) / 2, y.new_zeros(len(y))
        for _ in range(SINKHORN_STEPS):
            f = -0.1 * ((g - cost) / 0.1).logsumexp(1)
            g = -0.1 * ((f[:, None] - cost) / 0.1).logsumexp(0)
        return f, g

    rows, columns = make.sizes(3000, 3000, small=(90, 70))
    return Workload(program, (make.constant(rows, 3), make.constant(columns, 3)))


def gaussian_kernel(make: Maker) -> Workload:
    def program(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        return (-(x[:, None] - y).square().sum(-1) / 2).exp() @ weights

    rows, columns = make.sizes(4000, 4000, small=(90, 70))
    inputs = make.variable(rows, 3), make.variable(columns, 3), make.variable(columns, 1)
    return Workload(program, inputs, make.cotangent(rows, 1))


def gravity(make: Maker) -> Workload:
    def program(positions: Tensor, masses: Tensor) -> Tensor:
        offsets = positions - positions[:, None]
        pulls = masses * (offsets.square().sum(-1) + 0.01).rsqrt() ** 3
        return (offsets * pulls[..., None]).sum(1)

    (bodies,) = make.sizes(4000, small=(90,))
    return Workload(program, (make.variable(bodies, 3), make.constant(bodies).abs()), make.cotangent(bodies, 3))


def attention_with_sinks(make: Maker) -> Workload:
    def program(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        future = torch.ones(length, length, dtype=torch.bool, device=q.device).triu(1)
        scores = (q @ k.mT / size**0.5).masked_fill(future, -torch.inf)
        logits = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
        return (logits - logits.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v

    length, _, size = make.sizes(1536, 1536, 64, small=(90, 90, 16), large=(4096, 4096, 64))
    heads = (make.variable(1, 8, length, size) for _ in range(3))
    return Workload(program, (*heads, make.variable(8)), make.cotangent(1, 8, length, size))


_TRAINED = language_model_loss, capped_smoothed_loss, policy_loss, distillation_loss, contrastive_loss, chamfer_distance
_SEARCHES = nearest_centres, vector_quantization, best_matches, nearest_neighbours, counts_within_a_radius
WIDE_PROGRAMS: dict[str, Program] = {
    **{build.__name__: Program(build, backward=True) for build in _TRAINED},
    **{build.__name__: Program(build) for build in (*_SEARCHES, sinkhorn, gaussian_kernel, gravity)},
    "gaussian_kernel_train": Program(gaussian_kernel, backward=True),
    "attention_with_sinks": Program(attention_with_sinks),
}
