"""Choosing settings on validation, in `stats.best` and in the report."""

import html
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

from atrpp_jax import InputError, load, plots, stats, storage
from atrpp_jax.analysis import pages
from atrpp_jax.analysis.gallery import Gallery
from tests.analysis.conftest import SSM, add_trial, edit

RATE = "train.learning_rate"
AWKWARD_LABEL = r"[a_b] 5% & c|d <i>e</i> \f\| $g$ #{h} ~^ *j* `k` --"


def add_variant(workdir, fields, seeds=3, validation=0.9, test=0.9, **options):
    """Seeds whose accuracies are spread evenly about the given means."""
    for seed, offset in enumerate(0.01 * (np.arange(seeds) - (seeds - 1) / 2)):
        scores = {"validation": validation + offset, "test": test + offset}
        add_trial(workdir, fields, seed, **scores, **options)


def only_row(workdir, **options):
    (row,) = stats.best(load(workdir), **options).table.to_dict("records")
    return row


@pytest.fixture
def disagreeing(tmp_path):
    """For each model, the best rate on validation is the worst on test."""
    for name, rates in {"mamba2": (0.01, 0.02, 0.04), "transformer": (0.04, 0.01, 0.02)}.items():
        for rate, validation, test in zip(rates, (0.7, 0.9, 0.8), (0.95, 0.6, 0.85), strict=True):
            add_variant(tmp_path, {"model.name": name, RATE: rate}, 3, validation, test)
    return tmp_path


def test_validation_chooses_and_test_is_reported_as_the_summary_gives_it(disagreeing):
    results = load(disagreeing)
    choice = stats.best(results)
    table = choice.table
    assert table["architecture"].tolist() == [SSM, "transformer"]
    assert table["settings"].tolist() == ["learning_rate=0.02", "learning_rate=0.01"]
    assert table[["tried", "validation", "mean"]].to_numpy() == pytest.approx(
        np.array([[3, 0.9, 0.6]] * 2)
    )
    shared = ["seeds", "failed", "mean", "standard_error", "low", "high", "floor", "solved"]
    summary = stats.summary(results).loc[table["variant"], shared]
    np.testing.assert_array_equal(table[shared].to_numpy(float), summary.to_numpy(float))
    assert [stored.fields[RATE] for stored in choice.results] == [0.02] * 3 + [0.01] * 3
    assert choice.results.references().keys() == results.references().keys()


def test_another_split_can_be_reported_and_plays_no_part_either(tmp_path):
    add_variant(tmp_path, {RATE: 0.01}, validation=0.8, length=0.9)
    add_variant(tmp_path, {RATE: 0.02}, validation=0.9, length=0.3)
    row = only_row(tmp_path, split="length")
    assert (row["settings"], row["mean"]) == ("learning_rate=0.02", pytest.approx(0.3))
    assert "optimistic" in repr(stats.best(load(tmp_path), split="validation"))


def test_a_tie_goes_to_the_lower_log_loss_and_then_to_the_name(tmp_path):
    for rate, log_loss, test in (
        (0.01, None, 0.9),
        (0.02, 0.3, 0.9),
        (0.04, 0.2, 0.8),
        (0.03, 0.2, 0.7),
    ):
        add_variant(tmp_path, {RATE: rate}, test=test, log_loss=log_loss)
    assert only_row(tmp_path)["settings"] == "learning_rate=0.03"


def test_rounding_does_not_break_a_tie(tmp_path):
    for rate, log_loss, accuracies in ((0.01, 0.2, (0.1, 0.2)), (0.02, 0.1, (0.15, 0.15))):
        for seed, accuracy in enumerate(accuracies):
            add_trial(tmp_path, {RATE: rate}, seed, log_loss=log_loss, validation=accuracy)
    assert only_row(tmp_path)["settings"] == "learning_rate=0.02"


@pytest.mark.parametrize(("status", "said"), [("failed", "failed"), ("running", "did not finish")])
def test_a_lone_survivor_loses_to_a_complete_variant(tmp_path, report, status, said):
    add_variant(tmp_path, {RATE: 0.02}, validation=0.8)
    add_trial(tmp_path, {RATE: 0.01}, validation=1.0)
    for seed in (1, 2):
        add_trial(tmp_path, {RATE: 0.01}, seed, status)
    row = only_row(tmp_path)
    assert row["settings"] == "learning_rate=0.02"
    assert f"the other variants' seeds, 2 {said}" in row["note"]
    assert ("may change" in row["note"]) == (status == "running")
    assert "<h3>mamba2 (tuned) learning_rate=0.02</h3>" in report(tmp_path)
    assert "2 of 6 trials" in plots.accuracy_against(load(tmp_path), RATE).axes[0].get_title("left")


def test_a_winners_failed_seed_shows_in_every_form(tmp_path):
    add_variant(tmp_path, {RATE: 0.01}, seeds=4, validation=0.3)
    add_variant(tmp_path, {RATE: 0.02})
    add_trial(tmp_path, {RATE: 0.02}, 3, "failed")
    choice, row = stats.best(load(tmp_path)), only_row(tmp_path)
    assert (row["seeds"], row["failed"], len(choice.results)) == (4, 1, 4)
    for text in (repr(choice), choice.to_latex(), choice.to_markdown(), choice._repr_html_()):
        assert "4 (1 failed)" in text and "failed seed scores the floor" in " ".join(text.split())
        assert "0.731" in text  # Three seeds at 0.9, and one at 0.225.


def test_a_winner_with_fewer_seeds_says_so_and_one_seed_has_no_interval(tmp_path):
    add_variant(tmp_path, {RATE: 0.01}, validation=0.8)
    add_variant(tmp_path, {RATE: 0.02}, seeds=1)
    row = only_row(tmp_path)
    assert "another variant has 3 seeds, and this has 1" in row["note"] and np.isnan(row["low"])
    assert "0.900 & 0.900 & - & 0.225" in stats.best(load(tmp_path)).to_latex()


def test_an_architecture_with_no_finished_seed_keeps_a_row(tmp_path):
    for rate in (0.01, 0.02):
        add_trial(tmp_path, {RATE: rate}, status="failed")
    row = only_row(tmp_path)
    assert np.isnan(row["mean"]) and row["settings"] == "" and "nothing was chosen" in row["note"]


@pytest.mark.parametrize(
    ("field", "values", "column"),
    [
        ("task.num_keys", (12, 13), "task"),
        ("eval.seed", (0, 1), "eval.seed"),
        ("eval.examples", (64, 2048), "eval.examples"),
        ("model.source", ("aaa", "bbb"), "model.source"),
        ("label", ("first", "second"), "architecture"),
    ],
)
def test_unlike_variants_never_compete(tmp_path, field, values, column):
    for value, validation in zip(values, (0.5, 0.9), strict=True):
        add_trial(tmp_path, {field: value}, validation=validation)
    choice = stats.best(load(tmp_path))
    assert choice.table["validation"].tolist() == [0.5, 0.9]
    assert choice.table[column].is_unique and column in repr(choice).splitlines()[0]


def test_two_versions_of_a_tasks_code_never_compete(disagreeing):
    results = load(disagreeing).select(model="mamba2")
    for stored in results:
        stored.fields["task.source"] = "new" if stored.fields[RATE] == 0.01 else "old"
    assert stats.best(results).table["task.source"].tolist() == ["new", "old"]


def test_a_failed_seed_counts_although_it_never_read_the_file(tmp_path):
    add_variant(tmp_path, {RATE: 0.02, "eval.file": "rows"}, seeds=2, validation=0.8)
    add_trial(tmp_path, {RATE: 0.01, "eval.file": "rows"}, validation=1.0)
    add_trial(tmp_path, {RATE: 0.01, "eval.file": "rows"}, 1, "failed")
    assert only_row(tmp_path)["settings"] == "learning_rate=0.02"


def test_by_keeps_a_fields_values_as_rows(tmp_path):
    for layers, rate, validation in ((4, 0.01, 0.5), (4, 0.02, 0.6), (16, 0.01, 0.9)):
        add_trial(tmp_path, {"model.layers": layers, RATE: rate}, validation=validation)
    assert only_row(tmp_path)["settings"] == "layers=16, learning_rate=0.01"
    table = stats.best(load(tmp_path), by="model.layers").table
    assert table[["model.layers", "settings", "tried"]].to_numpy().tolist() == [
        [4, "learning_rate=0.02", 2],
        [16, "", 1],
    ]


def test_a_field_may_be_absent_from_some_trials(disagreeing):
    results, option = load(disagreeing), "model.mixers.leaky.leak"
    for stored in results.select(model="transformer"):
        stored.fields[option] = 1 if stored.fields[RATE] == 0.01 else 2
    table = stats.best(results, by=[option]).table
    assert table[[option, "tried"]].to_numpy().tolist() == [[None, 3], [1, 1], [2, 2]]
    labels = [line.get_label() for line in plots.accuracy_against(results, option).axes[0].lines]
    assert f"{SSM}, learning rate 0.02 (not swept)" in [" ".join(text.split()) for text in labels]
    titles = [figure["title"] for figure in Gallery(storage.absolute(disagreeing)).sweeps(results)]
    assert f"Accuracy against {option}, on validation" in titles


def test_a_task_without_the_split_is_not_called_unsolved(tmp_path):
    add_trial(tmp_path, length=0.99)
    folder = add_trial(tmp_path, {"task.num_keys": 13})
    edit(folder / "trial.json", lambda record: record["task"]["floors"].pop("length"))
    edit(next(folder.glob("evaluation-*")), lambda evaluation: evaluation["splits"].pop())
    solved = stats.best(load(tmp_path), split="length").table["solved"]
    assert solved[0] == 1 and solved[1] is pd.NA


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda results: stats.best(results, by="train.learning_rat"), f"did you mean '{RATE}'"),
        (lambda results: stats.best(results, by=3), "by=3: give a config field"),
        (lambda results: stats.best(results, split="tset"), "did you mean 'test'"),
        (lambda results: stats.best(results.table), "give what atrpp_jax.load returns"),
        (lambda results: stats.best(results).to_latex(digits=-1), "digits=-1"),
    ],
)
def test_a_bad_argument_gets_one_line(tmp_path, call, message):
    for rate in (0.01, 0.02):
        add_trial(tmp_path, {RATE: rate})
    with pytest.raises(InputError, match=message) as raised:
        call(load(tmp_path))
    assert "\n" not in str(raised.value)


@pytest.fixture
def awkward(tmp_path):
    add_variant(tmp_path, {"label": AWKWARD_LABEL + "\nend"})
    return stats.best(load(tmp_path))


def test_a_label_stays_text_in_markdown_and_in_a_notebook(awkward):
    markdown_it = pytest.importorskip("markdown_it")
    rendered = markdown_it.MarkdownIt().enable(["table", "strikethrough"]).render
    for page in (rendered(awkward.to_markdown()), awkward._repr_html_()):
        label, tried, *_ = re.findall(r"<td[^>]*>([^<]*)</td>", page)
        assert (html.unescape(label).split(), tried) == (
            [*AWKWARD_LABEL.split(), "end", "(tuned)"],
            "1",
        )


def test_a_label_stays_text_in_latex(awkward):
    assert (
        r"{[}a\_b{]} 5\% \& c\textbar{}d \textless{}i\textgreater{}e\textless{}/i\textgreater{} "
        r"\textbackslash{}f\textbackslash{}\textbar{} \$g\$ \#\{h\} \textasciitilde{}"
        r"\textasciicircum{} {*}j{*} \textasciigrave{}k\textasciigrave{} -{}- "
        r"end (tuned) & 1 & 3 & "
    ) in awkward.to_latex()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_latex_compiles_and_fits_the_page(tmp_path):
    for layers, rate in ((2, 0.01), (4, 0.02)):
        add_trial(tmp_path, {"label": AWKWARD_LABEL, "model.layers": layers, RATE: rate})
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    table = stats.best(load(tmp_path)).to_latex()
    (tmp_path / "paper.tex").write_text(start + table + r"\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout


def test_the_report_orders_chooses_and_draws_sweeps_on_validation(disagreeing, report, monkeypatch):
    figures = []
    monkeypatch.setattr(pages, "as_file", lambda figure, *_: figures.append(figure) or b"")
    monkeypatch.setattr("atrpp_jax.analysis.report._MOST_VARIANTS_PLOTTED", 2)
    page = report(disagreeing)
    winners = ["mamba2 (tuned) learning_rate=0.02", "transformer learning_rate=0.01"]
    assert re.findall(r'"model"> <h3>(.*?)</h3>', page) == winners
    assert "<td>mamba2 (tuned)<td>learning_rate=0.02<td>3<td>3<td>0.900<td>0.600" in page
    (axes,) = {x for figure in figures for x in figure.axes if x.get_xlabel() == "learning rate"}
    assert axes.get_ylabel() == "validation accuracy"
    assert axes.lines[1].get_ydata() == pytest.approx([0.7, 0.9, 0.8])


def test_the_reports_grid_is_on_validation(tmp_path, report, monkeypatch):
    figures = []
    monkeypatch.setattr(pages, "as_file", lambda figure, *_: figures.append(figure) or b"")
    for layers, rate in ((2, 0.01), (2, 0.02), (4, 0.01), (4, 0.02)):
        add_trial(tmp_path, {"model.layers": layers, RATE: rate}, validation=layers * rate)
    report(tmp_path)
    by_last_label = {figure.axes[-1].get_ylabel(): figure for figure in figures if figure.axes}
    grid = by_last_label["mean validation accuracy"].axes[0]
    assert grid.images[0].get_array().tolist() == [[0.02, 0.04], [0.04, 0.08]]


def test_a_report_with_nothing_to_choose_has_no_such_table(workdir, report):
    assert "Settings chosen" not in report(workdir, mechanisms=True)
