import shutil

import pandas as pd
import pytest

import atrpp_jax
from atrpp_jax import InputError, plots
from atrpp_jax.storage import absolute
from atrpp_jax.storage.workdir import read_trial
from tests.commands import ROOT

pytestmark = pytest.mark.slow

(RELEASED,) = (ROOT / "tests/stored/solved-format-1/trials").glob("mamba2_transformer-*")
CONFIG = read_trial(absolute(RELEASED))["config"]


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "trial.json"]
    return {path: path.read_bytes() for path in files}


def test_a_released_trial_gains_a_certificate_and_keeps_all_that_it_had(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "trials" / RELEASED.name)
    before, old = contents(folder), atrpp_jax.load(tmp_path)
    assert set(old.table.store) == {""} and "no certificate yet" in repr(old)

    results = atrpp_jax.run(CONFIG, tmp_path)
    added, _diagnosis, evaluation = sorted(contents(folder).keys() - before.keys())
    assert added.name.startswith("certificate-") and evaluation.name.startswith("evaluation-")
    assert before.items() < contents(folder).items()
    assert results.table.errors.tolist() == old.table.errors.tolist()
    assert results.table.seen_share.notna().all() and old.table.seen_share.isna().all()
    row = pd.read_csv(tmp_path / "results.csv").iloc[0]
    assert (row.mechanism, row.binding, row.store) == ("bind_then_read", "residual", "cache")
    assert row.program in repr(results) and row.program in (tmp_path / "report.html").read_text()
    sig = results.signatures.isel(trial=0)
    assert sig.sel(component="binding_residual") > 0.9 > 0.1 > sig.sel(component="store_state")

    history = atrpp_jax.over_training(folder)
    last = history.iloc[-1]
    assert history.step.tolist() == atrpp_jax.load_model(folder).stored_steps
    assert (last.accuracy, last.program) == (results.table.accuracy[2], row.program)
    stored = sig.to_series()
    assert last[stored.index].tolist() == pytest.approx(stored.tolist(), abs=1e-4, nan_ok=True)
    assert last.binding_kept > 0.5 and last.store_kept > 0.5
    curve = plots.over_training(history, results).axes[0].lines[0]
    assert curve.get_ydata().tolist() == results.curves.validation_accuracy.tolist()
    with pytest.raises(InputError, match="the stored steps are"):
        atrpp_jax.over_training(folder, steps=[7])

    whole = added.read_text()
    added.write_text(whole.replace('"cache"', '"state"', 1))
    with pytest.warns(UserWarning, match="computing it again"):
        atrpp_jax.run(CONFIG, tmp_path)
    assert added.read_text() == whole


def test_a_copy_without_checkpoints_stays_complete(tmp_path):
    without = shutil.ignore_patterns("checkpoints")
    folder = shutil.copytree(RELEASED, tmp_path / "trials" / RELEASED.name, ignore=without)
    with pytest.warns(UserWarning, match="gain no new evaluation or diagnosis or certificate"):
        results = atrpp_jax.run(CONFIG, tmp_path)
    assert set(results.table.status) == {"complete"}
    assert (folder / "trial.json").read_text() == (RELEASED / "trial.json").read_text()
