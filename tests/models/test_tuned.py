"""A bare name is the published layer, and what was stored under that name says that it is not."""

import jax
import numpy as np
import pytest

from atrpp_jax import InputError
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.storage import migrate
from tests.builders import VOCABULARY, random_tokens, small_config

# A mixer, its options and its Canon layers as 0.1 stored them, and a logit at the first weights.
RELEASED = [
    ("mamba", {}, "", 0.175731),
    ("mamba", {"published": True}, "", 0.202525),
    ("mamba2", {}, "", 0.128882),
    ("mamba2", {"published": True}, "", 0.224559),
    ("based", {}, "", 0.203514),
    ("based", {"published": True}, "", 0.206761),
    ("deltanet", {}, "", 0.188410),
    ("deltanet", {"published": True}, "", 0.190936),
    ("gated_deltanet", {}, "", 0.209870),
    ("gated_deltanet", {"published": True}, "", 0.239158),
    ("gla", {}, "", 0.194953),
    ("gla", {"published": True}, "", 0.221351),
    ("kda", {}, "", 0.202036),
    ("kda", {"published": True}, "", 0.207718),
    ("deltaproduct", {}, "", 0.166487),
    ("deltaproduct", {"published": True}, "", 0.200858),
    ("deltaproduct", {"forgets": False}, "", 0.167516),
    ("deltaproduct", {"forgets": False, "published": True}, "", 0.211794),
    ("gla", {"published": True}, "B", 0.221351),
]


def migrated(model, own_mixers=(), optax="0.2.9", **train):
    train = {"optimizer": "muon", "precision": "float32", "steps": 9, **train}
    config = {"task": {"name": "recall"}, "model": model, "train": train}
    migrate.config(config, {"optax": optax}, own_mixers)
    return config


@pytest.mark.parametrize(("name", "options", "canon", "logit"), RELEASED, ids=str)
def test_a_stored_mixer_starts_and_computes_as_it_did(name, options, canon, logit):
    stored = migrated({"name": name, "mixers": {name: options}, "canon": canon, "mlp_ratio": 2})
    stored = {field: stored["model"][field] for field in ("name", "mixers", "canon")}
    config = small_config(layers=1, **stored)
    key = jax.random.key(0)

    @jax.jit
    def first_logits(tokens):
        with jax.ensure_compile_time_eval():  # So that the cases share their compiled draws.
            return Backbone(config, VOCABULARY).init_with_output(key, tokens)[0]

    logits = np.asarray(first_logits(random_tokens(1, 5)))
    np.testing.assert_allclose(logits[0, -1, 2], logit, atol=1e-5)
    assert config.is_tuned == ("published" not in options)


@pytest.mark.parametrize(
    ("name", "source", "own_mixers", "tuned"),
    [
        ("gla+kda+lstm", "", [], {"gla", "kda"}),
        ("gla+kda", "abc", ["gla"], {"kda"}),
        ("mamba2", "abc", [], set()),  # A model from outside.
    ],
)
def test_a_users_mixer_with_a_shipped_name_is_not_taken_for_tuned(name, source, own_mixers, tuned):
    model = migrated({"name": name, "source": source}, own_mixers)["model"]
    assert model.get("mixers", {}) == {mixer: {"tuned": True} for mixer in tuned}


@pytest.mark.parametrize(
    ("optax", "train", "optimizer"),
    [
        ("0.2.9", {}, "muon_unscaled"),
        ("0.2.6", {}, "muon_debiased"),
        ("0.2.9", {"optimizer": "adamw"}, "adamw"),
        ("0.2.9", {"steps": 0}, "muon"),  # A circuit, which a run must find again.
    ],
)
def test_a_stored_optimizer_is_named_for_what_it_did(optax, train, optimizer):
    config = migrated({"name": "lstm"}, optax=optax, **train)
    assert config["train"]["optimizer"] == optimizer


def test_a_tuned_model_says_so_under_any_label():
    tuned = {"model.mixers.gla.tuned": True}
    sweep = [
        {},
        tuned,
        {**tuned, "model.name": "gla+kda"},
        {**tuned, "model.layers": 2, "label": "untuned"},
    ]
    names = [trial.name for trial in resolve({"model": {"name": "gla"}, "sweep": sweep})]
    assert names == ["gla", "gla (tuned)", "gla (tuned)+kda", "untuned (tuned)"]


def test_the_option_published_is_refused():
    with pytest.raises(InputError, match=r"model.mixers.mamba2.published=True: unknown.*tuned"):
        resolve({"model": {"name": "mamba2", "mixers": {"mamba2": {"published": True}}}})


@pytest.mark.parametrize(
    ("name", "mlp_ratio", "canon"), [("based", 2, "ACD"), ("gla+transformer", 0, "AB")]
)
def test_a_stored_canon_letter_that_had_no_place_is_dropped(name, mlp_ratio, canon):
    stored = {"name": name, "mlp_ratio": mlp_ratio, "canon": "ABCD"}
    stored["mixers"] = {name.split("+")[0]: {"published": True}}
    model = migrated(stored)["model"]
    (trial,) = resolve({"model": model})
    assert trial.model.canon == model["canon"] == canon
    assert model["mixers"] == ({"gla": {"canon_b": False}} if "B" in canon else {})
