import functools
import shutil
from pathlib import Path

import pytest

from atrpp_jax import load, plots, storage
from atrpp_jax.analysis import pages
from atrpp_jax.analysis.report import write_report
from experiments import EXAMPLE_RESULTS

SSM = "mamba2 (tuned)"  # The variant of the shipped results that is no Transformer.
_MECHANISM_PLOTS = ("attribution", "certificate", "example", "signatures", "similarity")


@pytest.fixture
def workdir(tmp_path):
    """A copy of the shipped results of `quickstart`."""
    return shutil.copytree(EXAMPLE_RESULTS, tmp_path / "run")


def edit(path, change):
    """As if a run had stored other values, so with the checksum of those."""
    values = storage.read_record(path)
    change(values)
    storage.write_record(path, values)


def trial_files(workdir, pattern="trial.json"):
    return sorted(workdir.glob(f"trials/*/{pattern}"))


@pytest.fixture
def report(monkeypatch):
    """Writes a workdir's report without its images, and gives its text on one line.

    Heatmaps and certificates have many axes, which are slow to make, so a test asks for those.
    """
    monkeypatch.setattr(pages, "as_file", lambda *_: b"")  # Drawing takes most of the time.

    def write(workdir, mechanisms=False):
        with monkeypatch.context() as patch:
            for name in () if mechanisms else _MECHANISM_PLOTS:
                patch.setattr(plots, name, lambda *_: plots.style.Figure())
            write_report(load(workdir), storage.absolute(workdir))
        return " ".join((workdir / "report.html").read_text().split())

    return write


def add_trial(workdir, fields=None, seed=0, status="complete", log_loss=0.1, **accuracies):
    """Adds a copy of a shipped trial, with these config fields and accuracies by split."""
    source = trial_files(Path(EXAMPLE_RESULTS))[0].parent
    folder = workdir / "trials" / f"trial-{len(trial_files(workdir)):04}"
    shutil.copytree(source, folder)

    def change_record(record):
        record["config"]["seeds"] = [seed]
        for field, value in (fields or {}).items():
            *sections, name = field.split(".")
            functools.reduce(dict.get, sections, record["config"])[name] = value
        if status != "complete":
            record.update(status=status, files={}, mechanism="")

    def change_scores(evaluation):
        for row in evaluation["splits"]:
            row["log_loss"] = log_loss
            row["accuracy"] = accuracies.get(row["split"], row["accuracy"])

    edit(folder / "trial.json", change_record)
    edit(next(folder.glob("evaluation-*")), change_scores)
    return folder
