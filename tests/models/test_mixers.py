import dataclasses
from functools import cache, partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from atrpp_jax.models import costs
from atrpp_jax.models.checks import checked_model
from atrpp_jax.models.decoding import decode
from atrpp_jax.models.layers import MAPS, TRAINING
from atrpp_jax.models.mixer import mixer_options
from atrpp_jax.models.mixers import attention
from atrpp_jax.models.mixers.based import taylor_features
from atrpp_jax.models.mixers.mamba import parallel_scan, selective_scan
from atrpp_jax.models.registry import SHIPPED
from tests.builders import VOCABULARY, random_model, random_tokens, small_config
from tests.models import suite
from tests.models.suite import GROWING, OPTIONS, every


def smallest(name, config):
    """A second block of the same mixer would run the same code, and so would each mixer's MLP."""
    layers = config.layers if "+" in config.name else 1
    has_mlp = name == "transformer" or name in OPTIONS
    return dataclasses.replace(config, layers=layers, mlp_ratio=config.mlp_ratio * has_mlp)


# "reflecting" is `deltanet` with stronger writes, so it stands for both.
ALL = {name: smallest(name, config) for name, config in suite.ALL.items()}
ALL["deltanet"] = ALL.pop("reflecting")
STREAMING = {name: config for name, config in ALL.items() if not GROWING & set(config.pattern)}
# Tracing is most of the cost. So a model's tests share programs, and are all quick or all slow.
QUICK = (*suite.QUICK, *OPTIONS)

TIME = 19  # Three chunks, the last of them partial.
PIECE = 15  # Two more.
TOKENS = random_tokens(3, TIME)
close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


@cache
def forward(config):
    """Its logits are NumPy's, since each operation on an array of JAX's is compiled."""
    model, params = random_model(config)
    stream = jax.jit(partial(model.apply, method="stream"))
    variables = jax.device_put({"params": params})

    def run(*inputs):
        logits, carry = stream(variables, *inputs)
        return np.asarray(logits), carry

    return run


@cache
def decoded(config):
    """Token by token, to the end of a second piece: the tokens that it was fed, and its logits."""
    model, params = random_model(config)
    tokens = random_tokens(3, TIME + PIECE, seed=2)
    generated = np.tile(np.arange(TIME + PIECE) % 3 == 2, (3, 1))
    logits = np.asarray(jax.jit(decode, static_argnums=0)(model, params, tokens, generated))
    fed = np.where(generated, np.roll(logits.argmax(-1), 1, 1), tokens).astype(np.int32)
    assert (fed != tokens).any()
    return fed, logits


@every(ALL, quick=QUICK)
def test_later_tokens_and_other_rows_change_nothing(config):
    whole, other = forward(config)(TOKENS)[0], random_tokens(3, TIME, seed=1)
    for cut in range(1, TIME):
        changed = forward(config)(np.concatenate([TOKENS[:, :cut], other[:, cut:]], 1))[0]
        np.testing.assert_array_equal(changed[:, :cut], whole[:, :cut])
    close(forward(config)(TOKENS[::-1])[0], whole[::-1])


@every(ALL, quick=QUICK)
def test_decoding_step_by_step_equals_the_whole_sequence(config):
    tokens, logits = decoded(config)
    close(logits[:, :TIME], forward(config)(tokens[:, :TIME])[0])


@every(ALL, quick=QUICK)
def test_a_second_piece_at_chosen_positions_goes_on_as_decoding_does(config):
    tokens, logits = decoded(config)
    _, carry = forward(config)(tokens[:, :TIME])
    positions = np.random.RandomState(0).randint(PIECE, size=(3, PIECE - 1))
    positions[0, :2] = PIECE - 1, 0
    second, _ = forward(config)(tokens[:, TIME:], carry, positions)
    close(second, logits[np.c_[:3], TIME + positions])


@every(STREAMING, quick=QUICK)
def test_a_streaming_model_keeps_a_fixed_state_and_stays_finite(config):
    """Over 8,200 tokens, in pieces of the shape that the test above has compiled."""
    _, carry = forward(config)(TOKENS)
    shapes, positions = jax.tree.map(np.shape, carry), np.tile(np.arange(1, PIECE), (3, 1))
    assert any(array.size for array in jax.tree.leaves(carry[1:]))
    for piece in np.split(random_tokens(3, 546 * PIECE), 546, axis=1):
        logits, carry = forward(config)(piece, carry, positions)
        assert np.isfinite(logits).all()
    assert jax.tree.map(np.shape, carry) == shapes


CHUNKED = {name: ALL[name] for name in SHIPPED if "chunk_size" in mixer_options(SHIPPED[name])}
CHUNKED["gated"] = ALL["gated"]
del CHUNKED["mamba"]  # It has a test of its own.


@every(CHUNKED, quick=suite.QUICK)
def test_the_chunked_form_equals_the_scan_with_its_gradients(config):
    weights = random_model(config)[1]["blocks_0"]["mixer"]
    x, direction = np.random.RandomState(0).randn(2, 2, 1001, config.width).astype(np.float32)

    def run(chunk_size):
        mixer = SHIPPED[config.name](dataclasses.replace(config, chunk_size=chunk_size))

        def loss(weights, x):
            y, carry = mixer.apply({"params": weights}, x, None)
            return jnp.vdot(y, direction), (y, carry)

        results = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(weights, x)
        return map(np.asarray, jax.tree.leaves(results))

    for chunked, scanned in zip(run(19), run(1), strict=True):
        np.testing.assert_allclose(
            chunked, scanned, atol=1e-4 * abs(scanned).max(), equal_nan=False
        )


def test_the_selective_scans_and_their_gradients_equal_a_plain_loop():
    random = np.random.RandomState(0)
    shapes = [(2, 7, 3), (2, 7, 3), (2, 7, 5), (2, 7, 5), (3, 5), (2, 3, 5)]
    inputs = [random.rand(*shape).astype(np.float32) for shape in shapes]

    def loop(query, key, value, step, rate, state):
        outputs = []
        for t in range(7):
            written = jnp.einsum("bn,bc->bnc", key[:, t], step[:, t] * value[:, t])
            state = jnp.exp(-jnp.einsum("bc,nc->bnc", step[:, t], rate)) * state + written
            outputs.append(jnp.einsum("bn,bnc->bc", query[:, t], state))
        return jnp.stack(outputs, 1), state

    def both(scan):
        loss = jax.value_and_grad(lambda x: sum(jnp.sin(y).sum() for y in scan(*x)))
        return jax.jit(loss)(inputs)

    expected = both(loop)
    for scan in (selective_scan, partial(parallel_scan, chunk_size=3)):
        chex.assert_trees_all_close(both(scan), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["window", "alibi"])
def test_windowed_attention_in_blocks_equals_the_dense_form(name):
    model, params = random_model(ALL[name])
    tokens, apply = random_tokens(2, 111), jax.jit(model.apply, static_argnames="mutable")
    dense, sown = jax.device_get(apply({"params": params}, tokens, mutable=MAPS))
    close(apply({"params": params}, tokens), dense)
    _, carry = forward(ALL[name])(tokens[:, :2])
    close(forward(ALL[name])(tokens[:, 2:], carry)[0], dense[:, 2:])
    distance = np.arange(111)[:, None] - np.arange(111)
    for weights in jax.tree.leaves(sown):
        close(weights.sum(-1), 1)
        assert not weights[..., (distance < 0) | (distance > ALL[name].radius)].any()


@pytest.mark.parametrize("name", ["transformer", "sinusoidal"])
def test_a_fused_kernel_changes_nothing(name, monkeypatch):
    """XLA's stands in for cuDNN's. It must not be used where attention has a bias."""
    model, params = random_model(ALL[name])
    expected, asked = forward(ALL[name])(TOKENS)[0], []
    monkeypatch.setattr(attention, "fused_kernel", lambda *_: asked.append(1) or "xla")
    close(jax.jit(lambda tokens: model.apply({"params": params}, tokens))(TOKENS), expected)
    assert bool(asked) == (name == "transformer")


@pytest.mark.parametrize("time", [7, 8])
def test_the_fused_kernel_gets_an_even_length_which_cudnn_needs(time, monkeypatch):
    stock, lengths = jax.nn.dot_product_attention, []

    def kernel(queries, keys, values, **options):
        lengths.extend(x.shape[1] for x in (queries, keys, values))
        return stock(queries, keys, values, **options)

    def fused(inputs):
        return jnp.sin(attention._attend_fused(*inputs, "xla")).sum()

    def unpadded(inputs):
        return jnp.sin(stock(*inputs.swapaxes(2, 3), is_causal=True)).sum()

    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    inputs = np.random.RandomState(0).randn(3, 2, 2, time, 8).astype(np.float32)
    close(jax.jit(jax.grad(fused))(inputs), jax.jit(jax.grad(unpadded))(inputs))
    assert lengths == [8] * 3


def test_attention_equals_the_one_in_jax():
    config = ALL["no positions"]
    mixer = SHIPPED["transformer"](config)
    weights = random_model(config)[1]["blocks_0"]["mixer"]
    x = np.random.RandomState(0).randn(2, 9, 12).astype(np.float32)
    parts = [
        (x @ weights[name]["kernel"]).reshape(2, 9, 2, 6) for name in ("query", "key", "value")
    ]
    expected = np.asarray(jax.jit(partial(jax.nn.dot_product_attention, is_causal=True))(*parts))
    close(
        jax.jit(mixer.apply)({"params": weights}, x, None)[0],
        expected.reshape(2, 9, 12) @ weights["output"]["kernel"],
    )


@every({name: suite.PLAIN[name] for name in ("window", "convolution")})
def test_a_local_model_sees_exactly_its_radius_in_each_layer(config):
    changed = TOKENS.copy()
    changed[:, 2] = (changed[:, 2] + 1) % 10
    moved = (forward(config)(changed)[0] != forward(config)(TOKENS)[0]).any((0, 2))
    assert list(np.flatnonzero(moved)) == list(range(2, 2 + 2 * 3 + 1))


def test_the_global_read_acts_only_from_the_query_marker_on():
    tokens = np.where(np.arange(TIME) == 12, VOCABULARY.query_marker, TOKENS % 10).astype(np.int32)
    changed = np.where(np.arange(TIME) == 2, (tokens + 1) % 10, tokens)
    run = forward(ALL["query_attention"])
    moved = (run(changed)[0] != run(tokens)[0]).any((0, 2))
    assert list(np.flatnonzero(moved)) == [2, *range(12, TIME)]


def site_of(config, name, x):
    """What the first mixer has at that site, and its weights."""
    model, params = random_model(config)
    weights = params["blocks_0"]["mixer"]
    apply = jax.jit(partial(model.mixers[0].apply, capture_intermediates=True))
    found = apply({"params": weights}, x, None)[1]["intermediates"][name]["__call__"][0]
    return np.asarray(found), weights


def test_canon_b_in_gla_adds_a_convolution_after_a_silu():
    x = np.random.RandomState(0).randn(1, 9, 12).astype(np.float32)
    values, weights = site_of(small_config("gla", layers=1, canon="B", heads=1), "values", x)
    plain = x[0] @ weights["input"]["kernel"]
    plain /= 1 + np.exp(-plain)
    taps = weights["canon"]["taps"][::-1]
    mixed = [sum(taps[ago] * plain[t - ago] for ago in range(min(4, t + 1))) for t in range(9)]
    close(values[0, 0], (plain + mixed)[:, -12:])


def test_mamba3s_heavy_tail_is_its_authors_function():
    x = np.random.RandomState(0).randn(1, 9, 12).astype(np.float32)
    config = small_config("mamba3", layers=1, heads=1, mixers={"mamba3": {"heavy_tail": True}})
    rates, weights = site_of(config, "rates", x)
    a = x[0] @ weights["rate"]["kernel"]
    assert a.min() < 0 < a.max()
    close(rates[0, 0], np.maximum(a, 0) + 1 / (1 - np.minimum(a, 0)))


def test_taylor_features_give_the_second_order_expansion():
    query, key = np.random.RandomState(0).randn(2, 20, 6).astype(np.float32)
    s = (query * key).sum(-1) / 6**0.5
    features = np.asarray(jax.jit(taylor_features)(np.stack([query, key])))
    close(features.prod(0).sum(-1), 1 + s + s**2 / 2)


@pytest.mark.parametrize(
    "fields",
    [
        {"dropout": {"embedding": 0.3}},
        {"dropout": {"attention": 0.3}},
        {"dropout": {"mlp": 0.3}},
        {"positions": "sinusoidal", "shifted_positions": 50},
    ],
    ids=str,
)
def test_noise_acts_in_training_alone(fields):
    model, params = random_model(small_config("transformer", layers=1, **fields))
    plain = small_config("transformer", layers=1, positions=model.config.positions)
    apply = partial(jax.jit(model.apply), {"params": params}, TOKENS)
    close(apply(), forward(plain)(TOKENS)[0])
    assert model.config.differs_in_training
    assert abs(np.subtract(apply(rngs={TRAINING: jax.random.key(0)}), apply())).max() > 0.01


def test_forgetting_attention_drops_weights_in_training_and_costs_the_same_in_chunks():
    config = small_config("forgetting_attention", layers=1, dropout={"attention": 0.3})
    model, params = random_model(checked_model(config))
    apply = partial(jax.jit(model.apply), {"params": params}, TOKENS)
    assert abs(np.subtract(apply(rngs={TRAINING: jax.random.key(0)}), apply())).max() > 0.01
    whole = model.clone(config=dataclasses.replace(config, chunk_size=64))
    in_chunks = costs.flops_per_token(model, 64)
    assert in_chunks == pytest.approx(costs.flops_per_token(whole, 64), rel=0.02)


def test_hard_attention_takes_the_argmax_and_log_length_scaling_sharpens():
    def first_map(**fields):
        model, params = random_model(small_config("transformer", layers=1, **fields))
        sown = jax.jit(partial(model.apply, mutable=MAPS))({"params": params}, TOKENS)[1]
        return np.asarray(jax.tree.leaves(sown)[0], float)

    soft = first_map()
    close(first_map(hard_attention="evaluation"), soft == soft.max(-1, keepdims=True))
    powered = np.tril(soft ** np.log(np.arange(1, TIME + 1))[:, None])
    close(first_map(log_length_scaling=True), powered / powered.sum(-1, keepdims=True))
