import json
import re
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from atrpp_jax import devices
from experiments.config_files import shipped_configs
from tests.commands import TINY, contents, results, run, start, wait_until

pytestmark = pytest.mark.slow

LABEL = "=1+1 <script>$x^$"
SMOKE = ["--config=smoke", f"--config.label={LABEL}"]


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere")
    return folder / "runs" / "smoke", run("experiments.run", *SMOKE, cwd=folder, fresh=True)


def test_a_run_prints_its_table_and_stores_a_row_for_each_split(smoke):
    workdir, finished = smoke
    header, row, guess, _, _, why, step, flags = finished.stdout.splitlines()
    assert "It fails on test" in why and "little better than guessing" in why
    assert "twice as long" in step and "--config.train.continue_from=runs/smoke " in flags
    assert guess.startswith("Guessing any type but the referent's own scores 0.2")
    assert re.split(r"\s\s+", header) == [
        "model",
        "seed",
        "accuracy",
        "floor",
        "outcome",
    ]
    rows = {row["split"]: row for row in results(workdir)}
    assert len(rows) == 6 and f"{float(rows['test']['accuracy']):.3f}" in row
    assert {(row["model"], row["floor"], row["mechanism"]) for row in rows.values()} == {
        ("transformer", "0.225", "unsolved")
    }


def test_a_label_stays_text_and_the_report_needs_no_other_file(smoke):
    page = (smoke[0] / "report.html").read_text()
    assert LABEL not in page and "=1+1 &lt;script&gt;" in page
    sources = re.findall(r'(?:src|href)="([^"]{0,5})', page)
    assert len(sources) >= 7 and all(source.startswith(("data:", "#")) for source in sources)
    assert results(smoke[0])[0]["variant"] == f"'{LABEL}"


def test_tensorboard_reads_the_same_metrics(smoke):
    (trial,) = (smoke[0] / "trials").iterdir()
    lines = [json.loads(line) for line in (trial / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(trial / "tensorboard")).Reload().Scalars("train_loss")
    assert [event.step for event in events] == [25, 50, 75, 100]
    assert [event.value for event in events] == pytest.approx([row["train_loss"] for row in lines])


def test_the_same_command_again_does_no_work(smoke):
    before = contents(smoke[0] / "trials")
    again = run("experiments.run", *SMOKE, cwd=smoke[0].parents[1])
    assert again.stdout == smoke[1].stdout and contents(smoke[0] / "trials") == before


def test_another_experiments_workdir_is_refused_and_left_untouched(smoke):
    before = contents(smoke[0])
    refused = run(
        "experiments.run", *SMOKE, "--config.model.width=48", f"--workdir={smoke[0]}", code=2
    )
    assert "model.width is 32 there and 48 here" in refused.stderr
    assert len(refused.stderr.splitlines()) == 1 and contents(smoke[0]) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=quikstart"], "did you mean 'quickstart'"),
        (["--config.train.stepz=3", "--config=smoke"], "train.stepz=3"),
        (["--config=smoke", "--config.train.batch_size=18"], "4 devices cannot share it"),
        (["--config=smoke", "--config.task.grammar=S -> t* S : 1"], "never terminates"),
        (["--config=smoke", "--wrkdir=x"], "--wrkdir"),
    ],
)
def test_bad_input_gets_one_line_before_any_compilation(tmp_path, arguments, message):
    refused = run(
        "experiments.run",
        *arguments,
        code=2,
        devices=4,
        cwd=tmp_path,
        env={"JAX_LOG_COMPILES": "1"},
    )
    (line,) = refused.stderr.splitlines()
    assert message in line and not (tmp_path / "runs").exists()


def test_a_dry_run_of_a_matched_sweep_lists_its_trials_and_still_uses_every_core(tmp_path):
    sweep = [
        "--config.match=flops",
        "--config.sweep=[{}, {'model.name': 'mamba'}]",
        "--config.model.mlp_ratio=2",
    ]
    lines = run(
        "experiments.run", "--config=smoke", *sweep, "--dry_run", cwd=tmp_path
    ).stdout.splitlines()
    assert lines[1].startswith("mamba-") and "model.width=" in lines[1] and "FLOPs" in lines[2]
    assert f"of {min(devices.cpu_cores(), 2)} device(s)" in lines[-1] and not list(
        tmp_path.iterdir()
    )


def test_list_names_every_shipped_config():
    listed = [line.split()[0] for line in run("experiments.run", "--list").stdout.splitlines()]
    assert listed == list(shipped_configs()) and {"smoke", "quickstart", "atrpp"} <= set(listed)


def test_a_killed_run_resumes_to_the_results_of_an_unbroken_one(tmp_path):
    flags = [*TINY, "--config.train.steps=520", "--config.train.checkpoint_every=130"]
    flags += ["--config.train.curriculum.gate=0.25"]  # So that the kill falls within the fade.
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    run("experiments.run", *flags, f"--workdir={whole}")
    process = start("experiments.run", *flags, f"--workdir={broken}")
    wait_until(lambda: list(broken.glob("trials/*/checkpoints/260/complete")))
    process.kill()
    process.communicate()
    assert not (broken / "results.csv").exists()

    damaged = shutil.copytree(broken, tmp_path / "damaged")
    steps = [path.parent for path in damaged.glob("trials/*/checkpoints/*/complete")]
    for path in contents(max(steps, key=lambda path: int(path.name))):
        path.write_bytes(path.read_bytes()[:10])

    for workdir in (broken, damaged):
        resumed = run("experiments.run", *flags, f"--workdir={workdir}")
        assert ("damaged checkpoint" in resumed.stderr) == (workdir == damaged)
        assert results(workdir) == results(whole)
        curves = [next(folder.glob("trials/*/metrics.jsonl")) for folder in (workdir, whole)]
        assert curves[0].read_text() == curves[1].read_text()


def test_a_nan_stops_that_trial_alone_and_keeps_its_checkpoint(tmp_path):
    sweep = "--config.sweep=[{'train.learning_rate': 1e30}, {'train.learning_rate': 0.01}]"
    finished = run("experiments.run", *TINY, sweep, f"--workdir={tmp_path}", code=1)
    assert "NaN" in finished.stderr and "(failed)" in finished.stdout
    rows = {row["status"]: row for row in results(tmp_path)}
    assert rows["failed"]["accuracy"] == "" and float(rows["complete"]["accuracy"]) > 0
    assert (tmp_path / "trials" / rows["failed"]["trial"] / "checkpoints/0/complete").exists()
