import json
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import distance
from scipy.stats import ttest_ind

from atrpp_jax import InputError, attribution, load, load_model, plots, stats
from experiments import EXAMPLE_RESULTS
from tests.analysis.conftest import SSM, add_trial, edit, trial_files

STORED = Path(__file__).parents[1] / "stored"


def test_more_heatmaps_than_fit_one_figure_are_refused(workdir, monkeypatch):
    monkeypatch.setattr("atrpp_jax.analysis.plots.heatmaps._MOST_PANELS", 5)
    with pytest.raises(InputError, match="trials=6: each has a panel; select at most 5"):
        plots.attribution(load(workdir))


def test_tables_and_arrays_hold_what_is_stored(workdir):
    results, stored = load(workdir), trial_files(workdir, "signature-*.json")[0]
    signature, name = json.loads(stored.read_text()), stored.parent.name
    assert len(results.table) == 6 * 6 and results.signatures.sizes["trial"] == 6
    assert (
        results.signatures.sel(trial=name, component="anchor_score")
        == signature["components"]["anchor_score"]
    )
    first = signature["measurements"][0]
    np.testing.assert_array_equal(
        results.attributions().sel(trial=name, role=first["roles"]),
        np.array(first["by_role"], float),
    )
    scores = results.table.query("split == 'test' and model == 'mamba2'")["accuracy"]
    summary = stats.summary(results).loc[SSM]
    assert (summary["mean"], summary["standard_error"]) == pytest.approx(
        (scores.mean(), scores.sem())
    )


def test_similarity_to_a_reference_equals_scipys_and_clusters_join_the_nearest(workdir):
    results = load(workdir)
    first, circuit = next(iter(results)), results.references()["streaming_table"]
    both = np.array([list(stored.components.values()) for stored in (first, circuit)])
    both = both[:, ~np.isnan(both).any(0)]
    for metric, expected in (
        ("cosine", 1 - distance.cosine(*both)),
        ("gaussian", np.exp(-distance.sqeuclidean(*both) / 2)),
    ):
        table = stats.reference_similarity(results, metric)
        assert table.loc[first.name, "streaming_table"] == pytest.approx(expected)
    alike, clusters = stats.similarity(results).to_numpy(), stats.clusters(results, 5).to_numpy()
    nearest = np.unravel_index(np.tril(alike, -1).argmax(), alike.shape)
    assert len(set(clusters)) == 5 and clusters[nearest[0]] == clusters[nearest[1]]
    assert set(stats.divergence(results).index.get_level_values("split")) == {
        "heldout_bindings",
        "heldout_structures",
        "length",
    }


def test_a_comparison_counts_a_failed_seed_at_the_floor_and_not_an_unfinished_one(tmp_path):
    for seed, accuracy in enumerate((0.9, 0.8, 0.95)):
        add_trial(tmp_path, {"label": "a"}, seed, length=accuracy)
        add_trial(tmp_path, {"label": "b"}, seed, length=accuracy**4)
    add_trial(tmp_path, {"label": "b"}, seed=3, status="failed")
    add_trial(tmp_path, {"label": "b"}, seed=4, status="running")
    results = load(tmp_path)
    first, second = (results.select(variant=f"{label} (tuned)") for label in "ab")
    found = stats.compare(first, second, "length")
    expected = ttest_ind([0.9, 0.8, 0.95], [0.9**4, 0.8**4, 0.95**4, 0.225], equal_var=False)
    assert found["seeds"] == (3, 4) and found["p_value"] == pytest.approx(expected.pvalue)
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected.confidence_interval()))

    for groups, message in [
        ((first, first), "in both groups"),
        ((results.select(seed=[0, 1]), results.select(seed=2)), "the seeds of one"),
        ((first, second.select(seed=[0, 1, 4])), "seeds=2: a test needs 3"),
    ]:
        with pytest.raises(InputError, match=message):
            stats.compare(*groups)


def test_too_few_seeds_are_said_to_be_so(workdir):
    results = load(workdir)
    assert stats.summary(results.select(seed=[0, 1]))["note"].str.startswith("too few seeds").all()
    assert (
        "too few seeds"
        in stats.permutation_test(
            results.select(model="mamba2"), results.select(model="transformer")
        )["note"]
    )
    assert stats.predict_ood(results)["conclusion"].startswith("too few")


def test_a_copy_of_a_trial_is_no_new_seed_but_one_with_a_label_is_kept(workdir):
    assert len(load(workdir, EXAMPLE_RESULTS)) == 6
    path = trial_files(workdir, "evaluation-*")[0]
    edit(path, lambda evaluation: evaluation["splits"][0].update(accuracy=0))
    with pytest.warns(UserWarning, match="with other results"):
        assert len(load(workdir, EXAMPLE_RESULTS)) == 6
    edit(trial_files(workdir)[0], lambda record: record["config"].update(label="new"))
    assert len(load(workdir, EXAMPLE_RESULTS)) == 7


def test_signatures_of_different_tasks_are_never_pooled(workdir):
    edit(trial_files(workdir)[0], lambda record: record["config"]["task"].update(num_keys=13))
    results = load(workdir)
    for pooling in (
        lambda mixed: mixed.signatures,
        stats.similarity,
        stats.signature_summary,
        plots.signatures,
    ):
        with pytest.raises(InputError, match=r"task\.num_keys"):
            pooling(results)
    assert sorted(map(len, results.by_protocol())) == [1, 5]


def test_unfinished_and_failed_trials_stay_in_the_table(workdir):
    for path, status in zip(trial_files(workdir), ("running", "failed"), strict=False):
        edit(
            path, lambda record, status=status: record.update(status=status, files={}, mechanism="")
        )
    summary = stats.summary(load(workdir)).loc[SSM]
    assert (summary["seeds"], summary["failed"], summary["running"]) == (2, 1, 1)


@pytest.mark.parametrize("pattern", ["trial.json", "evaluation-*.json", "signature-*.json"])
@pytest.mark.parametrize("damage", ['{"form', "{}", "[]"])
def test_a_damaged_trial_is_named_and_skipped(workdir, pattern, damage):
    path = trial_files(workdir, pattern)[0]
    path.write_text(damage)
    with pytest.warns(UserWarning, match=path.parent.name):
        assert len(load(workdir)) == 5


def test_a_newer_format_is_refused(workdir):
    edit(trial_files(workdir)[0], lambda record: record.update(format_version=99))
    with pytest.raises(InputError, match="upgrade atrpp-jax"):
        load(workdir)


def test_plots_save_as_pdf_and_refuse_what_they_cannot_show(workdir, tmp_path):
    results = load(workdir)
    plots.accuracy_grid(results, "model.name", "model.heads").savefig(tmp_path / "grid.pdf")
    assert b"/Type3" not in (tmp_path / "grid.pdf").read_bytes()
    points = plots.accuracy_against(results.select(model="mamba2"), "model.layers").axes[0].lines[0]
    assert list(points.get_ydata()) == [
        stored.score("test") for stored in results.select(model="mamba2")
    ]
    with pytest.raises(InputError, match="two tails"):
        plots.flipflop_errors(results)


@pytest.mark.parametrize("workdir", sorted(STORED.glob("format-*")), ids=lambda path: path.name)
def test_a_workdir_of_every_format_opens_and_its_model_gives_its_stored_figures(workdir):
    """Never remake these folders. If this fails, the change needs a migration."""
    results = load(workdir)
    assert len(results) == 2 and results.signatures.sizes["trial"] == 2
    for folder in results.folders.values():
        model, (arrays,) = load_model(folder), Path(folder).glob("signature-*.npz")
        stored, pairs = np.load(arrays), model.pairs(count=4)
        prefix, patched = "test/referent_document/1/block_input", model.patch(pairs)
        np.testing.assert_array_equal(pairs.corrupted, stored[f"{prefix}/corrupted_tokens"])
        np.testing.assert_allclose(
            patched.patched, stored[f"{prefix}/patched_positions"], atol=1e-4
        )
        assert attribution(patched).shape == patched.patched.shape
    maps = model.attention_maps(pairs.clean[0])
    assert maps.sum("key").values == pytest.approx(1, abs=1e-5)
    assert len(plots.attention(maps.sel(head=0)).axes) == maps.sizes["layer"] + 1


def test_a_baseline_that_was_not_swept_is_a_level_line(workdir):
    def widen(record):
        record["config"]["model"]["conv_width"] = 2

    edit(trial_files(workdir)[0], widen)
    results = load(workdir)
    lines = plots.accuracy_against(results, "model.conv_width").axes[0].lines
    (level,) = [line for line in lines if line.get_label() == "transformer (not swept)"]
    assert level.get_ydata()[0] == pytest.approx(stats.summary(results).loc["transformer", "mean"])


def test_a_crowded_sweep_still_tells_architectures_apart(workdir, monkeypatch):
    for index, path in enumerate(trial_files(workdir)):
        changed = {"learning_rate": 0.01 * (1 + index % 2), "weight_decay": 0.1 * index}
        edit(path, lambda record, changed=changed: record["config"]["train"].update(changed))
    monkeypatch.setattr(plots.sweeps, "_MOST_LINES", 2)
    results = load(workdir)
    lines = plots.accuracy_against(results, "train.learning_rate").axes[0].lines
    points = {line.get_label(): len(line.get_xdata()) for line in lines}
    assert points == {SSM: 3, "transformer": 3, "floor": 2}
    grid = plots.accuracy_grid(results, "train.learning_rate", "model.layers")
    assert grid.get_suptitle() == "The first 2 of 6 settings"


def test_early_exits_are_declared_only_where_a_model_has_a_block_for_them(workdir):
    edit(trial_files(workdir)[0], lambda record: record["config"]["model"].update(layers=2))
    table = load(workdir).table
    declared = table["curriculum"].str.contains("early exits")
    assert (declared == (table["model.layers"] > 2)).all() and 0 < declared.mean() < 1
