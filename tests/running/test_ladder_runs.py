"""Climbing a ladder: the rule, the budget, resuming, and the frontier of known circuits."""

import copy
import dataclasses
import shutil
import signal

import chex
import pytest

from atrpp_jax import InputError, ahead, dotted, load, load_model, plots, run, stats
from atrpp_jax.analysis.ranking import ranked_variants
from atrpp_jax.errors import InterruptionError
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.runner import run_trials
from atrpp_jax.storage import absolute
from atrpp_jax.training.solved import rungs_passed
from tests import commands

FUSED = {"name": "pointer_chasing", "num_types": 4, "record_form": "fused", "query_form": "token"}
# Rows have 11, 17 and 25 tokens. Every validation passes, once the hints are gone at step 3.
CONFIG = {
    "task": {**FUSED, "num_keys": 5, "queries": 2, "rung_records": (5, 8, 12)},
    "model": {"name": "convolution", "layers": 1, "width": 12, "mlp_ratio": 0, "radius": 2},
    "train": {
        "steps": 20,
        "batch_size": 4,
        "warmup_steps": 2,
        "decay_share": 0.0,
        "validate_every": 2,
        "validation_examples": 16,
        "climb_accuracy": 0.0,
        "keep_every": 5,
        "curriculum": {"gate": 0.0, "fade_steps": 3},
    },
    "eval": {"examples": 16},
    "signature": {"pairs": 0},
    "plan": {"layout": "spread"},
}
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:train.curriculum.gate")]


def train(workdir, overrides=(), failures=0):
    trials = resolve(with_overrides(CONFIG, dict(overrides)))
    assert run_trials(trials, absolute(workdir)) == failures
    return load(workdir)


def weights(results):
    return [load_model(stored.folder).variables for stored in results]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"))


def interrupted(whole, workdir):
    """A copy, as it would be after a kill between the checkpoint of step 5 and the next."""
    (stored,) = whole
    folder = workdir / "trials" / stored.folder.name
    shutil.copytree(stored.folder, folder)
    shutil.rmtree(folder / "checkpoints/8")
    for path in [folder / "trial.json", *folder.glob("evaluation-*")]:
        path.unlink()
    return folder


def test_a_stop_during_each_compilation_changes_nothing(whole, tmp_path, monkeypatch):
    """It comes before the first step, and before the first on each later rung."""
    compile_unless, stopped_at = ahead.compile_unless, set()

    def stop_once_for_each_shape(should_stop, function, *arguments):
        shape = arguments[-1].batches.tokens.shape
        if shape in stopped_at:
            return compile_unless(should_stop, function, *arguments)
        stopped_at.add(shape)
        signal.raise_signal(signal.SIGTERM)
        return False

    monkeypatch.setattr(ahead, "compile_unless", stop_once_for_each_shape)
    for _ in range(3):
        with pytest.raises(InterruptionError):
            train(tmp_path)
    resumed = train(tmp_path)
    assert [stored.metrics for stored in resumed] == [stored.metrics for stored in whole]
    chex.assert_trees_all_equal(weights(resumed), weights(whole))


def test_it_climbs_once_the_hints_are_gone_and_stops_at_the_top(whole):
    assert whole.curves["level"].tolist() == [5, 5, 8, 12]
    assert whole.curves["tokens"].tolist() == [88, 176, 176 + 136, 176 + 136 + 200]
    rungs = whole.rungs
    assert rungs["steps"].tolist() == [4, 2, 2] and rungs["tokens"].tolist() == [176, 136, 200]
    assert rungs["climbed"].all() and (rungs["flops"] > 0).all()
    assert set(whole.table["frontier"]) == {0}, "the frontier rests on test, and not on the climb"


def test_a_trial_that_is_killed_on_the_way_climbs_the_same(whole, tmp_path):
    interrupted(whole, tmp_path)
    resumed = train(tmp_path)
    assert resumed.curves.equals(whole.curves) and resumed.rungs.equals(whole.rungs)
    chex.assert_trees_all_equal(weights(resumed), weights(whole))


def test_without_its_curve_a_trial_does_not_start_from_the_lowest_rung(whole, tmp_path):
    (interrupted(whole, tmp_path) / "metrics.jsonl").unlink()
    for _ in range(2):
        (stored,) = train(tmp_path, failures=1)
        assert "metrics.jsonl" in stored.record["error"]


def test_the_budget_is_never_passed_and_a_larger_one_goes_on(whole, tmp_path):
    short = train(tmp_path / "short", {"train.token_budget": 176 + 136 + 99})
    assert short.rungs["steps"].tolist() == [4, 2, 0]
    assert short.rungs["climbed"].tolist() == [True, True, False]
    between = train(tmp_path / "between", {"train.token_budget": 176 + 135})
    assert between.curves["step"].tolist() == [2, 4, 5]
    more = {"train.token_budget": 10_000, "train.continue_from": str(tmp_path / "short")}
    chex.assert_trees_all_equal(weights(train(tmp_path / "long", more)), weights(whole))
    named = {"train.continue_from": next(iter(short.folders.values())), "train.steps": 40}
    with pytest.raises(InputError, match="has read 312 tokens"):
        train(tmp_path / "less", {**named, "train.token_budget": 300})
    with pytest.raises(InputError, match="keep it at 4"):
        train(tmp_path / "wider", {**named, "train.batch_size": 8})


def test_a_budget_that_ends_between_validations_leaves_no_trace_in_the_longer_run(whole, tmp_path):
    short = train(tmp_path / "short", {"train.token_budget": 176 + 68})
    assert short.curves["step"].tolist() == [2, 4, 5] and short.rungs["climbed"][1]
    earlier = {"train.continue_from": str(tmp_path / "short")}
    longer = train(tmp_path / "long", {**earlier, "train.token_budget": 10_000})
    assert next(iter(longer)).metrics == next(iter(whole)).metrics
    assert longer.rungs["steps"].tolist() == whole.rungs["steps"].tolist()
    chex.assert_trees_all_equal(weights(longer), weights(whole))
    no_further = train(tmp_path / "same", {**earlier, "train.token_budget": 176 + 69})
    assert next(iter(no_further)).metrics == next(iter(short)).metrics


def test_trials_of_one_pack_climb_at_their_own_pace(whole, tmp_path):
    sweep = [{"train.climb_accuracy": 0.0}, {"train.climb_accuracy": 1.0}]
    results = train(tmp_path, {"sweep": sweep})
    climber, stuck = (results.select(entry) for entry in sweep)
    assert stuck.rungs["steps"].tolist() == [20, 0, 0] and not stuck.rungs["climbed"].any()
    chex.assert_trees_all_close(weights(climber), weights(whole), atol=1e-5)
    left, right = plots.ladder(results).axes
    assert [label.get_text() for label in left.get_xticklabels()] == ["5", "8", "12"]
    assert sorted(round(line.get_ydata()[-1]) for line in right.lines) == [0, 2]


def test_a_frontier_is_drawn_at_the_rate_that_validation_prefers(tmp_path):
    results = train(tmp_path, {"sweep": [{"train.learning_rate": rate} for rate in (0.01, 0.02)]})
    slow, fast = sorted(results, key=lambda stored: stored.trial.train.learning_rate)
    # One passes every rung on test, and the other climbs higher on validation.
    for row in slow.evaluation["rungs"]:
        row.update(accuracy=1.0, count=1000, answers=[])
    slow.metrics[-1].update(level=12, rung_accuracy=0.4)
    fast.metrics[-1].update(level=12, rung_accuracy=0.5)
    assert (slow.frontier, fast.frontier) == (12, 0)
    (axes,) = plots.frontier_against(results, "model.layers").axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[0]]


@pytest.mark.parametrize(("accuracy", "rate"), [(0.4, 0.01), (0.5, 0.01), (0.6, 0.02)])
def test_the_report_chooses_a_rate_after_a_search_by_one_seed(whole, accuracy, rate):
    def climber(seed, learning_rate, rung_accuracy):
        stored = copy.deepcopy(next(iter(whole)))
        stored.trial = dotted.replaced(stored.trial, {"train.learning_rate": learning_rate})
        stored.trial = dataclasses.replace(stored.trial, seed=seed)
        stored.variant = str(learning_rate)
        stored.metrics[-1].update(level=12, rung_accuracy=rung_accuracy)
        return stored

    trials = [climber(0, 0.01, 0.5), climber(0, 0.02, accuracy), climber(1, rate, 0.0)]
    assert ranked_variants(trials)[0][0].trial.train.learning_rate == rate


def test_a_token_budget_also_ends_a_task_without_a_ladder(tmp_path):
    results = train(tmp_path, {"task.rung_records": (), "train.token_budget": 32 * 7 + 31})
    assert results.curves["step"].tolist() == [2, 4, 6, 7]
    assert results.table["frontier"].isna().all()


@pytest.mark.parametrize(
    ("accuracies", "passed"), [([1, 0.9, 0.899], 2), ([1, 0.5, 1], 1), ([0.8, 1], 0), ([1, 1], 2)]
)
def test_a_rung_counts_only_if_all_below_it_do(accuracies, passed):
    row = {"split": "test", "floor": 0.25, "count": 1000, "answers": []}
    assert rungs_passed({"rungs": [{**row, "accuracy": share} for share in accuracies]}) == passed
    typed = {**row, "group": "answer", "value": "non-NULL", "accuracy": 0.89}
    assert rungs_passed({"rungs": [{**row, "accuracy": 0.901, "answers": [typed]}]}) == 0


def test_the_table_of_choices_has_the_frontier_and_names_the_rule_of_a_ladder(whole):
    (stored,) = whole
    text = stats.best(whole).to_markdown()
    assert f"{stored.frontier} records" in text and "how high it climbs" in text
    assert "mean validation accuracy" not in text


def test_sig_is_compared_however_training_climbed_to_the_task(whole):
    (stored,) = whole

    def protocol(**fields):
        (trial,) = resolve({**CONFIG, "task": {**CONFIG["task"], **fields}})
        return dataclasses.replace(stored, trial=trial).protocol

    assert stored.protocol == protocol(rung_records=()) != protocol(num_keys=6)


def test_a_table_holds_as_many_records_as_it_has_rows(tmp_path):
    config = {
        "task": {**FUSED, "num_keys": 4, "rung_records": (4, 8, 16)},
        "model": {"name": "streaming_table"},
        "sweep": [{"model.circuit.table_size": rows} for rows in (2, 8, 16)],
        "eval": {"examples": 128},
        "signature": {"pairs": 0},
    }
    assert run_trials(resolve(config), absolute(tmp_path)) == 0
    found = {stored.trial.model.circuit.table_size: stored.frontier for stored in load(tmp_path)}
    assert found == {2: 0, 8: 8, 16: 16}

    results = load(tmp_path)
    (by_rows,) = plots.frontier_against(results, "model.circuit.table_size").axes
    assert [label.get_text() for label in by_rows.get_yticklabels()] == ["0", "4", "8", "16"]
    assert list(by_rows.lines[0].get_ydata()) == [0, 2, 3]
    tables, bound = plots.frontier_against(results).axes[0].lines
    sizes = results.rungs.query("level == 4")["state_size"]
    assert list(tables.get_xdata()) == pytest.approx(sorted(sizes))
    assert bound.get_xydata().tolist() == [[4, 1], [8, 2], [16, 3]]
    with pytest.raises(InputError, match=r"model\.circuit\.table_size"):
        plots.frontier_against(results, "model.circuit.tablesize")


def test_a_circuit_follows_as_many_hops_as_it_has_layers_and_shows_their_program(tmp_path):
    config = {
        "task": {**FUSED, "num_keys": 8, "rung_hops": (1, 2, 3)},
        "model": {"name": "pointer_jumping"},
        "sweep": [{"model.circuit.missing_layers": missing} for missing in (0, 1)],
        "eval": {"examples": 128},
        "signature": {"pairs": 8},
    }
    whole, weak = sorted(run(config, tmp_path), key=lambda stored: -stored.frontier)
    assert {(row["frontier"], row["program"]) for row in commands.results(tmp_path)} == {
        ("3", "key0 key1 key2 key3 answer"),
        ("2", "key0 key1 key2 answer"),
    }
    assert whole.certificate.component_scores["program_key"]["hops"] == 1
    assert [row["errors"] > 0 for row in weak.rungs] == [False, False, True]
    page = (tmp_path / "report.html").read_text()
    assert "3 hops (the top)" in page and "The ladder of hops" in page
    assert len((tmp_path / "rungs.csv").read_text().splitlines()) == 7
