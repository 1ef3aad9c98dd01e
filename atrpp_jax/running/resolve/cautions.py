"""Settings that are valid, but do nothing or defeat their purpose. It compiles nothing."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Iterator, Sequence

from atrpp_jax import dotted
from atrpp_jax.interventions.sites import expand_sites
from atrpp_jax.models import parameters
from atrpp_jax.models.checks import options_in_force
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.matching import STATE_MEASURES, cost_of
from atrpp_jax.running.resolve.assembly import assemble
from atrpp_jax.running.resolve.idle_fields import (
    MOST_MODELS_TRACED,
    SIZE_FIELDS,
    is_the_same_without,
    program_of,
    switched_off,
)
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.tasks.config import TaskConfig
from atrpp_jax.tasks.registry import make_task

_MOST_OF_ONE_SIZE = 16
_MOST_SHOWN = 10

Model = tuple[TaskConfig, ModelConfig]


def cautions(trials: Sequence[Trial]) -> dict[Trial, list[str]]:
    """What to tell the user about each trial, before it runs and wherever its results are shown."""
    trained = [trial for trial in trials if not trial.is_circuit]
    models = list(dict.fromkeys((trial.task, trial.model) for trial in trained))
    of_models = collections.defaultdict(list)
    for model, caution in (*_twins(models), *_unread_fields(models), *of_own_mixers(models)):
        of_models[model].append(caution)

    found: dict[Trial, list[str]] = {trial: [] for trial in trials}
    for trial in trained:
        found[trial] += [*of_models[trial.task, trial.model], *_of_schedule(trial)]
        found[trial] += _inexact_state(trial)
    for trial in trials:
        found[trial] += _missing_sites(trial)
    for trial, caution in _idle_training_fields(trained):
        found[trial].append(caution)
    return found


def warn_of(found: dict[Trial, list[str]]) -> None:
    """Each caution once."""
    distinct = list(dict.fromkeys(caution for cautions in found.values() for caution in cautions))
    if len(distinct) > _MOST_SHOWN:
        distinct[_MOST_SHOWN:] = [f"results.csv will have {len(distinct) - _MOST_SHOWN} more."]
    for caution in distinct:
        warnings.warn(caution, stacklevel=2)


def _inexact_state(trial: Trial) -> list[str]:
    if trial.match not in STATE_MEASURES or not (target := trial.match_target):
        return []
    task, model, _ = trial.assembly
    size = cost_of(model, trial.match, task.sequence_length("train"))
    if size in (target, 0):  # Attention alone has no recurrent state to match.
        return []
    return [
        f"match={trial.match!r} is not exact for {trial.name}: at width {model.config.width} it "
        f"keeps {size:,} numbers, which is {size / target - 1:+.1%} off {target:,}. Report its "
        "true state."
    ]


def _missing_sites(trial: Trial) -> list[str]:
    return [
        f"{trial.model.name} has no site {name}, so it has no heatmap of it. To get one, "
        "add that Site to the mixer."
        for name in trial.signature.sites
        if not expand_sites(trial.assembly.model, [name])
    ]


def _of_schedule(trial: Trial) -> Iterator[str]:
    train = trial.train
    if 0 < train.steps < train.warmup_steps:
        yield (
            f"train.warmup_steps={train.warmup_steps} is longer than train.steps={train.steps}, so "
            "the learning rate never reaches its peak; shorten the warm-up."
        )
    if train.token_budget and train.decay_share:
        yield (
            f"train.decay_share={train.decay_share} counts from train.steps, so a run that "
            "train.token_budget ends may never lower its rate; set it to 0."
        )
    if train.climb:
        cause = "its stored data has" if train.data_dir else "this task has"
        yield f"train.climb=True does nothing, since {cause} no rungs; turn it off."
    floor = make_task(trial.task).floor("validation")
    if train.stop_accuracy is not None and train.stop_accuracy <= floor:
        yield (
            f"train.stop_accuracy={train.stop_accuracy} is not above the floor of {floor:.3g}, so "
            "guessing can end the training; raise it."
        )
    if train.curriculum.hint_rate and train.curriculum.gate <= floor:
        yield (
            f"train.curriculum.gate={train.curriculum.gate} is not above the floor of {floor:.3g}, "
            "so the hints can fade before anything is learned; raise it."
        )


def _idle_training_fields(trials: Sequence[Trial]) -> Iterator[tuple[Trial, str]]:
    """Swept fields that another setting turns off. They are arguments, which no trace can judge."""
    twins = collections.defaultdict(list)
    for trial in trials:
        if idle := switched_off(trial):
            others = [item for item in trial.recipe.items() if item[0] not in idle]
            twins[tuple(idle.items()), tuple(others)].append(trial)
    for (idle_fields, _), group in twins.items():
        varied = dotted.varied([trial.recipe for trial in group])
        for field, cause in idle_fields:
            if field in varied:
                caution = f"{field} does nothing {cause}, so take it out of the sweep."
                yield from ((trial, caution) for trial in group)


def _twins(models: Sequence[Model]) -> Iterator[tuple[Model, str]]:
    """Models of the sweep that trace to one program."""
    of_one_size = collections.defaultdict(list)
    for task, config in models:
        fields = dotted.result_fields(config)
        memory = config.memory if config.memory.tokens else None  # It changes the examples.
        of_one_size[task, memory, *map(fields.get, SIZE_FIELDS)].append((task, config))
    traced = 0
    for group in of_one_size.values():
        group = group[: min(_MOST_OF_ONE_SIZE, MOST_MODELS_TRACED - traced)]
        if len(group) < 2:
            continue
        traced += len(group)
        by_program = collections.defaultdict(list)
        for model in group:
            by_program[program_of(assemble(*model).model)].append(model)
        for twins in by_program.values():
            settings = dotted.filled_in(
                [dotted.result_fields(config, "model.") for _, config in twins],
                [options_in_force(config) for _, config in twins],
            )
            for field in dotted.varied(settings):
                shown = [repr(setting[field]) for setting in settings if field in setting]
                values = ", ".join(dict.fromkeys(shown))
                caution = (
                    f"{twins[0][1].name} is the same program with {field} at {values}, so "
                    "variants that differ only there differ in nothing; sweep it for other models."
                )
                yield from ((model, caution) for model in twins)


def _unread_fields(models: Sequence[Model]) -> Iterator[tuple[Model, str]]:
    """Fields with one value that is not the default, and that no model of the sweep reads."""
    defaults = dotted.result_fields(ModelConfig())
    always_read = (*SIZE_FIELDS, "memory.where", "source")
    settings = collections.defaultdict(list)
    for model in models:
        for field, value in dotted.result_fields(model[1]).items():
            if field not in always_read and (field not in defaults or value != defaults[field]):
                settings[field].append((model, value))
    for field, users in settings.items():
        names = {config.name for (_, config), _ in users}
        namesakes = [config for _, config in models if config.name in names]
        values = {dotted.result_fields(config).get(field) for config in namesakes}
        if len(values) > 1 or len(users) > MOST_MODELS_TRACED:
            continue
        if all(is_the_same_without(assemble(*model).model, field) for model, _ in users):
            caution = (
                f"model.{field}={users[0][1]!r} changes nothing in {' or '.join(sorted(names))}. "
                "Leave it out."
            )
            yield from ((model, caution) for model, _ in users)


def of_own_mixers(models: Sequence[Model]) -> Iterator[tuple[Model, str]]:
    """Matrices of users' mixers that Muon would pass over."""
    for model in models:
        if not model[1].source:
            continue
        for name, mixer in assemble(*model).model.own_mixers.items():
            for path in parameters.undeclared_matrices(mixer):
                caution = (
                    f"{name}'s matrix {path} is not named kernel, so it gets AdamW and no weight "
                    f"decay; choose for it, as in use_muon = {{{path!r}: True}}."
                )
                yield model, caution
