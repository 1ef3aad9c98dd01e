"""What a release stored opens whole. Never remake these folders: a failure needs a migration.

Each has a `figures.json`, with what a release reported of its trials and what their models gave.
"""

import json
import re
import runpy
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import atrpp_jax
from atrpp_jax import InputError, storage
from atrpp_jax.running.placement import place
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.runner import run_trials
from atrpp_jax.storage import migrate
from atrpp_jax.storage import workdir as layout
from tests.commands import contents

STORED = Path(__file__).parent / "stored"
WORKDIRS = sorted(path.parent.name for path in STORED.glob("*/figures.json"))
CHAINED = "chained-format-2"
FIRST, CONTINUED, WARM = (
    f"gla_kda-{name}-seed0" for name in ("66b4d1c5136a", "7c55c6a770c6", "82d2204bf30a")
)
AS_IT_WAS = {"train.optimizer": "muon_unscaled", "model.mixers.gla.tuned": True}


def figures(name):
    return json.loads((STORED / name / "figures.json").read_text())


def registered(name):
    """The workdir's own config, if it has one, whose mixers and task are then registered."""
    path = STORED / name / "config.py"
    return runpy.run_path(str(path))["get_config"]() if path.exists() else None


def vouched_for():
    """The chained workdir's config. Another JAX traces its mixer to another program."""
    config = registered(CHAINED)
    try:
        place(resolve(with_overrides(config, AS_IT_WAS)), storage.absolute(STORED / CHAINED))
    except InputError as refusal:
        (config.same_code,) = re.findall(r"same_code=(\S+)", str(refusal))
    return config


def test_the_present_format_has_a_stored_workdir():
    records = STORED.glob("*/trials/*/trial.json")
    versions = {json.loads(path.read_text())["format_version"] for path in records}
    assert versions == set(range(1, layout.FORMAT_VERSION + 1))


@pytest.mark.parametrize("name", WORKDIRS)
def test_its_figures_stay_without_the_users_code_and_reading_writes_nothing(name):
    before = contents(STORED / name)
    results = atrpp_jax.load(STORED / name)
    assert not [note for note in results.notes_on_files() if "negative denominator" not in note]
    table = results.table.query("split == 'test'").set_index("trial")
    found = json.loads(table.to_json(orient="index"))
    assert found.keys() == figures(name).keys()
    for trial, expected in figures(name).items():
        expected.pop("logits", None)
        assert {key: found[trial][key] for key in expected} == pytest.approx(expected, abs=1e-6)
    assert contents(STORED / name) == before


@pytest.mark.parametrize("name", WORKDIRS)
def test_its_models_give_the_logits_that_they_gave(name):
    registered(name)
    for trial, expected in figures(name).items():
        if expected["status"] == "complete":
            model = atrpp_jax.load_model(STORED / name / "trials" / trial)
            logits = jax.jit(model.module.apply)(model.variables, np.array([[1, 2, 3]]))
            np.testing.assert_allclose(logits[0, -1, :3], expected["logits"], atol=1e-4)


def test_stored_trials_say_what_they_were_and_a_users_mixer_stays_the_users():
    stored = atrpp_jax.load(STORED / CHAINED).select(trial=FIRST)
    ((trial, record),) = [(one.trial, one.record) for one in stored]
    assert trial.train.optimizer == "muon_unscaled" and record["own_mixers"] == ["kda"]
    assert dict(trial.model.mixers) == {"gla": {"tuned": True}}


@pytest.mark.parametrize(("devices", "precision"), [("2 x cpu", "auto"), ("1 x L4", "float32")])
def test_the_old_default_precision_stays_where_it_differs_from_auto(devices, precision):
    record = json.loads((STORED / CHAINED / "trials" / FIRST / "trial.json").read_text())
    record["versions"]["devices"] = devices
    assert migrate.trial(record)["config"]["train"]["precision"] == precision


def test_the_same_config_is_another_experiment_and_the_refusal_says_how_to_go_on():
    trials = resolve(vouched_for())
    with pytest.raises(InputError, match="another experiment") as refusal:
        place(trials, storage.absolute(STORED / CHAINED))
    for name, value in AS_IT_WAS.items():
        assert f"--config.{name}={value}" in str(refusal.value)


def test_trials_are_found_by_their_settings_with_those_that_they_start_from():
    path, config = storage.absolute(STORED / CHAINED), vouched_for()

    def names(overrides):
        trials = resolve(with_overrides(config, AS_IT_WAS | overrides))
        return [folder.name for folder in place(trials, path).values()]

    assert names({"seeds": (0, 1)}) == [FIRST, FIRST.replace("seed0", "seed1")]
    first = path / "trials" / FIRST
    assert names({"train.steps": 8, "train.continue_from": first}) == [CONTINUED]
    assert names({"train.init_from": first}) == [WARM]


@pytest.mark.slow
def test_a_stored_checkpoint_goes_on_as_the_release_went_on(tmp_path):
    shutil.copytree(STORED / CHAINED / "trials" / FIRST, tmp_path / "trials" / FIRST)
    longer = {"train.steps": 8, "train.continue_from": tmp_path, "signature.pairs": 0}
    trials = resolve(with_overrides(vouched_for(), AS_IT_WAS | longer))
    assert run_trials(trials, storage.absolute(tmp_path)) == 0
    (continued,) = (stored for stored in atrpp_jax.load(tmp_path) if stored.continues)
    expected = figures(CHAINED)[CONTINUED]
    assert continued.continues == expected["continues"]
    assert continued.score("test", "log_loss") == pytest.approx(expected["log_loss"], abs=1e-3)


def test_a_last_position_that_fails_counts_in_an_evaluation_that_has_only_a_breakdown(tmp_path):
    folder = shutil.copytree(STORED / "solved-format-1", tmp_path / "old")
    assert all(stored.solved for stored in atrpp_jax.load(folder))
    for path in folder.glob("trials/*/evaluation-*"):
        evaluation = storage.read_record(path)
        row = {**evaluation["breakdown"][0], "split": "test", "group": "position", "count": 100}
        evaluation["breakdown"] += [{**row, "value": "9 to 16", "errors": 20, "accuracy": 0.8}]
        storage.write_json(path, evaluation)
    assert all("positions 9 to 16 is 0.800" in one.reason for one in atrpp_jax.load(folder))


@pytest.mark.parametrize("damage", [{"model": {"name": 3}}, {"train": {"curriculum": 1}}])
def test_an_old_record_that_no_release_wrote_is_damage(tmp_path, damage):
    path = next((STORED / "format-1").glob("trials/*/trial.json"))
    record = json.loads(path.read_text())
    record["config"] |= damage
    (tmp_path / "trials/one").mkdir(parents=True)
    (tmp_path / "trials/one/trial.json").write_text(json.dumps(record))
    with pytest.warns(UserWarning, match="skipping the damaged trial one"):
        assert not len(atrpp_jax.load(tmp_path))


def edited_copy(source, target, seed=0, devices="2 x cpu", **train):
    """A stored trial without its checkpoints, as if it had run with these settings."""
    folder = target / "trials" / f"{source.name}-{seed}"
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("checkpoints"))
    record = storage.read_record(folder / "trial.json")
    record["config"]["seeds"], record["versions"]["devices"] = [seed], devices
    record["config"]["train"] |= train
    storage.write_record(folder / "trial.json", record)


def test_seeds_that_trained_in_float32_on_other_devices_stay_one_variant(tmp_path):
    (source,) = (STORED / "format-2").glob("trials/transformer*")
    edited_copy(source, tmp_path)
    edited_copy(source, tmp_path, seed=1, devices="1 x L4")
    results = atrpp_jax.load(tmp_path)
    assert {stored.variant for stored in results} == {"transformer"}
    overrides = {"seeds": (0, 1), "train.precision": "float32"}
    trials = resolve(with_overrides(next(iter(results)).record["config"], overrides))
    assert list(place(trials, storage.absolute(tmp_path)).values()) == [
        stored.folder for stored in results
    ]


def test_models_that_trained_under_other_muons_say_so_wherever_they_are_compared(tmp_path):
    ssm, transformer = sorted((STORED / "format-2").glob("trials/*"))
    edited_copy(ssm, tmp_path)
    edited_copy(transformer, tmp_path, optimizer="muon_debiased")
    results = atrpp_jax.load(tmp_path)
    for text in (repr(results), atrpp_jax.stats.best(results).to_markdown().replace("\\", "")):
        assert "muon_unscaled" in text and "muon_debiased" in text
    assert len(results.select(tuned=True, optimizer="muon_unscaled")) == 1
