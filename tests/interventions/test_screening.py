import numpy as np
import pytest

import atrpp_jax
from atrpp_jax.interventions.certificate.reading import Certificate
from atrpp_jax.interventions.pairs import Patched
from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.interventions.signature import components, measurement
from atrpp_jax.interventions.signature.measurement import POOLS, Condition, LayerPatcher
from tests import builders

MAIN = Condition("test", "referent_document", 1)


def task():
    return builders.task(max_nodes=8, min_nodes=8, num_keys=12, distractors=12)


def counting_patcher(weights_of, calls):
    """A model without weights: patching a set of positions restores the sum of theirs."""

    def patch(pairs, site, masks):
        calls.append(masks.any(-1).sum())
        restored = (masks * weights_of(pairs)[:, None]).sum(-1)
        zeros = np.zeros(len(masks))
        return Patched(zeros, zeros - 1, np.stack([0 * restored, restored], 1) - 1)

    return LayerPatcher(patch)


def test_screening_finds_a_planted_site_with_a_fraction_of_the_patches():
    def weights_of(pairs):
        planted = pairs.clean[:, :20].sum(-1) % 100  # Anywhere in the document.
        return 0.9 * (np.arange(pairs.clean.shape[1]) == planted[:, None]) + 1e-4

    calls, found = {False: [], True: []}, {}
    for screening in calls:
        config = SignatureConfig(pairs=16, screening=screening)
        patcher = counting_patcher(weights_of, calls[screening])
        found[screening] = measurement.measure(task(), patcher, config, MAIN)
    exact, screened = (found[key].examples["patched_positions"] for key in (False, True))
    was_patched = ~np.isnan(screened)
    np.testing.assert_array_equal(screened[was_patched], exact[was_patched])
    assert (np.nanargmax(screened[:, 1], -1) == exact[:, 1].argmax(-1)).all()
    np.testing.assert_array_equal(found[True].by_pool(), found[False].by_pool())
    assert sum(calls[True]) < sum(calls[False])
    control = np.array([name.startswith("other/") for name in found[True].role_names])
    np.testing.assert_array_equal(
        found[True].by_role[:, ~control], found[False].by_role[:, ~control]
    )


@pytest.mark.parametrize(("score", "pairs"), [(0.0, 16), (1.0, 16), (0.7, 128)])
def test_pairs_are_added_only_while_the_verdict_is_in_doubt(score, pairs):
    def patch(pairs, site, masks):
        noise = 0.3 * (-1) ** np.arange(len(masks))
        patched = np.zeros((len(masks), 2, masks.shape[1]))
        if masks.shape[1] >= len(POOLS):
            patched[:, 1, POOLS.index("anchor")] = score + noise
        return Patched(np.zeros(len(masks)), -np.ones(len(masks)), patched - 1)

    config = SignatureConfig(screening=True)
    summary, _ = components.measure_signature(task(), LayerPatcher(patch), config, [MAIN])
    assert [row["pairs"] for row in summary["measurements"]] == [pairs]
    assert summary["components"]["anchor_score"] == pytest.approx(score)
    assert np.isnan(summary["components"]["top_mass"])


@pytest.mark.parametrize(
    ("low", "high", "count", "decided"),
    [(0.3, 0.5, 32, True), (0.2, 0.5, 32, False), (0.3, 0.5, 4, False)],
)
def test_a_store_is_decided_once_every_edit_is_clear_of_the_threshold(low, high, count, decided):
    def score(hypothesis, edit, low, high, count):
        figures = {"score": (low + high) / 2, "low": low, "high": high, "chance": None}
        names = {"measurement": "store", "hypothesis": hypothesis, "edit": edit, "tokens": None}
        return {**names, **figures, "count": count, "drawn": 32}

    scores = [
        score("cache", "a", 0.9, 1, 32),
        score("state", "a", 0, 0.1, 32),
        score("state", "b", low, high, count),
    ]
    assert Certificate({"scores": scores}).is_decided("store") == decided


@pytest.mark.slow
def test_a_screened_run_gives_the_exact_certificate_and_says_that_it_was_screened(tmp_path):
    config = {
        "task": {"num_keys": 8, "num_types": 4},
        "model": {"name": "streaming_table"},
        "eval": {"examples": 128},
        "signature": {"pairs": 64},
    }
    exact = atrpp_jax.run(config, tmp_path / "exact").table.iloc[0]
    screened = atrpp_jax.run(config, tmp_path / "screened", {"signature.screening": True})
    row = screened.table.iloc[0]
    answers = ["mechanism", "binding", "store", "program"]
    assert list(row[answers]) == list(exact[answers]) and all(exact[answers])
    assert (row["pairs_kept"], exact["pairs_kept"]) == (16, 64)
    assert "screened" in row["certificate_note"] and "screened" in row["warning"]
    with pytest.raises(atrpp_jax.InputError, match="screening"):
        _ = atrpp_jax.load(tmp_path / "exact", tmp_path / "screened").signatures
