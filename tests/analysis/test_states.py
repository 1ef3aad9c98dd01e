"""The size of the state: matching it, and accuracy against it."""

import flax.linen as nn
import jax.numpy as jnp
import pytest

import atrpp_jax
from atrpp_jax import InputError, load, plots, stats, storage, sweep
from atrpp_jax.analysis import pages
from atrpp_jax.analysis.gallery import Gallery
from atrpp_jax.running.description import describe_model
from atrpp_jax.running.resolve.cautions import cautions
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.trial import TrialRun
from tests.analysis.conftest import add_trial, edit

TASK = {"name": "mqar", "length": 16, "pairs": 2, "vocabulary_size": 40, "test_length": 32}
MODEL = {"layers": 2, "width": 16, "heads": 2}


class Average(atrpp_jax.Mixer):
    @nn.compact
    def __call__(self, x):
        return jnp.cumsum(nn.Dense(x.shape[-1])(x), 1) / jnp.arange(1, x.shape[1] + 1)[:, None]


class StatedAverage(Average):
    def state_floats(self, length):
        return self.config.width


class FixedAverage(Average):
    def state_floats(self, length):
        return 7


def matched(names, **fields):
    entries = sweep.values("model.name", names)
    return resolve({"task": TASK, "model": MODEL, "match": "state", "sweep": entries, **fields})


def test_models_are_matched_to_the_state_of_the_configs_own_or_to_a_target():
    atrpp_jax.register_mixer("average", StatedAverage)
    # Each of two layers keeps: a key and a value for each of 16 tokens; c and h; one vector.
    per_width = {"transformer": 2 * 2 * 16, "lstm": 2 * 2, "average": 2}
    for target, state in ((None, 16 * 64), (512, 512)):
        trials = matched(list(per_width), match_target=target)
        assert [trial.model.width for trial in trials] == [state // n for n in per_width.values()]
        assert {trial.match_target for trial in trials} == {state}


def test_a_recurrent_state_leaves_attention_out_and_widens_a_model_at_most_threefold():
    widths = {"gla": 28, "gla+transformer": 28, "window": 12, "transformer": 16, "lstm": 48}
    entries = [{"model.name": name, "model.layers": 1 + ("+" in name)} for name in widths]
    sizes = {"match": "recurrent_state", "match_target": 400, "model": {"width": 16, "heads": 1}}
    trials = resolve({"task": {"name": "flipflop", "length": 32}, "sweep": entries, **sizes})
    assert {trial.name: trial.model.width for trial in trials} == widths
    notes = {trial.name: " ".join(found) for trial, found in cautions(trials).items()}
    assert "keeps 392 numbers" in notes["gla+transformer"] and "-76.0% off" in notes["lstm"]
    assert not notes.get("transformer")


def test_a_match_that_is_not_exact_says_by_how_much():
    trials = matched(["transformer", "lstm"], match_target=1000)
    (of_attention,), of_lstm = cautions(trials).values()
    assert "width 16 it keeps 1,024 numbers, which is +2.4% off 1,000" in of_attention
    assert not of_lstm


@pytest.mark.parametrize(
    ("mixer", "target", "message"),
    [
        (Average, 64, "state of average is unknown.*state_floats"),
        (FixedAverage, 64, "is 14 whatever the width"),
        (StatedAverage, 6, r"nearest average \(width \d\) has a state of \d, which is off 6 by"),
    ],
)
def test_a_state_that_cannot_be_matched_is_refused(mixer, target, message):
    atrpp_jax.register_mixer("average", mixer)
    with pytest.raises(InputError, match=message):
        matched(["average"], match_target=target)


def test_attentions_state_is_counted_at_the_length_of_a_longer_split():
    attention, lstm = (describe_model(x)["states"] for x in matched(["transformer", "lstm"]))
    assert attention["test"] == lstm["test"] == {"size": 1024, "length": 16}
    assert (attention["length"]["size"], lstm["length"]["size"]) == (2048, 1024)


def test_a_stored_trial_gains_the_state_that_its_mixer_has_come_to_give(tmp_path):
    task = {"name": "flipflop", "length": 16}  # Its floors need no measuring.
    config = {"task": task, "model": {**MODEL, "name": "average"}, "signature": {"pairs": 0}}
    runs = []
    for mixer in (Average, StatedAverage):
        atrpp_jax.register_mixer("average", mixer)
        runs.append(TrialRun(*resolve(config), storage.absolute(tmp_path)))
        if mixer is Average:
            runs[0].start()
    assert runs[0].trial.identity == runs[1].trial.identity
    assert runs[1].record["model"]["state_size"] is None
    assert runs[1]._restated_sizes["states"]["test"]["size"] == 2 * 16


def add_sized(workdir, name, width, state, longer=None, rate=0.01, **accuracies):
    def resize(record):
        record["model"]["state_size"] = state
        record["states"] = {
            "test": {"size": state, "length": 50},
            "length": {"size": longer or state, "length": 100},
        }

    fields = {"model.name": name, "model.width": width, "train.learning_rate": rate}
    edit(add_trial(workdir, fields, **accuracies) / "trial.json", resize)


@pytest.fixture
def sizes(tmp_path):
    """At the LSTM's smaller size, the best rate on validation is the worst on test."""
    add_sized(tmp_path, "lstm", 16, 100, rate=0.01, validation=0.6, test=0.5)
    add_sized(tmp_path, "lstm", 16, 100, rate=0.02, validation=0.4, test=0.7)
    add_sized(tmp_path, "lstm", 32, 200, validation=0.8, test=0.8)
    add_sized(tmp_path, "transformer", 16, 1000, longer=2000, test=0.9)
    add_sized(tmp_path, "window", 16, None, test=0.3)
    return load(tmp_path)


def points(figure):
    lines = [line for line in figure.axes[0].lines if line.get_marker() != "None"]
    return {line.get_label(): line.get_xydata().tolist() for line in lines}


def test_the_figure_has_the_best_on_validation_at_each_state_and_names_what_it_lacks(sizes):
    figure = plots.accuracy_against(sizes, "state_size")
    assert points(figure) == {"lstm": [[100, 0.5], [200, 0.8]], "transformer": [[1000, 0.9]]}
    assert figure.axes[0].get_xlabel() == "numbers in the state, after 50 tokens"
    assert "Not shown: window. The state is unknown" in figure.get_supxlabel()
    grid = plots.accuracy_grid(sizes, "state_size", "train.learning_rate")
    assert "Not shown: window" in grid.get_supxlabel()
    with pytest.raises(InputError, match=r"nothing to draw\. Not shown: window"):
        plots.accuracy_against(sizes.select(model="window"), "state_size")


def test_on_a_longer_split_attention_has_its_larger_state(sizes):
    drawn = points(plots.accuracy_against(sizes, "state_size", "length"))
    assert [x for x, _ in drawn["lstm"] + drawn["transformer"]] == [100, 200, 2000]
    attention = sizes.select(model="transformer")
    assert stats.best(attention, split="length").table["state_size"].tolist() == [2000]
    by_split = attention.table.set_index("split")["state_size"]
    assert (by_split["test"], by_split["length"]) == (1000, 2000)


def test_best_keeps_each_state_as_a_row(sizes):
    table = stats.best(sizes, by="state_size").table
    assert table["state_size"].fillna(0).tolist() == [100, 200, 1000, 0]
    assert table["mean"].tolist() == [0.5, 0.8, 0.9, 0.3]
    assert table["settings"].tolist() == ["learning_rate=0.01", "", "", ""]
    assert stats.best(sizes).table["state_size"].fillna(0).tolist() == [200, 1000, 0]


def test_the_report_has_the_figure_if_a_model_comes_in_several_sizes(sizes, monkeypatch):
    monkeypatch.setattr(pages, "as_file", lambda *_: b"")
    gallery = Gallery(storage.absolute("unused"))
    first, *_ = gallery.sweeps(sizes)
    assert first["title"] == "Accuracy against state" and "Not shown: window" in first["text"]
    assert not gallery.sweeps(sizes.select(model=["transformer", "window"]))


def test_a_model_is_drawn_only_at_the_size_of_task_that_it_was_scored_on(tmp_path):
    for name, nodes in (("lstm", 8), ("lstm", 12), ("transformer", 8)):
        add_trial(tmp_path, {"model.name": name, "task.max_nodes": nodes}, test=0.5)
    drawn = points(plots.accuracy_against(load(tmp_path), "task.max_nodes"))
    assert drawn == {"lstm": [[0, 0.5], [1, 0.5]], "transformer": [[0, 0.5]]}


def test_a_long_legend_is_not_cut_off(tmp_path):
    for length in range(12):
        add_trial(tmp_path, {"label": f"a model with a rather long name (trained on {length=})"})
    figure = plots.accuracy_by_split(load(tmp_path))
    (legend,) = figure.legends
    assert legend.get_window_extent().height <= figure.bbox.height


def test_the_report_shows_test_against_a_field_that_evaluate_set(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "as_file", lambda *_: b"")
    evaluated = {"trained_on": "max_nodes=4", "fields": ["max_nodes"]}
    for nodes in (8, 12):
        folder = add_trial(tmp_path, {"task.max_nodes": nodes})
        edit(folder / "trial.json", lambda record: record.update(evaluated=evaluated))
    (figure,) = Gallery(storage.absolute("unused")).sweeps(load(tmp_path))
    assert figure["title"] == "Accuracy against task.max_nodes, on test"
