"""What figures and sentences call fields, splits and edits. Tables keep the names of the code."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.tasks import meanings

_MOST_SEEDS_LISTED = 5


def field_label(field: str) -> str:
    """For an axis.

    >>> [field_label(x) for x in ("train.learning_rate", "model.mixers.gla.heads", "task.length")]
    ['learning rate', 'gla heads', 'task length']
    """
    return re.sub(r"[._]", " ", re.sub(r"^(train\.|model\.)?(mixers\.)?", "", field))


def variant_label(stored: StoredTrial, name: str | None = None) -> str:
    """Its variant, or another name that starts as that does, with the settings in words."""
    name = stored.variant if name is None else name
    return _with_words(name, stored.trial.name)


def task_label(stored: StoredTrial) -> str:
    """Such as `automata, C2`. The field that says which task it is needs no name."""
    return _with_words(stored.task_name, stored.trial.task.name, stored.traits.named_by)


def trial_label(stored: StoredTrial) -> str:
    """Its variant and its seed, and any seeds that it stands for. A circuit has no seed."""
    if stored.trial.is_circuit:
        return variant_label(stored)
    others = f" (it agrees with {seeds_label(stored.stands_for)})" if stored.stands_for else ""
    return f"{variant_label(stored)}, seed {stored.trial.seed}{others}"


def seeds_label(seeds: Sequence[int]) -> str:
    """Their numbers, or how many they are.

    >>> [seeds_label(range(count)) for count in (1, 3, 9)]
    ['seed 0', 'seeds 0, 1 and 2', '9 seeds']
    """
    if len(seeds) > _MOST_SEEDS_LISTED:
        return f"{len(seeds)} seeds"
    return f"seed{'s' * (len(seeds) > 1)} {listed(map(str, seeds))}"


def split_label(stored: StoredTrial, split: str) -> str:
    """Its name, with what it holds if training had just the examples that `test` has."""
    trial = stored.trial
    is_plain = trial.train.steps and not (stored.ladder_unit or trial.task.options.get("mixture"))
    is_foreign = trial.task.source or trial.is_circuit or stored.is_outside or stored.trained_on
    meaning = meanings.SPLITS.get(split) if is_plain and not is_foreign else ""
    return f"{split} ({meaning})" if meaning else split


def edit_label(stored: StoredTrial, edit: str) -> str:
    """A corruption. `pointer 2` is that of the second hop's pointer."""
    name, _, hop = edit.partition(" ")
    if stored.trial.task.source or name not in meanings.CORRUPTIONS:
        return edit
    return f"pointer {hop} changes" if hop else meanings.CORRUPTIONS[name]


def subset_label(subset: str) -> str:
    """The words that follow `where`."""
    return meanings.SUBSETS.get(subset, f"the example is marked {subset!r}")


def listed(items: Iterable[str], last_word: str = "and") -> str:
    """As in `a, b and c`."""
    *first, last = items
    return f"{', '.join(first)} {last_word} {last}" if first else last


def capitalised(text: str) -> str:
    """Only its first letter changes."""
    return text[:1].upper() + text[1:]


def _with_words(name: str, start: str, unnamed: Sequence[str] = ()) -> str:
    """`start` may be a user's own text, and stays as it is."""

    def in_words(setting: re.Match[str]) -> str:
        return ", " if setting[1] in unnamed else f", {field_label(setting[1])} "

    if not name.startswith(start):
        return name
    return start + re.sub(r" ([\w.]+)=", in_words, name.removeprefix(start))
