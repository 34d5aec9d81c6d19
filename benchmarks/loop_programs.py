"""Programs with a loop over time, written as users write them: with modules, with `scan`, and with `for`.

Each entry of `LOOP_PROGRAMS` is called as those of `PROGRAMS` are. The first size is always the number of steps.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._higher_order_ops import associative_scan, scan

from benchmarks.programs import Maker, Program
from benchmarks.workload import Workload

DISCOUNT, TIME_STEP, CHUNK = 0.99, 0.002, 32


class _Outputs(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)[0]


def network(kind: type[nn.RNNBase], batch: int, make: Maker) -> Workload:
    steps, width = make.sizes(100, 256 if batch > 4 else 128, small=(20, 16), large=(512, 1024))
    module = kind(width, width, num_layers=2, batch_first=True).to(make.device, make.dtype)
    return Workload(_Outputs(module), (make.variable(batch, steps, width),), make.cotangent(batch, steps, width))


def normalized_cell(make: Maker) -> Workload:
    """An LSTM with layer norms, which no library has."""

    def program(xs: Tensor, of_input: Tensor, of_state: Tensor) -> Tensor:
        h = c = xs.new_zeros(len(xs), width)
        outputs = []
        for x in xs.unbind(1):
            gates = F.layer_norm(x @ of_input + h @ of_state, [4 * width])
            admit, keep, candidate, show = gates.chunk(4, 1)
            c = keep.sigmoid() * c + admit.sigmoid() * candidate.tanh()
            h = show.sigmoid() * c.tanh()
            outputs.append(h)
        return torch.stack(outputs, 1)

    steps, batch, width = make.sizes(48, 16, 128, small=(17, 3, 16))
    weights = (make.variable(width, 4 * width, scale=width**-0.5) for _ in range(2))
    return Workload(program, (make.variable(batch, steps, width), *weights), make.cotangent(batch, steps, width))


def gru_as_a_scan(make: Maker) -> Workload:
    def program(xs: Tensor, of_input: Tensor, of_state: Tensor) -> Tensor:
        def step(h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (x @ of_input).chunk(3, 1), (h @ of_state).chunk(3, 1)
            keep = (x_keep + h_keep).sigmoid()
            h = keep * h + (1 - keep) * (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
            return h, h.clone()

        return scan(step, torch.zeros_like(xs[0]), xs)[1]

    steps, batch, width = make.sizes(256, 8, 128, small=(20, 3, 16))
    weights = (make.variable(width, 3 * width, scale=width**-0.5) for _ in range(2))
    return Workload(program, (make.variable(steps, batch, width), *weights), make.cotangent(steps, batch, width))


def mamba(make: Maker) -> Workload:
    import transformers

    class Layers(_Outputs):
        def forward(self, x: Tensor) -> Tensor:
            return self.network(inputs_embeds=x).last_hidden_state

    steps, width = make.sizes(128, 640, small=(20, 16), large=(64, 2048))
    module = transformers.MambaModel(transformers.MambaConfig(hidden_size=width, num_hidden_layers=2, use_cache=False))
    module.embeddings = nn.Identity()
    inputs = (make.variable(2, steps, width),)
    return Workload(Layers(module).to(make.device, make.dtype), inputs, make.cotangent(2, steps, width))


def discounted_returns(make: Maker) -> Workload:
    def program(rewards: Tensor, goes_on: Tensor) -> Tensor:
        def step(later: Tensor, now: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            total = now[0] + DISCOUNT * now[1] * later
            return total, total.clone()

        return scan(step, torch.zeros_like(rewards[0]), (rewards, goes_on), reverse=True)[1]

    shape = make.sizes(1000, 256, small=(30, 20), large=(1000, 16384))
    return Workload(
        program, (make.variable(*shape), (make.constant(*shape) < 2).to(make.dtype)), make.cotangent(*shape)
    )


def advantages(make: Maker) -> Workload:
    """Generalized advantage estimation."""

    def program(rewards: Tensor, values: Tensor, done: Tensor) -> Tensor:
        result, later = torch.zeros_like(rewards), 0
        for t in reversed(range(steps)):
            goes_on = 1 - done[:, t]
            error = rewards[:, t] + DISCOUNT * values[:, t + 1] * goes_on - values[:, t]
            result[:, t] = later = error + DISCOUNT * 0.95 * goes_on * later
        return result

    steps, batch = make.sizes(64, 512, small=(20, 9), large=(64, 16384))
    done = (make.constant(batch, steps) > 2).to(make.dtype)
    return Workload(program, (make.constant(batch, steps), make.constant(batch, steps + 1), done))


def linear_recurrence(make: Maker) -> Workload:
    def program(gates: Tensor, x: Tensor) -> Tensor:
        def combine(earlier: tuple[Tensor, Tensor], later: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            return earlier[0] * later[0], later[0] * earlier[1] + later[1]

        keep = gates.sigmoid()
        return associative_scan(combine, (keep, (1 - keep) * x), dim=1, combine_mode="generic")[1]

    steps, batch, width = make.sizes(512, 8, 256, small=(30, 2, 20), large=(4096, 8, 2048))
    inputs = make.variable(batch, steps, width), make.variable(batch, steps, width)
    return Workload(program, inputs, make.cotangent(batch, steps, width))


def chunked_linear_attention(make: Maker) -> Workload:
    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        state, outputs = q.new_zeros(heads, size, size), []
        for start in range(0, chunks * CHUNK, CHUNK):
            queries, keys, values = (x[:, start : start + CHUNK] for x in (q, k, v))
            outputs.append(queries @ state + (queries @ keys.mT).tril() @ values)
            state = DISCOUNT * state + keys.mT @ values
        return torch.cat(outputs, 1)

    chunks, heads, size = make.sizes(32, 8, 64, small=(17, 2, 16))
    inputs = tuple(make.variable(heads, chunks * CHUNK, size, scale=size**-0.5) for _ in range(3))
    return Workload(program, inputs, make.cotangent(heads, chunks * CHUNK, size))


def pendulums(make: Maker) -> Workload:
    """Driven and damped, integrated by the midpoint rule."""

    def program(start: Tensor, torques: Tensor) -> Tensor:
        def slope(state: Tensor, torque: Tensor) -> Tensor:
            angle, speed = state.unbind(-1)
            return torch.stack([speed, torque - 9.8 * angle.sin() - 0.1 * speed], -1)

        def step(state: Tensor, torque: Tensor) -> tuple[Tensor, Tensor]:
            state = state + TIME_STEP * slope(state + TIME_STEP / 2 * slope(state, torque), torque)
            return state, state[:, 0].clone()

        return scan(step, start, torques)[1]

    steps, batch = make.sizes(500, 256, small=(30, 20), large=(500, 65536))
    return Workload(program, (make.variable(batch, 2), make.variable(steps, batch)), make.cotangent(steps, batch))


def hidden_markov_filter(make: Maker) -> Workload:
    def program(emissions: Tensor, transitions: Tensor) -> Tensor:
        belief = emissions[:, 0]
        for t in range(1, steps):
            belief = (belief[:, :, None] + transitions).logsumexp(1) + emissions[:, t]
        return belief.logsumexp(1)

    steps, batch, states = make.sizes(48, 32, 16, small=(18, 3, 5))
    inputs = make.variable(batch, steps, states), make.variable(states, states)
    return Workload(program, inputs, make.cotangent(batch))


_TRAINED = normalized_cell, mamba, linear_recurrence, chunked_linear_attention, hidden_markov_filter
LOOP_PROGRAMS: dict[str, Program] = {
    "lstm_train": Program(functools.partial(network, nn.LSTM, 32), backward=True),
    "gru_train": Program(functools.partial(network, nn.GRU, 32), backward=True),
    "lstm_small_batch": Program(functools.partial(network, nn.LSTM, 1)),
    "gru_small_batch": Program(functools.partial(network, nn.GRU, 4)),
    **{f"{build.__name__}_train": Program(build, backward=True) for build in _TRAINED},
    **{build.__name__: Program(build) for build in (gru_as_a_scan, discounted_returns, advantages, pendulums)},
}
