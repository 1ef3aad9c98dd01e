"""What theory and construction say that the profile must find, on a fraction of its budgets."""

import pytest
from etils import epath

from atrpp_jax import load
from atrpp_jax.leaderboard.measures import scores_of
from atrpp_jax.leaderboard.protocol import FIRST_LOOK, Protocol, Run
from atrpp_jax.running.resolve.overrides import with_values
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.runner import run_trials
from tests import commands

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(not exact|changes nothing)")]

SEED = 9000
SOLVED, CHANCE = 0.9, 0.05


@pytest.fixture
def trained(tmp_path):
    def train(axis, model, steps, group="", **fields):
        model = {"model.name": model, "model.chunk_size": 1, **fields}
        config = Protocol(axis, seeds=FIRST_LOOK).config(model, [Run(group, steps, 0.01, SEED)])
        (entry,) = config.pop("sweep")
        config = with_values(config, entry | {"eval.examples": 256, "plan.layout": "spread"})
        workdir = epath.Path(tmp_path / str(len(list(tmp_path.iterdir()))))
        run_trials(resolve(config), workdir)
        (stored,) = load(workdir)
        assert stored.status == "complete"
        return {**scores_of(axis, stored), "test": stored.score("test")}

    return train


def test_capacity_rises_with_the_state_and_attention_takes_a_hybrid_to_the_top(trained):
    few = {"task.keys": 128, "task.pairs": 16}
    smaller, matched = (trained("capacity", "gla", 800, match_target=n, **few) for n in (128, 400))
    hybrid = trained("capacity", "gla+transformer", 800, **few)
    assert 1.25 * smaller[""] < matched[""] < hybrid[""] and hybrid[""] > 16 * SOLVED


def test_a_table_gets_its_size(trained):
    scores = trained("capacity", "streaming_table", 0, **{"model.circuit.table_size": 12})
    assert scores[""] == pytest.approx(12, abs=0.5)  # With 256 rows, its standard error is 0.2.


def test_parity_needs_negative_eigenvalues(trained):
    def parity(model, **fields):
        return trained("tracking", model, 400, "C2", **fields)["C2"]

    assert parity("transformer") < CHANCE and parity("deltanet") < CHANCE
    assert parity("deltanet", **{"model.negative_eigenvalues": True}) > SOLVED


@pytest.mark.parametrize(("model", "group"), [("deltaproduct", "S3"), ("lstm", "A5")])
def test_a_group_that_a_mixer_is_known_to_track(tmp_path, model, group):
    """These take their whole budget, so they run with XLA's optimisations."""
    flags = [f"--config.task.group={group}", f"--config.seeds={SEED}", f"--workdir={tmp_path}"]
    flags += ["--config.model.chunk_size=1"] * (model != "lstm")
    options = {"devices": 1, "env": {"XLA_FLAGS": ""}, "fresh": True}
    commands.run("experiments.run", f"--config=tracking:{model}", *flags, **options)
    (stored,) = load(tmp_path)
    assert scores_of("tracking", stored)[group] > SOLVED


def test_a_window_is_at_chance_past_its_reach(trained):
    scores = trained("length", "window", 600)
    assert scores["test"] > 2 / 8 and max(scores["gap_x4"], scores["gap_x16"]) < CHANCE
