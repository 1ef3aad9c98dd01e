"""A user's task, from its data to its report, and then without its code."""

import contextlib
import runpy
import shutil

import jax
import numpy as np
import pandas as pd
import pytest

import atrpp_jax
from atrpp_jax import InputError, storage
from atrpp_jax.storage import workdir as layout
from atrpp_jax.tasks.registry import TASKS
from tests.commands import ROOT, results, run
from tests.running.test_code_versions import change_named_by_refusal
from tests.tasks.own_tasks import Copy, FullCopy
from tests.tasks.test_own_tasks import edited

pytestmark = pytest.mark.slow

CONFIG = {
    "task": {"name": "copy", "length": 9},
    "model": {"layers": 2, "width": 32, "heads": 2, "mlp_ratio": 0},
    "train": {"steps": 600, "stop_accuracy": 1.0, "curriculum": {"fade_steps": 20}},
    "eval": {"examples": 128},
    "signature": {"pairs": 16},
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    atrpp_jax.register_task("copy", FullCopy)
    atrpp_jax.run(CONFIG, path := tmp_path_factory.mktemp("copy"))
    del TASKS["copy"]
    return path


@pytest.fixture
def workdir(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_its_results_open_without_its_code(workdir):
    (workdir / "report.html").unlink()
    done = run("experiments.report", workdir, "--figures=png")
    assert "warning" not in done.stderr and "damaged" not in (workdir / "report.html").read_text()
    assert list(workdir.glob("figures/*example*"))
    loaded = atrpp_jax.load(workdir)
    table = loaded.table.set_index("split")
    assert table.solved["test"] and list(table.index) == [*FullCopy.splits]
    assert table.error_low.isna().all()  # A row has several answers, whose errors go together.
    assert table.curriculum["test"] == "hints from 0.45 to 0.00"
    assert set(loaded.breakdown.query("split == 'test'").value) == set("012345678")
    # The word's last letter is not in the query, so only its own position can bring it there.
    by_role = loaded.attributions().isel(trial=0, layer=0)
    assert by_role.sel(role="edited/token") == pytest.approx(1)
    assert by_role.sel(role="before the edit/token") == 0
    with pytest.raises(InputError, match="register a task of your own first"):
        atrpp_jax.load_model(*loaded.folders.values())


def test_an_edit_to_its_sampler_never_returns_the_old_results(workdir):
    def two_letters(self, key, split):
        tokens, _, features = FullCopy.sample(self, key, split)
        return *self.encode(tokens[: len(tokens) // 2] % 2), features

    atrpp_jax.register_task(
        "copy", edited(FullCopy, sample=two_letters, exact_floor=lambda *_: 2 / 3)
    )
    with pytest.raises(InputError, match="the code of the task copy has changed"):
        atrpp_jax.run(CONFIG, workdir)
    (folder,) = workdir.glob("trials/*")
    with pytest.warns(UserWarning, match="another program than in training"):
        assert atrpp_jax.load_model(folder).pairs().clean[:, :3].max() == 1

    other = atrpp_jax.run(CONFIG, workdir.parent / "other", {"signature.pairs": 0})
    both = atrpp_jax.load(workdir, workdir.parent / "other").table
    assert len(other) == 1 and both.variant.nunique() == both.task.nunique() == 2

    atrpp_jax.register_task("copy", edited(FullCopy, vocabulary=("b", "a", "c", "SEP")))
    with pytest.raises(InputError, match="its vocabulary has changed"):
        atrpp_jax.load_model(folder)


def test_an_edit_to_its_floor_is_evaluated_again_on_the_same_weights(workdir):
    before = sorted(workdir.glob("trials/*/checkpoints/*"))
    atrpp_jax.register_task("copy", edited(FullCopy, exact_floor=lambda *_: None))
    table = atrpp_jax.run(CONFIG, workdir).table
    assert sorted(workdir.glob("trials/*/checkpoints/*")) == before
    assert set(table.floor_kind) == {"measured"} and (table.floor != 1 / 3).all()
    assert "measured" in (workdir / "report.html").read_text()


def test_another_program_keeps_its_trials_only_if_it_is_vouched_for(workdir):
    (folder,) = map(storage.absolute, workdir.glob("trials/*"))
    record = layout.read_trial(folder)
    record["config"]["task"]["source"] = "as another JAX traced it"
    layout.write_trial(folder, {**record, "versions": {**record["versions"], "jax": "0.9.0"}})
    atrpp_jax.register_task("copy", FullCopy)
    change = change_named_by_refusal(CONFIG, workdir)
    assert list(atrpp_jax.run(CONFIG, workdir, {"same_code": change}).folders) == [folder.name]


def test_a_sweep_over_its_fields_names_them_and_not_its_hashes(tmp_path):
    atrpp_jax.register_task("copy", Copy)
    sweep = atrpp_jax.sweep.values("task.length", (2, 3))
    table = atrpp_jax.run({**CONFIG, "sweep": sweep}, tmp_path, {"train.steps": 0}).table
    assert set(table.variant) == {"transformer length=2", "transformer length=3"}
    assert set(table.task) == {"copy length=2", "copy length=3"}
    assert pd.read_csv(tmp_path / "signatures.csv").empty


def test_it_is_sampled_built_and_trained_from_files_by_the_commands(tmp_path):
    shutil.copy(ROOT / "tests/tasks/own_tasks.py", tmp_path)
    (tmp_path / "study.py").write_text(
        "import atrpp_jax, own_tasks\n"
        "atrpp_jax.register_task('copy', own_tasks.FullCopy)\n"
        f"get_config = lambda: {CONFIG!r}\n"
    )
    config = "--config=study.py"
    sampled = run("atrpp_jax", "data", "sample", config, "--count=1", cwd=tmp_path).stdout
    assert '"SEP"' in sampled and '"targets": [' + 9 * "null, " + '"' in sampled
    run("atrpp_jax", "data", "build", config, "--data_dir=data", "--count=4096", cwd=tmp_path)
    (features,) = tmp_path.glob("data/copy/*/*/features.json")
    assert "feature_place" in features.read_text()
    stored = "--config.train.data_dir=data"
    run("atrpp_jax", "run", config, stored, "--config.signature.pairs=0", cwd=tmp_path)
    (test,) = [row for row in results(tmp_path / "runs/study") if row["split"] == "test"]
    assert float(test["accuracy"]) > 0.95


def test_a_stored_workdir_of_a_users_task_and_mixer_opens_with_and_without_their_code(tmp_path):
    """Never remake this folder. If this fails, the change needs a migration."""
    workdir = shutil.copytree(ROOT / "tests/stored/own-code-format-2", tmp_path / "old")
    (folder,) = workdir.glob("trials/*")
    stored = atrpp_jax.load(workdir).select({"model.mixers.sum.scale": 0.5})
    assert stored.table.query("split == 'test'").accuracy.tolist() == [1]

    signature = np.load(*folder.glob("signature-*.npz"))
    config = runpy.run_path(str(workdir / "config.py"))["get_config"]()
    if jax.__version__ != layout.read_trial(storage.absolute(folder))["versions"]["jax"]:
        with contextlib.suppress(pytest.fail.Exception):  # It may trace the code as that one did.
            config.same_code = change_named_by_refusal(config, workdir)
    assert list(atrpp_jax.run(config, workdir).folders) == [folder.name]
    first, last = (atrpp_jax.load_model(folder, step=step) for step in (0, 200))
    pairs = last.pairs(count=16)
    stored = signature["test/first_letter/0/terms/patched_positions"]
    np.testing.assert_allclose(last.patch(pairs, site="terms").patched, stored, atol=1e-4)
    assert not np.allclose(first.patch(pairs, site="terms").patched, stored, atol=1e-2)
