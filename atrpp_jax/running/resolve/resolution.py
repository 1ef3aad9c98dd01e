"""From a config to its trials: every check that involves several fields. It compiles nothing."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import jax
from ml_collections import ConfigDict

from atrpp_jax import dotted
from atrpp_jax.circuits.registry import CIRCUITS, settled_circuit
from atrpp_jax.errors import bad_value
from atrpp_jax.interventions import sites
from atrpp_jax.models.attention_maps import offers_maps
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.registry import forget_compiled_mixers, is_shipped
from atrpp_jax.running import task_code
from atrpp_jax.running.resolve.ignored import Variant, check_own_mixers, check_settings_count
from atrpp_jax.running.resolve.overrides import with_overrides, with_values
from atrpp_jax.running.resolve.sizing import check_matched_sizes, sized
from atrpp_jax.running.resolve.stored_rows import as_stored, name_of_training_rows
from atrpp_jax.running.resolve.trials import Trial, parse_trials
from atrpp_jax.settings import parse
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.config import TaskConfig
from atrpp_jax.tasks.curriculum import NO_CURRICULUM
from atrpp_jax.tasks.examples import MAX_SEQUENCE_LENGTH
from atrpp_jax.tasks.registry import aids_of, is_shipped_task, make_task, without_aids
from atrpp_jax.training.config import TrainConfig

MAX_TRIALS = 100_000

UNTRAINED = TrainConfig(steps=0, curriculum=NO_CURRICULUM)


def resolve(
    config: Mapping[str, Any] | ConfigDict,
    prepare: Callable[[list[Trial]], object] = lambda trials: None,
) -> list[Trial]:
    """Each trial once, in the sweep's order. It reads no workdir: `placement.place` does.

    Sizing a model traces it, which can start JAX. `prepare` sees the unchecked trials before that.
    """
    values = with_overrides(config, {})
    entries = values.pop("sweep") or [{}]
    variants = _parsed_variants(values, entries)
    prepare([trial for variant in variants for trial in variant])
    forget_traced_code([variant[0] for variant in variants])

    versioned = cache(task_code.versioned)  # Traced once here, and afresh by the next call.
    trials: dict[Any, Trial] = {}
    distinct, checked = {}, []
    for entry, variant in zip(entries, variants, strict=True):
        settled = _settled(dataclasses.replace(variant[0], task=versioned(variant[0].task)), values)
        checked.append(Variant(entry, variant[0], settled))
        start = settled.train.init_from, settled.train.continue_from
        # A circuit has nothing random in it.
        seeds = [0] if settled.is_circuit else [trial.seed for trial in variant]
        for seed in seeds:
            trial = dataclasses.replace(settled, seed=seed)
            first = trials.setdefault((trial.identity, start), trial)
            if (first.eval, first.signature) != (trial.eval, trial.signature):
                remedy = (
                    "eval and signature fields alone make no new trial; run again with them set"
                )
                raise bad_value("sweep", entry, remedy)
        entry_text = json.dumps(entry, sort_keys=True, default=str)
        distinct[entry_text] = settled.identity[0], start, tuple(seeds)
    _check_sites(list(trials.values()))
    _check_own_model_trains(values, checked)
    check_matched_sizes(values, checked)
    check_settings_count(checked, values, values.overrides)
    for trial in {trial.model: trial for trial in trials.values()}.values():
        check_own_mixers(trial)
    _warn_of_equal_entries(len(distinct), len(set(distinct.values())))
    return list(trials.values())


def forget_traced_code(trials: Sequence[Trial]) -> None:
    """If they use a user's code, makes it be traced again: a notebook may have edited a constant.

    JAX keeps the trace of a scan's body or a jitted helper for as long as the function lives.
    """
    has_own_task = not all(is_shipped_task(trial.task) for trial in trials)
    mixers = {name for trial in trials if not trial.is_circuit for name in trial.model.pattern}
    if has_own_task or not all(map(is_shipped, mixers)):
        forget_compiled_mixers()
        jax.clear_caches()


def _parsed_variants(values: Mapping[str, Any], entries: Sequence[Any]) -> list[list[Trial]]:
    """For each entry of the sweep, its trials."""
    variants = []
    for entry in entries:
        variants.append(parse_trials(with_values(values, entry)))
        if len(entries) * len(variants[-1]) > MAX_TRIALS:
            remedy = f"with its seeds it is past the limit of {MAX_TRIALS:,} trials; split it"
            raise bad_value("sweep.length", len(entries), remedy)
    return variants


def _settled(trial: Trial, base: Mapping[str, Any]) -> Trial:
    """Checks a trial, fills in what is derived, and resets what cannot affect it."""
    climbing = _with_rungs(trial)
    trial = as_stored(trial, dataclasses.replace(climbing, task=_with_acting_aids(climbing)))
    task = make_task(trial.task)
    check_length(task)
    if trial.is_circuit:
        circuit = settled_circuit(trial.model)
        trial = dataclasses.replace(
            trial, model=circuit, train=UNTRAINED, match="none", match_target=None
        )
    else:
        curriculum = trial.train.curriculum if task.has_aids else NO_CURRICULUM
        train = dataclasses.replace(trial.train, curriculum=curriculum)
        trial = sized(dataclasses.replace(trial, train=train), base)

    model = trial.assembly.model
    if trial.train.sharpening.kind != "none" and not offers_maps(model):
        remedy = f"{trial.model.name} has no attention; use 'none' for it"
        raise bad_value("train.sharpening.kind", trial.train.sharpening.kind, remedy)
    _check_budget(trial)
    if trial.eval.file:
        _check_file(trial)
    if trial.wandb.project and not importlib.util.find_spec("wandb"):
        remedy = "Weights & Biases is not installed; install atrpp-jax with the extra [wandb]"
        raise bad_value("wandb.project", trial.wandb.project, remedy)
    if trial.train.init_from and trial.train.continue_from:
        remedy = "train.init_from is set too; a trial has one start, so leave one of them empty"
        raise bad_value("train.continue_from", trial.train.continue_from, remedy)
    return dotted.replaced(trial, {"train.data": name_of_training_rows(trial), "train.origin": ""})


@lru_cache(maxsize=256)
def check_length(task: BuiltTask) -> None:
    """Refuses a task that has rows past the limit."""
    for split in task.splits:
        if (length := task.sequence_length(split)) > MAX_SEQUENCE_LENGTH:
            remedy = f"the {split} split is past the limit of {MAX_SEQUENCE_LENGTH}; shorten it"
            raise bad_value("task.sequence_length", length, remedy)
    for rung in task.rung_tasks:
        check_length(rung)


def _check_budget(trial: Trial) -> None:
    task, budget = trial.assembly.task, trial.train.token_budget
    first = task.rung_tasks[0] if task.ladder else task
    in_one_step = trial.train.batch_size * first.sequence_length("train")
    if budget is not None and budget < in_one_step:
        remedy = f"one step reads {in_one_step:,} tokens; use at least that"
        raise bad_value("train.token_budget", budget, remedy)


def _check_file(trial: Trial) -> None:
    task, model, _ = trial.assembly
    length = task.read_file(trial.eval.file).tokens.shape[1]
    if model.config.positions == "learned" and length > model.vocabulary.length:
        remedy = f"a row of {length} tokens is past the learned positions; raise task.length"
        raise bad_value("eval.file", trial.eval.file, remedy)


def _with_acting_aids(trial: Trial) -> TaskConfig:
    """The task, with 0 for each aid that cannot act, so that no table declares it."""
    if trial.is_circuit:
        return without_aids(trial.task)
    idle = aids_of(trial.task).keys() & make_task(trial.task).idle_fields()
    return trial.task.updated(dict.fromkeys(idle, 0.0))


def _with_rungs(trial: Trial) -> Trial:
    """Writes `train.climb` out as the task's rungs. It stays set where there can be none."""
    if not trial.train.climb:
        return trial
    task = make_task(trial.task)
    if not task.ladder:
        if not (rungs := task.rungs_up_to_itself()):
            return trial
        trial = dataclasses.replace(trial, task=task_code.versioned(trial.task.updated(rungs)))
    return dotted.replaced(trial, {"train.climb": False})


def _check_sites(trials: Sequence[Trial]) -> None:
    """A model may lack a site, as long as another model of the sweep has it."""
    models: dict[str, dict[Any, None]] = {}
    for trial in trials:
        model = trial.assembly.model
        for name in trial.signature.sites:
            models.setdefault(name, {})[model] = None
    for name, asked in models.items():
        found = [(model, site) for model in asked for site in sites.expand_sites(model, [name])]
        if not found:
            raise sites.no_such_site("signature.sites", name, list(asked))
        for model, site in found:
            sites.find_swaps(model, site)  # It refuses one that cannot be patched.


def _check_own_model_trains(values: Mapping[str, Any], variants: Sequence[Variant]) -> None:
    """A sweep of models may replace the config's own, but not if that has the user's mixer."""
    own = parse(ModelConfig, values.get("model", {}), "model")
    trained = {name for variant in variants for name in variant.asked.model.pattern}
    left_out = set(own.pattern) - trained
    sets_the_size = any(
        variant.asked.match != "none" and not variant.asked.match_target for variant in variants
    )
    if not left_out or sets_the_size or own.name == ModelConfig.name:
        return
    problem = "every entry of config.sweep names another model"
    if all(is_shipped(name) or name in CIRCUITS for name in left_out):
        warnings.warn(f"model.name={own.name!r} does not train, since {problem}", stacklevel=3)
        return
    raise bad_value("model.name", own.name, f"{problem}; add an entry for it, or empty the sweep")


def _warn_of_equal_entries(entries: int, variants: int) -> None:
    if entries > variants:
        reason = (
            "a label, a matched width, or a field that the model or task ignores makes no new one"
        )
        warnings.warn(
            f"the sweep's {entries} entries give only {variants} variant(s): {reason}", stacklevel=3
        )
