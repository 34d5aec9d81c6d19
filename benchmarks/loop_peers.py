"""The same loops with `jax.lax.scan`, compiled by XLA. Each takes a program's inputs, which it converts only once."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.loop_programs import DISCOUNT, TIME_STEP
from benchmarks.wide_peers import Peer


def _in_jax(function: Callable[..., Any]) -> Peer:
    """`function` takes the `jax` module first."""

    @functools.lru_cache(maxsize=1)
    def prepared(*inputs: Tensor) -> Callable[[], Any]:
        import jax

        arrays = [jax.numpy.asarray(x.numpy()) for x in inputs]
        return functools.partial(jax.jit(functools.partial(function, jax)), *arrays)

    return Peer("jax", lambda *inputs: torch.from_dlpack(prepared(*inputs)().block_until_ready()))


def _gru(jax: Any, xs: Any, of_input: Any, of_state: Any) -> Any:
    def step(h: Any, x: Any) -> tuple[Any, Any]:
        (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (jax.numpy.split(y, 3, 1) for y in (x, h @ of_state))
        keep = jax.nn.sigmoid(x_keep + h_keep)
        h = keep * h + (1 - keep) * jax.numpy.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
        return h, h

    # XLA does not take the inputs' projection out of the loop, so a careful user does.
    return jax.lax.scan(step, jax.numpy.zeros_like(xs[0]), xs @ of_input)[1]


def _returns(jax: Any, rewards: Any, goes_on: Any) -> Any:
    def step(later: Any, now: Any) -> tuple[Any, Any]:
        total = now[0] + DISCOUNT * now[1] * later
        return total, total

    return jax.lax.scan(step, jax.numpy.zeros_like(rewards[0]), (rewards, goes_on), reverse=True)[1]


def _pendulums(jax: Any, start: Any, torques: Any) -> Any:
    def slope(state: Any, torque: Any) -> Any:
        angle, speed = state[:, 0], state[:, 1]
        return jax.numpy.stack([speed, torque - 9.8 * jax.numpy.sin(angle) - 0.1 * speed], -1)

    def step(state: Any, torque: Any) -> tuple[Any, Any]:
        state = state + TIME_STEP * slope(state + TIME_STEP / 2 * slope(state, torque), torque)
        return state, state[:, 0]

    return jax.lax.scan(step, start, torques)[1]


PEERS = {"gru_as_a_scan": _in_jax(_gru), "discounted_returns": _in_jax(_returns), "pendulums": _in_jax(_pendulums)}
