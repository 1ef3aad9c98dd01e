"""What the tables and the report may claim, on stored trials that are edited into hard cases."""

import csv
import io
import re
import shutil

import numpy as np
import pytest
from matplotlib.colors import to_hex

import atrpp_jax
from atrpp_jax import load, plots, stats, storage
from atrpp_jax.analysis import tables
from atrpp_jax.analysis.copying import copy_trials
from tests.analysis.conftest import SSM, edit, trial_files
from tests.commands import ROOT, contents, results
from tests.running.test_runner import run


def change_rows(workdir, part, wanted, **values):
    def change(evaluation):
        for row in evaluation[part]:
            if wanted.items() <= row.items():
                row.update(values)

    edit(trial_files(workdir, "evaluation-*")[0], change)


def test_a_model_that_always_says_null_is_unsolved_whatever_was_stored(workdir):
    change_rows(workdir, "splits", {"split": "test"}, accuracy=0.905, floor=0.9)
    change_rows(workdir, "breakdown", {"split": "test", "value": "non-NULL"}, accuracy=0.0)
    loaded = load(workdir)
    first = next(iter(loaded))
    assert first.record["mechanism"] == "direct_retrieval" and first.mechanism == "unsolved"
    assert len(loaded.select(solved=True)) == 5
    assert "In seed 0, it does not solve test: its accuracy is 0.905" in repr(loaded)
    change_rows(workdir, "splits", {"split": "test"}, accuracy=0.99)
    assert "non-NULL accuracy is 0.000" in next(iter(load(workdir))).reason


def test_each_split_has_its_own_count_of_solved_seeds(workdir):
    change_rows(workdir, "splits", {"split": "heldout_structures"}, accuracy=0.5)
    loaded = load(workdir).select(model="mamba2")
    assert stats.summary(loaded).loc[SSM, "solved"] == 3
    assert stats.summary(loaded, "heldout_structures").loc[SSM, "solved"] == 2


def test_one_pair_gives_no_verdict_and_no_interval(workdir, report):
    def drop(signature):
        signature["measurements"][0].update(pairs=16, dropped_share=15 / 16)

    edit(trial_files(workdir, "signature-*.json")[-1], drop)
    loaded = load(workdir)
    row = loaded.table.query("split == 'test'").iloc[-1]
    assert (row["mechanism"], row["solved"], row["pairs_kept"]) == ("", True, 1)
    assert np.isnan(row["anchor_low"]) and "1 of 16 pairs" in row["reason"] in repr(loaded)
    assert "it has no verdict: " in report(workdir)
    assert stats.signature_summary(loaded).loc[("transformer", "anchor_score"), "seeds"] == 2


def test_a_runaway_loss_is_in_the_warning_column(workdir):
    change_rows(workdir, "splits", {"split": "test"}, log_loss=7e14)
    warned = load(workdir).table.query("split == 'test'")["warning"].tolist()
    assert "log-loss of 7e+14" in warned[0] and not any(warned[1:])


@pytest.mark.slow
def test_a_signature_of_format_1_is_corrected_beside_the_old_one(tmp_path):
    workdir = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "old")
    with pytest.warns(UserWarning, match="negative denominator"):
        old = next(iter(load(workdir).select(model="transformer").comparable()))
    before = {
        path: data for path, data in contents(old.folder).items() if path.name != "trial.json"
    }
    (new,) = atrpp_jax.run(old.record["config"], workdir).select(model="transformer")
    assert before.items() <= contents(old.folder).items() and not new.outdated_signature
    arrays = np.load(old.folder / old.signature["arrays"])
    for row in new.signature["measurements"]:
        prefix = "{split}/{corruption}/{hops}/{site}".format(**row)
        gaps = arrays[f"{prefix}/clean"] - arrays[f"{prefix}/corrupted"]
        assert row["dropped_share"] == np.mean(gaps < 0.5)


def test_the_anchor_score_of_format_1_is_corrected_on_loading(workdir):
    path = trial_files(workdir, "signature-*.json")[-1]
    arrays, prefix = dict(np.load(path.with_suffix(".npz"))), "test/referent_document/1/block_input"
    clean, corrupted, patched = (arrays[f"{prefix}/{x}"] for x in ("clean", "corrupted", "patched"))
    clean[:40] = corrupted[:40] - 0.51
    np.savez(path.with_suffix(".npz"), **arrays)
    edit(path, lambda signature: signature.pop("arrays_checksum", None))
    kept = clean - corrupted >= 0.5
    restored = (patched[kept, :, 1].T - corrupted[kept]) / (clean - corrupted)[kept]
    *_, last = load(workdir)
    assert last.pairs == (kept.sum(), 128)
    assert last.anchor[0] == pytest.approx(restored.mean(1).max(), abs=1e-6)


def test_seeds_on_different_files_share_no_mean_and_each_file_has_its_own_floor(tmp_path):
    rows = tmp_path / "rows"
    for seed, text in enumerate(("w1r1r1\nw1i0r1\n", "W1 R1 R1\r\nw1i0r1", "w1r1r1\nw1r1w0r0\n")):
        rows.write_text(text)
        run(tmp_path / "run", seeds=(seed,), eval__file=str(rows), train__steps=0)
    summary = stats.summary(load(tmp_path / "run"), "file")
    assert sorted(zip(summary["seeds"], summary["floor"], strict=True)) == [(1, 0.75), (2, 1.0)]


def test_a_report_ranks_each_task_alone_and_names_it(workdir, report):
    for path in trial_files(workdir)[:3]:
        edit(path, lambda record: record["config"]["task"].update(null_rate=0.2))
    page = report(workdir)
    tables_of = dict(re.findall(r"<h3>Variants: (.*?)</h3>(.*?)</table>", page))
    assert list(tables_of) == ["atrpp null_rate=0.1", "atrpp null_rate=0.2"]
    assert ["mamba2" in table for table in tables_of.values()] == [False, True]
    assert {row["task"] for row in results(workdir, "summary.csv")} == set(tables_of)
    assert repr(load(workdir)).startswith("task ")


def test_a_report_says_what_it_leaves_out(workdir, report, monkeypatch):
    for path in trial_files(workdir):
        for extra in (10, 20):
            copy = shutil.copytree(path.parent, f"{path.parent}-{extra}")
            edit(
                storage.absolute(copy) / "trial.json",
                lambda record, extra=extra: record["config"].update(
                    seeds=[record["config"]["seeds"][0] + extra]
                ),
            )
    trial_files(workdir)[0].write_text("{")
    monkeypatch.setattr("atrpp_jax.analysis.gallery._MOST_CERTIFICATES", 1)
    with pytest.warns(UserWarning, match="damaged trial"):
        page = report(workdir)
    assert "Only 9 of 17 trials are covered" in page and "Skipping the damaged trial" in page


def test_few_shared_components_give_no_similarity(workdir):
    def keep_four(signature):
        signature["components"] |= dict.fromkeys(list(signature["components"])[4:])

    edit(trial_files(workdir, "signature-*.json")[0], keep_four)
    loaded = load(workdir)
    for table in (stats.similarity(loaded), stats.reference_similarity(loaded)):
        assert table.iloc[0].isna().all() and table.iloc[1:, 1:].notna().all(axis=None)
    assert stats.clusters(loaded).isna().tolist() == [True] + [False] * 5
    groups = [loaded.select(model=name) for name in ("mamba2", "transformer")]
    assert np.isnan(stats.permutation_test(*groups)["p_value"])


def test_a_model_has_one_colour_in_every_figure(workdir):
    def colour(figure):
        (line,) = [x for axes in figure.axes for x in axes.lines if x.get_label() == "transformer"]
        return to_hex(line.get_color())

    everything = load(workdir)
    alone, colours = everything.select(model="transformer"), set()
    for loaded in (everything, alone):
        figures = [plots.accuracy_by_split, plots.signatures, plots.length_extrapolation]
        colours |= {colour(plot(loaded)) for plot in figures}
        colours.add(colour(plots.accuracy_against(loaded, "model.layers")))
    colours.add(to_hex(plots.learning_curves(alone).axes[0].lines[0].get_color()))
    assert len(colours) == 1


@pytest.mark.parametrize("label", ["a\rb", "a\r\nb", 'a,"b"\n'])
def test_a_label_stays_in_its_cell(workdir, label):
    edit(trial_files(workdir)[0], lambda record: record["config"].update(label=label))
    rows = list(csv.DictReader(io.StringIO(tables.to_csv(load(workdir).table), newline="")))
    assert len(rows) == 36 and rows[0]["variant"] == f"{label} (tuned)"


def test_a_copy_keeps_trials_whose_folders_have_one_name(workdir, tmp_path):
    other, target = (
        shutil.copytree(workdir, tmp_path / "other"),
        storage.absolute(tmp_path / "copy"),
    )
    edit(trial_files(other)[0], lambda record: record["config"].update(label="other"))
    for sources in ([workdir], [other], [workdir, other]):
        copy_trials(load(*sources), target)
    assert len(trial_files(tmp_path / "copy")) == 7
    assert (
        load(target)
        .table.drop(columns="trial")
        .equals(load(workdir, other).table.drop(columns="trial"))
    )
    assert len(load(target).curves) == len(load(workdir, other).curves)
