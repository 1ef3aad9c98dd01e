import json

import pytest

import atrpp_jax
from atrpp_jax.running.predictions import score_files
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.storage import absolute
from experiments import EXAMPLE_RESULTS, data
from tests import builders
from tests.commands import results, run

TASK = {"name": "recall", "pairs": 3}


def lines_of(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def look_up(tokens):
    return tokens[tokens.index(tokens[-1]) + 1]


def answered(split="test", count=12, answer=look_up):
    task = builders.task(**TASK)
    rows = [
        list(map(task.token_name, row)) for row in task.examples(split, 0, count).tokens.tolist()
    ]
    return [{"tokens": row, "predictions": [None] * (len(row) - 1) + [answer(row)]} for row in rows]


def scored(folder, *files, write=json.dumps):
    paths = [str(folder / f"{number}.jsonl") for number in range(len(files))]
    for path, rows in zip(paths, files, strict=True):
        with open(path, "w", encoding="utf-8-sig", newline="\r\n") as file:
            file.write("\n\n".join(map(write, rows)))
    (trial,) = resolve({"task": TASK, "eval": {"examples": 5}})
    score_files(trial, paths, "mine", 0, absolute(folder / "run"))
    return atrpp_jax.load(folder / "run").table.set_index("split")


@pytest.mark.slow
def test_exported_pairs_have_their_answers_and_classes():
    flags = ["--config=recall", "--corruption=referent_document", "--count=20"]
    pairs = lines_of(run("experiments.data", "pairs", *flags))
    assert len(pairs) == 20
    for pair in pairs:
        clean, corrupted = pair["clean"], pair["corrupted"]
        assert look_up(clean) == pair["answer"] != look_up(corrupted)
        assert pair["position"] == len(clean) - 1
        edited = [at for at in range(len(clean)) if clean[at] != corrupted[at]]
        wanted = ["document"] * (len(clean) - 2) + ["query"] * 2
        for at in edited:
            wanted[at : at + 2] = "edited", "anchor"
        assert pair["classes"] == wanted and len(edited) == 2


@pytest.mark.slow
def test_predictions_on_sampled_rows_become_the_usual_tables(tmp_path):
    rows = lines_of(run("experiments.data", "sample", "--config=recall", "--count=40"))
    for row in rows:
        row["predictions"] = [None] * (len(row["tokens"]) - 1) + [row["tokens"][1]]
    (tmp_path / "first.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--config=recall", "--name=<b>first</b>", f"--workdir={tmp_path / 'run'}"]
    assert (
        "warning" not in run("experiments.data", "score", tmp_path / "first.jsonl", *flags).stderr
    )
    (test,) = (row for row in results(tmp_path / "run") if row["split"] == "test")
    right = sum(row["tokens"][0] == row["tokens"][-1] for row in rows)
    assert (test["errors"], test["floor"], test["log_loss"]) == (str(40 - right), "0.125", "")
    assert "<b>first" not in (tmp_path / "run/report.html").read_text()


def test_order_case_and_line_ends_change_nothing_and_a_stray_answer_is_an_error(tmp_path):
    rows = answered(answer=lambda tokens: look_up(tokens).lower() + " ")[::-1]
    rows[0]["predictions"][-1] = "no idea"
    with pytest.warns(UserWarning, match="1 of 12 on test .* 'no idea'"):
        table = scored(tmp_path, rows, answered("length", 5))
    assert table.loc[["test", "length"], ["count", "errors"]].values.tolist() == [[12, 1], [5, 0]]
    assert table["accuracy"].isna()["validation"] and table["solved"].isna()["validation"]
    assert "validation" not in table.query("not solved").index
    summary = atrpp_jax.stats.summary(atrpp_jax.load(tmp_path / "run"), split="validation")
    assert summary["solved_share"].isna().all()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (lambda: [answered()[1:]], "not the first 11 of any split"),
        (lambda: [answered("validation")], "none has rows of test"),
        (lambda: [answered(), answered(count=5)], "another file has test"),
        (lambda: [answered(answer=lambda tokens: 7)], "12 of 12 on test are no answer"),
        (lambda: [[{"tokens": ["K:1"], "predictions": "V:1"}]], "line 1.*a list"),
        (lambda: [[{"tokens": []}]], 'line 1.*"predictions"'),
        (lambda: [[{"tokens": ["K:1"], "predictions": [["V:1"]]}]], "line 1.*a list"),
        (lambda: [[answered()]], "line 1.*one JSON object a line"),
        (lambda: [[]], "it is empty"),
    ],
)
def test_a_file_that_cannot_be_scored_is_refused_and_nothing_is_stored(files, cause, tmp_path):
    with pytest.raises(atrpp_jax.InputError, match=cause):
        scored(tmp_path, *files())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[" * 100_000, "Nested"),
        ('{"tokens": ["K', "not JSON"),
        ("9" * 5000, "too long"),
    ],
    ids=["nested", "cut", "long number"],
)
def test_a_line_that_cannot_be_parsed_is_named(text, cause, tmp_path):
    with pytest.raises(atrpp_jax.InputError, match=f"line 1.*{cause}"):
        scored(tmp_path, [text], write=str)


def test_a_string_may_hold_unicodes_own_line_breaks(tmp_path):
    rows = [{**row, "reply": "I think\u2028that it is\u0085this"} for row in answered()]
    table = scored(tmp_path, rows, write=lambda row: json.dumps(row, ensure_ascii=False))
    assert table.loc["test", ["count", "errors"]].tolist() == [12, 0]


def test_a_short_file_that_does_not_say_its_count_is_marked_in_the_table(tmp_path):
    with pytest.warns(UserWarning, match="3 rows, where the config has 5"):
        table = scored(tmp_path, answered(count=3))
    assert "cut short" in table.loc["test", "warning"]


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `atrpp data` on a small automaton in this process, and gives the rows that it prints."""
    monkeypatch.setattr("atrpp_jax.experiment.report_on", lambda workdir: "")
    monkeypatch.chdir(tmp_path)

    def call(*arguments, overrides=()):
        flags = data.parser().parse_args([*arguments, "--config=automata"])
        flags.overrides = {"task.automaton": "C3", "task.length": "6", **dict(overrides)}
        flags.main(flags)
        return [json.loads(line) for line in capsys.readouterr().out.splitlines() if line]

    return call


def write_perfect(rows):
    with open("test.jsonl", "w", encoding="utf-8") as file:
        for row in rows:
            print(json.dumps({**row, "predictions": row["targets"]}), file=file)


def test_rows_of_a_task_with_the_same_tokens_and_other_targets_are_refused(command, tmp_path):
    other = {"task.automaton": "C4"}
    rows, others = command("sample"), command("sample", overrides=other)
    assert [row["tokens"] for row in rows] == [row["tokens"] for row in others]
    write_perfect(rows)
    with pytest.raises(atrpp_jax.InputError, match=r'line \d.*"targets" are not this task'):
        command("score", "test.jsonl", overrides=other)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("saved_as", [int, float, str])
def test_a_file_that_was_cut_short_is_refused(command, saved_as):
    rows = command("sample", "--count=12")[:5]
    write_perfect({**row, "sample_size": saved_as(row["sample_size"])} for row in rows)
    with pytest.raises(atrpp_jax.InputError, match="5 rows, and data sample printed 12"):
        command("score", "test.jsonl")


def test_rows_follow_the_configs_seed(command):
    rows = command("sample", overrides={"eval.seed": "3"})
    assert rows == command("sample", "--seed=3") != command("sample")
    write_perfect(rows)
    command("score", "test.jsonl", overrides={"eval.seed": "3"})
    assert atrpp_jax.load("runs/scored").table.set_index("split").loc["test", "accuracy"] == 1


@pytest.mark.slow
def test_an_outside_trial_stands_beside_trained_ones_without_their_settings(tmp_path):
    scored(tmp_path, answered())
    run("experiments.report", EXAMPLE_RESULTS, tmp_path / "run", f"--output={tmp_path}/both")
    both = atrpp_jax.load(EXAMPLE_RESULTS, tmp_path / "run")
    assert both.table.query("model == 'mine'")["model.heads"].isna().all()
    assert "mine" in str(atrpp_jax.stats.best(both))
    with pytest.raises(atrpp_jax.InputError, match="no weights"):
        atrpp_jax.load_model(*both.select(model="mine").folders.values())
