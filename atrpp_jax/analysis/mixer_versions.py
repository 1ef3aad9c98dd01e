"""Which loaded trials come from one version of a user's mixer.

Within a workdir, `model.source` says so. Between workdirs it can mislead in two ways. An edit that
the default settings never reach leaves it as it was, and a workdir keeps the name under which its
first trial was stored, however that was made. The recorded programs settle both.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.models import behaviour


@dataclasses.dataclass
class _Version:
    source: str
    trials: list[StoredTrial]
    programs: dict[Any, Any]

    @property
    def is_named_by_programs(self) -> bool:
        """If not, its name is a hash of the mixer's text."""
        return any(name.endswith(behaviour.AT_STANDARD_SIZE) for _, name, *_ in self.programs)

    def agrees_with(self, other: _Version) -> bool:
        """Whether no program that both have recorded differs."""
        shared = self.programs.keys() & other.programs.keys()
        return all(behaviour.agree(self.programs[key], other.programs[key]) for key in shared)

    def take_in(self, other: _Version) -> None:
        """Adds its trials and programs."""
        self.trials += other.trials
        self.programs |= other.programs


def name_versions(trials: Sequence[StoredTrial]) -> None:
    """Sets `model.source` in the `fields` of trials that share a `model.name`."""
    vouched = vouched_for(trials)
    by_name: list[_Version] = []
    for stored in sorted(trials, key=vouched.__contains__):
        if stored in vouched:
            next(old for old in by_name if vouched[stored] in old.trials).trials.append(stored)
            continue
        own = _Version(stored.trial.model.source, [stored], _programs(stored))
        namesakes = [version for version in by_name if version.source == own.source]
        _join(own, namesakes, by_name)

    versions: list[_Version] = []
    for own in by_name:
        comparable = [
            version
            for version in versions
            if version.programs.keys() & own.programs.keys()
            and not (version.is_named_by_programs and own.is_named_by_programs)
        ]
        _join(own, comparable, versions)

    for index, version in enumerate(versions):
        earlier = sum(other.source == version.source for other in versions[:index])
        for stored in version.trials:
            stored.fields["model.source"] = version.source + (f"/{earlier + 1}" if earlier else "")


def vouched_for(trials: Sequence[StoredTrial]) -> dict[StoredTrial, StoredTrial]:
    """Trials whose code is vouched for, each with the one of its workdir that it joins."""
    first: dict[Any, StoredTrial] = {}
    found = {}
    for stored in sorted(trials, key=lambda stored: bool(stored.trial.same_code)):
        trial = stored.trial
        version = stored.folder.parent, trial.model.source, trial.task.source
        if first.setdefault(version, stored) is not stored and trial.same_code:
            found[stored] = first[version]
    return found


def _join(own: _Version, candidates: Sequence[_Version], versions: list[_Version]) -> None:
    if alike := next(filter(own.agrees_with, candidates), None):
        alike.take_in(own)
    else:
        versions.append(own)


def _programs(stored: StoredTrial) -> dict[Any, Any]:
    trial = stored.trial
    settings = dataclasses.replace(trial.model, source=""), *trial.task.training_fields.items()
    return behaviour.by_program(stored.record.get("code", {}), settings, trial.model.mixers)
