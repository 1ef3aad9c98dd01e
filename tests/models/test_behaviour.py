import json
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_collections import ConfigDict

from atrpp_jax import InputError, Mixer, register_mixer, storage
from atrpp_jax.models import behaviour, modes
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.behaviour import ASPECTS, GRADIENTS, OUTPUTS, WEIGHTS
from atrpp_jax.models.checks import checked_model
from atrpp_jax.models.registry import SHIPPED, forget_compiled_mixers
from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.loss import batch_sums
from tests import builders


def model_with(change=lambda mixer, y: y, init=nn.initializers.lecun_normal(), **members):  # noqa: B008
    @nn.compact
    def call(self, x, carry):
        y = nn.Dense(x.shape[-1], kernel_init=init)(x)
        return change(self, jnp.clip(0.5 * y, -1000, 1000)), None

    register_mixer("own", type("Own", (Mixer,), {"__call__": call, **members}))
    return Backbone(checked_model(builders.small_config("own", layers=1)), builders.VOCABULARY)


def stored(model):
    return json.loads(storage.to_json(behaviour.record(model)))


class Identity(nn.Module):
    def __call__(self, x):
        return x


def dropping(rate):
    return lambda mixer, y: nn.Dropout(rate, deterministic=not mixer.has_rng("dropout"))(y)


def changed(before, model):
    return set(behaviour.differences(before, stored(model))) & set(ASPECTS)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({"change": lambda mixer, y: Identity(name="site")(y)}, set()),
        ({"change": lambda mixer, y: (y + y) / 2}, {OUTPUTS, GRADIENTS}),
        # No random input reaches this clip, and trained weights may.
        ({"change": lambda mixer, y: jnp.clip(y, -30, 30)}, {OUTPUTS, GRADIENTS}),
        ({"change": lambda mixer, y: jax.lax.stop_gradient(y)}, {OUTPUTS, GRADIENTS}),
        ({"change": dropping(0.1)}, {GRADIENTS}),
        ({"init": nn.initializers.lecun_uniform()}, {WEIGHTS}),
        ({"query_only": True}, {OUTPUTS}),
    ],
)
def test_an_edit_shows_in_the_programs_that_it_changes_and_in_the_versions_name(edit, expected):
    original = model_with()
    before, after = stored(original), model_with(**edit)
    assert changed(before, after) == expected
    assert (original.config.source != after.config.source) == bool(expected)


def test_a_version_has_one_name_at_every_size_and_option():
    def name(**fields):
        return checked_model(builders.small_config("own", **fields)).source

    model_with(lambda mixer, y: mixer.gain * y, __annotations__={"gain": float}, gain=1.0)
    assert name() == name(width=24, heads=3) == name(mixers={"own": {"gain": 2.0}})


@pytest.mark.skipif(jax.__version__ != "0.10.2", reason="Another JAX traces to other programs.")
@pytest.mark.parametrize(("name", "source"), [("kda", "a8a1df6e95e2"), ("mamba3", "882048ff7f5c")])
def test_a_subclass_of_a_shipped_mixer_keeps_the_name_that_its_trials_have(name, source):
    """Other mixers share code with these two. Even a new order of its steps gives another name."""
    register_mixer("own", type("Own", (SHIPPED[name],), {}))
    assert checked_model(builders.small_config("own")).source == source


def test_an_edit_that_acts_at_one_length_shows():
    before = behaviour.record(model_with(), lengths=[16])
    after = model_with(lambda mixer, y: 2 * y if y.shape[1] == 16 else y)
    assert behaviour.differences(before, behaviour.record(after, lengths=[16])) == ["outputs at 16"]


@pytest.mark.parametrize(("value", "expected"), [(1.0, set()), (2.0, {WEIGHTS})])
def test_an_initialiser_that_calls_back_is_judged_by_its_values(value, expected):
    def calling_back(value):
        def init(key, shape, dtype):
            def fill():
                return np.full(shape, value, dtype)

            return jax.pure_callback(fill, jax.ShapeDtypeStruct(shape, dtype))

        return model_with(init=init)

    assert changed(stored(calling_back(1.0)), calling_back(value)) == expected


@pytest.mark.parametrize("kind", ["ConfigDict", "SimpleNamespace", "set"])
def test_a_constant_counts_wherever_it_is_kept_even_if_no_input_reaches_it(kind):
    def clipping(limit):
        holders = {
            "ConfigDict": ConfigDict({"x": limit}),
            "SimpleNamespace": SimpleNamespace(x=limit),
        }
        holder = holders.get(kind, {limit})
        return model_with(
            lambda mixer, y: jnp.minimum(y, min(holder) if kind == "set" else holder.x)
        )

    before = stored(clipping(500.0))
    assert not changed(before, clipping(500.0))
    assert OUTPUTS in changed(before, clipping(400.0))


def test_registering_a_name_again_leaves_a_built_model_as_it_was():
    model, tokens = model_with(), builders.random_tokens(1, 5)
    variables = jax.jit(model.init)(jax.random.key(0), tokens)
    before = jax.jit(model.apply)(variables, tokens)
    other = model_with(lambda mixer, y: -y)
    forget_compiled_mixers()
    traced_anew = jax.jit(lambda variables, x: model.apply(variables, x))
    np.testing.assert_array_equal(traced_anew(variables, tokens), before)
    assert not np.allclose(jax.jit(other.apply)(variables, tokens), before)


def test_a_mixers_own_dropout_acts_in_training():
    batch = builders.task("flipflop", length=8).examples("test", 0, 4)._replace(hidden=None)

    def loss(model, seed):
        params = jax.jit(model.init)(jax.random.key(0), batch.tokens)["params"]
        keys = jax.random.split(jax.random.key(seed), 4)
        sums = jax.jit(batch_sums, static_argnums=(0, 1))(model, TrainConfig(), params, batch, keys)
        return float(sums.cross_entropy)

    noisy = model_with(dropping(0.5))
    assert loss(noisy, 0) != loss(noisy, 1) and not model_with().differs_in_training
    assert not modes.idle_dropout(noisy.own_mixers["own"])


def counting(mixer, y):
    return y + mixer.variable("batch_stats", "mean", jnp.zeros, ()).value


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda mixer, y: y * (np.random.rand() < 0.99), "draws from NumPy"),
        (lambda mixer, y: 1j * y, "y is complex"),
        (counting, "keeps variables in batch_stats"),
        (lambda mixer, y: nn.BatchNorm(use_running_average=False)(y), "batch_stats"),
        (lambda mixer, y: nn.Dropout(0.1, deterministic=False)(y), "outside training.*has_rng"),
        (lambda mixer, y: nn.Dropout(0.1)(y), "when its dropout acts.*has_rng"),
    ],
)
def test_a_mixer_that_needs_more_than_its_parameters_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        model_with(change)
