"""The certificate of circuits whose algorithm is known."""

import dataclasses
from functools import cache
from unittest import mock

import jax
import numpy as np
import pytest

import atrpp_jax
from atrpp_jax.analysis.certificate_text import clauses, sentence
from atrpp_jax.interventions.certificate import cases, hypotheses, measuring
from atrpp_jax.interventions.certificate.reading import Certificate
from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.models.mixers.mamba2 import Mamba2
from atrpp_jax.tasks.built import BuiltTask
from tests import builders

TWO_HOPS = {"name": "pointer_chasing", "num_keys": 6, "num_types": 4, "hops": (2,)}
KNOWN = {
    "pointer_jumping": ("residual", "cache", "key{}"),
    "position_lookup": ("none", "cache", "key{0} place{0}"),
    "streaming_table": ("in_mixer", "state", "key{}"),
    "convolved_lookup": ("in_mixer", "cache", "key{}"),
    "split_memory": ("in_mixer", "both", "key{}"),
    "sealed_table": ("unseen", "state", "key{}"),
}
SLOW = ("position_lookup", "sealed_table")
CIRCUITS = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in KNOWN]


def certify(task, model, params, pairs=32, **settings):
    """On fewer pairs than a run takes. A circuit's scores are 0 or 1 on every pair."""
    with mock.patch.object(measuring, "FEWEST_DRAWN", pairs):
        config = SignatureConfig(pairs=pairs, **settings)
        return Certificate(measuring.measure_certificate(task, model, params, config))


@cache
def of_circuit(name):
    return certify(*builders.assembled(TWO_HOPS, name=name), pairs=64, screening=True)


def built(name, hops):
    binding, store, stage = KNOWN[name]
    program = " ".join([*(stage.format(hop) for hop in range(hops + 1)), "answer"])
    return {"binding": binding, "store": store, "program": program, "hop_in": "query"}


@pytest.mark.parametrize("name", CIRCUITS)
def test_each_circuit_gets_the_certificate_that_it_was_built_for(name):
    certificate = of_circuit(name)
    assert certificate.answers == built(name, 2)
    assert certificate.components["program_fit"] == 1
    assert bool(certificate.doubts) == (name == "sealed_table")


@pytest.mark.slow
@pytest.mark.parametrize("name", KNOWN)
def test_so_it_does_on_trees_at_more_hops(name):
    """The test of the config `certificates` has one hop."""
    hops = 3
    trees = {"grammar": "deep", "max_nodes": 12, "num_keys": 14, "active_types": 3, "hops": (hops,)}
    assert certify(*builders.assembled(trees, name=name)).answers == built(name, hops)


def test_a_model_with_two_algorithms_gets_both():
    cycle = {**TWO_HOPS, "num_keys": 8, "hops": (1,)}
    certificate = certify(*builders.assembled(cycle, name="document_hop"), pairs=96)
    assert certificate.answers == {
        "binding": "residual",
        "store": "cache",
        "program": "key0 key1 answer | key0 answer",
        "hop_in": "query | document",
    }
    assert "hop_in is query (ancestor first), document (referent first)" in certificate.subset_note
    assert clauses(certificate)[-1] == (
        "runs more than one algorithm: where the ancestor comes first, it looks up the parent's "
        "key and then the answer, and follows every pointer after the query comes; where the "
        "queried record comes first, it looks up the answer, and follows a pointer before the "
        "query comes"
    )


def test_a_variable_that_a_task_names_scores_as_the_key_that_it_is():
    shipped, model, params = builders.assembled(TWO_HOPS, name="pointer_jumping")

    def parents_key(features):
        document, queries = features
        return document.key[document.parent[queries.referent[0]]]

    def answer(key, features):
        document, _ = features
        return document.type[document.parent[(document.key == key).argmax()]]

    class Named(type(shipped.definition)):
        def lookups(self, features):
            return None

        def causal_variables(self):
            return {"parent": atrpp_jax.Variable(parents_key, answer)}

    task = BuiltTask(Named(**shipped.config.options), shipped.config)
    certificate = certify(task, model, params, pairs=64, screening=True)
    wanted = [
        {"key1": "parent", "answer": "answer"}.get(x, "?")
        for x in of_circuit("pointer_jumping").stages(2)
    ]
    assert certificate.stages(2) == wanted and "parent" in wanted
    assert "looks up parent by block 1" in sentence(certificate)


def test_the_sentence_names_the_blocks_that_were_built():
    assert sentence(of_circuit("pointer_jumping")) == (
        "It joins each key to its record in the residual stream (in block 0), keeps "
        "what it has read in a cache that grows with each token, and looks up the parent's key in "
        "block 1, the grandparent's key in block 2 and the answer in block 3."
    )


def test_a_hybrid_has_each_lookup_in_the_store_that_was_built():
    shares = of_circuit("split_memory").select("store", hypothesis="cache")
    by_edit = {score["edit"]: round(score["score"], 3) for score in shares}
    del by_edit["referent_document"]  # On a cycle it may also rename the answer's record.
    assert by_edit == {"pointer 1": 0, "pointer 2": 0, "head_type": 1}


@pytest.mark.parametrize("name", CIRCUITS)
def test_wrong_hypotheses_and_the_control_score_no_better_than_chance(name):
    certificate = of_circuit(name)
    stages = certificate.stages(2)
    wrong = [s for s in certificate.select("program") if s["hypothesis"] != stages[s["block"]]]
    assert wrong and all(score["score"] <= score["chance"] == 0.25 for score in wrong)
    (control,) = certificate.select("binding", hypothesis="control")
    assert abs(control["score"]) < 1e-4


@pytest.mark.slow
def test_an_untrained_model_fits_no_hypothesis():
    task, model, _ = builders.assembled(TWO_HOPS, name="transformer", layers=2, width=16)
    params = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 2), np.int32))["params"]
    certificate = certify(task, model, params, pairs=128)
    assert certificate.answers == {"binding": "", "store": "", "program": "?", "hop_in": ""}
    assert "holds before block 0, 1, 2" in certificate.doubts
    assert all(score["low"] <= score["chance"] for score in certificate.select("program"))


def rotated(model, params):
    """The residual stream in another basis. With no norm, nothing else changes."""
    turn = np.linalg.qr(np.random.RandomState(0).randn(*[model.config.width] * 2))[0]

    def turned(path, leaf):
        owner = path[-2].key
        if owner in ("embedding", "output"):
            return (leaf @ turn).astype(np.float32)
        reads = owner in ("readout", "input", "step", "gate")
        return (turn.T @ leaf).astype(np.float32) if reads else leaf

    return model, jax.tree.map_with_path(turned, params)


def with_an_idle_block(model, params):
    blocks = [params[f"blocks_{layer}"] for layer in range(model.config.layers)]
    blocks.insert(2, jax.tree.map(np.zeros_like, blocks[0]))
    deeper = model.clone(config=dataclasses.replace(model.config, layers=len(blocks)))
    return deeper, {**params, **{f"blocks_{layer}": block for layer, block in enumerate(blocks)}}


def in_two_blocks(model, params):
    return builders.assembled(TWO_HOPS, name="pointer_jumping")[1:]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("streaming_table", rotated),
        ("pointer_jumping", with_an_idle_block),
        ("convolved_lookup", in_two_blocks),
    ],
)
def test_one_function_in_two_layouts_gets_one_store_and_program(name, layout):
    task, model, params = builders.assembled(TWO_HOPS, name=name)
    other, other_params = layout(model, params)
    examples = task.examples("test", 0, 32)
    first, second = (
        jax.jit(module.apply)({"params": weights}, examples.tokens, examples.positions)
        for module, weights in ((model, params), (other, other_params))
    )
    np.testing.assert_allclose(first, second, atol=0.01)
    certificate = certify(task, other, other_params, pairs=64, screening=True)
    assert certificate.scores != of_circuit(name).scores
    assert certificate.store == of_circuit(name).store
    assert certificate.program == of_circuit(name).program


def test_predictions_are_those_of_a_reader_of_the_tokens():
    task = builders.task(grammar="deep", max_nodes=9, num_keys=12, active_types=3, hops=(3,))
    examples = cases.draw(task, "head_type", 3, 0, 12).clean

    def read(tokens):
        names = [task.token_name(token) for token in tokens]
        end = names.index("EOS")
        records = [names[start : start + 3] for start in range(0, end, 3)]
        return [(key[3:], parent[4:], kind) for key, parent, kind in records], names[-1][3:]

    def walk(records, key, hops):
        """The record that many hops up, or None."""
        found = next((record for record in records if record[0] == key), None)
        return walk(records, found[1], hops - 1) if found and hops else found

    predicted = hypotheses.of_task(task, examples, 3)[0]
    documents = [read(row) for row in examples.tokens]
    seen = set()
    for receiver, (records, _) in enumerate(documents):
        for donor, (donors, asked) in enumerate(documents):
            expected = {"answer": walk(donors, asked, 3)}
            for hop in range(4):
                held = walk(donors, asked, hop)
                expected[f"key{hop}"] = walk(records, held[0], 3 - hop)
                expected[f"place{hop}"] = walk(records, records[donors.index(held)][0], 3 - hop)
            for name, record in expected.items():
                token = predicted[name][receiver, donor]
                assert (task.token_name(token) if token >= 0 else None) == (record and record[2])
                seen.add(record is None)
    assert seen == {True, False}


def test_a_case_tells_its_hypothesis_from_all_others_and_no_example_gives_twice():
    task = builders.task(**TWO_HOPS)
    predicted, _ = hypotheses.of_task(task, cases.draw(task, "head_type", 2, 0, 128).clean, 2)
    for name, (donor, answer, is_used) in hypotheses.telling_cases(predicted).items():
        receiver = np.flatnonzero(is_used)
        assert len(set(donor[receiver])) == len(receiver) >= 100
        agreeing = [
            table[receiver, donor[receiver]] == answer[receiver] for table in predicted.values()
        ]
        assert (np.sum(agreeing, 0) == 1).all(), name


FUSED = TWO_HOPS | {"record_form": "fused"}
ONE_TOKEN = {"query_form": "token"}
SORTED = {"grammar": "deep", "order": "parents_first", "max_nodes": 12, "hops": (3,)}
KEYS = "key0 key1 key2 answer"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task_fields", "name", "answers"),
    [
        (FUSED, "pointer_jumping", ("", "cache", KEYS, "query")),
        (FUSED | ONE_TOKEN, "streaming_table", ("", "state", KEYS, "query")),
        (
            TWO_HOPS | ONE_TOKEN | {"distractors": 2},
            "split_memory",
            ("in_mixer", "both", KEYS, "query"),
        ),
        ({"name": "flipflop", "length": 32}, "flipflop_solver", ("", "cache", "", "")),
        (SORTED, "pointer_doubling", ("residual", "cache", "key0 key1 key3 answer", "document")),
    ],
    ids=["fused", "fused query", "distractors", "flipflop", "doubling"],
)
def test_other_tasks_get_the_answers_that_apply(task_fields, name, answers):
    assert tuple(certify(*builders.assembled(task_fields, name=name)).answers.values()) == answers


def test_a_users_mixer_keeps_a_name_that_a_circuit_took_later():
    atrpp_jax.register_mixer("split_memory", Mamba2)
    assembly = builders.assembled(TWO_HOPS, name="split_memory")
    assert assembly.hand_set is None and list(assembly.model.own_mixers) == ["split_memory"]
