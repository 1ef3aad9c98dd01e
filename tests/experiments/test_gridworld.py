import csv

import numpy as np
import pytest

import atrpp_jax
from experiments import gridworld
from tests.commands import run


def test_the_edits_leave_the_answer_and_only_one_of_them_changes_the_sum():
    cases = gridworld.draw_cases(cells=4, length=24, count=50)

    def end(word, cell):
        for step in word:
            cell = min(cell + 1, 3) if step else max(cell - 1, 0)
        return cell

    for word, other_sum, same_sum, start, wall, answer in zip(*cases, strict=True):
        assert {end(word[start:], cell) for cell in range(4)} == {answer}
        assert len({end(word[start + 1 :], cell) for cell in range(4)}) > 1
        assert abs(other_sum.sum() - word.sum()) == 1 and same_sum.sum() == word.sum()
        assert np.flatnonzero(same_sum != word).max() < start <= wall
        assert end(word[: wall + 1], 0) in (0, 3)
    with pytest.raises(atrpp_jax.InputError, match="use longer ones"):
        gridworld.draw_cases(cells=9, length=8, count=4)


def spliced_detector(word, donor, cells=4):
    """The circuit's answer as a plain loop, if its last position has the donor's sum."""
    levels = np.cumsum([0, *(2 * word - 1)])
    levels[-2:] += 2 * (donor.sum() - word.sum())
    votes = np.eye(cells)[0]
    for cell in range(1, cells):
        leaving = [t for t in range(len(word)) if (levels[t] - levels[-1] + cell) % cells == 0]
        if leaving and word[leaving[-1]]:
            votes += np.eye(cells)[cell] - np.eye(cells)[cell - 1]
    return votes.argmax() if (votes == 1).sum() == 1 else None


@pytest.mark.slow
def test_the_splices_tell_a_boundary_detector_from_a_circuit_that_composes_moves(tmp_path):
    config = atrpp_jax.default_config("automata")
    config.task.update(automaton="Grid4", length=16)
    config.eval.examples, config.signature.pairs = 16, 0
    config.sweep = [{"model.name": name} for name in ("boundary_detector", "log_depth")]
    results = atrpp_jax.run(config, tmp_path)
    run("experiments.gridworld", str(tmp_path), "--count=64")
    rows = list(csv.DictReader((tmp_path / "gridworld.csv").open()))
    best = {
        name: max(float(row["detector_score"]) for row in rows if row["model"] == name)
        for name in ("boundary_detector", "log_depth")
    }
    cases = gridworld.draw_cases(cells=4, length=16, count=64)
    guesses = map(spliced_detector, cases.words, cases.other_sum)
    spoiled = np.mean(
        [guess != answer for guess, answer in zip(guesses, cases.answer, strict=True)]
    )
    assert best == {"boundary_detector": spoiled, "log_depth": 0} and spoiled > 0.5
    assert {row["with_recent"] for row in rows} == {"1.0"}

    lines = atrpp_jax.plots.least_depth(results).axes[0].lines
    assert sorted(x for line in lines for x in line.get_xdata()) == [3, 6]
