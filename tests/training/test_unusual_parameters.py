"""Complex arrays, and parameters that are held in classes."""

import collections

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from etils import epath
from flax import core, struct

import atrpp_jax
from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.parameters import narrowed
from atrpp_jax.training.checkpoints import Checkpoints
from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.optimizer import make_optimizer
from atrpp_jax.training.step import Totals, TrainState
from tests import builders


class Rotating(atrpp_jax.Mixer):
    dtype: str = "complex64"

    @nn.compact
    def __call__(self, x, carry):
        terms = nn.Dense(x.shape[-1], use_bias=False, param_dtype=self.dtype)(x)
        total = jnp.cumsum(atrpp_jax.Site(name="terms")(terms), 1)
        total += 0 if carry is None else carry[:, None]
        return total.real + total.imag, total[:, -1]


def rotating(dtype="complex64"):
    atrpp_jax.register_mixer("rotating", Rotating)
    config = builders.small_config("rotating", layers=1, mixers={"rotating": {"dtype": dtype}})
    return Backbone(config, builders.VOCABULARY)


def descend(optimizer_name, loss, params):
    config = TrainConfig(optimizer=optimizer_name, warmup_steps=0, weight_decay=0.0)
    optimizer = make_optimizer(config, rotating())

    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=20)[0][0]


TARGET = np.random.RandomState(0).randn(12, 24).astype(np.float32).view(np.complex64)


def distance(z):
    return jnp.sum(jnp.abs(z - TARGET) ** 2)


def test_adam_steps_a_complex_parameter_as_its_two_real_halves():
    zeros = np.zeros(TARGET.shape, np.float32)
    whole = descend("adamw", lambda p: distance(p["z"]), {"z": zeros.astype(np.complex64)})
    halves = descend("adamw", lambda p: distance(p["x"] + 1j * p["y"]), {"x": zeros, "y": zeros})
    np.testing.assert_allclose(whole["z"], halves["x"] + 1j * halves["y"], atol=1e-5)


def test_muon_takes_a_complex_kernel_downhill_and_leaves_a_real_one_real():
    def loss(params):
        return sum(map(distance, jax.tree.leaves(params)))

    kernels = {name: {"kernel": np.zeros(TARGET.shape, name)} for name in ("complex64", "float32")}
    after = descend("muon", loss, {"blocks_0": kernels})["blocks_0"]
    z = after["complex64"]["kernel"]
    assert (z.real * TARGET.real).sum() > 0 < (z.imag * TARGET.imag).sum()
    assert after["float32"]["kernel"].dtype == np.float32
    assert narrowed(after)["complex64"]["kernel"].dtype == np.complex64


def test_a_complex_number_counts_as_two():
    real, whole = rotating("float32"), rotating()
    assert costs.parameter_count(whole) - costs.parameter_count(real) == 12 * 12
    assert (costs.state_size(real, 8), costs.state_size(whole, 8)) == (12, 24)
    square = np.ones((4, 4), np.complex64)
    assert costs.count_flops(jax.make_jaxpr(jnp.dot)(square, square).jaxpr) == 8 * 4**3


def test_a_complex_site_is_read_and_averaged_whole():
    model, tokens = rotating(), builders.random_tokens(1, 6)
    variables = jax.jit(model.init)(jax.random.key(0), tokens)
    inspector = atrpp_jax.Inspector(model, variables)
    read = inspector.activations(tokens, ["mixer_input", "terms"])
    kernel = variables["params"]["blocks_0"]["mixer"]["Dense_0"]["kernel"]
    np.testing.assert_allclose(read["terms"], read["mixer_input"].values @ kernel, atol=1e-5)

    twice = np.repeat(tokens, 2, 0)  # So the mean is the row's own activation.
    pairs = atrpp_jax.Pairs(twice, builders.random_tokens(2, 6, 1), [5, 5], [0, 0])
    ablated = inspector.ablate(pairs, [atrpp_jax.At("terms")])
    np.testing.assert_allclose(ablated.patched[:, 0], ablated.clean, atol=1e-5)


@struct.dataclass
class Affine:
    gain: jax.Array
    offset: jax.Array | None


Pair = collections.namedtuple("Pair", ["first", "second"])


@pytest.mark.parametrize(
    "hold",
    [
        Affine,
        Pair,
        lambda a, b: (a, [b]),
        lambda a, b: core.freeze({"a": Affine(a, None), "b": 1j * b}),
    ],
)
def test_a_checkpoint_gives_back_parameters_in_the_classes_that_held_them(tmp_path, hold):
    params = {"held": hold(np.arange(3, dtype=np.float32), np.ones(2, np.float32))}
    totals, yes = Totals(*np.zeros(4, np.float32)), np.ones((), bool)
    state = TrainState(np.int32(2), params, (params,), np.int32(0), totals, yes, yes)
    Checkpoints(epath.Path(tmp_path)).save(state, metrics_checksum=0)
    restored = Checkpoints(epath.Path(tmp_path)).restore(state).state
    chex.assert_trees_all_equal(restored, state)
