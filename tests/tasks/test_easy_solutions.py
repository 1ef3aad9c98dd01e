"""A mistake in a user's task is refused before it can become a result."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from atrpp_jax import InputError, register_task
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.tasks.registry import make_task
from tests.tasks.own_tasks import Copy

KEPT = np.random.default_rng(0)


def resolved(kind):
    register_task("own", kind)
    return make_task(resolve({"task": {"name": "own"}})[0].task)


def with_coin(toss, in_loop=False):
    class Rare(Copy):
        def setup(self):
            self.generator = np.random.default_rng(0)
            self.turn = jax.jit(self.turned) if in_loop else self.turned

        def turned(self, word):
            return word[::-1] if toss(self) < 1e-9 else word

        def sample(self, key, split):
            return self.encode(self.turn(jax.random.randint(key, (4,), 0, 3)))

    return Rare


@pytest.mark.parametrize(
    "kind",
    [
        with_coin(lambda task: np.random.rand()),
        with_coin(lambda task: np.random.rand(), in_loop=True),
        with_coin(lambda task: random.random()),
        with_coin(lambda task: random.Random().random()),
        with_coin(lambda task: np.random.RandomState().rand()),
        with_coin(lambda task: np.random.Generator(np.random.PCG64()).random()),
        with_coin(lambda task: KEPT.random()),
        with_coin(lambda task: task.generator.random()),
        with_coin(lambda task: np.random.default_rng().random()),
    ],
)
def test_a_coin_from_the_host_is_refused_though_it_never_falls(kind):
    with pytest.raises(InputError, match="draws from NumPy or Python"):
        resolved(kind)


@pytest.mark.parametrize("seeded", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_fixed_table_from_a_seeded_generator_is_accepted(seeded):
    assert resolved(with_coin(lambda task: seeded(0).random())).config.source


def mostly_a(share, declared):
    class MostlyA(Copy):
        def sample(self, key, split):
            return self.encode(1 - jax.random.bernoulli(key, share, (4,)).astype(int))

        def exact_floor(self, split):
            return declared

    return MostlyA


def test_a_declared_floor_that_a_guess_beats_is_refused():
    assert resolved(mostly_a(0.6, 0.6)).floor("test") == 0.6
    with pytest.raises(InputError, match=r"exact_floor is 0\.5 on test.*scores 0\.(59|6)"):
        resolved(mostly_a(0.6, 0.5)).floor("test")


def test_repeating_the_token_just_read_solves_nothing():
    def echo(changed_share):
        class Echo(Copy):
            def sample(self, key, split):
                for_word, for_changes = jax.random.split(key)
                word = jax.random.randint(for_word, (8,), 0, 3)
                is_changed = jax.random.bernoulli(for_changes, changed_share, word.shape)
                return word, jnp.where(is_changed, 3, word)

        return resolved(Echo)

    assert echo(0.05).floor("test") == pytest.approx(0.95, abs=0.005)
    with pytest.raises(InputError, match="shift the targets"):
        echo(0.0).floor("test")
