import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from atrpp_jax import InputError, Mixer, Pairs, register_mixer
from atrpp_jax.interventions.cone import patch_layers
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.contract import check_contracts, find_breach
from atrpp_jax.models.decoding import decode
from atrpp_jax.models.overruns import reads_past_an_end
from tests.builders import VOCABULARY, random_model, random_tokens, small_config


def mixer_from(mix):
    class Own(Mixer):
        @nn.compact
        def __call__(self, x, carry):
            y, carry = mix(x, carry)
            return nn.Dense(x.shape[-1], kernel_init=nn.initializers.zeros)(y), carry

    return Own


def running_sum(x, carry):
    y = jnp.cumsum(x, 1) + (0 if carry is None else carry[:, None])
    return y, y[:, -1]


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        (lambda x, carry: (x + x.mean(1, keepdims=True), None), "not causal"),
        (lambda x, carry: (jnp.cumsum(x, 1), None), "carry contract: tokens 1 to 1"),
        (lambda x, carry: (x / x.shape[1], None), "carry contract"),
        (lambda x, carry: (x + x.mean(0), None), "mixes the rows"),
        (lambda x, carry: (x, x[0, 0]), "leading batch axis"),
        (lambda x, carry: (x[:, :1], None), "shape of x"),
    ],
)
def test_a_mixer_that_breaks_the_contract_is_refused(mix, message):
    register_mixer("own", mixer_from(mix))
    with pytest.raises(InputError, match=message):
        check_contracts(Backbone(small_config("own"), VOCABULARY), 12)


def reading(read):
    class Tabled(Mixer):
        @nn.compact
        def __call__(self, x):
            return x + read(self.param("table", nn.zeros, (10, 1)), jnp.arange(x.shape[1]))

    register_mixer("own", Tabled)
    return Backbone(small_config("own"), VOCABULARY)


@pytest.mark.parametrize(
    ("read", "is_wrong"),
    [
        (lambda table, at: jnp.take(table, at, 0), True),
        (lambda table, at: jax.lax.map(lambda one: table[one], at), True),
        (lambda table, at: jax.vmap(lambda one: table[one])(at), True),
        (lambda table, at: jnp.take(table, at, 0, mode="clip"), False),
        (lambda table, at: table[at] * (at < 10)[:, None], False),
    ],
    ids=["nan", "in a loop", "under vmap", "clipped", "masked"],
)
def test_a_read_past_the_end_counts_only_if_it_is_not_meant_and_reaches_an_output(read, is_wrong):
    assert reads_past_an_end(reading(read).mixers[0], 11) == is_wrong


def test_a_table_of_positions_must_cover_the_row():
    model = reading(lambda table, at: table[at])
    assert not reads_past_an_end(model.mixers[0], 10)
    with pytest.raises(InputError, match="reads past the end of an array on rows of 11 tokens"):
        check_contracts(model, 11)


def test_the_fast_path_itself_refuses_such_a_mixer():
    register_mixer("forgetful", mixer_from(lambda x, carry: (jnp.cumsum(x, 1), None)))
    pairs = Pairs(random_tokens(1, 9), random_tokens(1, 9, 1), [8], [0])
    with pytest.raises(InputError, match="carry contract"):
        patch_layers(*random_model(small_config("forgetful")), pairs)


def test_a_mixer_whose_carry_grows_passes_and_decodes():
    def keep_all(x, carry):
        past = x if carry is None else jnp.concatenate([carry, x], 1)
        return jnp.cumsum(past, 1)[:, -x.shape[1] :], past

    register_mixer("keeper", mixer_from(keep_all))
    check_contracts(Backbone(small_config("keeper"), VOCABULARY), 12)
    model, params = random_model(small_config("keeper"))
    tokens, generated = random_tokens(2, 8), np.tile(np.arange(8) % 2 == 1, (2, 1))
    logits = np.asarray(jax.jit(decode, static_argnums=0)(model, params, tokens, generated))
    fed = np.where(generated, np.roll(logits.argmax(-1), 1, 1), tokens)
    np.testing.assert_allclose(logits, jax.jit(model.apply)({"params": params}, fed), atol=1e-5)


def attention_masked_by(penalty):
    def attend(x, carry):
        past = x if carry is None else jnp.concatenate([carry, x], 1)
        at = jnp.arange(past.shape[1])
        is_future = at > at[-x.shape[1] :, None]
        scores = x @ past.swapaxes(1, 2) / x.shape[-1] ** 0.5
        return jax.nn.softmax(scores + jnp.where(is_future, penalty, 0)) @ past, past

    return attend


def convolution_by_fft(x, carry):
    past = x if carry is None else jnp.concatenate([carry, x], 1)
    size, taps = 2 * past.shape[1], 0.9 ** jnp.arange(past.shape[1])[:, None]
    spectrum = jnp.fft.rfft(past**2, size, 1) * jnp.fft.rfft(taps, size, 0)
    return jnp.fft.irfft(spectrum, size, 1)[:, : past.shape[1]][:, -x.shape[1] :], past


def test_a_finite_mask_is_refused_and_the_rounding_of_an_fft_is_not():
    for mix in (attention_masked_by(-1e9), convolution_by_fft):
        register_mixer("own", mixer_from(mix))
        check_contracts(Backbone(small_config("own"), VOCABULARY), 12)
    register_mixer("own", mixer_from(attention_masked_by(-20)))
    with pytest.raises(InputError, match="not causal"):
        check_contracts(Backbone(small_config("own"), VOCABULARY), 12)


@pytest.mark.parametrize(
    ("start", "is_refused"),
    [
        (lambda key: np.random.RandomState(0).randn(12, 12), True),
        (lambda key: jax.random.normal(jax.random.key(0), (12, 12)), True),
        (lambda key: jnp.log(jnp.arange(1.0, 145)).reshape(12, 12), False),
    ],
)
def test_random_weights_must_follow_the_seed(start, is_refused):
    class Own(Mixer):
        @nn.compact
        def __call__(self, x, carry):
            return x @ self.param("kernel", start), None

    register_mixer("own", Own)
    problem = find_breach(Backbone(small_config("own"), VOCABULARY).mixers[0], 8) or ""
    assert ("same random values in every seed" in problem) == is_refused == bool(problem)
