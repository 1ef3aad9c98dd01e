"""The case that times the gated delta rule alone, with its gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.special import expit

from atrpp_jax import devices
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.mixers import delta_rule as our_rule
from experiments.benchmarks import peers
from experiments.benchmarks.timing import Figures, Setting, Work, on_gpu, race, speed_up

SHAPE = (32, 1024, 4, 64)  # Rows, tokens, heads and a head's size, as in the long models.
_GPU_CALLS = 200
_RESULTS = ("output", "query", "key", "value", "log_decay", "strength")  # It, and its gradients.
# Of an array's norm. Rounding to bfloat16 gives under 0.01, and a different rule about 1.
_TOLERANCE = 0.05


def delta_rule(setting: Setting) -> Figures:
    """Beside the kernels of flash-linear-attention and of jax-linear-attention.

    All get the same numbers, each in its own order of axes. A peer whose output or gradients
    differ from ours gets no ratio.
    """
    inputs, calls = random_inputs(), _GPU_CALLS if on_gpu() else 1
    against = {"delta_rule": "fla", "delta_rule_jla": "jla"}
    rules: dict[str, Any] = {"ours": JaxRule(_ours, inputs, 2, devices.COMPILE_MODEL)}
    with setting.optional("jla"):
        rules["jla"] = JaxRule(peers.load("jla_kernel").rule, inputs)
    with setting.optional("fla"):
        rules["fla"] = peers.load("fla_layers").Rule(inputs, peers.device())
        rules["graphed"] = peers.load("fla_layers").Rule(inputs, peers.device(), graphed=True)
    if on_gpu():
        against["delta_rule_graphed"] = "graphed"
    works = {
        name: Work(partial(rule.run, calls), steps=calls, is_peer=name != "ours")
        for name, rule in rules.items()
    }
    times = race(works, setting.repeats, setting)

    ours, differences, agreeing = rules["ours"].results(), {}, {"ours": times["ours"]}
    for name in times.keys() - {"ours"}:
        with setting.optional(name):
            differences[name] = _differences(ours, rules[name].results())
            for result, difference in differences[name].items():
                if not difference <= _TOLERANCE:
                    raise RuntimeError(f"it differs from ours by {difference:.2g} in `{result}`")
            agreeing[name] = times[name]
    ratios = {key: speed_up(agreeing, "ours", name) for key, name in against.items()}
    return {"times": times, "ratios": ratios, "relative_differences": differences}


def random_inputs() -> list[np.ndarray]:
    """Unit queries and keys, values, log-decays and strengths, and then the output's gradient.

    The log-decays and strengths are `[batch, time, heads]` in float32. The others have a last axis
    too, and are in bfloat16.
    """
    random = np.random.default_rng(0)
    query, key, value, output_gradient = random.standard_normal((4, *SHAPE), np.float32)
    query, key = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (query, key))
    log_decay = -0.1 * random.random(SHAPE[:3], np.float32)
    strength = expit(random.standard_normal(SHAPE[:3], np.float32))
    *narrow, output_gradient = (
        x.astype(jnp.bfloat16) for x in (query, key, value, output_gradient)
    )
    return [*narrow, log_decay, strength, output_gradient]


class JaxRule:
    """A rule in JAX with its gradients. It has time as the axis `time_axis`, 1 or 2."""

    def __init__(
        self,
        rule: Callable[..., Array],
        inputs: Sequence[np.ndarray],
        time_axis: int = 1,
        compiler_options: dict[str, Any] | None = None,
    ) -> None:
        def once(*arrays: Array) -> tuple[Array, ...]:
            output, backwards = jax.vjp(rule, *arrays[:-1])
            return output, *backwards(arrays[-1])

        self.call = jax.jit(once, compiler_options=compiler_options)
        self.time_axis = time_axis
        self.inputs = jax.device_put([x.swapaxes(1, time_axis).copy() for x in inputs])

    def run(self, calls: int) -> None:
        """Returns when the last call has finished."""
        for _ in range(calls):
            self.arrays = self.call(*self.inputs)
        jax.block_until_ready(self.arrays)

    def results(self) -> list[np.ndarray]:
        """The last call's output, and its gradients."""
        return [np.asarray(x).astype(np.float32).swapaxes(1, self.time_axis) for x in self.arrays]


def _ours(query: Array, key: Array, value: Array, log_decay: Array, strength: Array) -> Array:
    writes = our_rule.Writes(query, key, value, strength[..., None], log_decay[..., None])
    return our_rule.delta_rule(writes, None, ModelConfig.chunk_size)[0].astype(value.dtype)


def _differences(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> dict[str, float]:
    return {
        name: float(np.linalg.norm(x - y) / np.linalg.norm(x))
        for name, x, y in zip(_RESULTS, ours, theirs, strict=True)
    }
