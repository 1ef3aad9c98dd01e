import copy
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atrpp_jax import InputError, storage
from atrpp_jax.analysis import inference
from atrpp_jax.leaderboard import small
from atrpp_jax.leaderboard.frontier import forecast, page, parts, standings
from atrpp_jax.leaderboard.frontier.entry import shipped_entries
from atrpp_jax.leaderboard.frontier.tiers import tiers
from atrpp_jax.leaderboard.protocols import FRONTIER
from atrpp_jax.running.resolve.trials import trial_values
from atrpp_jax.tasks.registry import make_task
from tests.commands import ROOT


def made_up_entry(name, load, hop, store="cache"):
    """At the middle rate its seeds pass those many rungs, and at the others seed 0 passes none."""

    def heading(part):
        config = {**trial_values(parts.standard(part)), "seeds": list(range(len(load)))}
        count = FRONTIER["parameters"].get(part, 1)
        return {"config": config, "parameters": count, "versions": {"devices": "1 x cpu"}}

    def ladder(part, passed):
        rungs = len(parts.levels(part))
        counts = {rate: passed if rate == 0.02 else [0] for rate in parts.RATES}
        runs = [
            {"seed": seed, "learning_rate": rate, "status": "complete", "flops": 1e12}
            | {"height": count, "passed": count, "store": store, "program": "key0 answer"}
            | {"accuracies": [1.0] * count + [0.25] * (rungs - count)}
            for rate in parts.RATES
            for seed, count in enumerate(counts[rate])
        ]
        return {**heading(part), "state_sizes": [100] * rungs, "runs": runs}

    answers = {"binding": "residual", "store": store, "program": "key0 key1 answer"}
    answers |= {"accuracy": 1.0, "signature": {"store_cache": float(store == "cache")}}
    easy = [{"seed": n, "status": "complete", "solved": True, **answers} for n in range(len(load))]
    entry = {
        "format_version": 2,
        "name": name,
        "protocol": {"name": parts.NAME, "fingerprint": parts.FINGERPRINT},
        "load": ladder("load", load),
        "hop": ladder("hop", hop),
        "easy": {**heading("easy"), "runs": easy},
    }
    return json.loads(storage.to_json(entry))


FAILED = {"status": "failed", "height": 0, "passed": 0, "accuracies": [], "flops": 0}
HIGH = made_up_entry("high", [5, 5, 5], [4, 4, 5])
LOW = made_up_entry("<b>low", [1, 1, 1], [1, 1, 0], store="state")


@pytest.mark.parametrize("entry", [HIGH, *shipped_entries()], ids=lambda entry: entry["name"])
def test_an_entry_validates(entry):
    assert small.validate(entry, "entry") == entry  # So its name says whether it is tuned.
    assert standings.score(entry).low <= standings.score(entry).mean


def test_failed_runs_that_claim_nothing_are_valid():
    entry, no_answers = copy.deepcopy(HIGH), {"store": "", "program": ""}
    entry["hop"]["runs"][2].update(FAILED, **no_answers)
    nothing = {"accuracy": None, "solved": False, "signature": {}, "binding": "", **no_answers}
    entry["easy"]["runs"][0].update(nothing, status="failed")
    small.validate(entry, "entry")


def test_the_score_adds_each_seeds_rungs_at_the_chosen_rate():
    (standing,) = standings.standings([HIGH])
    assert standing.score == inference.estimate([9, 9, 10])
    assert (standing.frontiers("load"), standing.frontiers("hop")) == ([64] * 3, [4, 4, 5])


@pytest.mark.parametrize(
    ("passed", "accuracies", "climbed"),
    [(1, [0.9, 0.38, 1.0], 1.2), (0, [0.1, 1.0], 0), (2, [1.0, 1.0], 2), (0, [], 0)],
)
def test_the_next_rung_counts_in_part_and_none_above_it(passed, accuracies, climbed):
    run = {"passed": passed, "accuracies": accuracies}
    assert standings.rungs_climbed(run) == pytest.approx(climbed)


@pytest.mark.parametrize("ladder", parts.LADDERS)
def test_every_rung_has_the_protocols_floor(ladder):
    rungs = make_task(parts.standard(ladder).task).ladder.rungs
    assert {rung.task.floor("test") for rung in rungs} == {parts.FLOOR}


def test_an_entry_of_the_first_format_validates_and_is_shown_as_what_it_was():
    stored = json.loads((ROOT / "tests/stored/entries-format-1/frontier.json").read_text())
    entry = small.validate(stored, "entry")
    assert (stored["name"], entry["name"]) == ("mamba2+transformer", "mamba2 (tuned)+transformer")
    assert entry in shipped_entries()
    text = page.render_page([entry])
    assert "<td>mamba2 (tuned)+transformer<td>" in text and "muon_unscaled" in text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda entry: entry["protocol"].update(fingerprint="0"), "protocol.fingerprint"),
        (lambda entry: entry["load"]["config"]["train"].update(token_budget=10**7), "token_budget"),
        (lambda entry: entry["hop"]["config"]["train"].update(optimizer="muon"), "muon_unscaled"),
        (lambda entry: entry["hop"]["config"]["model"].update(layers=8), "model.layers=8"),
        (lambda entry: entry["hop"]["config"]["model"].update(canon="A"), "another model"),
        (lambda entry: entry["hop"]["config"]["model"].update(source="edited"), "another model"),
        (lambda entry: entry["hop"]["config"]["task"].update(queries=32), "task.queries=32"),
        (lambda entry: entry["easy"]["config"]["signature"].update(screening=True), "screening"),
        (lambda entry: entry["load"].update(parameters=90_000), "give or take 5%"),
        (lambda entry: entry["load"]["runs"].pop(0), "at every rate"),
        (lambda entry: entry["easy"]["runs"].pop(), "every seed"),
        (lambda entry: entry["load"]["runs"][3].update(passed=6), "do not fit"),
        (lambda entry: entry["load"]["runs"][-1].update(height=5.5), "prefers"),
        (lambda entry: entry["load"]["runs"].pop(2), "each once at the best"),
        (lambda entry: entry["load"]["config"]["train"].update(learning_rate=0.1), "use those"),
        (lambda entry: entry.update(made_up_entry("one", [1], [1])), "too few"),
        (lambda entry: entry["easy"]["runs"][0].update(accuracy=7), r"runs\[0\].accuracy=7"),
        (lambda entry: entry["easy"]["runs"][0].update(accuracy=0.3), "solved=True"),
        (lambda entry: entry["easy"]["runs"][0].update(status="failed"), "has no certificate"),
        (lambda entry: entry["easy"]["runs"][0].update(solved=False), "has no certificate"),
        (lambda entry: entry["easy"]["runs"][0].update(status="running"), "status='running'"),
        (lambda entry: entry["easy"]["runs"][0].update(store="magic"), "store='magic'"),
        (lambda entry: entry["easy"]["runs"][0]["signature"].update(x="1"), "signature='1'"),
        (lambda entry: entry["easy"]["runs"][0].update(steps=10**6), "steps=1000000"),
        (lambda entry: entry["hop"]["runs"][0].update(FAILED), "has no certificate"),
        (lambda entry: entry["hop"]["runs"][0].update(flops=-1), "flops=-1"),
        (lambda entry: entry["load"].update(parameters=float("nan")), "parameters=nan"),
        (lambda entry: entry["hop"].update(state_sizes=[1]), "one for each rung"),
        (lambda entry: entry["hop"].pop("versions"), "lacks the field 'versions'"),
    ],
)
def test_the_validator_refuses(change, message):
    changed = copy.deepcopy(HIGH)
    change(changed)
    with pytest.raises(InputError, match=message):
        small.validate(changed, "entry")


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 3)), min_size=1, max_size=8))
def test_tiers_never_overlap_and_are_one_only_if_no_two_intervals_are_apart(means_and_widths):
    scores = [inference.Estimate(m, 0, m - w, m + w) for m, w in means_and_widths]
    found = tiers(scores)
    for (a, tier_a), (b, tier_b) in itertools.product(zip(scores, found, strict=True), repeat=2):
        assert a.low > b.high or not tier_a.worst < tier_b.best
    some_are_apart = max(score.low for score in scores) > min(score.high for score in scores)
    assert (len({tier for tier in found if tier.is_single}) > 1) == some_are_apart


def test_a_noisy_entry_moves_no_other_entrys_tier():
    noisy = made_up_entry("noisy", [1, 5, 3], [1, 4, 2])
    placed = standings.standings([LOW, noisy, HIGH])
    assert [str(standing.tier) for standing in placed] == ["1", "1 to 2", "2"]


def test_yours_is_placed_by_its_mean_and_moves_no_tier():
    yours = made_up_entry("mine", [3], [2])
    placed = standings.standings([LOW, HIGH], yours)
    assert [standing.name for standing in placed] == ["high", "mine", "<b>low"]
    assert [standing.tier for standing in placed] == [(1, 1), None, (2, 2)]
    text = page.render_page([LOW, HIGH], yours)
    assert "16 records, and 2 hops" in text and "below 1 of the other entries, and above 1" in text
    assert "first look" in text and "<b>low" not in text and "&lt;b&gt;low" in text


def test_a_certificate_forecasts_only_the_frontier_that_follows_it():
    entries = [
        made_up_entry(f"{store}{hops}", [records] * 3, [hops] * 3, store)
        for store, records in (("cache", 5), ("state", 1))
        for hops in (1, 2, 3, 4)
    ]
    load, _, hop, _ = forecast.forecasts(entries)
    assert load["signature_rmse"] < 0.2 and load["gain_low"] > 0
    # Leaving one of four high and four low entries out moves the mean of the rest by 2 / 7.
    assert load["constant_rmse"] == load["accuracy_rmse"] == pytest.approx(2 + 2 / 7)
    assert hop["gain"] < 0
    assert "forecast the frontier" in page.render_page(entries)
    assert forecast.forecasts(entries[:3]) == []
