import json

import pytest

from atrpp_jax import InputError, load, plots, stats, storage
from atrpp_jax.storage import workdir as layout
from tests.analysis.conftest import SSM, edit, trial_files


def test_each_model_is_much_nearer_to_the_circuit_of_its_own_kind(workdir):
    results = load(workdir)
    alike = stats.reference_similarity(results).groupby(results.signatures.model.to_numpy())
    lowest, highest = alike.min(), alike.max()
    assert lowest.pointer_jumping.transformer > 3 * highest.streaming_table.transformer
    assert lowest.streaming_table.mamba2 > 3 * highest.pointer_jumping.mamba2


def test_stability_counts_the_columns_of_the_table(workdir):
    results = load(workdir)
    test = results.table.query("split == 'test'")
    table = stats.stability(results)
    assert len(table) == 8 and set(table.seeds) == {3}
    for (variant, measurement), row in table.iterrows():
        counts = test[test.variant == variant][measurement].value_counts()
        assert row.agree == counts[row.answer] == counts.max()
    assert set(results.select(store="state").table.model) == {"mamba2"}


def test_trials_with_and_without_a_certificate_are_compared_on_what_they_share(workdir):
    folder = storage.absolute(min(workdir.glob("trials/*")))
    record = layout.read_trial(folder)
    del record["files"]["certificate"]
    layout.write_trial(folder, record)
    results = load(workdir)
    lacks = results.signatures.sel(component="store_cache").isnull()
    assert lacks.values.tolist() == [True] + [False] * 5
    assert stats.similarity(results).notna().all(axis=None)
    assert stats.signature_summary(results).seeds[SSM, "store_state"] == 2
    assert stats.stability(results).others[SSM, "store"] == "1 with none"
    assert len(plots.certificate(results).axes) == 5 and plots.signatures(results).axes


ROW_LABELS = {"key0": "queried key", "key1": "parent's key", "answer": "answer"}


def test_the_figure_frames_the_stored_leader_at_each_block(workdir):
    results = load(workdir).select(model="transformer", seed=0)
    (stored,) = results
    scores = json.loads((stored.folder / stored.record["files"]["certificate"]).read_text())
    leaders = {
        (score["block"], ROW_LABELS[score["hypothesis"]])
        for score in scores["scores"]
        if score["measurement"] == "program" and score["score"] >= 0.5
    }
    (axes,) = plots.certificate(results).axes
    rows = {round(label.get_position()[1], 2): label.get_text() for label in axes.get_yticklabels()}
    framed = [patch.get_center() for patch in axes.patches if patch.get_edgecolor() == (0, 0, 0, 1)]
    assert len(leaders) == 5 and {(round(x), rows[round(y, 2)]) for x, y in framed} == leaders
    with pytest.raises(InputError, match="no program was measured there"):
        plots.certificate(results, hops=2)


@pytest.mark.parametrize("blocks", [4, 6, 16])
def test_a_long_name_stays_inside_its_block(workdir, blocks):
    for path in trial_files(workdir, "certificate-*.json"):
        edit(path, lambda values: values.update(mixers=["forgetting_attention"] * blocks))
    figure = plots.certificate(load(workdir).select(seed=0))
    figure.draw_without_rendering()
    for axes in figure.axes:
        names = [text for text in axes.texts if text.get_text().startswith("block ")]
        assert [text.get_text() for text in names[:1]] == ["block 0\nforgetting_\nattention"]
        for text, box in zip(names, axes.patches[:blocks], strict=True):
            corners = text.get_window_extent().corners()
            assert box.get_window_extent().count_contains(corners) == 4
