"""What a user sets takes effect, or is refused."""

import copy
import pickle

import pytest

from atrpp_jax import InputError, default_config, register_mixer, sweep
from atrpp_jax.models import costs
from atrpp_jax.models.registry import MIXERS
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from experiments.configs import curriculum, leaderboard, load_ladder, parity_shift, quickstart

pytestmark = pytest.mark.filterwarnings("ignore:model.name=")

RATES = sweep.values("train.learning_rate", (0.01, 0.03))


def variants(config, overrides=()):
    return resolve(with_overrides(config, {"seeds": (0,), **dict(overrides)}))


def models(config, overrides=()):
    return [(trial.model.name, trial.model.heads) for trial in variants(config, overrides)]


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda config: config,
        copy.deepcopy,
        lambda config: pickle.loads(pickle.dumps(config)),
        lambda config: config.copy_and_resolve_references(),
    ],
)
def test_a_model_that_is_named_after_an_inherited_sweep_is_the_one_that_trains(duplicate):
    config = duplicate(quickstart.get_config())
    assert models(config) == [("transformer", 4), ("mamba2", 2)]
    config.model.name = "gla"
    with pytest.warns(UserWarning, match="takes the place of transformer.*mamba2 are left out"):
        assert models(duplicate(config)) == [("gla", 4)]
    config.sweep = sweep.product(config.sweep, RATES)
    assert models(config) == [("gla", 4)] * 2


@pytest.mark.parametrize(("name", "heads"), [("transformer", 4), ("mamba2", 2)])
def test_naming_a_model_of_the_sweep_keeps_its_own_settings(name, heads):
    config = quickstart.get_config()
    assert models(config, {"model.name": name}) == [(name, heads)]
    config.model.name = name
    assert models(config) == [(name, heads)]


@pytest.mark.parametrize("shipped", [load_ladder, leaderboard])
@pytest.mark.parametrize(
    ("earlier", "name"),
    [
        ("transformer", "lstm"),
        ("lstm", "transformer"),
        ("streaming_table", "mamba2"),
        ("mamba2", "streaming_table"),
    ],
)
def test_an_argument_a_flag_and_an_assignment_name_one_model(shipped, earlier, name):
    by_argument = variants(shipped.get_config(name))
    config = shipped.get_config(earlier)
    assert variants(config, {"model.name": name}) == by_argument
    config.model.name = name
    assert variants(config) == by_argument


def test_a_flagged_model_gets_the_ladders_parameters():
    (trial,) = variants(load_ladder.get_config(), {"model.name": "lstm"})
    assert costs.parameter_count(trial.assembly.model) == 82_294


@pytest.mark.parametrize("heads", [1, 4])
def test_heads_that_are_set_stay_when_the_model_changes(heads):
    config = load_ladder.get_config()
    config.model.heads = heads
    assert models(config, {"model.name": "mamba2"}) == [("mamba2", heads)]


def test_an_assignment_that_an_entry_would_undo_is_refused():
    config = quickstart.get_config()
    config.model.heads = 8
    with pytest.raises(InputError, match=r"model.heads=8: it is assigned after .* sets it to 2"):
        resolve(config)
    assert models(config, {"model.heads": 1}) == [("transformer", 1), ("mamba2", 1)]
    config.sweep = [{}, {"model.heads": 2}]
    assert models(config) == [("transformer", 8), ("transformer", 2)]

    config = parity_shift.get_config()
    config.model.name = "gla"
    with pytest.raises(InputError, match="an entry sets it to 'lstm'"):
        resolve(config)


def test_entries_that_come_after_an_assignment_win_over_it():
    appended, added, updated = default_config(), default_config(), default_config()
    for config in (appended, added):
        config.train.learning_rate = 0.5
    appended.sweep.extend(RATES)
    added.sweep += RATES
    updated.update(appended)
    for config in (appended, added, updated):
        assert [trial.train.learning_rate for trial in resolve(config)] == [0.01, 0.03]


def test_a_mixer_of_ones_own_that_no_entry_trains_is_refused():
    register_mixer("mine", type("Mine", (MIXERS["lstm"],), {}))
    config = quickstart.get_config().to_dict()
    config["model"]["name"] = "mine"
    with pytest.raises(InputError, match=r"model.name='mine': every entry .* names another"):
        resolve(config)
    assert models(config, {"model.name": "mamba2"}) == [("mamba2", 2)]


def test_a_label_says_what_a_flag_has_changed():
    flag = {"task.zero_hop_share": 0.25}
    labels = [trial.label for trial in variants(curriculum.get_config(), flag)]
    assert labels[0] == "every aid (task.zero_hop_share=0.25)"
    assert variants(curriculum.get_config(), {"train.steps": 7})[0].label == "every aid"
    named = {"label": "GLA", "model": {"name": "gla"}}
    assert variants(named, {"model.name": "lstm"})[0].label == "GLA (model.name=lstm)"
    assert variants(named, {"model.name": "gla"})[0].label == "GLA"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.state_size": 4}, "model.state_size=4: it changes nothing in transformer"),
        ({"model.name": "lstm", "model.dropout.attention": 0.1}, "attention=0.1: .* in lstm"),
        ({"model.mixers.mamba2.state_size": 4}, "does not use mamba2"),
        ({"model.heads": 8, "model.mixers.transformer.heads": 2}, "transformer.heads is set"),
        ({"model.circuit.missing_layers": 1}, "missing_layers=1: it changes nothing"),
        ({"model.name": "pointer_jumping", "model.layers": 2}, "layers=2: .* in the circuit"),
        ({"model.name": "pointer_jumping", "train.steps": 9}, "steps=9: .* is not trained"),
        ({"model.name": "pointer_jumping", "model.circuit.table_size": 3}, "table_size=3"),
        ({"model.name": "based", "model.canon": "ABCD"}, "based has no place for B.*use 'ACD'"),
        ({"model.mlp_ratio": 0, "model.canon": "ABCD"}, "no place for CD.*use 'AB'"),
        ({"model.source": "abc"}, "fills this in itself"),
        ({"task.name": "flipflop", "train.curriculum.hint_rate": 0.2}, "nothing on flipflop"),
        ({"task.name": "flipflop", "train.climb": True}, "this task has no rungs"),
        ({"model.name": "pointer_jumping", "task.zero_hop_share": 0.2}, "in a circuit"),
        ({"train.climb_accuracy": 0.5}, "without a ladder"),
        ({"train.token_budget": 10**5, "train.decay_share": 0.5}, "ends training before"),
        ({"signature.pairs": 0, "signature.seed": 1}, "with signature.pairs=0"),
        ({"eval.sparse_examples": 9}, "nothing on atrpp"),
        ({"match": "flops"}, "there is no sweep"),
        ({"task.max_nodes": 9, "sweep": [{"task.name": "recall"}]}, "no task of the sweep"),
        ({"sweep": [{"match": "parameters", "model.width": 32}]}, "width=32: .* gives"),
        ({"sweep": [{"sweep": RATES}]}, "no sweep of its own"),
        (
            {"task.name": "automata", "task.table": ((0, 1), (1, 0)), "task.automaton": "S5"},
            "with task.table",
        ),
    ],
)
def test_a_setting_that_no_trial_would_follow_is_refused(overrides, message):
    with pytest.raises(InputError, match=message) as caught:
        variants(default_config(), overrides)
    assert "\n" not in str(caught.value)


def test_one_model_that_follows_a_setting_is_enough():
    overrides = {"model.state_size": 4, "model.dropout.attention": 0.1, "model.canon": "AB"}
    with pytest.warns(UserWarning, match="mamba2 has no place for B"):
        transformer, mamba2 = variants(quickstart.get_config(), overrides)
    assert (transformer.model.canon, mamba2.model.canon) == ("AB", "A")
    assert (transformer.model.dropout.attention, mamba2.model.state_size) == (0.1, 4)


def test_a_field_of_the_model_that_a_flag_replaced_is_named():
    with pytest.warns(UserWarning, match=r"dropout.attention=0.1 changes nothing in lstm"):
        variants({"model": {"dropout": {"attention": 0.1}}}, {"model.name": "lstm"})


def test_matching_finds_a_width_for_any_number_of_heads():
    entry = {"model.name": "gla", "model.heads": 3, "match": "parameters"}
    (trial,) = variants({"sweep": [entry]})
    assert trial.model.heads == 3 and trial.model.width % 3 == 0
