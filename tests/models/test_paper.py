"""The points of docs/reference/paper.md."""

import dataclasses

import jax
import numpy as np
import pytest

from atrpp_jax.interventions.attribution import attribution
from atrpp_jax.interventions.cone import patch_layers
from atrpp_jax.interventions.signature.measurement import as_pairs
from atrpp_jax.models.layers import MAPS
from atrpp_jax.tasks.pairs import draw_pairs
from atrpp_jax.training.prediction import predictor
from tests import builders, solver

CYCLE = {"name": "pointer_chasing", "num_keys": 8, "hops": (2,)}
TASK, MODEL, PARAMS = builders.assembled(CYCLE, name="pointer_jumping")


def accuracy(model, params):
    examples = TASK.examples("test", 0, 128)
    return np.mean(
        predictor(model, params)(examples.tokens, examples.positions).argmax(-1) == examples.targets
    )


def changed(name, change):
    return jax.tree.map_with_path(lambda path, x: change(x) if path[-2].key == name else x, PARAMS)


def test_a_hop_must_erase_the_key_that_it_leaves():
    assert (
        accuracy(MODEL, changed("value", lambda x: np.maximum(x, 0)))
        < 0.6
        < accuracy(MODEL, PARAMS)
        == 1
    )


def test_a_zero_query_gives_uniform_attention():
    model = MODEL.clone(config=dataclasses.replace(MODEL.config, positions="none"))
    _, sown = jax.jit(model.apply, static_argnames="mutable")(
        {"params": changed("query", np.zeros_like)}, np.arange(5)[None], mutable=MAPS
    )
    assert np.asarray(jax.tree.leaves(sown)[0][0, 0, -1]) == pytest.approx(0.2)


def test_three_token_records_need_a_position_signal():
    assert (
        accuracy(MODEL.clone(config=dataclasses.replace(MODEL.config, positions="none")), PARAMS)
        < 0.5
    )


def test_the_query_restores_everything_in_the_binding_circuit():
    task, model, params = builders.assembled({}, name="pointer_jumping")
    pairs = as_pairs(draw_pairs(task, "test", "referent_document", 1, 0, 8))
    last = np.arange(pairs.clean.shape[1]) == pairs.position[:, None, None]
    restored = attribution(patch_layers(model, params, pairs, masks=last))
    assert restored[:, 2] == pytest.approx(1, abs=1e-3)


def test_a_blind_guess_scores_the_floor_and_not_one_in_m():
    hits = [
        tokens[2] in targets.values()
        for tokens, targets in solver.rows(TASK, TASK.examples("test", 0, 2048))
    ]
    assert 3 / TASK.config.num_types < np.mean(hits) == pytest.approx(TASK.floor("test"), abs=0.03)


@pytest.mark.parametrize("where", ["before", "between"])
def test_only_memory_tokens_after_the_document_can_see_it(where):
    task, model, _ = builders.assembled(
        CYCLE, layers=1, width=8, memory={"tokens": 1, "where": where}
    )
    tokens = task.examples("test", 0, 2).tokens
    logits = jax.jit(model.apply)(
        {"params": builders.random_model(model.config, model.vocabulary)[1]}, tokens
    )
    first, second = np.asarray(logits)[tokens == len(TASK.token_parts)]
    assert np.allclose(first, second, atol=1e-5) == (where == "before")
