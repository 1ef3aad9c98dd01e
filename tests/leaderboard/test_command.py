"""`atrpp frontier`: which model it takes, and a first look that grows into an entry."""

import argparse
import csv
import json

import pytest

from atrpp_jax import InputError, load
from atrpp_jax.leaderboard import protocol, remarks
from atrpp_jax.leaderboard.axes import AXES, SIZES
from atrpp_jax.leaderboard.protocol import FIRST_LOOK, Protocol, Run
from atrpp_jax.leaderboard.training import AxisTraining
from atrpp_jax.models.matching import cost_of
from atrpp_jax.running import runner
from atrpp_jax.training import padding
from atrpp_jax.training.program import Program
from experiments import entrants, frontier, leaderboard
from tests.test_docs import examples

MIXER_ALONE, *_, CONFIG = examples("mixer.md")
EXAMPLE = f"{MIXER_ALONE}\n\n{CONFIG}"
SECOND_MIXER = "\natrpp_jax.register_mixer('other', GatedAverage)\n"
AVERAGE = {"model.name": "gated_average"}
BIAS = "model.mixers.gated_average.keep_bias"
AS_CONFIGURED = {**AVERAGE, BIAS: 1.0}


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
            {"model.name": "gated_average+transformer"},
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


def first_trial(axis, model, size="small", flagged=()):
    protocol = Protocol(axis, size, FIRST_LOOK)
    run = Run(protocol.groups[0], protocol.budgets[-1], 0.01, 0)
    return AxisTraining(protocol, model, flagged)._trials([run])[0]


def test_what_the_protocol_replaces_is_named_and_a_flag_must_count(tmp_path, capsys):
    chosen(tmp_path, EXAMPLE)
    assert "model.layers, model.width, signature, task, train" in capsys.readouterr().err
    flags = {"model.state_size": "4"}
    with pytest.raises(InputError, match=r"model\.state_size=4: it changes nothing"):
        first_trial("capacity", entrants.chosen_model(None, "transformer", flags), flagged=flags)


@pytest.mark.parametrize(("axis", "size"), [*((x, "small") for x in AXES), ("length", "large")])
def test_every_axis_matches_the_state_and_has_one_shape(axis, size):
    trial = first_trial(axis, {"model.name": "gated_deltanet"}, size)
    Protocol(axis, size).check_followed_by(trial)
    task, model, _ = trial.assembly
    assert cost_of(model, "state", 64) == pytest.approx(SIZES[size][axis].state, rel=0.06)
    if size == "small":
        program = Program.of(task, model, trial.train)
        rungs = range(len(task.rung_tasks) or 1)
        assert len({padding.padded_shape(program, rung) for rung in rungs}) == 1


def test_a_hybrid_is_its_recurrent_half_with_attention_added():
    half, hybrid = (first_trial("capacity", {"model.name": x}) for x in ("gla", "gla+transformer"))
    assert (hybrid.model.width, hybrid.model.layers) == (half.model.width, 2)


def test_the_chunks_of_a_users_mixer_are_left_alone(tmp_path):
    assert first_trial("length", chosen(tmp_path, EXAMPLE)).model.chunk_size == 64
    assert first_trial("length", {"model.name": "kda"}).model.chunk_size == 1
    assert first_trial("length", {"model.name": "gla"}).model.chunk_size == 64


def command(workdir, *arguments):
    given = ["--model=transformer", f"--workdir={workdir}", *arguments]
    return frontier.main(frontier.parser().parse_args(given, argparse.Namespace(overrides={})))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--axes=capacity,trackin", "axes='trackin'.*tracking"),
        ("--axes=", "axes=''"),
        ("--longer=3", r"longer=3.*\(1, 4, 16, 64\)"),
        ("--axes= Length ", "another experiment's frontier.html"),
    ],
)
def test_bad_flags_and_anothers_page_are_refused_with_nothing_written(tmp_path, flag, message):
    (tmp_path / "frontier.html").write_text("kept")
    with pytest.raises(InputError, match=message):
        command(tmp_path, flag)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_a_trial_that_runs_out_of_memory_gets_no_score(monkeypatch, tmp_path):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(runner._Worker, "compile_ahead", lambda *_: None)
    monkeypatch.setattr(runner._Worker, "_train", fail)
    with pytest.raises(InputError, match=r"has no score \(out of memory"):
        command(tmp_path, "--axes=length")
    assert not (tmp_path / "profile.csv").exists()


@pytest.mark.slow
def test_a_first_look_grows_into_an_entry(monkeypatch, tmp_path, capsys):
    for axis in ("capacity", "atrpp"):
        few = SIZES["small"][axis]._replace(steps=4, examples=64, layers=1, width=16)
        monkeypatch.setitem(SIZES["small"], axis, few)
    monkeypatch.setattr(protocol, "ENTRY", protocol.Seeds(100, (0, 1, 2)))
    monkeypatch.setattr("atrpp_jax.leaderboard.entry.SHIPPED_FOLDER", tmp_path / "of other rules")

    def rows():
        return list(csv.DictReader((tmp_path / "profile.csv").read_text().splitlines()))

    assert command(tmp_path, "--axes=atrpp") == 0
    printed = capsys.readouterr().out
    assert "in a row, in 4 steps" in printed and f"{tmp_path} --full" in printed
    (longer,) = (one for one in load(tmp_path / "atrpp") if one.trial.train.steps == 4)
    assert {row["part"] or "test": float(row["score"]) for row in rows()} == pytest.approx(
        {split: longer.score(split) for split in longer.floors}, abs=1e-4
    )
    assert "transformer (yours)" in (tmp_path / "frontier.html").read_text()
    assert not (tmp_path / "entry.json").exists()
    with pytest.raises(InputError, match=r"model\.name.*a workdir of its own"):
        command(tmp_path, "--axes=length", "--model=lstm")

    assert command(tmp_path, "--axes=capacity", "--full") == 0
    assert "first look" not in capsys.readouterr().out
    assert [row["axis"] for row in rows()] == ["capacity"]
    entry = json.loads((tmp_path / "entry.json").read_text())
    assert len(entry["axes"]["capacity"]["runs"]) == len(load(tmp_path / "capacity")) >= 16

    leaderboard.entry(argparse.Namespace(paths=[str(tmp_path)], output=str(tmp_path / "entries")))
    made = tmp_path / "entries/transformer.json"
    assert json.loads(made.read_text()) == entry
    assert leaderboard.validate(argparse.Namespace(paths=[str(made)])) == 0
    with pytest.raises(InputError, match="no folder of an axis"):
        leaderboard.entry(argparse.Namespace(paths=[str(tmp_path / "atrpp")], output="unused"))


@pytest.mark.parametrize(("default", "warnings"), [("atrpp_jax.SHARED", 0), ("4", 1)])
def test_an_nnx_mixer_follows_the_protocols_heads_or_is_warned(tmp_path, default, warnings):
    imports, _, nnx_mixer, _ = examples("mixer.md")
    with_heads = nnx_mixer.replace("keep=0.9", f"keep=0.9, heads={default}")
    with_heads = with_heads.replace("rngs), keep", "rngs), keep / heads")
    model = chosen(tmp_path, imports.partition("class")[0] + with_heads)
    trials = {axis: first_trial(axis, model) for axis in ("capacity", "tracking")}
    heads = [trial.assembly.model.own_mixers["decay"].heads for trial in trials.values()]
    assert heads == ([4, 4] if warnings else [1, 4])
    found = remarks.on_heads(trials, "small")
    assert len(found) == warnings and all("has 4 against 1 on capacity." in x for x in found)
