"""A seed that fails scores the floor in every mean, so that no survivor stands for it."""

import numpy as np
import pytest

from atrpp_jax import load, plots, stats
from atrpp_jax.leaderboard.measures import scores_of
from tests.analysis.conftest import add_trial
from tests.commands import results

RATE = "train.learning_rate"
FLOOR = 0.225
MEAN = (1 + 1 + FLOOR) / 3


@pytest.fixture
def unstable(tmp_path):
    """Two seeds of three are perfect, and the third failed."""
    for seed, status in enumerate(("complete", "complete", "failed")):
        add_trial(tmp_path, {RATE: 0.01}, seed, status, test=1.0, validation=1.0, length=1.0)
    return tmp_path


def test_the_summary_counts_a_failed_seed_and_not_an_unfinished_one(unstable, report):
    add_trial(unstable, {RATE: 0.01}, 3, "running")
    assert "Test accuracy is 0.742" in report(unstable, mechanisms=True)
    (row,) = (row for row in results(unstable, "summary.csv") if row["split"] == "test")
    assert float(row["mean"]) == pytest.approx(MEAN) and row["seeds"] == "3"
    assert float(row["standard_error"]) == pytest.approx(np.std([1, 1, FLOOR], ddof=1) / 3**0.5)
    assert "1 of 3 seeds failed" in row["note"]


@pytest.mark.parametrize("lacking", [{"status": "failed"}, {"log_loss": None}])
def test_there_is_no_mean_loss_if_a_seed_has_no_finite_one(tmp_path, lacking):
    add_trial(tmp_path)
    add_trial(tmp_path, seed=1, **lacking)
    (row,) = stats.summary(load(tmp_path), measure="log_loss").to_dict("records")
    assert np.isnan(row["mean"]) and "1 of 2 seeds have no finite loss" in row["note"]


def test_the_plots_of_a_sweep_count_it(unstable):
    add_trial(unstable, {RATE: 0.02}, status="failed")
    loaded = load(unstable)
    _, means, crosses, *_ = plots.accuracy_against(loaded, RATE).axes[0].lines
    assert means.get_ydata() == pytest.approx([MEAN, FLOOR])
    assert crosses.get_xydata().tolist() == [[0, FLOOR], [1, FLOOR]]
    grid = plots.accuracy_grid(loaded, "model.layers", RATE).axes[0].images[0].get_array()
    assert grid.tolist()[0] == pytest.approx([MEAN, FLOOR])


def test_the_plot_of_a_breakdown_counts_it(unstable):
    loaded = load(unstable)
    both = plots.length_extrapolation(loaded).axes[0].lines
    survivors = plots.length_extrapolation(loaded.select(status="complete")).axes[0].lines
    floors = next(line for line in survivors if line.get_label() == "floor").get_ydata()
    expected = (2 * np.array(survivors[1].get_ydata()) + floors) / 3
    assert both[1].get_ydata() == pytest.approx(expected)


def test_a_profile_counts_it(unstable):
    accuracies = [scores_of("atrpp", stored)[""] for stored in load(unstable)]
    assert np.mean(accuracies) == pytest.approx(MEAN)
