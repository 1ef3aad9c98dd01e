"""Mixers that are written over the whole sequence, with no carry."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from atrpp_jax import InputError, Mixer, Pairs, Site, register_mixer
from atrpp_jax.interventions import cone
from atrpp_jax.interventions.certificate.measuring import measure_certificate
from atrpp_jax.interventions.certificate.reading import Certificate
from atrpp_jax.models import costs, modes
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.checks import checked_model
from atrpp_jax.models.contract import check_contracts
from atrpp_jax.models.state import hides_its_state
from atrpp_jax.running.resolve.resolution import resolve
from tests.builders import VOCABULARY, random_model, random_tokens, small_config


def mean_so_far(x):
    return x.cumsum(1) / jnp.arange(1, x.shape[1] + 1)[:, None]


class Whole(Mixer):
    d_model: int

    @nn.compact
    def __call__(self, x):
        return mean_so_far(Site(name="terms")(nn.Dense(self.d_model, name="terms_in")(x)))


class InChunks(Mixer):
    """The same function, as a chunked form would have it."""

    def setup(self):
        self.terms_in = nn.Dense(self.config.width)

    def __call__(self, x, mask=None):
        assert x.shape[1] % 4 == 0
        y = mean_so_far(self.terms_in(x))
        return y, y[:, -1]


class Carried(Mixer):
    @nn.compact
    def __call__(self, x, carry):
        total, count = carry or (0, 0)
        terms = Site(name="terms")(nn.Dense(x.shape[-1], name="terms_in")(x))
        sums, counts = total + terms.cumsum(1), count + jnp.ones(x.shape[:2], int).cumsum(1)
        return sums / counts[..., None], (sums[:, -1:], counts[:, -1:])


class Replaying(Mixer):
    @nn.compact
    def __call__(self, x, carry):
        past = x if carry is None else jnp.concatenate([carry.swapaxes(1, 2), x], 1)
        return mean_so_far(nn.Dense(x.shape[-1])(past))[:, -x.shape[1] :], past.swapaxes(1, 2)


class Caching(Mixer):
    @nn.compact
    def __call__(self, x, carry):
        new = jnp.stack([x, nn.Dense(x.shape[-1])(x)], 2)
        cache = new if carry is None else jnp.concatenate([carry, new], 1)
        return mean_so_far(cache.prod(2))[:, -x.shape[1] :], cache


def model_of(kind, **fields):
    register_mixer(name := kind.__name__.lower(), kind)
    return Backbone(checked_model(small_config(name, **fields)), VOCABULARY)


@pytest.mark.parametrize(("kind", "site"), [(Whole, "terms"), (InChunks, "block_input")])
def test_it_is_patched_as_the_same_function_with_a_carry_is(kind, site):
    carried, params = random_model(model_of(Carried).config)
    pairs = Pairs(random_tokens(4, 9), random_tokens(4, 9, 1), [8] * 4, [0] * 4)
    expected = cone.patch_layers(carried, params, pairs, site)
    found = cone.patch_layers(model_of(kind), params, pairs, site)
    assert np.ptp(expected.patched) > 0.1
    np.testing.assert_allclose(found.patched, expected.patched, atol=1e-4)


def test_a_carry_of_inputs_is_no_state_however_it_comes_about():
    for kind in (Whole, Replaying):
        model = model_of(kind)
        assert hides_its_state(model.mixers) and costs.state_size(model, 10) is None
    assert costs.state_size(model_of(Carried), 10) == 2 * 12
    assert costs.state_size(model_of(Caching), 10) == 2 * 10 * 2 * 12


@pytest.mark.slow
def test_its_certificate_has_no_store_and_says_why():
    register_mixer("replaying", Replaying)
    task = {"max_nodes": 8, "num_keys": 10, "hops": (1,), "queries": 1}
    (trial,) = resolve({"task": task, "model": {"name": "replaying", "layers": 1, "width": 8}})
    task, model, _ = trial.assembly
    params = random_model(model.config, model.vocabulary)[1]
    certificate = Certificate(measure_certificate(task, model, params, trial.signature))
    assert not certificate.answers["store"] and "has a carry of its state" in certificate.store.note


def test_it_may_say_the_size_of_its_state_in_our_way_or_in_zoologys():
    class Ours(Whole):
        def state_floats(self, length):
            return self.d_model + length

    class Theirs(Whole):
        def state_size(self, batch_size=1, sequence_length=2048):
            return self.d_model + sequence_length

    class Wrong(Whole):
        def state_floats(self, length):
            return 1.5

    assert costs.state_size(model_of(Ours), 10) == 2 * 22 == costs.state_size(model_of(Theirs), 10)
    with pytest.raises(InputError, match=r"state_floats gives 1\.5"):
        costs.state_size(model_of(Wrong), 10)


def test_fields_without_defaults_follow_the_model_or_are_asked_for():
    class Paper(Mixer):
        dim: int
        num_heads: int
        rank: int

        def __call__(self, x):
            return x

    with pytest.raises(InputError, match=r"set model\.mixers\.paper\.rank"):
        model_of(Paper)
    mixer = model_of(Paper, width=20, heads=5, mixers={"paper": {"rank": 3}}).mixers[0]
    assert (mixer.dim, mixer.num_heads, mixer.rank) == (20, 5, 3)


def test_an_argument_that_names_the_mode_is_set():
    class Dropping(Mixer):
        @nn.compact
        def __call__(self, x, deterministic=True, *, train):
            assert train != deterministic
            return nn.Dropout(0.5)(x, deterministic=deterministic)

    model = model_of(Dropping)
    assert model.differs_in_training and not modes.idle_dropout(model.mixers[0])


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        (lambda self, x: x + x.mean(1, keepdims=True), "not causal"),
        (lambda self, x: x[:, -1], "must return y, with the shape of x"),
        (lambda self, x: (x, jnp.square(x).mean()), "returns a number beside y"),
        (lambda self, x: x + self.param("p", nn.zeros, x.shape[1:]), "by the length of its input"),
    ],
)
def test_a_fault_gets_one_line(mix, message):
    class Faulty(Mixer):
        @nn.compact
        def __call__(self, x):
            return mix(self, x)

    with pytest.raises(InputError, match=message):
        check_contracts(model_of(Faulty), 8)


def test_an_error_of_its_own_is_raised_as_it_is():
    class Broken(Mixer):
        def __call__(self, x):
            return jax.nn.no_such_function(x)

    with pytest.raises(AttributeError, match="no_such_function"):
        model_of(Broken)
