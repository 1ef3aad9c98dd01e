"""The rules of the profile: its seeds, rates, budgets and margins, and which trials follow them.

A rule that changes once entries have run needs a new `NAME`. A test pins them all.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from atrpp_jax import dotted
from atrpp_jax.errors import bad_value
from atrpp_jax.leaderboard.axes import SIZES, USUAL_RATE, axis_config
from atrpp_jax.running.resolve.overrides import with_overrides, with_values
from atrpp_jax.running.resolve.trials import Trial, parse_trials
from atrpp_jax.tasks.abilities.tracking import GROUPS
from atrpp_jax.tasks.registry import make_task, parse_task

NAME = "atrpp-profile-1"

# The search starts with the middle five, which span a factor of 39, and may go on to the others.
RATES = (0.000256, 0.00064, 0.0016, 0.004, USUAL_RATE, 0.025, 0.0625, 0.15625, 0.390625)
FIRST_RATES = RATES[2:-2]

BUDGET_RATIO = 4
LONGER = (1, 4, 16, 64)  # What a user may multiply the budgets by. An entry has the first.
OTHER_STATES = (0.5, 2)  # Over the matched one. An entry's first seed shows its capacity at these.
RECALLED_AT = 0.9  # The accuracy at which capacity is read off.

# A score is settled if the longer budget moves it by no more than these.
CAPACITY_MARGIN = 0.15  # A share of the score.
HOPS_MARGIN = 0.25
ACCURACY_MARGIN = 0.05

# Two entries differ if Welch's test says so after Holm's correction, and by this much of the scale.
SIGNIFICANCE = 0.05
SMALLEST_DIFFERENCE = 0.02

# The protocol sets these fields of `model`. All its others are the entrant's to choose.
SIZE_FIELDS = ("layers", "width", "mlp_ratio")


class Seeds(NamedTuple):
    """The seed that chooses the rate, and those that are scored. With no search it is the usual."""

    search: int | None
    scored: tuple[int, ...]


# Seeds from 9000 to 9099 are kept for work on the rules.
FIRST_LOOK = Seeds(search=None, scored=(0,))
ENTRY = Seeds(search=100, scored=(0, 1, 2, 3, 4))


class Run(NamedTuple):
    """One trial of a model on an axis. `group` is empty but on `tracking`."""

    group: str
    steps: int
    rate: float
    seed: int

    @classmethod
    def of(cls, trial: Trial) -> Run:
        """Where a trial stands among those of its axis."""
        group = trial.task.options.get("group", "")
        return cls(group, trial.train.steps, trial.train.learning_rate, trial.seed)


class Protocol(NamedTuple):
    """The rules for one axis, with what a user may choose of them."""

    axis: str
    size: str = "small"
    seeds: Seeds = ENTRY
    longer: int = 1

    @property
    def groups(self) -> tuple[str, ...]:
        """The tasks of the axis. Each is trained apart, at a rate of its own."""
        return GROUPS if self.axis == "tracking" else ("",)

    @property
    def budgets(self) -> list[int]:
        """In steps, of which the last two are compared. Each run has its own decay of the rate."""
        steps = SIZES[self.size][self.axis].steps
        return [steps // BUDGET_RATIO, *(steps * times for times in LONGER if times <= self.longer)]

    @property
    def state(self) -> int:
        """The numbers that every model's recurrent layers are matched to."""
        return SIZES[self.size][self.axis].state

    @property
    def top(self) -> float:
        """What a model with no errors scores."""
        task = SIZES[self.size][self.axis].task
        return task.get("pairs") or max(task.get("rung_hops", [1]))

    @property
    def floor(self) -> float:
        """The accuracy of a guess on `test`. On `tracking`, each group has its own."""
        return make_task(parse_task(SIZES[self.size][self.axis].task)).floor("test")

    def margin(self, score: float) -> float:
        """The most by which a settled score of that height may move."""
        margins = {"capacity": CAPACITY_MARGIN * score, "hops": HOPS_MARGIN}
        return margins.get(self.axis, ACCURACY_MARGIN)

    def config(self, model: Mapping[str, Any], runs: Sequence[Run]) -> dict[str, Any]:
        """That of those runs. `model` has `model.name` and any other fields, by dotted name."""
        standard = with_overrides(axis_config(self.axis, model["model.name"], self.size), {})
        config = with_values(standard, model)
        return {**config, "sweep": [self._settings(run) for run in runs]}

    def check_followed_by(self, trial: Trial) -> None:
        """Raises an InputError unless the trial has this task, training and size."""
        if trial.is_circuit:
            raise bad_value("model.name", trial.model.name, f"{NAME} takes trained models alone")
        config = self.config({"model.name": trial.model.name}, [Run.of(trial)])
        (entry,) = config.pop("sweep")
        (standard,) = parse_trials(with_values(config, entry))
        found, wanted = _fixed_fields(trial), _fixed_fields(standard)
        for field, value in wanted.items():
            if found.get(field) != value:
                remedy = f"{NAME} fixes this on {self.axis}; use {value!r}"
                raise bad_value(field, found.get(field), remedy)

    def _settings(self, run: Run) -> dict[str, Any]:
        is_search = run.seed == self.seeds.search
        is_certified = not is_search and run.steps >= self.budgets[1]
        return {
            **({"task.group": run.group} if run.group else {}),
            "train.learning_rate": run.rate,
            "train.steps": run.steps,
            "eval.seed": int(is_search),  # The search reads other examples than the scores do.
            **({} if is_certified else {"signature.pairs": 0, "eval.diagnose": False}),
            "seeds": (run.seed,),
        }


def _fixed_fields(trial: Trial) -> dict[str, Any]:
    fields = {
        **dotted.flattened(trial.task.as_dict(), "task."),
        **dotted.result_fields(trial.train, "train."),
        **dotted.result_fields(trial.eval, "eval."),
        **dotted.result_fields(trial.signature, "signature."),
        "model.layers": trial.model.layers,
        "model.mlp_ratio": trial.model.mlp_ratio,
        "match": trial.match,
    }
    if trial.task.name in ("capacity", "overwrite", "length"):  # A run resets their curriculum.
        return {name: value for name, value in fields.items() if ".curriculum." not in name}
    return fields
