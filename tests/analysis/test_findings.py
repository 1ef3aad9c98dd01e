"""The sentences that open the report, and the flags that they offer."""

import dataclasses
import re
import shlex

import pytest

from atrpp_jax import load, storage
from atrpp_jax.analysis import diagnosis_text, findings
from atrpp_jax.analysis.gallery import Gallery
from atrpp_jax.analysis.labels import task_label, trial_label, variant_label
from atrpp_jax.analysis.next_steps import next_step
from atrpp_jax.interventions.diagnosis.reading import Failure
from atrpp_jax.training.trainer import DIVERGED
from tests.analysis.conftest import add_trial, edit, trial_files
from tests.commands import FLIPFLOP, results, run

RATE = "train.learning_rate"


def step_of(workdir):
    trials = list(load(workdir))
    return next_step(trials, trials, storage.absolute(workdir))


def test_seeds_that_agree_get_one_sentence(workdir):
    assert findings.how(list(load(workdir).select(model="transformer"))) == [
        "In all 3 seeds, it joins each key to its record in the residual stream, "
        "keeps what it has read in a cache that grows with each token, and looks up the parent's "
        "key and then the answer."
    ]


def test_what_is_true_of_one_seed_is_not_said_of_the_others(workdir):
    def swap_the_stores(certificate):
        for score in certificate["scores"]:
            if score["measurement"] == "store":
                score["hypothesis"] = "state" if score["hypothesis"] == "cache" else "cache"

    edit(trial_files(workdir, "certificate-*")[-1], swap_the_stores)
    seeds = list(load(workdir).select(model="transformer"))
    shared, most, odd = findings.how(seeds)
    assert shared.startswith("In all 3 seeds") and "keeps" not in shared
    assert most.startswith("In seeds 0 and 1, it keeps what it has read in a cache")
    assert odd == "In seed 2, it keeps what it has read in a state of fixed size."
    assert next_step(seeds, seeds, workdir).command == "--config.seeds=0,1,2,3,4,5,6,7,8,9"


def test_seeds_that_agree_share_a_panel(workdir, monkeypatch):
    monkeypatch.setattr(Gallery, "_drawn", lambda _, title, figure: {"figure": figure})
    (shown,) = Gallery(workdir).certificates(load(workdir).select(model="transformer"))
    (axes,) = shown["figure"].axes
    assert axes.get_title("left").startswith("transformer, seed 0 (it agrees with seeds 1 and 2)")


def test_every_model_of_a_large_sweep_gets_its_sentences(tmp_path, report):
    for number in range(14):
        add_trial(tmp_path, {RATE: 0.001 * (number + 1)}, validation=0.99)
    add_trial(tmp_path, {"label": "worst"}, validation=0.3)
    assert re.findall(r'"model"> <h3>(\w+)', report(tmp_path)) == ["mamba2", "worst"]


def test_a_failure_with_no_diagnosis_is_still_named(tmp_path):
    add_trial(tmp_path, length=0.4)
    line = findings.failures(list(load(tmp_path)))[-1]
    assert line.startswith("It does not solve length (longer examples than in training): its acc")
    assert "length" not in findings.also_solves(list(load(tmp_path)))


@pytest.mark.parametrize(("source", "cure"), [("", "more keys in training"), ("1", "a layer more")])
def test_only_our_own_split_of_new_keys_is_told_to_train_on_more(tmp_path, source, cure):
    add_trial(tmp_path)
    (stored,) = load(tmp_path)
    task = dataclasses.replace(stored.trial.task, source=source)
    stored.trial = dataclasses.replace(stored.trial, task=task)
    repair = {"repair": "hop 1", "setting": "", "share": 0.9, "low": 0.8, "high": 1, "control": 0}
    facts = {"is_rung": False, "was_trained": None, "errors": 99, "accuracy": 0.5, "floor": 0.25}
    failure = Failure({"on": "heldout_keys", "repairs": [repair], **facts})
    assert diagnosis_text.sentence_of(stored, failure).endswith(f"Try {cure}.")


def test_the_opening_has_none_of_the_codes_of_the_tables(workdir, report):
    opening = report(workdir).partition('<details class="section"')[0]
    assert not re.search(r"in_mixer|key0|hop_in|anchor|verdict|direct_retrieval", opening)


def test_labels_put_settings_in_words_and_leave_a_users_text(tmp_path):
    for rate, nodes in ((0.01, 8), (0.02, 12)):
        add_trial(tmp_path, {"label": "mine with_x=1", RATE: rate, "task.max_nodes": nodes})
    first = next(iter(load(tmp_path)))
    assert variant_label(first) == "mine with_x=1 (tuned), max nodes 8, learning rate 0.01"
    assert trial_label(first).endswith("0.01, seed 0") and task_label(first) == "atrpp, max nodes 8"


@pytest.mark.parametrize(
    ("error", "wanted"),
    [(DIVERGED, "--config.train.learning_rate=0.01 --workdir="), ("ValueError: mine", "")],
)
def test_only_a_run_that_diverged_is_told_to_lower_its_rate(tmp_path, error, wanted):
    folder = add_trial(tmp_path, {RATE: 0.03}, status="failed")
    edit(folder / "trial.json", lambda record: record.update(error=error))
    assert step_of(tmp_path).command.partition(str(tmp_path))[0] == wanted
    assert findings.failures(list(load(tmp_path))) == [f"It stopped with an error: {error}."]


def test_a_flag_that_would_flatten_a_sweep_is_not_offered(tmp_path):
    for steps in (100, 200):
        add_trial(tmp_path, {"train.steps": steps, "label": str(steps)}, test=0.5)
    trials = list(load(tmp_path))
    step = next_step(trials[:1], trials, storage.absolute(tmp_path))
    assert "in your sweep" in step.text and not step.command


def test_an_axis_of_a_profile_is_offered_no_flag_that_would_break_the_protocol(tmp_path):
    add_trial(tmp_path / "hops", {"match": "recurrent_state"}, test=0.5)
    add_trial(tmp_path / "unmatched", test=0.5)
    assert "--config.train.steps" in step_of(tmp_path / "hops").command
    (tmp_path / "frontier.html").touch()
    assert "--config.train.steps" in step_of(tmp_path / "unmatched").command
    step = step_of(tmp_path / "hops")
    assert "frontier.html says what to run" in step.text and not step.command


def test_each_version_of_a_users_code_gets_its_own_sentences(tmp_path, report):
    for source, accuracy in (("old", 0.99), ("new", 0.5)):
        add_trial(tmp_path, {"model.source": source}, validation=accuracy)
    assert re.findall(r'"model"> <h3>[^<]*source=(\w+)', report(tmp_path)) == ["old", "new"]


def test_a_setting_that_is_not_the_best_keeps_its_warnings(tmp_path, report):
    add_trial(tmp_path, {RATE: 0.01}, validation=0.99)
    folder = add_trial(tmp_path, {RATE: 0.02}, validation=0.5, test=0.91)
    edit(next(folder.glob("evaluation-*")), lambda x: x["splits"][2].update(floor=0.9))
    assert "learning_rate=0.02: It does not solve test: its accuracy is 0.910" in report(tmp_path)


@pytest.mark.slow
def test_the_offered_flags_train_on_from_where_it_stopped(tmp_path):
    command = ["experiments.run", *FLIPFLOP, "--config.train.steps=4", "--workdir=a run"]
    flags = shlex.split(run(*command, cwd=tmp_path).stdout.splitlines()[-1])
    run(*command, *flags, cwd=tmp_path)
    row = results(tmp_path / "a run-longer")[0]
    assert row["steps"] == "8" and row["continues"]
