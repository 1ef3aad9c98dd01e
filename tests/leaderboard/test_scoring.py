"""The profile's rules, its rate search and its scoring, on scores that the tests make up."""

import math

import numpy as np
import pytest

from atrpp_jax import InputError, storage
from atrpp_jax.leaderboard import protocol as rules
from atrpp_jax.leaderboard.axes import AXES, SIZES
from atrpp_jax.leaderboard.measures import records_recalled
from atrpp_jax.leaderboard.protocol import ENTRY, FIRST_LOOK, RATES, Protocol, Run
from atrpp_jax.running.resolve.overrides import with_values
from atrpp_jax.running.resolve.trials import parse_trials, trial_values
from tests.leaderboard.made_up import around, finished


def trial_of(protocol, seed=0, **changes):
    run = Run(protocol.groups[0], protocol.budgets[-1], 0.01, seed)
    config = protocol.config({"model.name": "gla"}, [run])
    (entry,) = config.pop("sweep")
    return parse_trials(with_values(config, entry | changes))[0]


def test_the_rules_are_those_that_the_entries_ran_under():
    """If a rule must change, the protocol needs a new name, and new entries."""
    constants = {name: value for name, value in vars(rules).items() if name.isupper()}
    del constants["SIZES"]
    plain = trial_values(parse_trials({})[0])
    settings = [
        {
            section: {name: x for name, x in values.items() if x != plain[section].get(name)}
            for section, values in trial_values(trial_of(Protocol(axis, size))).items()
            if section in ("task", "model", "train", "eval", "signature")
        }
        for size in SIZES
        for axis in AXES
    ]
    states = [Protocol(axis, size).state for size in SIZES for axis in AXES]
    assert storage.fingerprint([constants, settings, states]) == "79a749aa50da"


def test_the_search_is_wide_and_its_seed_and_examples_are_not_scored():
    assert len(rules.FIRST_RATES) == 5 == len(ENTRY.scored)
    assert rules.FIRST_RATES[-1] / rules.FIRST_RATES[0] >= 30
    assert ENTRY.search not in ENTRY.scored and set(FIRST_LOOK.scored) <= set(ENTRY.scored)
    search, scored = (trial_of(Protocol("length"), seed) for seed in (ENTRY.search, 0))
    assert search.eval.seed != scored.eval.seed
    for size in SIZES:
        for axis in AXES:
            shortest, *others = Protocol(axis, size, longer=16).budgets
            assert others == [4 * shortest, 16 * shortest, 64 * shortest]


@pytest.mark.parametrize(
    ("peak", "tried"),
    [(4, range(2, 7)), (2, range(1, 7)), (7, range(2, 9)), (0, range(7)), (8, range(2, 9))],
)
def test_the_search_goes_on_until_the_best_rate_has_a_worse_one_on_each_side(peak, tried):
    protocol = Protocol("overwrite")
    found = finished(protocol, lambda run: 1 - abs(RATES.index(run.rate) - peak) / 10)
    assert list(found.curve("", protocol.budgets[-1])) == [RATES[place] for place in tried]
    assert {run.rate for run in found.ended if run.seed in ENTRY.scored} == {RATES[peak]}


def test_each_budget_has_its_own_best_rate():
    shorter, longer = Protocol("capacity").budgets
    best = {shorter: 0.025, longer: 0.004}
    found = finished(Protocol("capacity"), lambda run: 20 if run.rate == best[run.steps] else 5)
    score = found.scores()[""]
    assert (score.earlier, score.mean, score.settled) == (20, 20, True)


def test_a_model_at_chance_keeps_the_usual_rate_whatever_the_noise():
    found = finished(Protocol("length"), lambda run: 0.005 * (run.rate == RATES[2]))
    assert {run.rate for run in found.scored()} == {0.01} and len(found.ended) == 20


def test_the_seed_that_chooses_is_left_out():
    by_seed = {100: 1.0, 0: 0.9, 1: 0.8, 2: 0.7, 3: 0.6, 4: 0.25}
    scores = finished(Protocol("overwrite"), lambda run: by_seed[run.seed]).scores()
    assert list(scores) == ["", "dense", "sparse"]
    assert scores[""].mean == pytest.approx(0.65)
    assert 0.25 < scores[""].low < 0.5 and 0.85 < scores[""].high <= 1


@pytest.mark.parametrize(
    ("mean", "at_first", "settled"),
    [(20, 18, True), (20, 16, False), (20, 24, False), (31, 2, True)],
)
def test_a_score_is_settled_if_it_moves_little_or_has_no_room_to_rise(mean, at_first, settled):
    protocol = Protocol("capacity", seeds=FIRST_LOOK)
    score = finished(protocol, around(mean, at_first=at_first)).scores()[""]
    assert (score.mean, score.settled) == (mean, settled)
    assert math.isnan(score.low) and math.isnan(score.high)


def test_a_longer_run_is_compared_with_the_usual_one():
    protocol = Protocol("capacity", seeds=FIRST_LOOK, longer=4)
    by_budget = dict(zip(protocol.budgets, (5, 15, 16), strict=True))
    score = finished(protocol, lambda run: by_budget[run.steps]).scores()[""]
    assert (score.earlier, score.mean, score.settled) == (15, 16, True)


def test_each_group_has_its_own_rate_and_one_that_still_moves_unsettles_the_axis():
    shorter, longer = Protocol("tracking").budgets

    def score_of(run):
        if run.group == "S3" and run.rate == 0.004:
            return 0.4 if run.steps == shorter else 0.5
        return float(run.group == "C2")

    found = finished(Protocol("tracking"), score_of)
    assert (found.rate("C2", longer), found.rate("S3", longer)) == (0.01, 0.004)
    assert [(part, score.mean, score.settled) for part, score in found.scores().items()] == [
        ("", 0.375, False),
        ("C2", 1, True),
        ("S3", 0.5, False),
        ("A5", 0, True),
        ("S5", 0, True),
    ]


@pytest.mark.parametrize("rows", [2, 7, 20, 32])
def test_a_table_recalls_as_many_records_as_it_has_rows(rows):
    by_load = np.minimum(1, rows / np.arange(1, 33))
    assert records_recalled(by_load) == pytest.approx(rows, abs=0.1)


def test_a_dip_by_chance_does_not_end_the_count_of_records():
    assert records_recalled([1, 0.89, 1, 1, 0.8]) == pytest.approx(0.9 * (3 + 10 / 11))


@pytest.mark.parametrize(
    ("axis", "change"),
    [
        ("capacity", {"task.keys": 64}),
        ("capacity", {"train.weight_decay": 0.0}),
        ("capacity", {"match": "none"}),
        ("length", {"model.layers": 2}),
        ("length", {"eval.seed": 7}),
        ("tracking", {"train.curriculum.gate": 0.5}),
        ("hops", {"task.cut_share": 0.5}),
        ("atrpp", {"signature.screening": True}),
    ],
)
def test_a_trial_that_departs_from_the_protocol_is_refused(axis, change):
    protocol = Protocol(axis)
    protocol.check_followed_by(trial_of(protocol))
    with pytest.raises(InputError, match=f"{next(iter(change))}=.* fixes this on {axis}"):
        protocol.check_followed_by(trial_of(protocol, **change))
