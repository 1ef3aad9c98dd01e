"""One trial as it was stored, and the figures that follow from it."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from etils import epath

from atrpp_jax import dotted
from atrpp_jax.interventions import verdict
from atrpp_jax.interventions.certificate.reading import ANSWERS, Certificate
from atrpp_jax.interventions.diagnosis.reading import Diagnosis, Failure
from atrpp_jax.interventions.protocol import RUNAWAY_LOG_LOSS, comparison_key
from atrpp_jax.models.checks import options_in_force
from atrpp_jax.models.registry import is_shipped
from atrpp_jax.running.origins import CONTINUES
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.settings import Values
from atrpp_jax.storage import DamageError, workdir
from atrpp_jax.storage.workdir import Row
from atrpp_jax.tasks.base import MAIN_SPLITS
from atrpp_jax.tasks.config import Traits
from atrpp_jax.training.solved import is_solved, rungs_passed, scores_of, why_unsolved

STATE_SIZE = "state_size"


class Look(NamedTuple):
    """How a variant is drawn, in every figure."""

    hue: int = 0
    marker: int = 0
    paleness: float = 0.0


class State(NamedTuple):
    """How many numbers a model keeps, after a row of `length` tokens."""

    size: int | None  # None: unknown.
    length: int | None  # None: it was not recorded, and is that of a training row.


@dataclasses.dataclass(eq=False)
class StoredTrial:
    """Its record and its analyses. Nothing here needs a checkpoint, or a user's code."""

    folder: epath.Path
    trial: Trial
    record: dict[str, Any]
    evaluation: dict[str, Any]  # Empty until the trial is complete.
    signature: dict[str, Any]
    certificate: Certificate = dataclasses.field(default_factory=lambda: Certificate({}))
    diagnosis: Diagnosis = dataclasses.field(default_factory=lambda: Diagnosis({}))
    # These four set it apart from the others that were loaded with it.
    name: str = ""  # Its folder's, made unique.
    variant: str = ""  # Names all that differs, but for the seed.
    task_name: str = ""  # The task, and those of its settings that differ.
    look: Look = Look()
    stands_for: tuple[int, ...] = ()  # In a figure, the other seeds that agree with it.
    # What was found wrong with its files, short of making it unreadable.
    faults: list[str] = dataclasses.field(default_factory=list)

    @cached_property
    def metrics(self) -> list[Row]:
        """The learning curve, or nothing and a warning if it is damaged."""
        try:
            return workdir.read_metrics(self.folder, self.record.get("training"))
        except DamageError as error:
            self._note(f"skipping a learning curve: {error}")
            return []

    @cached_property
    def fields(self) -> dict[str, Any]:
        """Every setting that its figures depend on, but for the seed."""
        signature = dotted.result_fields(self.trial.signature, "signature.")
        del signature["signature.sites"]
        fields = {
            **self.trial.recipe,
            **dotted.result_fields(self.trial.eval, "eval."),
            **signature,
        }
        if fields["train.precision"] == "auto" and workdir.ran_on_a_cpu(self.record):
            fields["train.precision"] = "float32"  # What it was.
        if self.is_outside:  # Our settings of a model and its training say nothing of it.
            fields = {
                name: value
                for name, value in fields.items()
                if name in ("model.name", "model.source")
                or not name.startswith(("model.", "train."))
            }
        if self.trial.task.source:
            fields["task.analysis_source"] = self.trial.task.analysis_source
        if self.trial.eval.file and self.evaluation:
            fields["eval.file_contents"] = self.evaluation["file_contents"]
        return fields

    @property
    def state_size(self) -> int | None:
        """The numbers that its blocks keep of one row of its task. None if that is unknown."""
        return self.record["model"][STATE_SIZE]

    def state_on(self, split: str) -> State:
        """Attention keeps more on a split whose rows are longer than those of training."""
        recorded = self.record.get("states", {}).get(split)
        return State(**recorded) if recorded else State(self.state_size, length=None)

    @property
    def coordinates(self) -> dict[str, Any]:
        """What trials can be plotted against and grouped by: `fields`, and any known state."""
        if self.state_size is None:
            return self.fields
        return {**self.fields, STATE_SIZE: self.state_size}

    @cached_property
    def options(self) -> dict[str, Any]:
        """The value that each option of its mixers had. `fields` has only those that were set.

        A shipped mixer may have gained an option since, which then has its default.
        """
        model, own = self.trial.model, self.record["own_mixers"]
        shipped = [name for name in model.pattern if is_shipped(name) and name not in own]
        known = {} if self.is_outside else options_in_force(model, shipped)
        return {**known, **Values(self.record["options"])}

    @cached_property
    def traits(self) -> Traits:
        """What its task says of how its results are to be shown."""
        return Traits(**Values(self.record["task"]["traits"]))

    @property
    def is_outside(self) -> bool:
        """Whether its model was trained elsewhere, and only scored here."""
        return "outside" in self.record

    @property
    def trained_on(self) -> str:
        """If `atrpp evaluate` scored it on another setting, the task's fields in training."""
        return self.record.get("evaluated", {}).get("trained_on", "")

    @property
    def evaluated_fields(self) -> list[str]:
        """The fields of its task that `atrpp evaluate` set, which the task's name must show."""
        return self.record.get("evaluated", {}).get("fields", [])

    @property
    def continues(self) -> str:
        """The hash in the name of the trial that it was trained on from, or nothing."""
        origin = self.trial.train.origin
        return origin.removeprefix(CONTINUES) if origin.startswith(CONTINUES) else ""

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for two copies of one trial."""
        return self.trial.label, self.trial.seed, *sorted(self.fields.items())

    @cached_property
    def task_fields(self) -> dict[str, Any]:
        """Those that shape its test examples. Accuracies can be ranked only where these agree."""
        return self.trial.task.evaluated_fields(self.traits.training_only)

    @cached_property
    def components(self) -> dict[str, float]:
        """Sig, by name. An undefined component is NaN."""
        return {**self.grid_components, **self.certificate.components} if self.signature else {}

    @cached_property
    def grid_components(self) -> dict[str, float]:
        """The part of Sig that comes from the patching grids, and not from the certificate."""
        return {name: _number(x) for name, x in self.signature.get("components", {}).items()}

    @cached_property
    def protocol(self) -> str:
        """Signatures can be compared only if this is equal."""
        task_fields = self.trial.task.without_ladder().evaluated_fields(self.traits.training_only)
        return comparison_key(task_fields, self.trial.signature, self.signature.get("protocol"))

    @property
    def anchor(self) -> tuple[float, ...]:
        """The anchor score, and the ends of its interval over pairs."""
        ends = self.signature.get("anchor_interval", (None, None))
        if self.pairs.kept < verdict.FEWEST_PAIRS:
            ends = None, None
        return (self.components.get("anchor_score", math.nan), *map(_number, ends))

    @property
    def pairs(self) -> verdict.PairCount:
        """Those behind the anchor score."""
        return verdict.pair_count(self.signature)

    @property
    def status(self) -> str:
        """`running`, `complete` or `failed`."""
        return self.record["status"]

    @property
    def has_verdict(self) -> bool:
        """Whether it was measured on a task that has anchors."""
        return bool(self.record["task"]["has_anchors"] and self.signature)

    @property
    def mechanism(self) -> str:
        """The verdict, or nothing if none can be given."""
        return self._verdict.mechanism

    @property
    def answers(self) -> dict[str, str]:
        """Its `binding`, `store`, `program` and `hop_in`. They are empty unless it is solved."""
        return self.certificate.answers if self.solved else dict.fromkeys(ANSWERS, "")

    @property
    def tracks(self) -> str:
        """How it follows the state of its task's machine. Empty if there is none, or unsolved."""
        return self.diagnosis.tracks(self.solves).value

    @property
    def all_answers(self) -> dict[str, str]:
        """Its `answers`, and `tracks`."""
        return {**self.answers, "tracks": self.tracks}

    def failure_of(self, split: str) -> Failure | None:
        """A failed split's own diagnosis, or else that of the first failed rung or of `test`.

        A solved split has none, unless it is a main split of a ladder with a failed rung.
        """
        failure = self.diagnosis.of_split(split)
        stands_for_ladder = bool(failure and failure.is_rung) and split in MAIN_SPLITS
        return failure if stands_for_ladder or not self.solves(split) else None

    @property
    def certificate_note(self) -> str:
        """What a reader of those answers should know, or why a solved trial has none."""
        notes = self.certificate.subset_note if self.solved else "", self.doubts
        return "; ".join(filter(None, notes))

    @property
    def doubts(self) -> str:
        """That note, without which examples get which algorithm."""
        notes = self._note_on_answers, self.diagnosis.tracks(self.solves).note
        return "; ".join(filter(None, notes))

    @property
    def _note_on_answers(self) -> str:
        if not self.solved or not self.signature:
            return ""
        if self.is_outside:
            return "a model from outside gets heatmaps, and no certificate"
        if not self.record["files"].get("certificate"):
            return "it has no certificate yet; run its command again, which trains nothing"
        if not self.certificate:
            return "there is no certificate, since no corruption edits the document"
        screened = "it was screened, on fewer pairs" if self.trial.signature.screening else ""
        return "; ".join(filter(None, [screened, self.certificate.doubts]))

    @property
    def reason(self) -> str:
        """Why it is unsolved, or has no verdict. Empty if neither is so, or it has not ended."""
        return self._why_unsolved or self._verdict.reason if self.evaluation else ""

    @property
    def solved(self) -> bool:
        """Whether it solves the `test` split."""
        return not self._why_unsolved

    @property
    def is_evidence(self) -> bool:
        """Whether its signature says something of the task: it is solved, with enough pairs."""
        return self.solved and self.pairs.kept >= self.pairs.needed

    def skipped(self, split: str) -> bool:
        """Whether it ended well with no score on the split, as a model from outside may."""
        scored = [row["split"] for row in self.evaluation.get("splits", ())]
        return self.status == "complete" and split not in scored

    def solves(self, split: str) -> bool:
        """By the same rule as `solved`, which is about `test`."""
        return is_solved(self.evaluation, split)

    def why_unsolved(self, split: str) -> str:
        """Empty if it solves the split."""
        return why_unsolved(scores_of(self.evaluation, split))

    @property
    def shortcut(self) -> dict[str, Any]:
        """The `name` and `accuracy` of a guess that beats the floor on `test`, or nothing."""
        return self.record["task"].get("shortcut", {})

    @property
    def ladder_unit(self) -> str:
        """What its frontier counts, or nothing if its task has no ladder."""
        return self.record.get("ladder", {}).get("unit", "")

    @property
    def frontier(self) -> int | None:
        """The highest rung that it solves on `test`, having failed none below. 0 if none."""
        if "rungs" not in self.evaluation:
            return None
        passed = self.rungs[: rungs_passed(self.evaluation)]
        return passed[-1]["level"] if passed else 0

    @cached_property
    def rungs(self) -> list[Row]:
        """Each rung's test scores, and what training spent on it. Empty until it is complete."""
        scored = self.evaluation.get("rungs", ())
        if not scored:
            return []
        untrained = [{"steps": 0, "tokens": 0, "climbed": False}] * len(scored)
        spent = self.record.get("training", {}).get("rungs", untrained)
        parts = zip(scored, self.record["ladder"]["rungs"], spent, strict=True)
        return [
            {**scores, **costs, **work, "flops": work["tokens"] * costs["flops_per_token"]}
            for scores, costs, work in parts
        ]

    @property
    def floors(self) -> dict[str, float]:
        """By split."""
        scored = {row["split"]: row["floor"] for row in self.evaluation.get("splits", ())}
        return {**self.record["task"]["floors"], **scored}

    @property
    def cautions(self) -> list[str]:
        """What a reader of its figures should know of its settings, and of how its run ended."""
        later = self.runaway_loss, self.evaluation.get("outdated")
        found = [*self.record.get("cautions", ()), *filter(None, later)]
        if self.trial.signature.screening and self.signature:
            found.append(
                "The signature was screened: it has fewer pairs, and for records on neither path "
                "its heatmaps show only the positions that ranked highest."
            )
        return found

    @property
    def runaway_loss(self) -> str:
        """A warning if training ended with weights that have blown up, and otherwise nothing."""
        loss = self.score("test", "log_loss")
        # Sound weights can have any loss on a setting that they were not trained on.
        is_trained_here = not (self.trial.is_circuit or self.is_outside or self.trained_on)
        if not self.evaluation or not is_trained_here or loss <= RUNAWAY_LOG_LOSS:
            return ""
        return (
            f"{self.variant}, seed {self.trial.seed}, ended with a log-loss of {loss:.2g}, so its "
            f"training diverged; lower train.learning_rate={self.trial.train.learning_rate}."
        )

    def score(self, split: str, measure: str = "accuracy") -> float:
        """One figure of one split, or NaN if it has none."""
        rows = self.evaluation.get("splits", ())
        return next((_number(row.get(measure)) for row in rows if row["split"] == split), math.nan)

    def breakdown(self, split: str, *groups: str) -> list[Row]:
        """The split's rows of the breakdown, in those groups."""
        rows = self.evaluation.get("breakdown", ())
        return [row for row in rows if row["split"] == split and row["group"] in groups]

    def measurement(self, corruption: str, hops: int, site: str) -> Row | None:
        """The summary of one condition on `test`, if it was measured."""
        wanted = {"split": "test", "corruption": corruption, "hops": hops, "site": site}.items()
        rows = self.signature.get("measurements", ())
        return next((row for row in rows if wanted <= row.items()), None)

    def check_files(self) -> None:
        """Reads those that loading leaves alone, and notes any damage in `faults`."""
        _ = self.metrics, self._has_whole_arrays

    @property
    def outdated_signature(self) -> str:
        """Why its signature should be measured again, or nothing."""
        return self.signature.get("outdated", "")

    @cached_property
    def _has_whole_arrays(self) -> bool:
        try:
            if self.signature:
                workdir.check_arrays(self.folder, self.signature)
        except DamageError as error:
            self._note(str(error))
            return False
        return True

    @cached_property
    def _why_unsolved(self) -> str:
        return self.why_unsolved("test")

    @cached_property
    def _verdict(self) -> verdict.Verdict:
        if not self.has_verdict:
            return verdict.Verdict("")
        return verdict.stored_verdict(self.evaluation, self.signature)

    def _note(self, fault: str) -> None:
        if fault not in self.faults:
            self.faults.append(fault)
            warnings.warn(fault, stacklevel=3)


def _number(value: float | None) -> float:
    return math.nan if value is None else value


Seeds = Sequence[StoredTrial]  # Usually those of one variant.
