"""Modules of NNX and Equinox, held against plain calls of their own library."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from atrpp_jax import InputError, Mixer, Site, from_equinox, from_nnx, register_mixer
from atrpp_jax.interventions.sites import site_names
from atrpp_jax.models import costs, modes, parameters
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.checks import checked_model
from atrpp_jax.models.contract import check_contracts
from atrpp_jax.models.layers import training_streams
from tests.builders import VOCABULARY, small_config

WIDTH = 12
X = np.random.RandomState(0).randn(2, 8, WIDTH).astype(np.float32)


class NnxSum(nnx.Module):
    def __init__(self, width, scale=1.0, *, rngs):
        self.project = nnx.Linear(width, 2 * width, rngs=rngs)
        self.stack = nnx.Sequential(
            nnx.Dropout(0.5, rngs=rngs), nnx.Linear(width, width, rngs=rngs)
        )
        self.ramp = nnx.Variable(scale * jnp.linspace(0, 1, width))

    def __call__(self, x):
        gates, values = jnp.split(self.project(x), 2, -1)
        self.sow(nnx.Intermediate, "gate_loss", jnp.square(gates).mean())
        return self.stack((jnp.tanh(gates) * values).cumsum(1) * self.ramp)


class EquinoxSum(eqx.Module):
    project: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    order: jax.Array
    scale: float

    def __init__(self, width, scale=1.0, *, key):
        self.project = eqx.nn.Linear(width, 2 * width, key=key)
        self.dropout, self.order, self.scale = eqx.nn.Dropout(0.5), jnp.arange(width)[::-1], scale

    def __call__(self, x, *, key=None):
        gates, values = jnp.split(jax.vmap(self.project)(x), 2, -1)
        y = (jnp.tanh(gates) * values).cumsum(0)[:, self.order]
        return self.scale * self.dropout(y, key=key)


class NnxTally(nnx.Module):
    def __init__(self, width, rngs):
        self.project = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x, carry):
        total = Site(name="terms")(self.project(x)).cumsum(1) + (0 if carry is None else carry)
        return total, total[:, -1:]


class EquinoxTally(eqx.Module):
    kernel: jax.Array

    def __init__(self, width, key):
        self.kernel = jax.random.normal(key, (width, width))

    def __call__(self, x, carry):
        total = Site(name="terms")(x @ self.kernel).cumsum(0) + (0 if carry is None else carry)
        return total, total[-1]


class Bridged(Mixer):
    @nn.compact
    def __call__(self, x, carry):
        return nnx.bridge.to_linen(NnxTally, x.shape[-1])(x, carry)


def model_of(kind, **options):
    register_mixer("own", kind)
    return Backbone(checked_model(small_config("own", mixers={"own": options})), VOCABULARY)


def first_weights(mixer, seed=0):
    return jax.jit(lambda key: mixer.init(key, X, None)["params"])(jax.random.key(seed))


def plain_nnx(weights, x):
    module = NnxSum(WIDTH, 3.0, rngs=nnx.Rngs(7))
    for layer, own in (
        (module.project, weights["nnx"]["project"]),
        (module.stack.layers[1], weights["nnx"]["stack"]["layers"]["1"]),
    ):
        layer.kernel, layer.bias = nnx.Param(own["kernel"]), nnx.Param(own["bias"])
    module.eval()
    return module(x)


def plain_equinox(weights, x):
    own = weights["equinox"]["project"]
    module = EquinoxSum(WIDTH, 3.0, key=jax.random.key(7))
    module = eqx.tree_at(
        lambda m: (m.project.weight, m.project.bias), module, (own["kernel"].T, own["bias"])
    )
    return jax.vmap(eqx.nn.inference_mode(module))(x)


@pytest.mark.parametrize(
    ("kind", "plain"), [(from_nnx(NnxSum), plain_nnx), (from_equinox(EquinoxSum), plain_equinox)]
)
def test_it_computes_what_its_library_does_and_drops_out_in_training_alone(kind, plain):
    model = model_of(kind, scale=3.0)
    check_contracts(model, 8)
    mixer = model.mixers[0]
    weights = first_weights(mixer)

    def ours(weights, x, **mode):
        return mixer.apply({"params": weights}, x, None, **mode)[0]

    def with_gradients(function):
        return jax.jit(jax.value_and_grad(lambda *a: jnp.sin(function(*a)).sum(), (0, 1)))(
            weights, X
        )

    found, expected = with_gradients(ours), with_gradients(plain)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)

    train = jax.jit(lambda key: ours(weights, X, rngs=training_streams(key)))
    assert model.differs_in_training
    assert not np.allclose(train(jax.random.key(0)), train(jax.random.key(1)))
    uses_muon = parameters.muon_mask(model.mixers, costs.parameter_shapes(model))
    assert uses_muon["blocks_0"]["mixer"][mixer.library]["project"] == {
        "kernel": True,
        "bias": False,
    }


def test_a_loss_that_an_nnx_module_sows_is_passed_on():
    assert model_of(from_nnx(NnxSum)).sown_losses == [("losses", "gate_loss")]


@pytest.mark.parametrize("kind", [from_nnx(NnxTally), from_equinox(EquinoxTally), Bridged])
def test_one_with_a_carry_has_a_state_and_sites(kind):
    model = model_of(kind)
    check_contracts(model, 8)
    assert costs.state_size(model, 8) == 2 * WIDTH
    assert not modes.idle_dropout(model.mixers[0])  # It watches each call, also of the bridge.
    assert any(name.endswith("terms") for name in site_names(model))


class RandomFeatures(nnx.Module):
    def __init__(self, width, rngs):
        self.features = nnx.Variable(jax.random.normal(rngs(), (width, width)))

    def __call__(self, x):
        return x @ self.features[...]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (RandomFeatures, "draws random numbers outside its parameters"),
        (lambda width, rngs: nnx.BatchNorm(width, rngs=rngs), "keeps (mean|var) from one call"),
        (lambda width, heads, rngs: None, "its argument heads needs a default"),
        (nnx.Dropout(0.1), "give the module's class"),
    ],
)
def test_what_cannot_be_stored_or_built_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        check_contracts(model_of(from_nnx(make)), 8)
