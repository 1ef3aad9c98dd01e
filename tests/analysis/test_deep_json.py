"""JSON that is nested beyond Python's limit on recursion, or just within it."""

import argparse

import pytest

from atrpp_jax import InputError, load
from experiments import leaderboard
from tests.analysis.conftest import trial_files

pytestmark = pytest.mark.parametrize("depth", [600, 100_000])


def with_deep_field(text, depth):
    return text.replace("{", '{"deep": ' + "[" * depth + "]" * depth + ", ", 1)


@pytest.mark.parametrize("name", ["trial.json", "evaluation-*", "signature-*.json"])
def test_a_stored_file_counts_as_damaged(workdir, name, depth):
    path = trial_files(workdir, name)[0]
    path.write_text(with_deep_field(path.read_text(), depth))
    with pytest.warns(UserWarning, match="Nested over 100 deep"):
        assert len(load(workdir)) == 5


def test_an_entry_is_refused(tmp_path, depth):
    (tmp_path / "entry.json").write_text(with_deep_field('{"name": "mine"}', depth))
    with pytest.raises(InputError, match="Nested over 100 deep"):
        leaderboard.validate(argparse.Namespace(paths=[str(tmp_path / "entry.json")]))
