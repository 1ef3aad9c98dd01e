"""`atrpp report` loses nothing that is in its output folder."""

import pytest

from atrpp_jax import InputError, load
from experiments import report
from tests.analysis.conftest import add_trial, edit, trial_files
from tests.commands import contents


def command(*arguments):
    return report.main(report.parser().parse_args(list(map(str, arguments))))


@pytest.mark.parametrize("status", ["running", "failed"])
def test_a_copy_keeps_a_finished_result_and_replaces_an_unfinished_one(tmp_path, status):
    add_trial(tmp_path / "early", status=status)
    add_trial(tmp_path / "late")
    for source, expected in (("early", status), ("late", "complete"), ("early", "complete")):
        command(tmp_path / source, "--copy", f"--output={tmp_path}/copy")
        assert [stored.status for stored in load(tmp_path / "copy")] == [expected]
    assert len(trial_files(tmp_path / "copy")) == 1


def test_a_copy_keeps_other_results_of_the_same_trial(tmp_path):
    add_trial(tmp_path / "first", test=0.5)
    add_trial(tmp_path / "second", test=0.9)
    command(tmp_path / "first", "--copy", f"--output={tmp_path}/copy")
    before = contents(tmp_path / "copy")
    for _ in range(2):
        command(tmp_path / "second", "--copy", f"--output={tmp_path}/copy")
    assert before.items() <= contents(tmp_path / "copy").items()
    assert len(trial_files(tmp_path / "copy")) == 2


def test_a_trial_of_a_users_task_is_known_for_its_own_copy(tmp_path):
    folder = add_trial(tmp_path / "run")
    own = {"source": "abc", "analysis_source": "def"}
    edit(folder / "trial.json", lambda record: record["config"]["task"].update(own))
    for _ in range(2):
        command(tmp_path / "run", "--copy", f"--output={tmp_path}/copy")
    assert len(trial_files(tmp_path / "copy")) == 1


def test_a_report_is_not_written_over_another_workdirs_tables(workdir, tmp_path):
    other = tmp_path / "other"
    add_trial(other, seed=7)
    (other / "results.csv").write_text("its own")
    before = contents(other)
    with pytest.raises(InputError, match="another workdir"):
        command(workdir, f"--output={other}")
    assert contents(other) == before
