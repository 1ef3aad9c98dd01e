"""The chunked recurrences, against a loop over tokens in NumPy's float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from atrpp_jax.models.mixers.delta_rule import Writes, delta_rule
from atrpp_jax.models.mixers.recurrence import Steps, linear_recurrence

BATCH, HEADS, KEYS, VALUES = 2, 3, 4, 5


def random_writes(time, decays, dtype):
    random = np.random.RandomState(0)

    def draw(size):
        return random.randn(BATCH, HEADS, time, size).astype(np.float32)

    key = draw(KEYS)
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    strength = 2 / (1 + np.exp(draw(1)))
    return Writes(draw(KEYS), key, draw(VALUES).astype(dtype), strength, -0.05 * abs(draw(decays)))


def run(erases, writes, state, chunk_size):
    if erases:
        return delta_rule(writes, state, chunk_size)
    steps = Steps(writes.query, writes.key, writes.value, writes.log_decay)
    return linear_recurrence(steps, state, chunk_size)


def by_a_loop(erases, writes, state):
    outputs = []
    by_time = [np.moveaxis(x.astype(np.float64), 2, 0) for x in jax.tree.leaves(writes)]
    for query, key, value, strength, log_decay in zip(*by_time, strict=True):
        state = np.exp(log_decay)[..., None] * state
        if erases:
            value = strength * (value - np.einsum("bhk,bhkv->bhv", key, state))
        state = state + np.einsum("bhk,bhv->bhkv", key, value)
        outputs.append(np.einsum("bhk,bhkv->bhv", query, state))
    return np.stack(outputs, 2), state


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("backend", "erases", "decays", "time", "dtype"),
    [
        ("gpu", True, 1, 93, jnp.float32),
        ("cpu", True, 1, 93, jnp.float32),
        ("cpu", True, 1, 7, jnp.float32),
        ("cpu", True, 1, 1, jnp.float32),
        ("gpu", True, KEYS, 50, jnp.bfloat16),
        ("gpu", False, KEYS, 50, jnp.float32),
        ("cpu", False, 1, 50, jnp.bfloat16),
    ],
)
def test_chunks_go_on_as_a_loop_does(backend, erases, decays, time, dtype, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    writes = random_writes(time, decays, dtype)
    state = np.random.RandomState(1).randn(BATCH, HEADS, KEYS, VALUES).astype(np.float32)
    results = jax.jit(lambda writes, state: run(erases, writes, state, 20))(writes, state)
    for found, expected in zip(results, by_a_loop(erases, writes, state), strict=True):
        assert found.dtype == jnp.float32
        assert relative_error(found, expected) < (1e-5 if dtype == jnp.float32 else 1e-2)


@pytest.mark.parametrize("erases", [False, True])
def test_a_state_outlasts_many_chunks_in_bfloat16(erases):
    """Each chunk fades it by less than bfloat16 can tell from 1, and nothing is written."""
    writes = random_writes(2000, 1, jnp.bfloat16)
    writes = writes._replace(key=0 * writes.key, log_decay=np.full_like(writes.log_decay, -5e-4))
    state = np.ones((BATCH, HEADS, KEYS, VALUES), np.float32)
    _, last = jax.jit(run, static_argnums=(0, 3))(erases, writes, state, 2)
    np.testing.assert_allclose(last, np.exp(-1), rtol=1e-3)


@pytest.mark.parametrize("erases", [False, True])
@pytest.mark.parametrize(("dtype", "name"), [(jnp.float32, "f32"), (jnp.bfloat16, "bf16")])
def test_the_products_and_their_gradients_take_the_inputs_type(erases, dtype, name):
    gradient = jax.grad(lambda writes: jnp.square(run(erases, writes, None, 2)[0]).sum())
    module = jax.jit(gradient).lower(random_writes(12, 1, dtype)).as_text()
    products = re.findall(r"dot_general.*: (\(.*)", module)
    with_a_state = [types for types in products if f"x{KEYS}x{VALUES}x" in types]
    assert {*re.findall(r"x(b?f\d+)>", "".join(with_a_state))} == {name}
