"""Names and colours that tell loaded trials apart, and keep unlike ones out of one variant."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from atrpp_jax import dotted, storage
from atrpp_jax.analysis.mixer_versions import name_versions, vouched_for
from atrpp_jax.analysis.stored_trial import Look, StoredTrial
from atrpp_jax.tasks.config import SOURCE_FIELDS

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")

# The fields that name a version of a user's code.
VERSION_FIELDS = ("model.source", "task.source", "task.analysis_source")

_PALEST = 0.55
_LONGEST_VALUE = 40


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """In the order in which the keys first come."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_variant(trials: Iterable[StoredTrial]) -> dict[str, list[StoredTrial]]:
    """The seeds of each variant."""
    return grouped(trials, lambda trial: trial.variant)


def by_architecture(trials: Sequence[StoredTrial]) -> dict[str, list[StoredTrial]]:
    """The trials of each label or model's name, with each optimiser and version of code apart."""
    fields = varied_versions(trials)
    return grouped(trials, lambda stored: variant_name(stored, fields[stored.trial.name]))


def varied_versions(trials: Sequence[StoredTrial]) -> dict[str, list[str]]:
    """By label or model's name, the `VERSION_FIELDS` and optimiser, where its trials differ."""
    found: dict[str, list[str]] = {stored.trial.name: [] for stored in trials}
    models = grouped(trials, lambda stored: (stored.trial.name, stored.trial.model.name))
    for (name, _), members in models.items():
        varied = dotted.varied([stored.fields for stored in members])
        found[name] += [field for field in varied if field in (*VERSION_FIELDS, "train.optimizer")]
    return {name: list(dict.fromkeys(fields)) for name, fields in found.items()}


def unlike_muons(trials: Sequence[StoredTrial]) -> list[str]:
    """The optimiser's field if the trials have several rules of Muon, which favour other models."""
    used = {stored.trial.train.optimizer for stored in trials if stored.trial.train.steps}
    return ["train.optimizer"] if len(used - {"adamw"}) > 1 else []


def in_turn(groups: Iterable[Sequence[Item]]) -> list[Item]:
    """Each group's first item, then each one's second, and so on."""
    rounds = itertools.zip_longest(*groups)
    return [item for items in rounds for item in items if item is not None]


def variant_name(stored: StoredTrial, fields: Iterable[str]) -> str:
    """The label or the model's name, and then these of its fields."""
    settings = [
        f"{name.partition('.')[2]}={stored.fields[name]}"
        for name in fields
        if name in stored.fields
    ]
    return " ".join([stored.trial.name, *settings])


def unused_name(wanted: str, taken: Collection[str]) -> str:
    """The name itself, or else with the first number that is free."""
    numbered = (f"{wanted}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([wanted], numbered) if name not in taken)


def make_fields_comparable(trials: Sequence[StoredTrial]) -> None:
    """Changes the trials' `fields`, so that they differ exactly where the trials are unlike."""
    _show_options(trials)
    _tell_mixer_code_apart(trials)
    _hide_task_code_that_agrees(trials)
    _hide_needless_origins(trials)


def _show_options(trials: Sequence[StoredTrial]) -> None:
    """An option that any trial sets becomes a field of every trial that has it."""
    names = dict.fromkeys(name for stored in trials for name in stored.fields)
    for stored in trials:
        for name in names:
            if name in stored.options:
                stored.fields.setdefault(name, stored.options[name])
            elif (
                name.startswith("model.mixers.")
                and name.split(".")[2] in stored.trial.model.pattern
            ):
                stored.fields.setdefault(name, "default")  # It gained the option after this trial.


def _tell_mixer_code_apart(trials: Sequence[StoredTrial]) -> None:
    own = [stored for stored in trials if stored.trial.model.source]
    for of_model in grouped(own, lambda stored: stored.trial.model.name).values():
        name_versions(of_model)


def _hide_task_code_that_agrees(trials: Sequence[StoredTrial]) -> None:
    """The hashes of a user's task also move with its fields. They show only if the code differs."""
    for of_task in grouped(trials, lambda stored: stored.trial.task.name).values():
        shipped = [stored for stored in of_task if not stored.trial.task.source]
        if shipped:
            if len(shipped) < len(of_task):  # A user's task has taken the name of a shipped one.
                for stored in shipped:
                    stored.fields["task.source"] = stored.task_fields["analysis_source"] = "shipped"
            continue
        for name in SOURCE_FIELDS:
            if not _differ_in(name, of_task):
                for stored in of_task:
                    stored.fields.pop(f"task.{name}", None)
                    stored.task_fields.pop(name, None)


def _hide_needless_origins(trials: Sequence[StoredTrial]) -> None:
    """Which trial another continues shows only where nothing else would tell two variants apart.

    Each variant continues one of its own, so that field would cut every sweep into single points.
    """

    def all_else(stored: StoredTrial) -> Hashable:
        fields = {**stored.fields, "train.origin": ""}
        return stored.trial.label, frozenset(fields.items())

    for group in grouped(trials, all_else).values():
        if len({stored.trial.train.origin for stored in group}) == 1 and group[0].continues:
            for stored in group:
                stored.fields["train.origin"] = ""


def _differ_in(source_field: str, trials: Sequence[StoredTrial]) -> bool:
    """Whether two trials differ in that hash, with equal fields or with the default ones."""

    def moving_fields(stored: StoredTrial) -> Hashable:
        ignored = () if source_field == "source" else stored.traits.training_only
        options = stored.trial.task.options
        return frozenset(item for item in options.items() if item[0] not in ignored)

    if len({frozenset(stored.trial.task.options) for stored in trials}) > 1:
        return True  # The class has gained or lost a field.
    vouched = vouched_for(trials)
    at_defaults = {
        (hashes["fields"], hashes[source_field])
        for stored in trials
        if (hashes := stored.record["task"].get("at_defaults")) and stored not in vouched
    }
    return len(at_defaults) > len(dict(at_defaults)) or any(
        len({getattr(stored.trial.task, source_field) for stored in group}) > 1
        for group in grouped(trials, moving_fields).values()
    )


def named_and_sorted(trials: list[StoredTrial]) -> list[StoredTrial]:
    """Fills in each trial's name, variant, task name and look."""
    taken: set[str] = set()
    for stored in trials:
        stored.name = unused_name(stored.folder.name, taken)
        taken.add(stored.name)
    trials = sorted(
        trials, key=lambda stored: (stored.trial.name, _order(stored), stored.trial.seed)
    )
    _name_variants(trials)
    _name_tasks(trials)
    _choose_looks(trials)
    return trials


def _name_variants(trials: Sequence[StoredTrial]) -> None:
    names: dict[Any, str] = {}
    taken: set[str] = set()  # A label may spell another variant's name.
    always = unlike_muons(trials)
    for name, group in grouped(trials, lambda stored: stored.trial.name).items():
        varied = dotted.varied([stored.fields for stored in group])
        if any(stored.trial.train.steps for stored in group):
            varied = list(dict.fromkeys([*varied, *always]))
        for stored in group:
            key = name, wanted = name, variant_name(stored, varied)
            if key not in names:
                names[key] = unused_name(wanted, taken)
                taken.add(names[key])
            stored.variant = names[key]


def _name_tasks(trials: Sequence[StoredTrial]) -> None:
    for name, group in grouped(trials, lambda stored: stored.trial.task.name).items():
        varied = dotted.varied([stored.task_fields for stored in group])
        varied += [field for stored in group for field in stored.evaluated_fields]
        for stored in group:
            fields = stored.task_fields
            shown = [field for field in (*stored.traits.named_by, *varied) if field in fields]
            settings = [f"{field}={_short(fields[field])}" for field in dict.fromkeys(shown)]
            stored.task_name = " ".join([name, *settings])


def _choose_looks(trials: Sequence[StoredTrial]) -> None:
    """A hue for each model, and shades for its variants. A lone model's variants get the hues."""
    models = grouped(trials, lambda stored: stored.trial.name)
    for model, group in enumerate(models.values()):
        variants = by_variant(group)
        for number, seeds in enumerate(variants.values()):
            paleness = _PALEST * number / max(len(variants) - 1, 1)
            look = (
                Look(model, model + number, paleness) if len(models) > 1 else Look(number, number)
            )
            for stored in seeds:
                stored.look = look


def _short(value: Any) -> str:
    """A long value, such as a table or a grammar, is shown by its hash."""
    return str(value) if len(str(value)) <= _LONGEST_VALUE else storage.fingerprint(value)[:6]


def _order(stored: StoredTrial) -> list[tuple[str, float]]:
    """Sorts 4 layers before 16."""
    # A trial's options were filled in after its other fields, so they go last in every trial.
    fields = sorted(stored.fields, key=lambda name: name if "mixers." in name else "")
    values = [stored.fields[name] for name in fields]
    return [("", value) if isinstance(value, int | float) else (str(value), 0) for value in values]
