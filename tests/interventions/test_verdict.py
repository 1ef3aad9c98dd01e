import pytest
from scipy import stats

from atrpp_jax.interventions.verdict import PairCount, verdict
from atrpp_jax.training.solved import Score, scores_of, why_unsolved


def score(accuracy, floor=0.25, answers=2048):
    return Score("accuracy", accuracy, floor, answers)


@pytest.mark.parametrize(
    ("found", "reason"),
    [
        ([score(0.9)], ""),
        ([score(0.9, floor=0.5)], ""),
        ([score(0.98, floor=0.9)], ""),
        ([score(0.89)], "needs 0.900"),
        ([score(0.92, floor=0.9375)], "needs 0.988"),
        ([score(0.99, floor=0.9), score(0.89)], "needs 0.900"),
        ([score(1.0, floor=1.0)], "guessing"),
        ([score(1.0, floor=0.99, answers=100)], "guessing"),
        ([score(None)], "has no accuracy"),
        ([], "not been evaluated"),
    ],
)
def test_solved_means_well_above_the_floor(found, reason):
    assert reason in why_unsolved(found) and bool(reason) == bool(why_unsolved(found))


@pytest.mark.parametrize(("floor", "answers"), [(0.5, 4), (0.9, 30), (0.97, 64), (0.999, 2048)])
def test_guessing_solves_at_most_one_time_in_a_hundred(floor, answers):
    passing = [
        n for n in range(answers + 1) if not why_unsolved([score(n / answers, floor, answers)])
    ]
    assert stats.binom.pmf(passing, answers, floor).sum() <= 0.01


def test_a_sample_with_only_null_answers_shows_nothing():
    row = {"split": "test", "accuracy": 1.0, "floor": 0.9, "count": 64}
    evaluation = {"splits": [row], "breakdown": [{**row, "group": "answer", "value": "is NULL"}]}
    assert "no non-NULL accuracy" in why_unsolved(scores_of(evaluation, "test"))


@pytest.mark.parametrize(
    ("accuracy", "anchor", "pairs", "mechanism", "reason"),
    [
        (0.89, 1.0, (128, 128), "unsolved", "0.890"),
        (0.9, 0.7, (8, 16), "bind_then_read", ""),
        (1.0, 0.69, (64, 128), "mixed", ""),
        (1.0, 0.41, (128, 128), "mixed", ""),
        (1.0, 0.4, (128, 128), "direct_retrieval", ""),
        (1.0, 1.0, (1, 16), "", "1 of 16 pairs"),
        (1.0, 1.0, (63, 128), "", "needs 64"),
        (1.0, 1.0, (7, 7), "", "raise signature.pairs"),
        (1.0, None, (128, 128), "", "no pair has an anchor"),
    ],
)
def test_the_verdict(accuracy, anchor, pairs, mechanism, reason):
    found = verdict([score(accuracy)], anchor, PairCount(*pairs))
    assert found.mechanism == mechanism and reason in found.reason
