"""`atrpp evaluate`, on the stored workdirs of each format, so that nothing needs training."""

import runpy
import shutil
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import atrpp_jax
from atrpp_jax import InputError, evaluation, stats, storage
from atrpp_jax.models.registry import MIXERS
from atrpp_jax.running import training_data
from atrpp_jax.running.never_trained import never_trained
from atrpp_jax.running.other_setting import other_setting
from atrpp_jax.running.placement import place
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.trial import TrialRun
from atrpp_jax.tasks import floors
from atrpp_jax.tasks.base import Tokens
from atrpp_jax.tasks.registry import SHIPPED_TASKS, TASKS
from tests import builders
from tests.analysis.conftest import add_trial, edit
from tests.commands import ROOT, contents, results, run

STORED = ROOT / "tests/stored"
FEW = {"eval.examples": 32, "eval.diagnose": False}


@pytest.fixture(autouse=True)
def without_a_report(monkeypatch):
    monkeypatch.setattr(evaluation, "report_on", atrpp_jax.load)  # The command's test writes one.


def plain_scores(model, task, count=32):
    """Accuracy and log-loss from one forward pass, with each token looked up by its name."""
    examples = task.examples("test", 0, count)
    numbers = model.encode(task.token_names())
    logits = np.asarray(jax.jit(model.module.apply)(model.variables, numbers[examples.tokens]))
    rows, columns = np.nonzero(examples.scored)
    logits = logits[rows, examples.positions[rows, columns]]
    targets = numbers[examples.targets[rows, columns]]
    losses = np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(rows)), targets]
    return np.mean(logits.argmax(-1) == targets), losses.mean()


def on_test(scores):
    (stored,) = scores
    return stored.score("test"), stored.score("test", "log_loss")


@pytest.fixture
def recall():
    """It has learned 4 pairs, with 8 keys and 9 values. Its format is the first."""
    return STORED / "solved-format-1/trials/mamba2_transformer-042d1ac44d6d-seed0"


@pytest.fixture
def first(tmp_path, monkeypatch):
    """A user's mixer with 3 learned positions, on a user's task."""
    monkeypatch.setattr(floors, "_MOST_ROWS", 256)
    runpy.run_path(str(STORED / "own-code-format-2/config.py"))
    return shutil.copytree(STORED / "own-code-format-2", tmp_path / "first")


def test_scores_are_those_of_a_forward_pass_though_the_tokens_get_other_numbers(recall, tmp_path):
    fields = {"pairs": 7, "num_values": 8}
    scores = atrpp_jax.evaluate(recall, tmp_path, {"task": fields, **FEW})
    task, model = builders.task("recall", num_keys=8, **fields), atrpp_jax.load_model(recall)
    assert task.token_names()[8] != model.vocabulary[8]
    assert on_test(scores) == pytest.approx(plain_scores(model, task), abs=1e-4)
    row = scores.table.set_index("split").loc["test"]
    assert row["floor"] == pytest.approx(1 / 7) and row["accuracy"] > 2 / 7
    assert (row["task"], row["trained_on"]) == (
        "recall num_values=8 pairs=7",
        "pairs=4, num_values=9",
    )
    # Its block of attention keeps a key and a value of width 32 for 16 tokens, and kept 17.
    assert row["state_size"] == atrpp_jax.load(recall.parents[1]).table["state_size"][0] - 2 * 32


@pytest.mark.slow
def test_a_failure_at_a_higher_load_is_diagnosed(tmp_path):
    config = {"task": {"name": "capacity", "keys": 32, "pairs": 4}, "eval": {"examples": 128}}
    atrpp_jax.run({**config, "model": {"name": "wrong_argmax"}}, tmp_path / "built")
    scores = atrpp_jax.evaluate(tmp_path / "built", tmp_path / "more", {"task.pairs": 16})
    assert scores.table.set_index("split").loc["test", "failure"] == "misdirected"


def test_the_command_scores_a_users_mixer_and_leaves_the_workdir_alone(tmp_path):
    source = shutil.copytree(STORED / "own-mixer-format-1", tmp_path / "source")
    before, config = (contents(source), sorted(source.rglob("*"))), source / "config.py"
    command = ["atrpp_jax", "evaluate", source, "--config.task.length=40", "--workdir=out"]
    assert "running_sum is your own code" in run(*command, cwd=tmp_path, code=2).stderr
    printed = run(*command, f"--config={config}", cwd=tmp_path).stdout
    assert "running_sum (trained on length=16)" in printed and "flipflop length=40" in printed
    assert (contents(source), sorted(source.rglob("*"))) == before
    assert "with no more training" in (tmp_path / "out/report.html").read_text()

    scored, unfinished = (row for row in results(tmp_path / "out") if row["split"] == "test")
    assert (unfinished["status"], unfinished["accuracy"]) == ("running", "")
    runpy.run_path(str(config))
    model = atrpp_jax.load_model(next(source.glob("trials/*-seed0")))
    expected = plain_scores(model, builders.task("flipflop", length=40))
    assert (float(scored["accuracy"]), float(scored["log_loss"])) == pytest.approx(expected, 1e-4)


@pytest.mark.filterwarnings("ignore:.*changes nothing without hints")
def test_its_trials_are_never_taken_for_trained_ones(first, tmp_path, capsys):
    out, (trained,) = tmp_path / "out", atrpp_jax.load(first)
    for _ in range(2):
        scores = atrpp_jax.evaluate(first, out, {"task.length": 2}, same_code=True)
    assert "0 of 1 trials to score" in capsys.readouterr().err
    assert on_test(scores) == pytest.approx(on_test([trained]), abs=1e-5)
    (evaluated,) = scores
    assert evaluated.score("test", "seen_share") == 1 and not evaluated.solved

    table = stats.best(atrpp_jax.load(first, out)).table
    assert sorted(table["architecture"]) == ["sum", "sum (trained on length=2)"]
    assert table["seeds"].tolist() == table["tried"].tolist() == [1, 1]
    config = trained.record["config"]
    with pytest.raises(InputError, match="holds the scores of `atrpp evaluate`"):
        place(resolve(config), storage.absolute(out))
    warm = {**config, "train": {**config["train"], "init_from": str(evaluated.folder)}}
    for use in (
        lambda: atrpp_jax.load_model(evaluated.folder),
        lambda: atrpp_jax.evaluate(out, tmp_path / "again", {"task.length": 1}),
        lambda: place(resolve(warm), storage.absolute(tmp_path / "warm")),
    ):
        with pytest.raises(InputError, match=f"only scores; .*{trained.folder}"):
            use()


def test_edited_code_is_refused_or_named_and_a_leak_voids_the_scores(first, tmp_path):
    class Leaky(MIXERS["sum"]):
        @nn.compact
        def __call__(self, x, carry):
            y = nn.Dense(x.shape[-1])(x)
            return jnp.roll(y, -1, 1), y[:, -1]

    class Reversed(TASKS["first"]):
        def encode(self, word):
            return super().encode(word[::-1])

    atrpp_jax.register_task("first", Reversed)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.warns(UserWarning, match="another program|training examples are unknown"),
    ):
        # Under another JAX than stored it, only the loss on the unedited task could show this.
        patch.setattr("atrpp_jax.running.loading._computes_as_in_training", lambda run: True)
        (stored,) = atrpp_jax.evaluate(first, tmp_path / "task", {"task.length": 2})
    assert "source=" in stored.variant and stored.score("test") == 1 and not stored.solved

    atrpp_jax.register_mixer("sum", Leaky)
    with warnings.catch_warnings(action="ignore"):
        with pytest.raises(InputError, match="its code has changed"):
            atrpp_jax.evaluate(first, tmp_path / "out", {"task.length": 2})
        (stored,) = atrpp_jax.evaluate(first, tmp_path / "out", {"task.length": 2}, same_code=True)
    assert stored.status == "failed" and not stored.evaluation


def test_missing_training_data_is_named_and_is_compared_once_it_is_back(first, tmp_path):
    def scored():
        (stored,) = atrpp_jax.evaluate(first, tmp_path / "out", {"task.length": 2}, same_code=True)
        return stored

    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="solved: it moved"):
        patch.setattr(training_data, "why_not_at_hand", lambda *_: "it moved")
        assert scored().evaluation["training_is_unknown"]
    assert scored().score("test", "seen_share") == 1


def test_a_seed_that_failed_in_training_still_counts(first, tmp_path):
    (path,) = first.glob("trials/*/trial.json")
    failure = {"status": "failed", "error": "it diverged", "files": {}}
    storage.write_record(storage.absolute(path), storage.read_record(path) | failure)
    scores = atrpp_jax.evaluate(first, tmp_path / "out", {"task.length": 2}, same_code=True)
    assert stats.summary(scores)["failed"].tolist() == [1]


@pytest.mark.parametrize(
    ("overrides", "workdir", "message"),
    [
        ({"task.length": 3}, "out", "task.length=3: rows of 4 tokens are past the 3 learned pos"),
        ({"task.lenght": 1}, "out", "did you mean 'length'"),
        ({"task.length": 1, "model.width": 4}, "out", "model.width=4: nothing is trained"),
        ({"task.name": "mqar"}, "out", "another task has other tokens"),
        ({"eval.seed": 1}, "out", "no field of the task is set"),
        ({"task.length": 1}, "first", "is to stay as it is"),
        ({"task.length": 1}, "first/longer", "is to stay as it is"),
        ({"task.length": 1}, STORED / "format-3", "it holds another experiment"),
    ],
)
def test_a_refusal_comes_before_anything_is_written(first, tmp_path, overrides, workdir, message):
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        atrpp_jax.evaluate(first, tmp_path / workdir, overrides, same_code=True)
    assert contents(tmp_path) == before


def test_a_copy_without_checkpoints_is_refused(first, tmp_path):
    shutil.rmtree(next(first.glob("trials/*/checkpoints")))
    with pytest.raises(InputError, match="it has no checkpoint"):
        atrpp_jax.evaluate(first, tmp_path / "out", {"task.length": 1})


def setting(task, trained, changed, **model):
    config = {"task": {"name": task, **trained}, "model": {"layers": 1, "width": 8, **model}}
    return other_setting(*resolve(config), changed)


OTHER_SIZES = {
    "atrpp": ({"rung_hops": (1, 2)}, {"max_nodes": 12, "hops": (2,)}),
    "pointer_chasing": ({"hops": (1, 2, 3)}, {"hops": (2,), "num_keys": 12}),
    "flipflop": ({}, {"length": 1024}),
    "automata": ({}, {"length": 200}),
    "recall": ({}, {"pairs": 16}),
    "treecall": ({}, {"longest_of": 4}),
    "mqar": ({}, {"length": 128, "pairs": 8}),
    "in_context_recall": ({}, {"length": 256}),
    "noisy_recall": ({}, {"length": 256}),
    "fuzzy_recall": ({}, {"length": 256}),
    "selective_copying": ({}, {"length": 512, "copied": 32}),
    "depo": ({}, {"max_nodes": 300, "max_hops": 4}),
    "parity": ({}, {"max_length": 100}),
    "capacity": ({}, {"pairs": 64}),
    "overwrite": ({}, {"registers": 16, "length": 256}),
    "tracking": ({}, {"length": 100}),
    "length": ({}, {"gap": 100}),
}


@pytest.mark.parametrize("name", SHIPPED_TASKS)
def test_every_task_has_other_sizes(name):
    trained, changed = OTHER_SIZES[name]
    task = setting(name, trained, changed).task
    assert {field: getattr(task.definition, field) for field in changed} == changed
    assert task.splits[:2] == ("validation", "test") and not task.ladder


@pytest.mark.parametrize(
    ("name", "trained", "changed", "message"),
    [
        ("atrpp", {}, {"hops": (2,)}, "never had, such as HOP:2"),
        ("mqar", {}, {"vocabulary_size": 4096}, "never had, such as V:2048"),
        ("automata", {"automaton": "C6"}, {"automaton": "S3"}, "changes what the tokens mean"),
        ("treecall", {}, {"max_children": 4}, "changes what the tokens mean"),
        ("treecall", {}, {"depth": 2}, "changes what the tokens mean"),
        ("recall", {}, {"queries": 2}, "it shapes only training"),
        ("pointer_chasing", {}, {"rung_hops": (1,)}, "no ladder is climbed"),
    ],
)
def test_a_setting_with_other_tokens_or_meanings_is_refused(name, trained, changed, message):
    with pytest.raises(InputError, match=message):
        setting(name, trained, changed)


class Sums(atrpp_jax.Task):
    modulus: int = 5

    @property
    def vocabulary(self):
        return range(self.modulus)

    def sample(self, key, split):
        tokens = jax.random.randint(key, (8,), 0, self.modulus)
        return tokens, jnp.cumsum(tokens) % self.modulus


class Parities(Sums):
    """Its last token ends the row, so that token's number moves with the modulus."""

    @property
    def vocabulary(self):
        return Tokens([str(number) for number in range(self.modulus + 1)], answers=2)

    def sample(self, key, split):
        tokens = jax.random.randint(key, (8,), 0, self.modulus)
        return tokens.at[-1].set(self.modulus), jnp.cumsum(tokens) % 2


class Tabled(atrpp_jax.Mixer):
    @nn.compact
    def __call__(self, x):
        table = self.param("table", nn.initializers.normal(), (24, x.shape[-1]))
        return x + table[jnp.arange(x.shape[1])]


class Masked(atrpp_jax.Mixer):
    @nn.compact
    def __call__(self, x):
        time = x.shape[1]
        return jnp.tri(100)[:time, :time] @ nn.Dense(x.shape[-1])(x)


@pytest.mark.parametrize("task", [Sums, Parities])
def test_a_users_tokens_are_not_matched_by_names_that_say_nothing(task):
    atrpp_jax.register_task("sums", task)
    with pytest.raises(InputError, match=r"task\.modulus=3: it changes the vocabulary"):
        setting("sums", {}, {"modulus": 3})


def warnings_of(tmp_path, config, changed, **training):
    (trial,) = resolve({**config, "model": {"layers": 1, "width": 8, **config.get("model", {})}})
    run = TrialRun(trial, storage.absolute(tmp_path))
    run.record = {"training": training}
    return " ".join(never_trained(run, other_setting(trial, changed).task))


def test_positions_and_hop_counts_that_training_never_reached_are_named(tmp_path):
    config = {"task": {"name": "automata", "length": 20}, "model": {"positions": "learned"}}
    assert "not trained on those past 20" in warnings_of(tmp_path, config, {"length": 21})
    assert not warnings_of(tmp_path, config, {"length": 20})

    ladder = {"task": {"name": "atrpp", "rung_hops": (1, 2)}}
    for steps, is_named in ((0, True), (5, False)):
        found = warnings_of(
            tmp_path, ladder, {"hops": (2,)}, rungs=[{"steps": 9}, {"steps": steps}]
        )
        assert ("not trained on queries of 2 hop" in found) == is_named


def test_a_mixer_that_runs_off_its_own_table_of_positions_is_refused():
    atrpp_jax.register_mixer("tabled", Tabled)
    task = setting("automata", {"length": 8}, {"length": 24}, name="tabled").task
    assert "test" in task.splits and "past the end of an array" in task.missing_splits["length"]
    with pytest.raises(InputError, match=r"25 tokens \(it reads past the end of an array"):
        setting("automata", {"length": 8}, {"length": 25}, name="tabled")


def test_a_high_loss_on_another_setting_is_not_called_divergence(tmp_path):
    folder = add_trial(tmp_path, log_loss=50)
    assert "diverged" in next(iter(atrpp_jax.load(tmp_path))).runaway_loss
    edit(folder / "trial.json", lambda record: record.update(evaluated={"trained_on": "hops=1"}))
    assert not next(iter(atrpp_jax.load(tmp_path))).runaway_loss


def test_rows_that_a_users_mixer_cannot_read_are_refused_or_their_split_is_left_out():
    atrpp_jax.register_mixer("masked", Masked)
    task = setting("automata", {"length": 20}, {"length": 80}, name="masked").task
    assert "length" not in task.splits and "160 tokens" in task.missing_splits["length"]
    with pytest.raises(InputError, match="masked cannot read rows of 120 tokens"):
        setting("automata", {"length": 20}, {"length": 120}, name="masked")
