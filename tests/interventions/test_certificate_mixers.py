"""The certificate of mixers that are no circuit's."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import atrpp_jax
from atrpp_jax.interventions.certificate import cases
from atrpp_jax.interventions.certificate.reader import Reader
from atrpp_jax.interventions.certificate.store import cache_arrays
from atrpp_jax.interventions.patcher import Patcher, tapped
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.mixer import NamedMixer
from tests import builders
from tests.interventions.test_certificate import ONE_TOKEN, TWO_HOPS, built, certify
from tests.models.suite import GROWING, PLAIN


class PlainTable(atrpp_jax.Mixer):
    """`streaming_table`'s function, with no site. With `hidden`, its convolution is no module."""

    hidden: bool = False

    @nn.compact
    def __call__(self, x, carry):
        width, rows, taps = x.shape[-1], self.config.state_size, self.config.conv_width
        projected = nn.Dense(width + 2 * rows, use_bias=False, name="input")(x)
        blank = jnp.zeros((len(x), taps - 1, width + 2 * rows)), jnp.zeros((len(x), rows, width))
        tail, state = carry or blank
        history = jnp.concatenate([tail, projected], 1)
        if self.hidden:
            kernel = self.param(
                "convolution", lambda _: {"kernel": jnp.ones((taps, 1, tail.shape[2]))}
            )
            mixed = sum(history[:, t : t + x.shape[1]] * kernel["kernel"][t] for t in range(taps))
        else:
            options = {"feature_group_count": tail.shape[2], "use_bias": False, "padding": "VALID"}
            mixed = nn.Conv(tail.shape[2], taps, name="convolution", **options)(history)
        values, keys, queries = jnp.split(mixed, [width, width + rows], -1)
        steps = nn.softplus(nn.Dense(1, use_bias=False, name="step")(x) - 100)
        states = state[:, None] + jnp.cumsum(keys[..., None] * (values * steps)[:, :, None], 1)
        y = jnp.einsum("btr,btrw->btw", queries, states)
        y *= nn.silu(nn.Dense(width, use_bias=False, name="gate")(x))
        y = nn.Dense(width, use_bias=False, name="output")(y)
        return y, (history[:, x.shape[1] :], states[:, -1])


@pytest.mark.slow
@pytest.mark.parametrize(("hidden", "binding"), [(False, "in_mixer"), (True, "unseen")])
def test_a_users_mixer_needs_no_site_and_is_never_said_not_to_bind(hidden, binding):
    task, model, params = builders.assembled(
        TWO_HOPS | {"query_form": "token"}, name="streaming_table"
    )
    params = jax.tree.map(np.copy, params)
    rows = model.config.state_size
    for layer in range(model.config.layers):
        mixer = params[f"blocks_{layer}"]["mixer"]
        mixer["input"]["kernel"][:, -rows:] = mixer["input"]["kernel"][:, -2 * rows : -rows]
        mixer["convolution"] = {"kernel": mixer["convolution"]["taps"][:, None]}
    kind = type("Mine", (PlainTable,), {"__annotations__": {"hidden": bool}, "hidden": hidden})
    kind = nn.remat(kind)  # That hides nothing.
    config = dataclasses.replace(model.config, name="mine")
    mine = Backbone(config, model.vocabulary, (NamedMixer("mine", kind),), parent=None)
    assert certify(task, mine, params).answers == built("streaming_table", 2) | {"binding": binding}


@pytest.mark.slow
def test_a_record_that_is_gathered_one_token_after_its_end_counts_as_bound():
    task, model, params = builders.assembled(TWO_HOPS | ONE_TOKEN, name="streaming_table")
    params, rows = jax.tree.map(np.copy, params), model.config.state_size
    table = dict(zip(task.token_names(), params["embedding"]["table"], strict=True))
    follows_a_record = np.minimum(table["ID:0"], table["ID:1"]) + table["EOS"] - 2 * table["PAD"]
    for layer in range(model.config.layers):
        mixer = params[f"blocks_{layer}"]["mixer"]
        taps = np.pad(mixer["convolution"]["taps"], [(0, 1), (0, 0)])
        taps[:, -rows:] = np.roll(taps[:, -rows:], 1, 0)  # The query reads as it did.
        mixer["convolution"]["taps"] = taps
        mixer["step"]["kernel"] = mixer["step"]["kernel"].max() * follows_a_record[:, None]
    late = model.clone(config=dataclasses.replace(model.config, conv_width=4))
    certificate = certify(task, late, params)
    assert certificate.answers == built("streaming_table", 2)
    assert "only at a token after that record" in certificate.doubts


def cache_after_40_tokens(model, params):
    reader = Reader(model, Patcher(tapped(model), {"params": params}), 40)
    return cache_arrays(reader, builders.random_tokens(4, 43))


class Reserved(atrpp_jax.Mixer):
    """Keeps every token, in a buffer that has its full size from the start."""

    @nn.compact
    def __call__(self, x, carry):
        batch, time, width = x.shape
        slots, seen, total = carry or (
            jnp.zeros((batch, 128, width)),
            jnp.zeros(batch, int),
            0 * x[:, 0],
        )
        slots = jax.lax.dynamic_update_slice(slots, x, (0, seen[0], 0))
        return x, (slots, seen + time, total + x.sum(1))


@pytest.mark.parametrize(
    ("name", "fields", "indexed_by_token"),
    [
        ("transformer", {}, [True, True, False]),
        ("mamba2", {}, [False, False]),
        ("window", {"radius": 4}, [False, False, False]),
        ("window", {"radius": 50}, [True, True, False]),
        ("transformer", {"positions": "learned"}, [True, True, False]),
        ("reserved", {}, [True, False, False]),
    ],
)
def test_a_cache_is_what_has_an_entry_for_each_token(name, fields, indexed_by_token):
    atrpp_jax.register_mixer("reserved", Reserved)
    model, params = builders.random_model(builders.small_config(name, layers=1, **fields))
    found = cache_after_40_tokens(model, params)
    assert found == [False, False, *indexed_by_token]  # The embedding's come first.


@pytest.mark.slow
def test_scores_equal_a_plain_loop_whatever_the_memory():
    recall = {"name": "recall", "pairs": 3, "num_keys": 5, "num_values": 5}
    task, model, _ = builders.assembled(
        recall, name="mamba2+transformer", layers=2, width=12, heads=2
    )
    model, params = builders.random_model(model.config, model.vocabulary)
    params = {**params, "readout": jax.tree.map(lambda kernel: 30 * kernel, params["readout"])}
    certificate = certify(task, model, params, pairs=128, memory_gb=0.002)
    batch = cases.draw(task, "referent_document", 0, 0, 128)

    @jax.jit
    def run(tokens, carry=None, source=None, mask=None):
        seen = []

        def interceptor(call, args, kwargs, context):
            output = call(*args, **kwargs)
            if context.module.path != ("blocks_1", "block_input"):
                return output
            seen.append(output)
            return output if source is None else jnp.where(mask, source, output)

        with nn.intercept_methods(interceptor):
            logits, carry = model.apply({"params": params}, tokens, carry, method="stream")
        scores = jax.nn.log_softmax(logits[:, -1])[np.arange(128), batch.clean.targets[:, 0]]
        return scores, carry, seen[0]

    clean, corrupted = batch.clean.tokens, batch.corrupted.tokens
    top, _, source = jax.device_get(run(clean))
    bottom = np.asarray(run(corrupted)[0])

    def restoration(scores):
        kept = top - bottom >= 0.5
        return float(((np.asarray(scores) - bottom)[kept] / (top - bottom)[kept]).mean())

    anchors = np.roll(clean != corrupted, 1, 1)[..., None]  # A value follows its key.

    (score,) = certificate.select("binding", hypothesis="residual", block=1, tokens="anchors")
    assert score["count"] > 20 and abs(score["score"]) > 0.01
    assert score["score"] == pytest.approx(
        restoration(run(corrupted, None, source, anchors)[0]), abs=1e-3
    )

    (first, state, cache), (_, old_state, old_cache) = (
        run(clean[:, :6])[1],
        run(corrupted[:, :6])[1],
    )
    from_cache = restoration(run(clean[:, 6:], (first, old_state, cache))[0])
    from_state = restoration(run(clean[:, 6:], (first, state, old_cache))[0])
    (score,) = certificate.select("store", hypothesis="cache", edit="referent_document")
    assert score["score"] == pytest.approx((from_cache + 1 - from_state) / 2, abs=1e-3)
    assert {s["hypothesis"] for s in certificate.select("program")} == {"key0", "place0", "answer"}


@pytest.mark.parametrize("name", [name for name in PLAIN if name not in ("window", "convolution")])
def test_only_softmax_attention_has_a_cache(name):
    model, params = builders.random_model(dataclasses.replace(PLAIN[name], layers=1))
    found = cache_after_40_tokens(model, params)
    assert any(found) == (name in GROWING)
