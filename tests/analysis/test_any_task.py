"""The plots and the report find a task's splits in what is stored, whatever they are called."""

import re

import pytest

from atrpp_jax import InputError, load, plots, stats
from tests.analysis.conftest import add_trial, edit

GENERAL_SPLITS = ("train", "validation", "test")


def add_own_task(workdir, shifted=(), groups=None, signature=False, **task):
    """Two learning rates on a task with these shifted splits, and `groups[split]` as breakdown."""
    splits = [*GENERAL_SPLITS, *shifted]

    def change_record(record):
        record["task"].update(
            floors=dict.fromkeys(splits, 0.25), shifted_splits=shifted, has_anchors=False, **task
        )
        record["mechanism"] = ""
        if not signature:
            record["files"]["signature"] = None
            del record["files"]["certificate"]

    def change_evaluation(evaluation):
        def row(split, errors):
            scores = {"errors": errors, "count": 1000, "accuracy": 1 - errors / 1000}
            return {**evaluation["splits"][0], **scores, "split": split, "floor": 0.25}

        evaluation["breakdown"] = [
            {**row(split, 10 * splits.index(split)), "group": group, "value": value}
            for split, (group, values) in (groups or {}).items()
            for value in values
        ]
        evaluation["splits"] = [row(split, 10 * index) for index, split in enumerate(splits)]

    def change_signature(stored):
        first = stored["measurements"][0]
        stored.update(measurements=[first], anchor_interval=[None, None])
        stored["components"] = {"anchor_score": None, "query_score": 0.9, "read_depth": 0.5}

    for rate in (0.01, 0.02):
        folder = add_trial(workdir, {"train.learning_rate": rate})
        edit(folder / "trial.json", change_record)
        edit(next(folder.glob("evaluation-*")), change_evaluation)
        edit(next(folder.glob("signature-*.json")), change_signature)


def headings(page):
    return re.findall(r"<h[23]>(.*?)</h", page)


def points(figure):
    return figure.axes[0].lines[0].get_xydata().tolist()


def test_a_task_with_three_splits_and_nothing_else_gets_a_report(tmp_path, report):
    add_own_task(tmp_path)
    assert headings(report(tmp_path, mechanisms=True)) == [
        "mamba2 (tuned) learning_rate=0.01",
        "Settings chosen on validation",
        "Accuracy against train.learning_rate, on validation",
        "Accuracy on each split",
        "Learning curves",
        "Variants",
        "Trials",
    ]


def test_a_signature_with_no_anchors_and_one_corruption_gets_its_figures(tmp_path, report):
    add_own_task(tmp_path, ["noisy"], signature=True)
    page = report(tmp_path, mechanisms=True)
    assert {"Sig across seeds", "Similarity"} <= set(headings(page))
    assert page.count("Restoration by layer") == 1 and "anchor score" not in page


def test_a_split_of_longer_examples_is_found_under_any_name(tmp_path):
    groups = {"test": ("digits", ["2", "3 to 4"]), "long": ("digits", ["8"])}
    add_own_task(tmp_path, ["noisy", "long"], groups)
    figure = plots.length_extrapolation(load(tmp_path))
    assert points(figure) == [[2, 0.98], [4, 0.98], [8, 0.96]]
    assert figure.axes[0].get_xlabel() == "digits" and "long" in figure.axes[0].get_ylabel()
    with pytest.raises(InputError, match="two tails"):
        plots.flipflop_errors(load(tmp_path))


def test_a_shift_that_comes_in_degrees_is_found_under_any_name(tmp_path):
    add_own_task(tmp_path, ["noisy"], {"noisy": ("noise", ["0.1", "1e-05"])})
    figure = plots.accuracy_under_shift(load(tmp_path))
    assert points(figure) == [[1e-5, 0.97], [0.1, 0.97]]
    assert figure.axes[0].get_ylabel() == "noisy accuracy"


def test_two_tails_are_found_under_any_names(tmp_path, report):
    groups = {"test": ("gap", ["1", "2 to 3"]), "rare": ("gap", ["1", "4 to 7"])}
    add_own_task(tmp_path, ["rare", "common"], groups)
    figure = plots.flipflop_errors(load(tmp_path))
    assert points(figure) == [[0.04, 0.03]] and figure.axes[0].get_xlabel().endswith("common")
    found = headings(report(tmp_path))
    assert "Accuracy against train.learning_rate, on rare" in found and "Length" not in found


def test_values_that_are_not_numbers_give_no_line(tmp_path, report):
    add_own_task(tmp_path, ["far"], {"test": ("hops", ["few", "many"]), "far": ("hops", ["9"])})
    page = report(tmp_path)
    assert "<td>many" in page and not {"Accuracy by hop count", "Length"} & set(headings(page))


def test_a_tasks_own_facts_are_listed_as_text(tmp_path, report):
    add_own_task(tmp_path, facts={"states": "<b>7"})
    assert "<td>states <td>&lt;b&gt;7" in report(tmp_path)


@pytest.mark.parametrize("task", [{"floor_kind": "measured"}, {"floor_kind": "exact"}, {}])
def test_only_a_measured_floor_is_said_to_be_so(tmp_path, report, task):
    add_own_task(tmp_path, **task)
    page, results = report(tmp_path), load(tmp_path)
    said = [
        "guessing scores 0.250 (measured on sampled examples, and not derived)" in page,
        "<td>0.250 (measured)" in page,
        "0.250 (measured)" in stats.best(results).to_latex(),
        plots.accuracy_by_split(results).axes[0].lines[-1].get_label() == "measured floor",
    ]
    assert set(said) == {task.get("floor_kind") == "measured"}
    assert (re.search(r"<td>0\.250 ?<", page) is None) == said[0]
