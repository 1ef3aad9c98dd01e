"""Two versions of a user's code never compete, and share no mean, line or entry."""

import pytest

from atrpp_jax import InputError, load, plots, stats
from atrpp_jax.leaderboard import making, protocol
from tests.analysis.conftest import add_trial

LAYERS = "model.layers"


@pytest.fixture
def edited(tmp_path):
    """The mixer was edited between two sweeps, which have no setting in common."""
    for source, depths, accuracy in (("old", (1, 2), 1.0), ("new", (3, 4), 0.5)):
        for layers in depths:
            fields = {"model.source": source, LAYERS: layers}
            add_trial(tmp_path, fields, test=accuracy, validation=accuracy)
    return load(tmp_path)


def labels(figure):
    return {text.get_text() for text in figure.legends[0].texts}


def test_each_has_its_own_best(edited):
    table = stats.best(edited).table.set_index("model.source")
    assert table["mean"].to_dict() == {"old": 1.0, "new": 0.5}


def test_each_has_its_own_line_and_panel(edited):
    figure = plots.accuracy_against(edited, LAYERS)
    assert labels(figure) == {"mamba2, source old", "mamba2, source new", "floor"}
    assert all(len(set(line.get_ydata())) == 1 for line in figure.axes[0].lines)
    *panels, _ = plots.accuracy_grid(edited, LAYERS, "model.width").axes
    assert len(panels) == 2


def test_each_has_its_own_least_depth(edited):
    expected = {"mamba2, source old, trained", "mamba2, source new, trained"}
    assert labels(plots.least_depth(edited)) == {*expected, "not reached by this depth"}


def test_no_entry_mixes_them(tmp_path):
    for seed, source in enumerate(("old", "old", "new")):
        add_trial(tmp_path, {"model.source": source}, seed)
    with pytest.raises(InputError, match=r"new.*old|old.*new"):
        making.make_entry({"atrpp": list(load(tmp_path))}, "small", protocol.ENTRY)
