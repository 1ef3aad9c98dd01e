from functools import cache

import flax.linen as nn
import jax
import numpy as np
import pytest

from atrpp_jax import InputError
from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.interventions.signature import measurement
from atrpp_jax.interventions.signature.components import signature
from atrpp_jax.interventions.signature.patching import patcher
from atrpp_jax.interventions.verdict import PairCount, verdict
from atrpp_jax.training.prediction import predictor
from atrpp_jax.training.solved import Score
from tests import builders

pytestmark = pytest.mark.slow

DEEP = {"grammar": "deep", "max_nodes": 12, "num_keys": 16, "hops": (1, 2, 3)}
ANCESTRY = ("pointer_jumping", "streaming_table", "position_lookup")


def accuracy(task_fields, name, split="test", count=128, **circuit):
    task, model, params = builders.assembled(task_fields, name=name, circuit=circuit)
    examples = task.examples(split, 0, count)
    logits = predictor(model, params, task.feeds_back)(examples.tokens, examples.positions)
    return (logits.argmax(-1) == examples.targets)[examples.supervised].mean()


def is_exact(task_fields, name, count=64):
    return all(
        accuracy(task_fields, name, split, count) == 1
        for split in builders.task(**task_fields).splits
    )


@cache
def measured(name):
    task, model, params = builders.assembled(DEEP, name=name)
    config = SignatureConfig(pairs=24)
    patch = patcher(model, params, config)
    found = {
        (condition.corruption, condition.hops): measurement.measure(task, patch, config, condition)
        for condition in measurement.conditions(task, ())
        if condition.split == "test"
    }
    return found, signature(task, list(found.values()))


@pytest.mark.parametrize("name", ANCESTRY)
def test_a_circuit_makes_no_error_on_any_split(name):
    assert len(builders.task(**DEEP).splits) == 6 and is_exact(DEEP, name)


def test_pointer_jumping_is_exact_up_to_eight_hops():
    hops = tuple(range(1, 9))
    trees = {"grammar": "deep", "max_nodes": 24, "num_keys": 32, "hops": hops}
    assert len(builders.task(**trees).splits) == 6 and is_exact(trees, "pointer_jumping")
    assert accuracy({"name": "pointer_chasing", "hops": hops}, "pointer_jumping") == 1
    for most in hops:
        circuit = builders.assembled(trees | {"hops": (most,)}, name="pointer_jumping")
        assert circuit.model.config.layers == most + 2


@pytest.mark.parametrize(
    "options",
    [
        {"record_form": "fused", "hops": (2,)},
        {"record_form": "fused", "distractors": 1},
        {"record_form": "fused", "query_form": "token"},
        {"query_form": "token", "distractors": 2, "hops": (0, 1, 3)},
    ],
    ids=str,
)
def test_circuits_read_every_form_of_record_and_query(options):
    for name in ANCESTRY[: 2 if "record_form" in options else 3]:
        assert accuracy(DEEP | options, name) == accuracy(DEEP | options, name, "train") == 1


def test_fused_records_need_no_binding_layer():
    fused = DEEP | {"record_form": "fused", "hops": (3,)}
    assert builders.assembled(fused, name="pointer_jumping").model.config.layers == 4


def test_with_a_layer_too_few_pointer_jumping_falls_to_the_floor():
    cycle = {"name": "pointer_chasing", "hops": (3,)}
    assert accuracy(cycle, "pointer_jumping", count=1024, missing_layers=1) == pytest.approx(
        0.25, abs=0.07
    )


def test_pointer_doubling_takes_a_logarithmic_number_of_layers():
    fields = DEEP | {
        "order": "parents_first",
        "max_nodes": 20,
        "num_keys": 20,
        "hops": tuple(range(8)),
    }
    assert accuracy(fields, "pointer_doubling", count=256) == 1
    assert builders.assembled(fields, name="pointer_doubling").model.config.layers == 3 + 2
    with pytest.raises(InputError, match="parents_first"):
        builders.assembled(DEEP, name="pointer_doubling")


def test_the_streaming_table_loses_accuracy_as_its_state_shrinks():
    cycle = {"name": "pointer_chasing", "hops": (1,)}
    scores = [
        accuracy(cycle, "streaming_table", count=1024, table_size=size) for size in (16, 12, 8, 2)
    ]
    assert scores[0] == 1 and scores == sorted(set(scores), reverse=True) and scores[-1] < 0.4


@pytest.mark.parametrize("name", ANCESTRY[1:])
def test_direct_retrieval_never_writes_to_the_document(name):
    task, model, params = builders.assembled(DEEP, name=name)
    examples = task.examples("test", 0, 16)

    @jax.jit
    def writes(tokens):
        def is_output(module: nn.Module, _):
            return module.name == "mixer_output"

        return model.apply({"params": params}, tokens, capture_intermediates=is_output)[1]

    largest = abs(np.stack(jax.tree.leaves(writes(examples.tokens)))).max((0, 3))
    assert (
        largest[np.arange(largest.shape[1]) < examples.length[:, None] - 3].max()
        < 1e-6
        < largest.max()
    )


@pytest.mark.parametrize(
    ("name", "score", "mechanism"),
    [
        ("pointer_jumping", 1, "bind_then_read"),
        ("streaming_table", 0, "direct_retrieval"),
        ("position_lookup", 0, "direct_retrieval"),
    ],
)
def test_the_verdict_names_the_known_mechanism_and_controls_are_zero(name, score, mechanism):
    found, components = measured(name)
    assert components["anchor_score"] == pytest.approx(score, abs=0.02)
    perfect = [Score("accuracy", 1.0, 0.25, 128)]
    assert verdict(perfect, components["anchor_score"], PairCount(16, 16)).mechanism == mechanism
    assert all(abs(value) < 0.02 for key, value in components.items() if key.startswith("control"))
    for result in found.values():
        irrelevant = [role.startswith("other/") for role in result.role_names]
        assert abs(result.by_role[:, irrelevant]).max() < 0.02


def test_pointer_jumpings_attribution_follows_the_path_hop_by_hop():
    found, components = measured("pointer_jumping")
    result = found["pointer", 3]
    in_record, in_query = result.sites("peak", "edited", "anchor"), result.sites("peak", "query")
    assert set(result.stage) == {1, 2, 3}
    for stage, record, query in zip(result.stage, in_record, in_query, strict=True):
        # Block 0 binds and block j takes hop j, so the edit is in the query from block j + 1 on.
        assert record[1:] == pytest.approx(1.0 * (np.arange(1, 5) <= stage), abs=0.02)
        assert query == pytest.approx(1.0 * (np.arange(5) > stage), abs=0.02)
    task = builders.task(**DEEP)
    longest = signature(task, [result for (_, hops), result in found.items() if hops == 3])
    assert (components["hop_alignment"], longest["hop_delay"]) == pytest.approx((1, 1 / 5))
    assert (components["write_depth"], components["write_spread"]) == pytest.approx((1 / 5, 0))


@pytest.mark.parametrize("fields", [{"length": 512}, {"length": 32, "values": 5}], ids=str)
def test_the_flipflop_solver_is_exact_on_both_tails(fields):
    fields = {"name": "flipflop", **fields}
    config = builders.assembled(fields, name="flipflop_solver").model.config
    assert (config.layers, config.heads) == (2, 1) and is_exact(fields, "flipflop_solver", 32)


@pytest.mark.parametrize(
    "fields", [{"automaton": "C2"}, {"automaton": "C5", "actions": 5}], ids=str
)
def test_the_mod_counter_is_exact_under_shift_and_at_twice_the_length(fields):
    assert is_exact({"name": "automata", **fields}, "mod_counter", 32)
