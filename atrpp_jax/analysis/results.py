"""Stored results, as tables and labelled arrays."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from atrpp_jax import storage
from atrpp_jax.analysis import clustering, tables
from atrpp_jax.analysis.loading import load_trials
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.analysis.summary import summary_text
from atrpp_jax.circuits.registry import REFERENCES
from atrpp_jax.errors import InputError, bad_value, choose_from
from atrpp_jax.storage import workdir
from atrpp_jax.storage.archives import workdirs_at

if TYPE_CHECKING:
    import xarray as xr


def load(*workdirs: str | os.PathLike[str]) -> Results:
    """Reads workdirs, finished or not. It needs no checkpoint, and none of your own code.

    Each is a folder, a path on `gs://`, or a zip or tar archive of one or more workdirs.
    A trial that is in several of them counts once. A damaged one is named in a warning.
    """
    if not workdirs:
        raise InputError("workdirs=(): name at least one")
    folders = [folder for path in workdirs for folder in workdirs_at(storage.absolute(path))]
    references = [folder / workdir.REFERENCES_FOLDER for folder in folders]
    own, circuits = load_trials(folders), load_trials(filter(workdir.trial_folders, references))
    return Results(own.trials, circuits.trials, skipped=own.skipped + circuits.skipped)


class Results:
    """Some trials. A `variant` is a set of trials that differ in nothing but the seed."""

    def __init__(
        self,
        trials: Sequence[StoredTrial],
        references: Sequence[StoredTrial] = (),
        skipped: Sequence[str] = (),
    ) -> None:
        self._trials, self._skipped = list(trials), list(skipped)
        self._references = [*references, *(stored for stored in trials if stored.trial.is_circuit)]

    def __len__(self) -> int:
        return len(self._trials)

    def __iter__(self) -> Iterator[StoredTrial]:
        return iter(self._trials)

    def __repr__(self) -> str:
        return summary_text(self._trials)

    @property
    def table(self) -> pd.DataFrame:
        """One row for each trial and split, with a column for each field that varies."""
        return tables.results_table(self._trials)

    @property
    def breakdown(self) -> pd.DataFrame:
        """Accuracy by hop count, distance and so on, each beside its own floor."""
        return tables.breakdown_table(self._trials)

    @property
    def certificates(self) -> pd.DataFrame:
        """Every score behind `binding`, `store`, `program` and `hop_in`, with its 95% interval."""
        return tables.certificate_table(self._trials)

    @property
    def diagnoses(self) -> pd.DataFrame:
        """Every repair behind `failure`, with its share of the errors, interval and control."""
        return tables.diagnosis_table(self._trials)

    @property
    def rungs(self) -> pd.DataFrame:
        """For each rung of a ladder: its test accuracy, and the steps and FLOPs spent on it."""
        return tables.rung_table(self._trials)

    @property
    def curves(self) -> pd.DataFrame:
        """The learning curves: one row for each trial and line of metrics."""
        self._on_each(lambda stored: stored.metrics)
        return pd.DataFrame(
            [{**tables.identity(stored), **row} for stored in self for row in stored.metrics]
        )

    @property
    def folders(self) -> dict[str, str]:
        """Each trial's folder, for `load_model`."""
        return {stored.name: str(stored.folder) for stored in self}

    @property
    def signatures(self) -> xr.DataArray:
        """By `trial` and `component`. An undefined component is NaN."""
        signed = self.comparable()
        names = clustering.component_names(signed)
        return _labelled(clustering.vectors(signed), signed, {"component": names})

    def attributions(
        self, corruption: str | None = None, hops: int | None = None, site: str = "block_input"
    ) -> xr.DataArray:
        """Mean restoration by `trial`, `layer` and `role`: by default, for Sig's corruption."""
        signed = self.comparable()
        found = measurements(signed, corruption, hops, site)
        roles = list(dict.fromkeys(role for _, row in found for role in row["roles"]))
        layers = max(len(row["by_role"]) for _, row in found)
        values = np.full((len(found), layers, len(roles)), np.nan)
        for grid, (_, row) in zip(values, found, strict=True):
            columns = [roles.index(role) for role in row["roles"]]
            grid[: len(row["by_role"]), columns] = np.array(row["by_role"], float)
        return _labelled(
            values, [trial for trial, _ in found], {"layer": range(layers), "role": roles}
        )

    def select(self, fields: Mapping[str, Any] | None = None, **columns: Any) -> Results:
        """The trials with these values: `select({"model.layers": 2}, model="lstm")`.

        Keywords are trial, task, model, variant, seed, status, binding, store, program, mechanism,
        solved, protocol and state_size. A list stands for any of its items.
        """
        kept = self._trials
        described = {stored: _describe(stored) for stored in kept}
        for name, wanted in {**(fields or {}), **columns}.items():
            if not any(name in values for values in described.values()):
                raise bad_value(
                    name,
                    wanted,
                    f"unknown; {choose_from(name, next(iter(described.values()), ()))}",
                )
            wanted = wanted.tolist() if isinstance(wanted, np.ndarray) else wanted
            options = wanted if isinstance(wanted, list) else [wanted]
            if not (left := [stored for stored in kept if described[stored].get(name) in options]):
                seen = dict.fromkeys(str(described[stored].get(name)) for stored in kept)
                raise bad_value(name, wanted, f"no trial has this; {choose_from(wanted, seen)}")
            kept = left
        return Results(kept, self._references)

    def notes_on_files(self) -> list[str]:
        """Reads every file of every trial, and says what was left out or is damaged."""
        self._on_each(StoredTrial.check_files)
        notes = [*self._skipped, *(fault for stored in self for fault in stored.faults)]
        return notes + _why_outdated(self)

    def by_protocol(self) -> list[Results]:
        """The trials that have a signature, in sets that can be compared."""
        keys = dict.fromkeys(stored.protocol for stored in self if stored.components)
        return [
            Results(
                [stored for stored in self if stored.components and stored.protocol == key],
                self._references,
            )
            for key in keys
        ]

    def comparable(self) -> list[StoredTrial]:
        """The trials that have a signature. It refuses to pool different tasks or protocols."""
        signed = [stored for stored in self if stored.components]
        if not signed:
            raise InputError(
                "no trial has a signature yet; finish a run with signature.pairs above 0"
            )
        if other := next(
            (stored for stored in signed if stored.protocol != signed[0].protocol), None
        ):
            ours, theirs = signed[0].fields, other.fields
            differing = [
                name
                for name in ours
                if name.startswith(("task.", "signature.")) and ours[name] != theirs.get(name)
            ]
            raise InputError(
                "these signatures come from different tasks or protocols "
                f"({', '.join(differing) or 'the version'}); "
                "narrow them with select(), or use by_protocol()"
            )
        names = signed[0].grid_components.keys()
        if odd := next(
            (stored for stored in signed if stored.grid_components.keys() != names), None
        ):
            problem = f"its signature has other components than that of {signed[0].folder.name}"
            raise storage.DamageError(odd.folder, problem, "remove the faulty one and run again")
        for reason in _why_outdated(signed):
            _warn_once(reason)
        return signed

    def references(self) -> dict[str, StoredTrial]:
        """The intact reference circuits that were measured as these trials were."""
        protocol = self.comparable()[0].protocol
        return {
            name: stored
            for name in REFERENCES
            for stored in self._references
            if stored.trial.model == type(stored.trial.model)(name=name)
            and stored.components
            and stored.protocol == protocol
        }

    def _on_each(self, read: Callable[[StoredTrial], object]) -> None:
        """Has every trial read files that it then remembers, many at once from a bucket."""
        by_folder = {stored.folder: stored for stored in self}
        storage.for_each(lambda folder: read(by_folder[folder]), list(by_folder))


def measurements(
    trials: Sequence[StoredTrial], corruption: str | None, hops: int | None, site: str
) -> list[tuple[StoredTrial, dict[str, Any]]]:
    """Those on `test`. By default, of the first corruption and the most hops."""
    rows = [row for trial in trials for row in trial.signature.get("measurements", ())]
    wanted: dict[str, Any] = {"corruption": corruption, "hops": hops, "site": site}
    for field, value in wanted.items():
        options = list(dict.fromkeys(row[field] for row in rows if "by_role" in row))
        if value is None and options:
            wanted[field] = max(options) if field == "hops" else options[0]
        elif value not in options:
            raise bad_value(
                field, value, f"it was not measured; {choose_from(value, map(str, options))}"
            )
    return [(trial, found) for trial in trials if (found := trial.measurement(**wanted))]


def _why_outdated(trials: Iterable[StoredTrial]) -> list[str]:
    return list(dict.fromkeys(filter(None, (stored.outdated_signature for stored in trials))))


def _warn_once(message: str) -> None:
    """From one place, so that Python shows it once."""
    warnings.warn(message, stacklevel=1)


def _describe(stored: StoredTrial) -> dict[str, Any]:
    own = {name: getattr(stored, name) for name in ("status", "mechanism", "solved", "protocol")}
    own |= {"tuned": stored.trial.model.is_tuned, "optimizer": tables.optimizer(stored)}
    return tables.identity(stored) | own | stored.answers | stored.options | stored.coordinates


def _labelled(values: Any, trials: Sequence[StoredTrial], axes: dict[str, Any]) -> xr.DataArray:
    import xarray as xr  # Slow to import, and a report does without it.

    labels = pd.DataFrame(
        [
            {
                **tables.identity(stored),
                "accuracy": stored.score("test"),
                "mechanism": stored.mechanism,
                **stored.answers,
            }
            for stored in trials
        ]
    )
    coordinates: dict[str, Any] = {str(name): ("trial", labels[name].tolist()) for name in labels}
    coordinates |= {name: list(ticks) for name, ticks in axes.items()}
    return xr.DataArray(
        np.array(values, float),
        coordinates,
        ["trial", *axes],
        attrs={"protocol": trials[0].protocol},
    )
