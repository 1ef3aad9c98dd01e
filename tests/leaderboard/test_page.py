"""Comparing entries, their sentences, their validation and their page."""

import argparse
import csv
import json
from pathlib import Path

import pytest
from etils import epath
from scipy import stats

from atrpp_jax import InputError
from atrpp_jax.leaderboard import comparison, page, remarks, sentences, tables
from atrpp_jax.leaderboard.entry import shipped_entries
from atrpp_jax.leaderboard.protocol import FIRST_LOOK, Protocol
from atrpp_jax.leaderboard.validation import validated
from experiments import leaderboard
from tests.leaderboard.made_up import around, entry


@pytest.mark.parametrize(
    ("higher", "lower", "differ"),
    [
        (around(20, 0.2), around(10, 0.2), True),
        (around(20, 0.2, at_first=5), around(10, 0.2), True),  # It can only grow.
        (around(20, 0.2), around(10, 0.2, at_first=5), False),  # It may catch up.
        (around(20, 0.2, at_first=5), around(10, 0.2, at_first=5), False),
        (around(12, 2), around(10, 2), False),
        (around(10.1), around(10), False),  # Certain, and of no account.
    ],
)
def test_what_counts_as_a_difference(higher, lower, differ):
    found = comparison.differences([entry("a", capacity=lower), entry("b", capacity=higher)])
    assert found == [(1, 0, "capacity", "")] * differ


def test_a_difference_that_holds_alone_may_not_among_many_comparisons():
    pair = [entry("a", capacity=around(10, 1)), entry("b", capacity=around(13, 1))]
    assert stats.ttest_ind(range(8, 13), range(11, 16)).pvalue == pytest.approx(0.017, abs=0.001)
    assert comparison.differences(pair)
    assert not comparison.differences([*pair, *[entry("c", capacity=around(11.5, 1))] * 2])


def test_speeds_of_learning_part_no_pair():
    assert not comparison.differences([entry("a", hops=around(1)), entry("b", hops=around(3))])


OTHERS = [
    entry("small", capacity=around(6, 0.1)),
    entry("alike", capacity=around(13, 0.1)),
    entry("rising", capacity=around(8, 0.1, at_first=2)),
    entry("attention", capacity=around(32)),
]


@pytest.mark.parametrize(
    ("capacity", "expected"),
    [
        (
            around(12),
            "Recalls 12.0 of 32 records, with a state of 400 numbers. In this first look it "
            "recalls about as many as alike (13.0), more than small (6.0) and fewer than attention "
            "(32.0).",
        ),
        (
            around(12, at_first=3),
            "Recalls at least 12.0 of 32 records, with a state of 400 numbers. In this first look "
            "it recalls more than small (6.0).",
        ),
    ],
)
def test_a_lower_bound_is_never_said_to_be_below_another_score(capacity, expected):
    assert sentences.findings(entry("mine", FIRST_LOOK, capacity=capacity), OTHERS) == [
        f"capacity: {expected}"
    ]


@pytest.mark.parametrize(("score", "is_above"), [(16, False), (19, True)])
def test_one_seed_is_above_a_layer_only_if_no_further_seed_of_that_would_be(score, is_above):
    """Its seeds are 11.4 to 14.6. By Student's t, 95% of further ones are from 9.2 to 16.8."""
    other = entry("other", capacity=around(13, 0.8))
    (text,) = sentences.findings(entry("mine", FIRST_LOOK, capacity=around(score)), [other])
    assert ("more than other" in text) == is_above


def test_the_other_sentences():
    tracked = {"C2": 0.99, "S3": 0.5, "A5": 0.2, "S5": 0.0}
    yours = entry(
        "mine",
        FIRST_LOOK,
        tracking=lambda run: tracked[run.group],
        hops=around(2.2, at_first=1, axis="hops"),
    )
    assert (
        "tracks parity, and S3 in part (0.50), but not A5 or S5."
        in sentences.findings(yours, [])[0]
    )
    remedies = [command for _, command in remarks.on_what_to_run(yours, "CMD")]
    assert remedies == ["CMD --full", "CMD --axes=hops --longer=4"]


def test_with_no_other_entry_capacity_is_compared_with_none():
    (text,) = sentences.findings(entry("mine", capacity=around(5)), [])
    assert text == "capacity: Recalls 5.0 of 32 records, with a state of 400 numbers."


def test_only_the_part_that_moves_is_named():
    def parity_late(run):
        return 0.5 * (run.group == "C2" and run.steps == 3000)

    (remark,) = remarks.on_what_to_run(entry("mine", tracking=parity_late), "CMD")
    assert "all of them, tracking C2 went from 0.00 to 0.50. " in remark.text


def test_a_state_that_falls_short_or_is_unknown_is_said_to():
    yours = entry("mine", FIRST_LOOK, capacity=around(5))
    assert not list(remarks.on_fairness(yours, OTHERS))
    yours.axes["capacity"].update(state=48, width=48)
    (remark,) = remarks.on_fairness(yours, OTHERS)
    assert "48 numbers against 400" in remark.text
    assert tables.scores([yours]).columns[1].cells == ["48"]
    yours.axes["capacity"].update(state=None, width=16)
    (remark,) = remarks.on_fairness(yours, OTHERS)
    assert "state_floats" in remark.text
    yours.axes["capacity"].update(state=400, parameters=10**6)
    (remark,) = remarks.on_fairness(yours, OTHERS)
    assert "1,000,000 parameters" in remark.text


def test_seeds_that_split_are_counted():
    (text,) = sentences.findings(entry("mine", tracking=lambda run: float(run.seed % 100 < 2)), [])
    assert "parity in 2 of 5 seeds" in text


def test_what_the_pairs_table_tells_apart_is_not_called_alike():
    pair = entry("mine", capacity=around(16, 0.1)), entry("other", capacity=around(18.5, 0.1))
    assert comparison.differences(pair)
    assert sentences.findings(pair[0], pair[1:])[0].endswith("It recalls fewer than other (18.5).")


def test_a_diverged_seed_and_a_longer_budget_are_marked_wherever_the_score_goes():
    unstable, longer = entry("a", capacity=around(0)), entry("b", capacity=around(12))
    runs(unstable.contents)[-1]["status"] = "failed"
    at_the_usual = [row for row in runs(longer.contents) if row["steps"] == 32_000]
    runs(longer.contents).extend(row | {"steps": 128_000} for row in at_the_usual)
    longer.axes["capacity"]["longer"] = 4
    assert tables.scores([unstable, longer]).columns[3].cells == [
        "0.0+ [0.0, 0.0] (1 diverged)",
        "12.0 [12.0, 12.0] (4 times the steps)",
    ]
    written = tables.profile_frame([unstable, longer])[["model", "settled"]].to_numpy().tolist()
    assert written == [["a", False], ["b (4 times the steps)", True]]
    assert not comparison.differences([unstable, longer])


def test_the_leaderboard_names_the_entries_that_equal_state_holds_back():
    entries = [entry(name, capacity=around(5)) for name in ("matched", "short", "narrow")]
    entries[1].axes["capacity"].update(state=96, width=48)
    entries[2].axes["capacity"].update(width=8)
    short, narrow = (remark.text for remark in remarks.on_unequal_entries(entries))
    assert short.startswith("short has less state") and "96 numbers against 400" in short
    assert narrow.startswith("narrow keeps") and "8 channels against the Transformer's 16" in narrow


def test_the_nearest_entries():
    yours = entry("mine", FIRST_LOOK, capacity=around(9))
    assert [other.name for other in comparison.nearest(yours, OTHERS, 2)] == ["rising", "small"]


def test_a_layer_with_the_same_strength_is_nearer_than_one_with_the_same_capacity():
    def parity(run):
        return float(run.group == "C2")

    yours = entry("mine", FIRST_LOOK, capacity=around(5), tracking=parity)
    others = [
        entry("recalls as much", capacity=around(5), tracking=around(0)),
        entry("tracks parity", capacity=around(15), tracking=parity),
    ]
    assert comparison.nearest(yours, others, 1) == others[1:]


def test_the_floors_are_those_that_the_manual_gives():
    assert Protocol("atrpp").floor == pytest.approx(0.225)
    assert round(Protocol("overwrite").floor, 2) == 0.26


def joined(tmp_path, *entries):
    paths = [tmp_path / f"{number}.json" for number in range(len(entries))]
    for path, made in zip(paths, entries, strict=True):
        path.write_text(json.dumps(made.contents))
    output = tmp_path / "entries"
    leaderboard.entry(argparse.Namespace(paths=list(map(str, paths)), output=str(output)))
    return json.loads((output / "mine.json").read_text())


def test_axes_that_ran_apart_join_in_one_entry(tmp_path):
    recall, length = {"capacity": around(12, 1)}, {"length": around(0.5)}
    found = joined(tmp_path, entry("mine", **recall), entry("mine", **length))
    assert found == entry("mine", **recall, **length).contents


def test_entries_of_two_models_or_of_one_axis_do_not_join(tmp_path):
    first, other = entry("mine", capacity=around(12)), entry("mine", length=around(0.5))
    with pytest.raises(InputError, match=r"capacity.*more than one"):
        joined(tmp_path, first, entry("mine", capacity=around(13)))
    other.contents["model"]["negative_eigenvalues"] = True
    with pytest.raises(InputError, match="two models"):
        joined(tmp_path, first, other)
    assert not (tmp_path / "entries").exists()


def test_a_users_text_stays_text_in_every_file(tmp_path):
    name = "=<b>$x_1$ & 100%"
    yours = entry(name, is_yours=True, capacity=around(12, 0.5), tracking=around(0.5))
    page.write_profile(
        epath.Path(tmp_path / "page.html"), yours, OTHERS, [remarks.Remark("", "<i>")]
    )
    html = (tmp_path / "page.html").read_text()
    assert "=&lt;b&gt;$x_1$ &amp; 100% (yours)" in html and name not in html
    assert r"\$x\_1\$ \& 100\%" in (tmp_path / "profile.tex").read_text()
    first, *others = csv.DictReader((tmp_path / "profile.csv").read_text().splitlines())
    assert " ".join(first) == "model axis part score low high settled failure failure_share"
    assert (first["model"], first["part"], first["score"]) == (f"'{name}", "", "12.0")
    assert [row["part"] for row in others] == ["", "C2", "S3", "A5", "S5"]
    drawn = {path.stem for path in tmp_path.glob("*.pdf") if path.read_bytes().startswith(b"%PDF")}
    assert drawn == {"profile", "profile_state", "profile_tracking", "profile_rates"}


def runs(contents):
    return contents["axes"]["capacity"]["runs"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda e: e["protocol"].update(name="atrpp-frontier-1"), "protocol.name.*frontier --full"),
        (lambda e: e["protocol"].update(seeds=[0, 1, 2]), "protocol.seeds"),
        (lambda e: e["protocol"].update(size="huge"), "protocol.size"),
        (lambda e: e["model"].update({"mixers.gla.tuned": True}), "must say that it is tuned"),
        (lambda e: e.update(axes={}), "axes=.*give some of"),
        (lambda e: e.update(name=" "), "name=.*as text"),
        (lambda e: e.pop("axes"), "lacks the field 'axes'"),
        (lambda e: e["axes"]["capacity"].update(longer=4), "longer=4"),
        (lambda e: e["axes"]["capacity"].update(runs=7), "not a whole entry"),
        (lambda e: runs(e).pop(), "runs lacks .*seed=4"),
        (lambda e: runs(e).append(runs(e)[-1]), "more than the protocol asks for"),
        (lambda e: runs(e)[1]["scores"].update({"": 30}), r"runs lacks .*rate=0.004, seed=0"),
        (lambda e: runs(e)[-1]["scores"].update({"": 33}), "scores=33.* from 0 to 32"),
        (lambda e: runs(e)[-1]["scores"].update({"": float("nan")}), "scores=nan"),
        (lambda e: runs(e)[-1].update(status="running"), "has not ended"),
    ],
)
def test_an_entry_that_breaks_a_rule_is_refused(change, message):
    contents = entry("mine", capacity=around(12)).contents
    validated(contents, "mine.json")
    change(contents)
    with pytest.raises(InputError, match=f"mine.json.*{message}"):
        validated(contents, "mine.json")


def test_the_shipped_entries_are_valid_and_join_a_users_on_the_page(tmp_path):
    shipped = [validated(known.contents, known.name) for known in shipped_entries()]
    (tmp_path / "mine.json").write_text(json.dumps(entry("mine", capacity=around(12)).contents))
    flags = argparse.Namespace(paths=[str(tmp_path / "mine.json")], output=str(tmp_path / "b.html"))
    assert leaderboard.page(flags) == 0
    rows = csv.DictReader((tmp_path / "profile.csv").read_text().splitlines())
    assert {row["model"] for row in rows} == {"mine", *(known.name for known in shipped)}


def test_the_shipped_entries_give_the_known_answers():
    entries = {known.name: known for known in shipped_entries()}
    assert entries["transformer"].score("capacity").mean > 31
    hybrids = {f"{half}+transformer": half for half in ("mamba2", "gated_deltanet")}
    for hybrid, half in hybrids.items():
        assert entries[hybrid].score("capacity").mean > 31 > entries[half].score("capacity").mean
    attention = ("transformer", "window", *hybrids)
    diagonal = ("based", "gla", "mamba", "mamba2")
    delta_rules = ("deltanet", "gated_deltanet", "gated_deltanet2", "kda")
    for name in attention + diagonal + delta_rules:
        assert entries[name].score("tracking", "C2").mean < 0.1, name
    assert entries["gated_deltanet (negative eigenvalues)"].score("tracking", "C2").mean > 0.9
    assert entries["deltaproduct"].score("tracking", "S3").mean > 0.9
    assert entries["lstm"].score("tracking", "C2").mean > 0.9
    assert entries["lstm"].score("tracking", "A5").mean > 0.9
    assert entries["window"].score("length").mean < 0.05
    no_better_at_twice_the_state = set()
    for name in entries.keys() - {*attention, "lstm"}:
        capacity, matched = entries[name].axes["capacity"], entries[name].score("capacity").mean
        smaller, larger = sorted(capacity["other_states"], key=lambda other: other["state"])
        assert smaller["score"] < matched, name
        if larger["score"] <= matched:
            no_better_at_twice_the_state.add(name)
    assert no_better_at_twice_the_state == {"mamba3_mimo"}  # The protocol's limits state this.


def test_the_manual_counts_what_the_shipped_entries_hold():
    """Each new entry tightens Holm's correction, so it can change the count of other pairs."""
    manual = (Path(__file__).parents[2] / "docs/profile.md").read_text()
    entries = shipped_entries()
    eight = "based deltanet deltaproduct gated_deltanet kda mamba2 mamba3 rwkv7"
    places = {place for place, known in enumerate(entries) if known.name in eight.split()}
    pairs = {frozenset((found.higher, found.lower)) for found in comparison.differences(entries)}
    assert f"RWKV-7, {sum(pair <= places for pair in pairs)} differ" in manual
    unsettled = sum(not known.score("capacity").settled for known in entries)
    assert f"Of the {len(entries)} scores of `capacity`, {unsettled} are still" in manual
    assert not any(known.score("hops").settled for known in entries)
    assert f"only {sum('atrpp' in known.axes for known in entries)} on `atrpp`" in manual
