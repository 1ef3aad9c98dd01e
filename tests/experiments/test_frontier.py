import argparse
import json
import re

import pytest

from atrpp_jax import InputError, load
from atrpp_jax.leaderboard.frontier import entry as entries
from atrpp_jax.leaderboard.frontier import parts
from atrpp_jax.leaderboard.protocols import FRONTIER
from atrpp_jax.models import costs
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from experiments import entrants, frontier, leaderboard
from experiments.config_files import find_config, load_config
from experiments.configs import _ladders
from experiments.flag_values import with_flags
from tests.commands import ROOT

EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)[1]
MIXER_ALONE = EXAMPLE.partition("def get_config")[0]
SECOND_MIXER = "\natrpp_jax.register_mixer('other', GatedAverage)\n"
AVERAGE = {"model.name": "gated_average", "model.heads": 2}
BIAS = "model.mixers.gated_average.keep_bias"
AS_CONFIGURED = {**AVERAGE, BIAS: 1.0, "model.heads": 4}


LADDER = (
    MIXER_ALONE
    + """
from experiments.configs import load_ladder

def get_config():
    config = load_ladder.get_config({name!r})
    {more}
    return config
"""
)
TWO_BIASES = f"config.sweep = [{{**config.sweep[0], {BIAS!r}: bias}} for bias in (1.0, 3.0)]"


def chosen(tmp_path, text, name=None, flags=None):
    (tmp_path / "mine.py").write_text(text)
    return entrants.chosen_model(str(tmp_path / "mine.py"), name, flags or {})


@pytest.mark.parametrize(
    ("text", "name", "flags", "expected"),
    [
        (MIXER_ALONE, None, {}, AVERAGE),
        (EXAMPLE, None, {}, AS_CONFIGURED),  # Without the file's layers and width.
        (EXAMPLE + SECOND_MIXER, None, {}, AS_CONFIGURED),
        (EXAMPLE.replace('name="gated_average", ', ""), None, {}, AS_CONFIGURED),
        (
            EXAMPLE,
            None,
            {BIAS: "3.5", "model.heads": "8", "label": "7"},
            {**AVERAGE, BIAS: 3.5, "model.heads": 8, "label": "7"},
        ),
        (
            MIXER_ALONE,
            "gated_average+transformer",
            {},
            {"model.name": "gated_average+transformer", "model.heads": 4},
        ),
    ],
)
def test_the_entrant_is_the_files_mixer_with_its_options(tmp_path, text, name, flags, expected):
    assert chosen(tmp_path, text, name, flags) == expected


@pytest.mark.parametrize(
    ("text", "name", "flags", "message"),
    [
        ("", None, {}, "registers no mixer"),
        (MIXER_ALONE + SECOND_MIXER, None, {}, "gated_average, other; choose with --model"),
        (MIXER_ALONE, None, {"train.steps": "5"}, "train.steps.*fixes this"),
        (MIXER_ALONE, None, {"model.layers": "5"}, "model.layers.*fixes this"),
        (MIXER_ALONE, "pointer_jumping", {}, "not trained"),
        (MIXER_ALONE, "gla", {"model.name": "kda"}, "give one of the two"),
        (LADDER.format(name="gla", more=""), None, {}, "registers gated_average but names gla"),
        (LADDER.format(name="gated_average", more=TWO_BIASES), None, {}, f"varies {BIAS}"),
    ],
)
def test_what_cannot_be_entered_is_refused(tmp_path, text, name, flags, message):
    with pytest.raises(InputError, match=message):
        chosen(tmp_path, text, name, flags)


@pytest.mark.parametrize(
    ("name", "more", "flags"),
    [
        ("gated_average", "", {}),
        ("gated_average+transformer", "", {}),
        ("gated_average", "config.model.heads = 4", {}),
        ("transformer", "config.model.name = 'gated_average'", {}),
        ("gated_average", TWO_BIASES, {BIAS: "3.0"}),
    ],
)
def test_frontier_trains_the_model_that_run_does(tmp_path, capsys, name, more, flags):
    entrant = chosen(tmp_path, LADDER.format(name=name, more=more), flags=flags)
    config = with_flags(load_config(find_config(str(tmp_path / "mine.py"))), flags)
    config = with_overrides(config, {"train.optimizer": "muon_unscaled"})  # The protocol's.
    assert resolve(entrants.configs(entrant, is_full=False)["load"]) == resolve(config)
    assert "note" not in capsys.readouterr().err


def test_what_the_protocol_replaces_is_named_and_a_flag_must_count(tmp_path, capsys):
    chosen(tmp_path, EXAMPLE)
    assert "model.layers, model.width, signature, task, train" in capsys.readouterr().err
    flags = {"model.state_size": "4"}
    configs = entrants.configs(entrants.chosen_model(None, "transformer", flags), False, flags)
    with pytest.raises(InputError, match=r"model\.state_size=4: it changes nothing"):
        resolve(configs["easy"])


def test_a_users_mixer_gets_the_protocols_size_and_search(tmp_path):
    for part, config in entrants.configs(chosen(tmp_path, EXAMPLE), is_full=True).items():
        trials = resolve(config)
        assert len(trials) == (3 if part == "easy" else 9)
        for trial in trials:
            assert parts.part_of(trial) == part
            parts.check_follows(part, trial, costs.parameter_count(trial.assembly.model))


@pytest.mark.parametrize("ladder", parts.LADDERS)
def test_the_protocols_parameters_are_those_of_its_transformer(ladder):
    (trial,) = resolve(_ladders.ladder(ladder))
    assert costs.parameter_count(trial.assembly.model) == FRONTIER["parameters"][ladder]


@pytest.fixture
def tiny_protocol(monkeypatch):
    """One rung on each ladder, and a few steps."""
    small = {
        "model": {"layers": 1, "width": 16, "mlp_ratio": 0},
        "train": {
            "optimizer": "muon_unscaled",
            "steps": 4,
            "decay_share": 0,
            "warmup_steps": 1,
            "token_budget": 9000,
            "validation_examples": 64,
        },
        "eval": {"examples": 64},
        "signature": {"pairs": 0},
    }
    tasks = {
        "load": {"name": "pointer_chasing", "num_keys": 4, "num_types": 4, "rung_records": (4,)},
        "hop": {"name": "pointer_chasing", "num_keys": 4, "num_types": 4, "rung_hops": (1,)},
        "easy": {"name": "atrpp", "max_nodes": 8, "num_keys": 8},
    }
    protocol = {part: {**small, "task": task} for part, task in tasks.items()}
    monkeypatch.setitem(FRONTIER, "parts", protocol)
    (trial,) = resolve(_ladders.ladder("load"))
    count = costs.parameter_count(trial.assembly.model)
    monkeypatch.setitem(FRONTIER, "parameters", {"load": count, "hop": count})
    monkeypatch.setattr(entries, "shipped_entries", list)
    monkeypatch.setattr("atrpp_jax.leaderboard.frontier.page.STATE_AT_RECORDS", 4)
    parts.standard.cache_clear()
    yield
    parts.standard.cache_clear()


@pytest.mark.slow
def test_a_first_look_grows_into_an_entry(tiny_protocol, tmp_path, capsys):
    def command(*arguments):
        given = ["--model=transformer", f"--workdir={tmp_path}", *arguments]
        return frontier.main(frontier.parser().parse_args(given, argparse.Namespace(overrides={})))

    assert command() == 0
    assert "This is a first look" in capsys.readouterr().out
    assert "transformer (yours)" in (tmp_path / "frontier.html").read_text()
    assert not (tmp_path / "entry.json").exists()

    assert command("--full") == 0
    printed = capsys.readouterr()
    assert "first look" not in printed.out and "2 of 3 trials to run" in printed.err
    entry = json.loads((tmp_path / "entry.json").read_text())
    rungs = load(tmp_path / "load").rungs
    assert len(rungs) == 5  # Three rates, and two more seeds.
    accuracies = [run["accuracies"][0] for run in entry["load"]["runs"]]
    assert sorted(accuracies) == pytest.approx(sorted(rungs["accuracy"]), abs=1e-4)

    workdirs = [str(tmp_path / part) for part in parts.PARTS]
    leaderboard.entry(argparse.Namespace(paths=workdirs, output=str(tmp_path / "entries")))
    assert json.loads((tmp_path / "entries/transformer.json").read_text()) == entry
    on_validation = {
        stored.trial.train.learning_rate: stored.metrics[-1]["rung_accuracy"]
        for stored in load(tmp_path / "load").select(seed=0)
    }
    chosen_rate = entry["load"]["config"]["train"]["learning_rate"]
    assert on_validation[chosen_rate] == max(on_validation.values())
    with pytest.raises(InputError, match="no trial of the easy part"):
        leaderboard.entry(argparse.Namespace(paths=workdirs[:2], output=str(tmp_path / "none")))
