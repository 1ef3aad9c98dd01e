"""The options of the backbone, and names that a user's mixer may have had first."""

import dataclasses

import chex
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import atrpp_jax
from atrpp_jax import InputError, default_config, storage
from atrpp_jax.circuits.registry import references_for
from atrpp_jax.models import costs, registry
from atrpp_jax.models.block import Block
from atrpp_jax.running.resolve.cautions import cautions
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.runner import run_trials
from atrpp_jax.tasks.registry import parse_task
from experiments.configs import load_ladder
from tests.builders import assembled, random_model, random_tokens, small_config


def trials(overrides):
    return resolve(with_overrides(default_config(), overrides))


def test_a_looped_model_is_a_deep_one_with_equal_weights_and_their_summed_gradients():
    looped, params = random_model(small_config("lstm", layers=5, looped_blocks=2))
    deep = looped.clone(config=dataclasses.replace(looped.config, looped_blocks=0))
    assert [name for name in params if "blocks" in name] == ["blocks_0", "blocks_1"]

    def loss(model, weights):
        return (model.apply({"params": weights}, random_tokens(2, 6)) ** 2).sum()

    def copied(weights):
        return weights | {f"blocks_{layer}": weights[f"blocks_{layer % 2}"] for layer in range(5)}

    chex.assert_trees_all_close(
        jax.jit(jax.value_and_grad(lambda weights: loss(looped, weights)))(params),
        jax.jit(jax.value_and_grad(lambda weights: loss(deep, copied(weights))))(params),
        atol=1e-4,
    )
    assert costs.parameter_count(looped) == sum(leaf.size for leaf in jax.tree.leaves(params))
    assert costs.flops_per_token(looped, 6) == costs.flops_per_token(deep, 6)
    assert costs.state_size(looped, 6) == costs.state_size(deep, 6)


def test_a_block_with_every_canon_layer_equals_its_definition():
    config = small_config("transformer", canon="ABCD", positions="none", activation="relu", heads=1)
    model, params = random_model(config)
    w, x = params["blocks_0"], np.random.RandomState(0).randn(9, 12).astype(np.float32)

    def norm(x, weights):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights["scale"]

    def canon(x, weights):
        taps = weights["taps"][::-1]
        return x + [sum(taps[ago] * x[t - ago] for ago in range(min(4, t + 1))) for t in range(9)]

    mixer, mlp = w["mixer"], w["mlp"]
    inputs = canon(norm(x, w["mixer_norm"]), w["mixer_canon"])
    joined = np.hstack([inputs @ mixer[name]["kernel"] for name in ("query", "key", "value")])
    query, key, value = np.split(canon(joined, mixer["canon"]), 3, -1)
    scores = np.tril(np.exp(query @ key.T / 12**0.5, dtype=float))
    y = x + scores / scores.sum(-1, keepdims=True) @ value @ mixer["output"]["kernel"]
    inputs = canon(norm(y, w["mlp_norm"]), w["mlp_canon"])
    hidden = canon(inputs @ mlp["input"]["kernel"] + mlp["input"]["bias"], mlp["canon"])
    y += np.maximum(hidden, 0) @ mlp["output"]["kernel"]

    block = Block(config, model.pattern[0])
    np.testing.assert_allclose(jax.jit(block.apply)({"params": w}, x[None])[0][0], y, atol=1e-4)


def test_a_tied_readout_scores_each_answer_by_its_own_embedding():
    task, model, _ = assembled({}, layers=1, width=16, tied_readout=True, embedding_scale=0.02)
    answers = np.arange(task.num_answers)[None]
    params = jax.jit(model.init)(jax.random.key(0), answers[:, :2])["params"]
    assert "readout" not in params and 0.018 < params["embedding"]["table"].std() < 0.022
    vectors = model.apply({"params": params}, answers, method="embed").x[0]
    logits = model.apply({"params": params}, np.ones((1, 16)), method="logits")
    np.testing.assert_allclose(logits[0], vectors.sum(-1), atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.looped_blocks": 5}, "model.looped_blocks=5: model.layers=4 is the whole depth"),
        ({"model.looped_blocks": 3, "model.name": "lstm+mamba"}, "a multiple of 2"),
        ({"model.canon": "AE"}, "model.canon='AE': give some of the letters ABCD"),
        ({"model.name": "mamba3", "model.state_size": 3}, "model.state_size=3: turning_share"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        trials(overrides)


def test_one_model_has_one_identity_however_it_is_written():
    def identity(**fields):
        return trials({"model": fields})[0].identity

    assert identity(canon="ca") == identity(canon="AC") != identity()
    assert identity(looped_blocks=4) == identity() != identity(looped_blocks=2)


def test_a_canon_layer_with_no_place_is_refused():
    with pytest.raises(atrpp_jax.InputError, match="lstm has no place for B"):
        trials({"model": {"name": "lstm", "canon": "B"}})
    placed = trials({"model": {"name": "lstm", "canon": "A", "looped_blocks": 1}})
    assert list(cautions(placed).values()) == [[]]


class Mine(atrpp_jax.Mixer):
    def __call__(self, x, carry):
        return x, None


def test_a_users_mixer_takes_the_place_of_any_shipped_name():
    atrpp_jax.register_mixer("gla", Mine)
    (trial,) = trials({"model.name": "gla+kda"})
    assert trial.model.source and list(trial.assembly.model.own_mixers) == ["gla"]
    assert isinstance(trial.assembly.model.mixers[0], Mine)
    for name in ("transformer", "pointer_jumping"):
        atrpp_jax.register_mixer(name, Mine)
        (trial,) = trials({"model.name": name})
        assert trial.model.source and isinstance(trial.assembly.model.mixers[0], Mine)
    assert references_for(parse_task({})) == ("streaming_table",)
    with pytest.raises(InputError, match="sizes every model by the shipped one"):
        load_ladder.get_config("lstm")


@pytest.mark.slow
def test_trials_of_two_mixers_with_one_name_are_told_apart(tmp_path):
    small = {
        "model": {"name": "gla", "layers": 1, "width": 8, "heads": 1, "mlp_ratio": 0},
        "train": {"steps": 2, "validation_examples": 8, "batch_size": 4},
        "eval": {"examples": 8, "sparse_examples": 8},
        "task.length": 8,
        "signature.pairs": 0,
    }

    def trained(name, **fields):
        """Without the report, whose figures would take most of the time."""
        workdir = storage.absolute(tmp_path / name)
        run_trials(resolve(with_overrides(default_config("flipflop"), small | fields)), workdir)
        return atrpp_jax.load(workdir)

    ours = trained("a")
    atrpp_jax.register_mixer("gla", Mine)
    theirs = trained("b")
    with pytest.raises(InputError, match="mixer is the shipped one"):
        atrpp_jax.load_model(next(iter(ours)).folder)
    registry.MIXERS.update(registry.SHIPPED)
    with pytest.raises(InputError, match="mixer is your own"):
        atrpp_jax.load_model(next(iter(theirs)).folder)
    with pytest.raises(InputError, match="mixer is your own"):
        trained("c", train={**small["train"], "init_from": str(next(iter(theirs)).folder)})
    assert "model.mixers.gla.rank" not in next(iter(theirs)).options


@pytest.mark.parametrize(
    ("scale", "reading", "writing"), [(0.02, 0.02, 0.01), (None, 1 / 8, 0.3 / 8)]
)
def test_dense_layers_start_as_in_gpt2_if_a_scale_is_given(scale, reading, writing):
    _, model, _ = assembled({}, layers=2, width=64, mlp_ratio=1, weight_scale=scale)
    params = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 2), int))["params"]
    kernels = {
        path: float(leaf.std())
        for path, leaf in flatten_dict(params).items()
        if path[-1] == "kernel" and path[0] != "readout"
    }
    expected = {path: writing if path[-2] == "output" else reading for path in kernels}
    assert len(kernels) == 12 and kernels == pytest.approx(expected, rel=0.05)


def test_one_looped_block_of_a_hybrid_is_its_whole_pattern():
    (trial,) = resolve({"model": {"name": "lstm+mamba", "looped_blocks": 1}})
    assert trial.model.looped_blocks == 2
