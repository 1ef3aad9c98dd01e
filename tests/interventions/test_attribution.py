import numpy as np
import pytest

from atrpp_jax.interventions.attribution import attribution, summarise
from atrpp_jax.interventions.pairs import Pairs, Patched
from atrpp_jax.interventions.signature.positions import CLASSES, position_classes


def test_restoration_is_normalised_and_small_gaps_are_dropped():
    result = Patched(np.log([0.8, 0.5]), np.log([0.05, 0.49]), np.log([[0.05, 0.2, 0.8]] * 2))
    assert attribution(result)[0] == pytest.approx([0, 0.5, 1])
    assert attribution(result, "probability")[0] == pytest.approx([0, 0.2, 1])
    assert np.isnan(attribution(result)[1]).all()


def test_intervals_cover_the_true_mean_at_about_their_rate():
    values = np.random.RandomState(0).randn(128, 1000)
    values[::9] = np.nan
    summary = summarise(values)
    assert np.mean((summary["low"] < 0) & (summary["high"] > 0)) == pytest.approx(0.95, abs=0.025)


def test_classes_come_from_the_tokens_and_cover_each_position_once():
    clean = np.arange(14)[None]
    corrupted = np.where(np.isin(clean, [0, 7]), 99, clean)
    classes = position_classes(
        Pairs(clean, corrupted, np.array([11]), None), np.where(clean < 9, clean // 3, -1)
    )[0]
    assert dict(zip(CLASSES, (list(np.flatnonzero(mask)) for mask in classes), strict=True)) == {
        "edited": [0, 7],
        "anchor": [1, 2, 6, 8],
        "document": [3, 4, 5],
        "query": [9, 10, 11],
    }


def test_a_pair_whose_corruption_makes_the_answer_likelier_is_dropped():
    gaps = np.array([-3.0, -0.51, 0.49, 0.51])
    result = Patched(gaps - 1, np.full(4, -1.0), np.full((4, 1), -0.9))
    assert np.isnan(attribution(result)[:, 0]).tolist() == [True, True, True, False]
    assert np.isnan(attribution(result, "probability")[:2]).all()


def test_too_few_pairs_give_a_mean_and_no_interval():
    values = np.full((16, 2), np.nan)
    values[:7, 0], values[:8, 1] = np.arange(7), np.arange(8)
    summary = summarise(values)
    assert summary["mean"].tolist() == [3, 3.5]
    assert np.isnan(summary["low"][0]) and summary["low"][1] < 3.5 < summary["high"][1]
